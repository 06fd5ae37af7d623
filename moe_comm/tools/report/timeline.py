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
from .step_times import StepKinds
from .verdict import Verdict

MOST_STEPS = 8
MOST_EXPORTED_SPANS = 4_000_000
_WHY_NONE = "that needs moe_comm's layers, a trace of version 3 or later, and a full record of steps_per_record steps"


class Timeline(NamedTuple):
    step: int
    kind: str  # "typical", "warm-up", "outlier" or "no training"
    spans: dict[int, np.ndarray]  # by rank, in seconds from the first rank's start

    @property
    def is_cut(self) -> bool:
        return any(len(spans) >= MOST_SPANS for spans in self.spans.values())


def timelines(verdict: Verdict, steps: Sequence[int] | None) -> list[Timeline]:
    """Returns the timelines of `steps`, which must have one, or by default those of two telling steps."""
    trace = verdict.summary.trace
    found = []
    for place in _telling_places(verdict) if steps is None else _places_of(steps, verdict):
        spans = {} if verdict.routes_only else _aligned(trace, trace.records[place])
        if spans:
            last_step = int(verdict.step_of(place)) + trace.headers[0].steps_per_record - 1
            found.append(Timeline(last_step, _kind_of(place, verdict.kinds), spans))
        elif steps is not None:
            raise ValueError(f"this trace has no timeline of step {verdict.step_of(place)}: {_WHY_NONE}")
    return found


def _telling_places(verdict: Verdict) -> list[int]:
    """Returns the places in the trace's records of the median step, and of the slowest that was set apart."""
    summary, kinds = verdict.summary, verdict.kinds
    full_records = len(summary.step_seconds)
    if summary.steps.max() % summary.trace.headers[0].steps_per_record:
        full_records -= 1  # A last record that is not full has no timeline.

    def by_time(places: np.ndarray) -> list[int]:
        return sorted(places[places < full_records], key=lambda place: summary.step_seconds[place])

    typical = by_time(kinds.typical)
    odd = by_time(np.r_[kinds.warm_up, kinds.outliers])
    median = len(typical) // 2
    return typical[median : median + 1] + odd[-1:]


def _places_of(steps: Sequence[int], verdict: Verdict) -> list[int]:
    """Returns the places in the trace's records of the steps that the user has chosen."""
    trace = verdict.summary.trace
    if len(steps) > MOST_STEPS:
        raise ValueError(f"a timeline can have {MOST_STEPS} steps, not {len(steps)}: choose fewer")
    first, last = verdict.step_of(0), verdict.step_of(len(trace.records)) - 1
    if outside := [step for step in steps if not first <= step <= last]:
        raise ValueError(f"there is no step {outside[0]} for the timeline: choose from {first} to {last}")
    return sorted({step // trace.headers[0].steps_per_record - trace.records.start for step in steps})


def _kind_of(place: int, kinds: StepKinds) -> str:
    if place in kinds.evaluation:
        return "no training"
    if place in kinds.warm_up:
        return "warm-up"
    return "outlier" if place in kinds.outliers else "typical"


def _aligned(trace: Trace, number: int) -> dict[int, np.ndarray]:
    """Returns each rank's spans of one record, on one time axis.

    Wall clocks place the groups. Inside a group, ranks are shifted so that they leave their exchanges together.
    """
    by_rank = {}
    starts = {}
    groups = defaultdict(list)
    for header in trace.headers:
        (record,) = trace.read(header, [number])
        spans = trace.spans(header, record).copy()
        if len(spans):
            spans["layer"] = np.array([list(trace.layers).index(name) for name in header.layers])[spans["layer"]]
            by_rank[header.rank] = np.sort(spans, order=["start", "end"])
            starts[header.rank] = record["timeline"]["started"]
            groups[tuple(header.group)].append(header.rank)
    if not by_rank:
        return {}
    usual_start = np.median(list(starts.values()))
    length = max(float(spans["end"].max()) for spans in by_rank.values())
    for ranks in groups.values():
        start = np.mean([starts[rank] for rank in ranks])
        lags = _lags([by_rank[rank] for rank in ranks], np.array([starts[rank] - start for rank in ranks]))
        if abs(start - usual_start) >= length:  # A group that seems a whole step away has a clock that is set wrong.
            start = usual_start
        starts.update(zip(ranks, start + lags, strict=True))
    first = min(starts.values())
    for rank, spans in by_rank.items():
        for field in ("start", "end"):
            spans[field] += starts[rank] - first
    return by_rank


def _lags(members: list[np.ndarray], by_wall_clock: np.ndarray) -> np.ndarray:
    """Returns how long after the mean each member began the step. A long wait ends when the last member arrives."""
    waits = [spans[spans["stage"] < Phase.EXPERTS] for spans in members]
    count = min(map(len, waits))
    is_alike = np.all([spans["stage"][:count] == waits[0]["stage"][:count] for spans in waits], 0)
    alike = np.flatnonzero(np.logical_and.accumulate(is_alike))
    if not len(alike):
        return by_wall_clock
    starts, ends = (np.array([spans[field][alike] for spans in waits], float) for field in ("start", "end"))
    # The exchange of counts involves every member. That of tokens may involve only some.
    chosen = waits[0]["stage"][alike] == Phase.COUNTS
    if not chosen.any():
        longest = (ends - starts).max(0)
        chosen = longest >= np.quantile(longest, 0.75)
    return np.median(ends[:, chosen].mean(0) - ends[:, chosen], 1)


def write_perfetto(trace: Trace, chosen: list[Timeline], path: Path) -> None:
    """Writes the JSON of Chrome's trace events, with a process for each rank."""
    if not chosen:
        raise ValueError(f"this trace has no timeline: {_WHY_NONE}")
    count = sum(len(spans) for step in chosen for spans in step.spans.values())
    if count > MOST_EXPORTED_SPANS:
        raise ValueError(f"a Perfetto file can have {MOST_EXPORTED_SPANS:,} spans, not {count:,}: choose fewer steps")
    with path.open("w", encoding="utf-8") as file:
        for number, event in enumerate(_events(trace, sorted(chosen, key=lambda step: step.step))):
            file.write((",\n" if number else '{"traceEvents": [\n') + json.dumps(event))
        file.write("\n]}\n")


def _events(trace: Trace, chosen: list[Timeline]) -> Iterator[dict[str, Any]]:
    """Yields the steps back to back, with no room for those left out, in whole microseconds so that spans nest."""
    names = list(trace.layers)
    offset = 0
    flights = 0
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
            labels = spans[["layer", "stage", "is_backward"]].tolist()
            for ts, until, (layer, phase, is_backward) in zip(start.tolist(), end.tolist(), labels, strict=True):
                event = {
                    **where,
                    "name": phase_label(phase, is_backward),
                    "cat": "backward" if is_backward else "forward",
                }
                arguments = {"layer": names[layer]} if phase < Phase.BEFORE_LAYERS else {}
                if phase == Phase.IN_FLIGHT:  # These overlap the phases, and each other.
                    event["id2"] = {"local": str(flights)}
                    flights += 1
                    yield {**event, "ph": "b", "ts": ts, "args": arguments}
                    yield {**event, "ph": "e", "ts": until}
                elif until > ts:
                    yield {**event, "ph": "X", "ts": ts, "dur": until - ts, "args": arguments}
            ends.append(int(end.max()))
        offset = max(ends) + 1
