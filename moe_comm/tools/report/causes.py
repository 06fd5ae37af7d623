"""Why a typical step is slow: each cause with what it costs, and the changes that would help."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._util.units import format_rate, format_size
from ..traces.figures import ratio
from ..traces.labels import PART_CONTENTS, duration, listed, short_names
from ..traces.records import Header
from ..traces.summary import Summary
from .remedies import Remedies, Remedy
from .step_times import OUTSIDE, PARTS, StepTimes, work_parts

_WORTH_NAMING = 0.05  # the share of a step that a cause must cost
_WORTH_CHANGING = 0.02  # the share of a step that a change must save
_WORTH_PROFILING = 1 / 3  # the share of a step that unexplained time must take
_MOST_STEPS = 0.75  # the share of steps in which a slow rank is late
_MORE_TOKENS = 1.1  # times the usual number, which explains a late rank
_NEARLY_ALL = 0.95
_MOSTLY = 0.6  # the share of a delay that one part of the step must have to be blamed


@dataclass(frozen=True)
class Change:
    """A cause of lost time, and one thing to do about it. Its fields are keys of the report's JSON."""

    cause: str  # a key for programs
    title: str
    evidence: str
    seconds: float  # that the cause costs a step
    action: str
    line: str
    seconds_saved: float | None


class _Reason(NamedTuple):
    """Why a rank is late."""

    name: str
    seconds: float
    detail: str
    remedy: Remedy


class Causes:
    """Looks for each cause of lost time in the typical steps."""

    def __init__(self, summary: Summary, times: StepTimes, routes_only: bool) -> None:
        self._summary = summary
        self._times = times
        self._routes_only = routes_only
        self._headers = summary.trace.headers
        self._step = times.mean(*PARTS)
        self._remedies = Remedies(summary, int(summary.totals["exposed_seconds"].sum(1).argmax()))
        self._work_parts = work_parts(routes_only)
        tokens = times["tokens"]
        self._tokens_over_usual = tokens / (tokens - times.excess("tokens")) if tokens.all() else None

    def slowest_rank(self) -> int | None:
        """Returns the rank that others wait for in most steps, whatever the reason."""
        slow = self._always_late(self._excess(beyond_load=False))
        return self._headers[slow[0]].rank if slow else None

    def changes(self) -> list[Change]:
        """Returns the changes by predicted saving. Unexplained time goes before those that are small beside it."""
        found = [
            change
            for find in (self._late_ranks, self._input, self._load, self._link, self._outside)
            for change in find()
            if change.seconds >= _WORTH_NAMING * self._step
        ]
        unexplained = max((change.seconds for change in found if change.cause == "outside_layers"), default=0)

        def place(change: Change) -> tuple[int, float]:
            saved = change.seconds_saved or 0
            if change.cause == "outside_layers":
                return 1, -saved
            is_large = saved > unexplained / 5 or change.seconds > unexplained / 2
            return (0 if is_large else 2), -saved

        return sorted(found, key=place)

    def _amount(self, seconds: float) -> str:
        return f"{duration(seconds)} ({seconds / self._step:.0%} of a step)"

    def _excess(self, beyond_load: bool) -> np.ma.MaskedArray:
        """Returns how much longer each rank worked than its peers, in each step."""
        ways = [self._work_parts]
        if not self._routes_only:
            # Time outside the layers may hide waiting, as for FSDP, so the time inside them is also compared alone.
            ways.append(("experts", "other"))
        return np.ma.stack([self._times.excess(*parts, beyond_load=beyond_load) for parts in ways]).max(0)

    def _always_late(self, excess: np.ma.MaskedArray) -> list[int]:
        """Returns the columns of the ranks that are steadily late, the latest first. No single step can decide."""
        usual = np.ma.median(excess, 0).filled(0)
        is_steady = (excess > usual / 3).mean(0).filled(0) >= _MOST_STEPS
        is_late = is_steady & (usual >= max(_WORTH_NAMING * self._step, (usual * is_steady).max() / 4))
        return [int(column) for column in np.argsort(-usual) if is_late[column]]

    def _late_ranks(self) -> Iterator[Change]:
        """Yields one change for each reason that some ranks are late, with the figures of the latest of them."""
        excess = self._excess(beyond_load=True)
        by_part = {part: self._times.excess(part) for part in OUTSIDE if part in self._work_parts}
        slow = self._always_late(excess)
        alike = defaultdict(list)
        for column in slow:
            reason = self._why_late(excess, by_part, np.full(len(excess), column))
            alike[reason.name].append((self._headers[column], reason))
        for found in alike.values():
            header, reason = found[0]
            ranks = sorted(header.rank for header, _ in found)
            title = f"{listed(ranks, 'rank').capitalize()} {'are' if len(ranks) > 1 else 'is'} slow"
            rank = "The slowest rank" if header is self._headers[slow[0]] else "Another slow rank"
            evidence = f"{rank} is {header.rank}, on {self._node_of(header)}. It holds up the others"
            yield self._late_change("slow_rank", title, evidence, reason)
        if not slow:
            reason = self._why_late(excess, by_part, excess.argmax(1))
            if reason.seconds >= 2 * _WORTH_NAMING * self._step:
                evidence = "In each step, the latest rank holds up the others"
                yield self._late_change("late_ranks", "Ranks take turns to be late", evidence, reason)

    def _late_change(self, cause: str, title: str, evidence: str, reason: _Reason) -> Change:
        if reason.name == "before":
            cause = "slow_data_loader"
            title = f"{title} at the start of a step, as with a slow data loader"
        evidence = f"{evidence} for {self._amount(reason.seconds)}. {reason.detail}"
        return Change(cause, title, evidence, reason.seconds, *reason.remedy)

    def _node_of(self, header: Header) -> str:
        node = f"node {self._summary.nodes[header.rank]}"
        return f"{node} ({header.host})" if header.host else node

    def _why_late(self, excess: np.ma.MaskedArray, by_part: dict[str, np.ma.MaskedArray], late: np.ndarray) -> _Reason:
        """Explains the delay of a late rank, whose column `late` gives for each step."""

        def usual(values: np.ma.MaskedArray) -> float:
            return float(np.ma.median(values[np.arange(len(late)), late]))

        seconds = usual(excess)
        remedies = self._remedies
        mostly = [part for part, values in by_part.items() if usual(values) > _MOSTLY * seconds]
        if "before" in mostly:
            detail = "That time passes before its first MoE layer."
            return _Reason("before", seconds, detail, remedies.for_input(seconds))
        tokens = 1.0 if self._tokens_over_usual is None else usual(self._tokens_over_usual)
        if tokens > _MORE_TOKENS:
            detail = f"It has {tokens:.2f}x the usual tokens."
            return _Reason("tokens", seconds, detail, remedies.for_batches(seconds))
        if "after" in mostly:
            detail = "That time passes after its last MoE layer, as in logging, saving or fetching the next batch."
            return _Reason("after", seconds, detail, remedies.for_unexplained("Profile a step on that rank.", seconds))
        detail = "Its experts' load does not explain that."
        if not self._times.places_outside:
            detail += " The cause may also be its data loader."
        where = "each node" if np.ptp(late) else self._node_of(self._headers[late[0]])
        return _Reason("device", seconds, detail, remedies.for_device(where, seconds))

    def _input(self) -> Iterator[Change]:
        """Looks for a slow data loader, in the pipeline stage that starts soonest, as the others wait for that one."""
        times, totals = self._times, self._summary.totals
        if not self._summary.recorded.all():  # The first stage may be missing.
            return
        before, columns = min((_usual(times["before"][:, stage]), stage) for stage in times.stages)
        calls = totals["calls"][:, self._headers[columns[0]].rank]
        # What lies before the first layer of any model takes about as long as what lies between two layers.
        seconds = before - _usual(times["between"][:, columns]) * float(ratio(calls.max(), calls.sum()))
        if seconds > 2 * _WORTH_NAMING * self._step and not (self._routes_only and np.count_nonzero(calls) < 2):
            evidence = f"On the median rank, {self._amount(before)} passes before the first MoE layer runs."
            if duration(seconds) != duration(before):
                evidence += f" That is {duration(seconds)} more than passes between two layers."
            evidence += " Dense layers or an encoder at the front of the model would look the same."
            title = "Steps start late, as with a slow data loader"
            yield Change("slow_data_loader", title, evidence, seconds, *self._remedies.for_input(seconds))

    def _load(self) -> Iterator[Change]:
        summary, by_load = self._summary, self._times.by_load
        by_layer = np.median(by_load.max(2), 0)
        layer = int(by_layer.argmax())
        seconds = float(np.median(by_load.max(2).sum(1)))
        lasting = min(float(by_load.mean(0).max(1).sum()), seconds)
        over = summary.load_over_mean()[layer]
        evidence = (
            f"The ranks that have the most tokens hold up the others for {self._amount(seconds)}. It is worst in "
            f"{short_names(summary.names)[layer]}, where expert {over.argmax()} has {over.max():.2f}x the mean load, "
            f"and a step's busiest rank has {summary.imbalance('busiest_rank')[layer]:.2f}x."
        )
        remedy = Remedies(summary, layer).for_load(seconds, lasting)
        yield Change("hot_experts", "Hot experts load the ranks unevenly", evidence, seconds, *remedy)

    def _link(self) -> Iterator[Change]:
        summary = self._summary
        seconds = self._times.mean("transfer")
        if seconds < 2 * _WORTH_NAMING * self._step or summary.lacks_members:
            return
        if summary.totals["inter_node_bytes"].any():
            sender = "node"
            busiest = np.bincount(summary.nodes, ratio(summary.totals["inter_node_bytes"].sum(0), summary.steps)).max()
        else:
            sender = "rank"
            busiest = ratio(summary.totals["intra_node_bytes"].sum(0), summary.steps).max()
        title = f"The link between {sender}s is too slow to hide"
        evidence = (
            f"Even the last rank to arrive waits {self._amount(seconds)} for exchanges. The busiest "
            f"{sender} sends {format_size(busiest)} in a step, which is "
            f"{format_rate(busiest / seconds)} over that time."
        )
        remedies = [
            remedy
            for remedy in self._remedies.for_transfer(self._times)
            if (remedy.seconds_saved or 0) >= _WORTH_CHANGING * self._step
        ]
        for remedy in remedies or [self._remedies.for_unknown_link()]:
            yield Change("slow_link", title, evidence, seconds, *remedy)

    def _outside(self) -> Iterator[Change]:
        times = self._times
        by_part = {part: _usual(times[part]) for part in OUTSIDE[1:]}
        seconds = sum(by_part.values())
        part = max(by_part, key=by_part.__getitem__)
        if seconds < _WORTH_PROFILING * self._step or not times.mean("experts"):
            return
        evidence = f"On the median rank, the trace cannot explain {self._amount(seconds)}"
        if times.places_outside:
            place = "between the MoE layers" if part == "between" else "after the last MoE layer"
            most = (
                "Nearly all of that" if by_part[part] > _NEARLY_ALL * seconds else f"Of that, {duration(by_part[part])}"
            )
            evidence += f". {most} passes {place}, in {PART_CONTENTS[part]}."
        else:
            evidence += f", which passes in {PART_CONTENTS['outside']}."
        if len(times.stages) > 1:
            evidence += " So does any waiting for other pipeline stages."
        remedy = self._remedies.for_unexplained("No setting of moe_comm shortens it. Profile a step to see what it is.")
        yield Change("outside_layers", "Much of the step is outside the MoE layers", evidence, seconds, *remedy)


def _usual(seconds: np.ma.MaskedArray) -> float:
    """Returns the mean over the steps of each step's median rank. Of two ranks, the quicker counts."""
    by_step = [np.quantile(step.compressed(), 0.5, method="lower") for step in seconds if step.count()]
    return float(np.mean(by_step)) if by_step else 0.0
