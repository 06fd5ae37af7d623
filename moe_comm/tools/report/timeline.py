"""One step of all ranks on one time axis, and the file that Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..traces.labels import phase_label
from ..traces.records import MOST_SPANS, Phase
from ..traces.trace import Trace
from .verdict import Verdict

MOST_STEPS, MOST_EXPORTED_SPANS = 8, 4_000_000
_WHY_NONE = "that needs moe_comm's layers, a trace of version 3, and a full record of steps_per_record steps"


class Timeline(NamedTuple):
    step: int
    kind: str  # "typical", "warm-up", "outlier" or "no training"
    spans: dict[int, np.ndarray]  # by rank, in seconds from the first rank's start

    @property
    def is_cut(self) -> bool:
        return any(len(spans) >= MOST_SPANS for spans in self.spans.values())


def timelines(verdict: Verdict, steps: Sequence[int] | None) -> list[Timeline]:
    """By default, of the median step and of the slowest that was set apart. A chosen step must have a timeline."""
    trace, seconds, kinds = verdict.summary.trace, verdict.summary.step_seconds, verdict.kinds
    every = trace.headers[0].steps_per_record
    if steps is None:
        # A last record that is not full has no timeline.
        whole = len(seconds) - int(verdict.summary.steps.max() % every > 0)
        typical, odd = (
            sorted(own[own < whole], key=seconds.__getitem__)
            for own in (kinds.typical, np.r_[kinds.warm_up, kinds.outliers])
        )
        places = [*typical[len(typical) // 2 :][:1], *odd[-1:]]
    else:
        if len(steps) > MOST_STEPS:
            raise ValueError(f"a timeline can have {MOST_STEPS} steps, not {len(steps)}: choose fewer")
        first, last = verdict.step_of(0), verdict.step_of(len(trace.records)) - 1
        if outside := [step for step in steps if not first <= step <= last]:
            raise ValueError(f"there is no step {outside[0]} for the timeline: choose from {first} to {last}")
        places = sorted({step // every - trace.records.start for step in steps})
    found = []
    for place in places:
        kind = "warm-up" if place in kinds.warm_up else "outlier" if place in kinds.outliers else "typical"
        kind = "no training" if place in kinds.evaluation else kind
        if not verdict.routes_only and (spans := _aligned(trace, trace.records[place])):
            found.append(Timeline(int(verdict.step_of(place)) + every - 1, kind, spans))
        elif steps is not None:
            raise ValueError(f"this trace has no timeline of step {verdict.step_of(place)}: {_WHY_NONE}")
    return found


def _aligned(trace: Trace, number: int) -> dict[int, np.ndarray]:
    """Wall clocks place the groups. Inside one, ranks are shifted so that they leave their exchanges together."""
    spans, starts, groups = {}, {}, defaultdict(list)
    for header in trace.headers:
        (record,) = trace.read(header, [number])
        if len(own := trace.spans(header, record).copy()):
            own["layer"] = np.array([list(trace.layers).index(name) for name in header.layers])[own["layer"]]
            spans[header.rank], starts[header.rank] = (
                np.sort(own, order=["start", "end"]),
                record["timeline"]["started"],
            )
            groups[tuple(header.group)].append(header.rank)
    if not spans:
        return {}
    middle, length = np.median(list(starts.values())), max(float(own["end"].max()) for own in spans.values())
    for ranks in groups.values():
        start = np.mean([starts[rank] for rank in ranks])
        lags = _lags([spans[rank] for rank in ranks], np.array([starts[rank] - start for rank in ranks]))
        # A group that seems to be more than a step away has a clock that is set wrong.
        starts |= zip(ranks, (start if abs(start - middle) < length else middle) + lags, strict=True)
    first = min(starts.values())
    for rank, own in spans.items():
        for field in ("start", "end"):
            own[field] += starts[rank] - first
    return spans


def _lags(members: list[np.ndarray], by_wall_clock: np.ndarray) -> np.ndarray:
    """How long after the mean each member began the step. A long wait ends when the last member arrives."""
    waits = [own[own["stage"] < Phase.EXPERTS] for own in members]
    count = min(map(len, waits))
    is_alike = np.all([own["stage"][:count] == waits[0]["stage"][:count] for own in waits], 0)
    alike = np.flatnonzero(np.logical_and.accumulate(is_alike))
    if not len(alike):
        return by_wall_clock
    starts, ends = (np.array([own[field][alike] for own in waits], float) for field in ("start", "end"))
    # The exchange of counts involves every member. That of tokens may involve only some.
    chosen = waits[0]["stage"][alike] == Phase.COUNTS
    if not chosen.any():
        longest = (ends - starts).max(0)
        chosen = longest >= np.quantile(longest, 0.75)
    return np.median(ends[:, chosen].mean(0) - ends[:, chosen], 1)


def write_perfetto(trace: Trace, chosen: list[Timeline], path: Path) -> None:
    """In the JSON of Chrome's trace events, with a process for each rank."""
    if not chosen:
        raise ValueError(f"this trace has no timeline: {_WHY_NONE}")
    if (count := sum(len(own) for step in chosen for own in step.spans.values())) > MOST_EXPORTED_SPANS:
        raise ValueError(f"a Perfetto file can have {MOST_EXPORTED_SPANS:,} spans, not {count:,}: choose fewer steps")
    with path.open("w", encoding="utf-8") as file:
        for number, event in enumerate(_events(trace, sorted(chosen, key=lambda step: step.step))):
            file.write((",\n" if number else '{"traceEvents": [\n') + json.dumps(event))
        file.write("\n]}\n")


def _events(trace: Trace, chosen: list[Timeline]) -> Iterator[dict[str, Any]]:
    """Steps follow each other with no room for those left out. Times are whole microseconds, so that spans nest."""
    names, offset, flights = list(trace.layers), 0, 0
    for rank in sorted({rank for step in chosen for rank in step.spans}):
        # Viewers take process 0 for the system's idle task.
        where = {"ph": "M", "pid": rank + 1, "tid": rank + 1}
        yield {**where, "name": "process_name", "args": {"name": f"rank {rank} (node {trace.node_of_rank[rank]})"}}
        yield {**where, "name": "process_sort_index", "args": {"sort_index": rank}}
        yield {**where, "name": "thread_name", "args": {"name": "stages"}}
    for step in chosen:
        ends = []
        for rank, spans in step.spans.items():
            start, end = (offset + (spans[field].astype(float) * 1e6).round().astype(int) for field in ("start", "end"))
            where = {"pid": rank + 1, "tid": rank + 1}
            whole = {"ts": int(start.min()), "dur": int(end.max() - start.min())}
            yield {**where, "ph": "X", "name": f"step {step.step} ({step.kind})", **whole}
            for ts, until, (*_, layer, phase, is_backward) in zip(
                start.tolist(), end.tolist(), spans.tolist(), strict=True
            ):
                event = {
                    **where,
                    "name": phase_label(phase, is_backward),
                    "cat": "backward" if is_backward else "forward",
                }
                arguments = {"layer": names[layer]} if phase < Phase.BEFORE_LAYERS else {}
                if phase == Phase.IN_FLIGHT:  # These overlap the phases, and each other.
                    event["id2"], flights = {"local": str(flights)}, flights + 1
                    yield {**event, "ph": "b", "ts": ts, "args": arguments}
                    yield {**event, "ph": "e", "ts": until}
                elif until > ts:
                    yield {**event, "ph": "X", "ts": ts, "dur": until - ts, "args": arguments}
            ends.append(int(end.max()))
        offset = max(ends) + 1
