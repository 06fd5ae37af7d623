"""What the report says first: where a typical step's time goes, and what to change."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._util.rounding import adding_up, percentages
from ..._util.units import format_size
from ..traces.labels import DURATION_DIGITS, PART_CONTENTS, PART_LABELS, counted, duration, listed
from ..traces.summary import Summary
from .causes import Causes, Change
from .findings import findings
from .step_times import OUTSIDE, PARTS, StepTimes, sort_steps, spread_over, work_parts

_MOST_EXAMINED = 20  # of the steps that are set apart
_MANY_STALLS = 3
_MUCH_LOST = 0.1  # a share of the run


@dataclass(frozen=True)
class Part:
    name: str
    label: str
    seconds: float
    share: float
    contents: str | None  # for a part that the trace cannot explain


class PartRow(NamedTuple):
    """A part as the tables show it."""

    part: Part
    time: str
    share: str


@dataclass(frozen=True)
class OddStep:
    """A step that is set apart from the typical ones."""

    step: int
    kind: str  # "warm-up" or "outlier"
    seconds: float
    late_rank: int | None = None
    part: str | None = None  # that grew most, on any rank


class Verdict:
    """The judgement of a run's typical steps. If the trace has no times, it has only `findings` and `caveats`."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        trace = summary.trace
        self.kinds = sort_steps(summary.step_seconds, summary.step_trains, starts_run=trace.records.start == 0)
        #: Whether all that there is to judge is the record with the first step, which may be a warm-up.
        self._is_too_short = (trace.records.start + self.kinds.typical).tolist() == [0]
        self.routes_only = bool(summary.load.any() and not summary.totals["compute_seconds"].any())
        self.seconds = 0.0  # of a typical step
        self.slowest_rank: int | None = None
        self.times: StepTimes | None = None
        self.parts: list[Part] = []
        self.changes: list[Change] = []
        self.odd_steps: list[OddStep] = []
        if len(self.kinds.typical):
            self.times = times = StepTimes(trace, spread_over(self.kinds.typical, trace))
            self.seconds = times.mean(*PARTS)
            if not self._is_too_short:
                causes = Causes(summary, times, self.routes_only)
                self.changes = causes.changes()
                self.slowest_rank = causes.slowest_rank()
            for name, parts in self.pieces.items():
                if seconds := times.mean(*parts):
                    share = seconds / self.seconds
                    self.parts.append(Part(name, PART_LABELS[name], seconds, share, PART_CONTENTS.get(name)))
            self.odd_steps = self._odd_steps(times)
        self.findings = findings(summary)
        self.caveats = [*trace.caveats, *self._caveats()]

    @property
    def pieces(self) -> dict[str, tuple[str, ...]]:
        """The parts that this trace can tell apart, each with those of `PARTS` that make it up."""
        if self.routes_only:
            return {"before": ("before",), "unmeasured": tuple(part for part in PARTS if part != "before")}
        if self.times is not None and not self.times.places_outside:
            return {**{part: (part,) for part in PARTS if part not in OUTSIDE}, "outside": OUTSIDE}
        return {part: (part,) for part in PARTS}

    @property
    def part_rows(self) -> list[PartRow]:
        """The parts that are large enough to show, rounded so that they add up to the step and to 100%."""
        seconds = [part.seconds for part in self.parts]
        rounded = zip(self.parts, adding_up(seconds, DURATION_DIGITS), percentages(seconds), strict=True)
        return [PartRow(part, duration(time), f"{share}%") for part, time, share in rounded if time or share]

    def step_of(self, place: Any) -> Any:
        """Returns the first step of the record at `place`, which may also be an array of places."""
        trace = self.summary.trace
        return (trace.records.start + place) * trace.headers[0].steps_per_record

    def _odd_steps(self, typical: StepTimes) -> list[OddStep]:
        seconds, trace = self.summary.step_seconds, self.summary.trace
        places = np.union1d(self.kinds.warm_up, self.kinds.outliers)
        kinds = np.where(np.isin(places, self.kinds.warm_up), "warm-up", "outlier").tolist()
        steps = {
            place: OddStep(int(self.step_of(place)), kind, float(seconds[place]))
            for place, kind in zip(places, kinds, strict=True)
        }
        slowest = spread_over(places[np.argsort(-seconds[places])[:_MOST_EXAMINED]], trace)
        if not len(slowest):
            return list(steps.values())
        times = StepTimes(trace, slowest)
        excess = times.excess(*work_parts(self.routes_only)).filled(0)
        growth = {
            name: times.total(*parts).max(1) - typical.mean(*parts)
            for name, parts in self.pieces.items()
            if name != "waiting"
        }
        for row, place in enumerate(slowest):
            lost = seconds[place] - self.seconds
            if lost > 0:
                late_rank = trace.headers[excess[row].argmax()].rank if excess[row].max() > lost / 2 else None
                part = max(growth, key=lambda name: growth[name][row])
                steps[place] = replace(steps[place], late_rank=late_rank, part=part)
        return list(steps.values())

    def _caveats(self) -> list[str]:
        trace = self.summary.trace
        caveats = []
        if not self.summary.totals["calls"].any() and not self.summary.load.any():
            caveats.append("No layer ran in these steps. A compiled model must be recorded from its first call on.")
        if self.routes_only and self.times is not None:
            caveats.append(
                "This model does not use moe_comm's layer, so its bytes and the time of its experts and exchanges "
                "are not known. `moe-comm plan` predicts them from these routes."
            )
        elif self.times is not None and all(len(header.group) == 1 for header in trace.headers):
            caveats.append("Every rank holds all experts, so no token travels. `moe-comm plan` predicts a cluster.")
        if self.summary.lacks_members:
            caveats.append("Ranks are missing, so waiting for one of them cannot be told from a slow link.")
        if self.times is not None and len(self.times.stages) > len({tuple(header.layers) for header in trace.headers}):
            caveats.append("Pipeline stages give their layers the same names, so those layers' loads are added up.")
        kinds, seconds = self.kinds, self.summary.step_seconds
        last_outliers = kinds.outliers[kinds.outliers > kinds.typical.max(initial=0)]
        if 0 < len(kinds.typical) < 3:
            enough = counted(10 * trace.headers[0].steps_per_record, "step")
            caveats.append(f"So short a recording cannot show which steps are typical. Record {enough} or more.")
        elif (seconds[last_outliers] < self.seconds).sum() > 1:
            caveats.append("The last steps are much faster than the rest, which may all be warm-up. Record for longer.")
        return caveats

    @property
    def scope(self) -> str:
        """What was recorded, as the end of a sentence."""
        summary = self.summary
        steps, layers = counted(int(summary.steps.max()), "step"), counted(len(summary.names), "MoE layer")
        if not summary.totals["tokens"].any():
            return f"the experts' loads in {layers}."
        text = f"{steps} of {layers}, on {counted(len(summary.nodes), 'rank')}"
        text += f" in {summary.nodes.max() + 1} nodes." if summary.nodes.any() else "."
        between, inside = (summary.per_step(f"{hop}_node_bytes") for hop in ("inter", "intra"))
        if between:
            also = f" and {format_size(inside)} inside them" if inside else ""
            return f"{text} A step sends {format_size(between)} between nodes{also}."
        return f"{text} A step sends {format_size(inside)} between ranks." if inside else text

    def saving(self, change: Change) -> str:
        if change.seconds_saved is None:
            return "No saving can be predicted"
        return f"Predicted to save up to {duration(change.seconds_saved)} ({change.seconds_saved / self.seconds:.0%})"

    @property
    def headline(self) -> str:
        if not self.parts:
            return "This trace has no times, so it can show only how the tokens were routed."
        if self._is_too_short:
            return f"A step took {duration(self.seconds)}, but the recording is too short for a verdict."
        text = f"A typical step takes {duration(self.seconds)}."
        if self.changes:
            text += f" {self.changes[0].title}."
        stalls = [step for step in self.odd_steps if step.kind == "outlier" and step.seconds > self.seconds]
        if len(stalls) >= _MANY_STALLS and self._share_lost(stalls) >= _MUCH_LOST:
            text += f" Recurring outlier steps lose {self._share_lost(stalls):.0%} of the run"
            parts = Counter(step.part for step in stalls if step.part)
            if parts:
                text += f', mostly in "{PART_LABELS[max(parts, key=lambda part: parts[part])]}"'
            return f"{text}."
        sees_all = self.summary.totals["compute_seconds"].any() and self.summary.recorded.all()
        return f"{text} Nothing in it is worth changing." if sees_all and not self.changes else text

    def _share_lost(self, steps: list[OddStep]) -> float:
        every = self.summary.trace.headers[0].steps_per_record
        return float(every * sum(step.seconds - self.seconds for step in steps) / self.summary.seconds.max())

    @property
    def odd_steps_in_words(self) -> list[str]:
        lines = []
        for kind, title in (("warm-up", "Warm-up"), ("outlier", "Outliers")):
            if steps := [step for step in self.odd_steps if step.kind == kind]:
                lines.append(f"{title}: {self._in_words(steps)}")
        evaluation = self.kinds.evaluation
        if len(evaluation):
            usual = duration(float(np.median(self.summary.step_seconds[evaluation])))
            lines.append(f"No training: {listed(self.step_of(evaluation).tolist(), 'step')}. The median took {usual}.")
        return lines

    def _in_words(self, steps: list[OddStep]) -> str:
        every = self.summary.trace.headers[0].steps_per_record
        text = listed([step.step for step in steps], "step")
        if every > 1:
            text += f", each with the {counted(every - 1, 'step')} after it"
        worst = max(steps, key=lambda step: abs(step.seconds - self.seconds))
        subject = f"Step {worst.step}" if len(steps) > 1 else "It"
        text += f". {subject} took {duration(worst.seconds)}"
        if worst.part:
            text += f', with the most growth in "{PART_LABELS[worst.part]}"'
        if worst.late_rank is not None:
            text += f", and rank {worst.late_rank} held it up"
        lost = self._share_lost(steps)
        if lost >= 0.01:
            text += f". The time lost is {lost:.0%} of the recording"
        return f"{text}."

    def as_dict(self) -> dict[str, Any]:
        """Returns the keys of the report's JSON that go beside the summary's."""
        verdict = {
            "headline": self.headline,
            "typical_step_seconds": self.seconds or None,
            "typical_steps": len(self.kinds.typical),
            "parts": list(map(vars, self.parts)),
            "unexplained_seconds": sum(part.seconds for part in self.parts if part.contents),
            "changes": list(map(vars, self.changes)),
            "slowest_rank": self.slowest_rank,
            "warm_up_steps": [vars(step) for step in self.odd_steps if step.kind == "warm-up"],
            "outlier_steps": [vars(step) for step in self.odd_steps if step.kind == "outlier"],
            "evaluation_steps": self.step_of(self.kinds.evaluation).tolist(),
        }
        sentences = [f"{change.title}. {change.evidence} {change.action}" for change in self.changes]
        findings = [*sentences, *self.findings]
        return {"verdict": verdict, "slowest_rank": self.slowest_rank, "findings": findings, "caveats": self.caveats}
