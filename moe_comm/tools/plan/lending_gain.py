"""What `rebalance` would do for a trace's calls on another cluster, by the planner that runs."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...dispatch.layout import Layout
from ...dispatch.lending.balancing import Prices, predicted_rows
from ...dispatch.lending.decision import Compute, choose_moves

_MOST_LOADS = 512  # calls times ranks, in a layer. The planner takes some milliseconds for hundreds of ranks.


@dataclass(frozen=True)
class LendingGain:
    """For one step. `seconds_saved` is the busiest ranks' compute, less the copies' time as if none were hidden."""

    rebalance: bool | None
    busiest_rank_before: float = 0  # call by call, in the worst layer: its rows over the mean
    busiest_rank: float = 0
    lent_bytes: float = 0
    seconds_saved: float = 0

    def __add__(self, other: Self) -> Self:
        return dataclasses.replace(
            self,
            busiest_rank_before=max(self.busiest_rank_before, other.busiest_rank_before),
            busiest_rank=max(self.busiest_rank, other.busiest_rank),
            lent_bytes=self.lent_bytes + other.lent_bytes,
            seconds_saved=self.seconds_saved + other.seconds_saved,
        )


def gain_in_a_call(
    layout: Layout, calls: np.ndarray, compute: Compute, top_k: int, speed: float
) -> tuple[LendingGain, np.ndarray]:
    """The mean over `calls`, which is `[call, physical expert]`, and the rows that each rank then gains or loses.

    Ranks compute `speed` times as fast as the layer assumes when it plans.
    """
    calls = calls[:: -(-len(calls) // max(_MOST_LOADS // layout.ranks, 1))]
    hierarchy, totals, sources = layout.hierarchy, np.zeros(4), np.arange(layout.ranks, dtype=np.int32)[:, None]
    prices = Prices(*(rows * speed for rows in compute.prices(hierarchy.links, max(hierarchy.node_sizes))))
    nodes, per_rank, moved = hierarchy.node_of_member, layout.experts_per_rank, [0] * layout.ranks
    for load in calls.round().astype(np.int64):
        # Which rank a row comes from only breaks ties, so all are taken to route alike.
        each, left = np.divmod(load, layout.ranks)
        moves = choose_moves(layout, each + (sources < left.astype(np.int32)), compute, top_k)
        by_rank = load.reshape(layout.ranks, -1).sum(1).tolist()
        plan = by_rank, moves, per_rank, nodes
        totals += max(by_rank), predicted_rows(*plan, Prices()), predicted_rows(*plan, prices), len(moves)
        for expert, target, rows in moves:
            moved[expert // per_rank] -= rows
            moved[target] += rows
    (before, after, priced, copies), mean = totals / len(calls), max(calls.round().sum(1).mean() / layout.ranks, 1)
    saved = (before - priced) * compute.seconds_per_row / speed
    gain = LendingGain(layout.config.rebalance, before / mean, after / mean, copies * compute.copy_bytes, saved)
    return gain, np.divide(moved, len(calls))
