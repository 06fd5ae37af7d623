"""Why a typical step is slow: each cause with what it costs, and the changes that would help."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..units import format_rate, format_size
from .figures import ratio
from .labels import PART_CONTENTS, duration, listed, short_names
from .remedies import Remedies, Remedy
from .step_times import OUTSIDE, PARTS, StepTimes
from .summary import Summary

_OWN = ("experts", "other", *OUTSIDE)  # what a rank does itself
#: Shares of a step: that a cause must cost, that a change must save, and that unexplained time must take.
_WORTH_NAMING, _WORTH_CHANGING, _WORTH_PROFILING = 0.05, 0.02, 1 / 3
_MOST_STEPS = 0.75  # the share of steps in which a slow rank is late
_MORE_TOKENS = 1.1


@dataclass(frozen=True)
class Change:
    cause: str  # a key for programs
    title: str
    evidence: str
    seconds: float  # that the cause costs a step
    action: str
    line: str
    seconds_saved: float | None


class Causes:
    def __init__(self, summary: Summary, times: StepTimes, routes_only: bool) -> None:
        self._summary, self._times, self._routes_only = summary, times, routes_only
        self._step, self._headers = times.mean(*PARTS), summary.trace.headers
        self._remedies = Remedies(summary, int(summary.totals["exposed_seconds"].sum(1).argmax()))
        # Another library's exchanges are not seen, so its waiting would pass for work everywhere but at the start.
        self._own = ("before",) if routes_only else _OWN

    def slowest_rank(self) -> int | None:
        """The one that others wait for in most steps, whatever the reason."""
        slow = self._always_late(self._times.excess(*self._own))
        return self._headers[slow[0]].rank if slow else None

    def changes(self) -> list[Change]:
        """By predicted saving. Unexplained time has none, and goes before the changes that are small beside it."""
        found = [
            change
            for find in (self._late_ranks, self._input, self._load, self._link, self._outside)
            for change in find()
            if change.seconds >= _WORTH_NAMING * self._step
        ]
        unexplained = max((change.seconds for change in found if change.cause == "outside_layers"), default=0)

        def place(change: Change) -> tuple[int, float]:
            saved = change.seconds_saved or 0
            is_large = saved > unexplained / 5 or change.seconds > unexplained / 2
            return 1 if change.cause == "outside_layers" else 0 if is_large else 2, -saved

        return sorted(found, key=place)

    def _amount(self, seconds: float) -> str:
        return f"{duration(seconds)} ({seconds / self._step:.0%} of a step)"

    def _always_late(self, excess: np.ma.MaskedArray) -> list[int]:
        """Columns, the latest first. Medians, so that no single step can decide."""
        usual = np.ma.median(excess, 0).filled(0)
        is_steady = (excess > usual / 3).mean(0).filled(0) >= _MOST_STEPS
        is_late = is_steady & (usual >= max(_WORTH_NAMING * self._step, (usual * is_steady).max() / 2))
        return [int(column) for column in np.argsort(-usual) if is_late[column]]

    def _late_ranks(self) -> Iterator[Change]:
        times = self._times
        excess = times.excess(*self._own, beyond_load=True)
        steps, slow = np.arange(len(excess)), self._always_late(excess)
        latest = np.full(len(steps), slow[0]) if slow else excess.argmax(1)

        def usual(values: np.ma.MaskedArray) -> float:
            return float(np.ma.median(values[steps, latest]))

        if (seconds := usual(excess)) < (1 if slow else 2) * _WORTH_NAMING * self._step:
            return
        by_part = {part: usual(times.excess(part)) for part in OUTSIDE if part in self._own}
        part = max(by_part, key=by_part.__getitem__)
        tokens = usual(times["tokens"] / np.ma.median(times["tokens"], 1)[:, None]) if times["tokens"].all() else 1
        header = self._headers[latest[0]]
        node = f"node {self._summary.nodes[header.rank]}" + (f" ({header.host})" if header.host else "")
        if slow:
            ranks = sorted(self._headers[column].rank for column in slow)
            who = f"{listed(ranks, 'rank').capitalize()} {'are' if len(ranks) > 1 else 'is'} slow"
            evidence = (
                f"The slowest rank is {header.rank}, on {node}. It holds up the others for {self._amount(seconds)}."
            )
            cause, where = "slow_rank", node
        else:
            who, cause, where = "Ranks take turns to be late", "late_ranks", "each node"
            evidence = f"In each step, the latest rank holds up the others for {self._amount(seconds)}."

        if by_part[part] > 0.6 * seconds and part == "before":
            cause, who = "slow_data_loader", f"{who} at the start of a step, as with a slow data loader"
            detail, remedy = "That time passes before its first MoE layer.", self._remedies.for_input(seconds)
        elif tokens > _MORE_TOKENS:
            detail, remedy = f"It has {tokens:.2f}x the usual tokens.", self._remedies.for_batches(seconds)
        elif by_part[part] > 0.6 * seconds and part == "after":
            detail = "That time passes after its last MoE layer, as in logging, saving or fetching the next batch."
            remedy = self._remedies.for_unexplained("Profile a step on that rank.", seconds)
        else:
            detail = "Its experts' load does not explain that."
            detail += "" if times.places_outside else " The cause may also be its data loader."
            remedy = self._remedies.for_device(where, seconds)
        yield Change(cause, who, f"{evidence} {detail}", seconds, *remedy)

    def _input(self) -> Iterator[Change]:
        """Later pipeline stages wait for earlier ones here, so the stage with the least such time is the one to ask."""
        times, totals = self._times, self._summary.totals
        before, columns = min((_usual(times["before"][:, own]), own) for own in times.stages)
        calls = totals["calls"][:, self._headers[columns[0]].rank]
        # What lies before the first layer of any model takes about as long as what lies between two layers.
        seconds = before - _usual(times["between"][:, columns]) * float(ratio(calls.max(), calls.sum()))
        if seconds > 2 * _WORTH_NAMING * self._step and not (self._routes_only and np.count_nonzero(calls) < 2):
            evidence = (
                f"{self._amount(before)} passes outside the model's MoE layers before the first of them runs. That is "
                f"{duration(seconds)} more than passes between two layers."
            )
            title = "Steps start late, as with a slow data loader"
            yield Change("slow_data_loader", title, evidence, seconds, *self._remedies.for_input(seconds))

    def _load(self) -> Iterator[Change]:
        summary, by_load = self._summary, self._times.by_load
        by_layer = np.median(by_load.max(2), 0)
        layer, seconds = int(by_layer.argmax()), float(np.median(by_load.max(2).sum(1)))
        lasting = min(float(by_load.mean(0).max(1).sum()), seconds)
        over = ratio(summary.load[layer], summary.load[layer].sum() / summary.experts[layer])
        evidence = (
            f"The ranks that have the most tokens hold up the others for {self._amount(seconds)}. It is worst in "
            f"{short_names(summary.names)[layer]}, where expert {over.argmax()} has {over.max():.2f}x the mean load, "
            f"and a step's busiest rank has {summary.imbalance('busiest_rank')[layer]:.2f}x."
        )
        remedy = Remedies(summary, layer).for_load(seconds, lasting)
        yield Change("hot_experts", "Hot experts load the ranks unevenly", evidence, seconds, *remedy)

    def _link(self) -> Iterator[Change]:
        summary, seconds = self._summary, self._times.mean("transfer")
        if seconds < 2 * _WORTH_NAMING * self._step:
            return
        across = summary.totals["inter_node_bytes"].any()
        by_rank = ratio(summary.totals[f"{'inter' if across else 'intra'}_node_bytes"].sum(0), summary.steps)
        busiest = (np.bincount(summary.nodes, by_rank) if across else by_rank).max()
        title = f"The link between {'nodes' if across else 'ranks'} is too slow to hide"
        evidence = (
            f"Even the last rank to arrive waits {self._amount(seconds)} for exchanges. The busiest "
            f"{'node' if across else 'rank'} sends {format_size(busiest)} in a step, which is "
            f"{format_rate(busiest / seconds)} over that time."
        )
        remedies = [
            remedy
            for remedy in self._remedies.for_transfer(self._times)
            if (remedy.seconds_saved or 0) >= _WORTH_CHANGING * self._step
        ]
        measure = Remedy(
            "Measure the links on the same nodes, and compare the result with the hardware's rating.",
            "torchrun --nproc-per-node gpu -m moe_comm bench collectives"
            if self._headers[0].device == "cuda"
            else f"torchrun --nproc-per-node {np.bincount(summary.nodes).max()} -m moe_comm bench collectives",
        )
        for remedy in remedies or [measure]:
            yield Change("slow_link", title, evidence, seconds, *remedy)

    def _outside(self) -> Iterator[Change]:
        times = self._times
        by_part = {part: _usual(times[part]) for part in OUTSIDE[1:]}
        seconds, part = sum(by_part.values()), max(by_part, key=by_part.__getitem__)
        if seconds < _WORTH_PROFILING * self._step or not times.mean("experts"):
            return
        evidence = f"The trace cannot explain {self._amount(seconds)}"
        if times.places_outside:
            place = "between the MoE layers" if part == "between" else "after the last MoE layer"
            evidence += f". Of that, {duration(by_part[part])} passes {place}, in {PART_CONTENTS[part]}."
        else:
            evidence += f", which passes in {PART_CONTENTS['outside']}."
        evidence += " So does any waiting for other pipeline stages." * (len(times.stages) > 1)
        remedy = self._remedies.for_unexplained("No setting of moe_comm shortens it. Profile a step to see what it is.")
        yield Change("outside_layers", "Much of the step is outside the MoE layers", evidence, seconds, *remedy)


def _usual(seconds: np.ma.MaskedArray) -> float:
    """The mean step of the rank in the middle. Of two ranks, the quicker counts."""
    by_rank = seconds.mean(0).compressed()
    return float(np.quantile(by_rank, 0.5, method="lower")) if len(by_rank) else 0.0
