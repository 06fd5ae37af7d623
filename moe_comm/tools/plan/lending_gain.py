"""What `rebalance` would do for a trace's calls on another cluster, by the planner that the layer runs."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...dispatch.layout import Layout
from ...dispatch.lending.balancing import predicted_rows
from ...dispatch.lending.decision import Compute, choose_moves
from ...pricing.experts import Prices
from ...pricing.hardware import Hardware

# This bounds calls times ranks in a layer, because the planner takes some milliseconds for hundreds of ranks.
_MOST_LOADS = 512


@dataclass(frozen=True)
class LendingGain:
    """What lending does for one step.

    Attributes:
        rebalance: The option of `DispatchConfig`.
        busiest_rank_before, busiest_rank: Each call's busiest rank's rows over the mean, in the worst layer.
        lent_bytes: The weights and gradients that travel.
        seconds_saved: The compute that the busiest ranks save, less the copies' time as if none were hidden.
    """

    rebalance: bool | None
    busiest_rank_before: float = 0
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
    layout: Layout, calls: np.ndarray, compute: Compute, top_k: int, hardware: Hardware
) -> tuple[LendingGain, np.ndarray]:
    """Returns the mean gain over `calls`, which is `[call, physical expert]`, and the rows that each rank gains.

    The layer chooses its moves by what it assumes of the ranks. They are then priced on `hardware`, which may differ.
    """
    hierarchy, ranks, per_rank = layout.hierarchy, layout.ranks, layout.experts_per_rank
    most_calls = max(_MOST_LOADS // ranks, 1)
    loads = calls[:: math.ceil(len(calls) / most_calls)].round().astype(np.int64)
    prices = compute.work.lending_prices(hardware, hierarchy.links, max(hierarchy.node_sizes))
    sources = np.arange(ranks, dtype=np.int32)[:, None]
    rows_before = rows_after = rows_with_copies = copies = 0.0
    moved = [0] * ranks
    for load in loads:
        # Which rank a row comes from only breaks ties, so all ranks are taken to route alike.
        each, left = np.divmod(load, ranks)
        moves = choose_moves(layout, each + (sources < left.astype(np.int32)), compute, top_k)
        by_rank = load.reshape(ranks, -1).sum(1).tolist()
        rows_before += max(by_rank)
        rows_after += predicted_rows(by_rank, moves, per_rank, hierarchy.node_of_member, Prices())
        rows_with_copies += predicted_rows(by_rank, moves, per_rank, hierarchy.node_of_member, prices)
        copies += len(moves)
        for expert, target, rows in moves:
            moved[expert // per_rank] -= rows
            moved[target] += rows
    even_rows = max(int(loads.sum()) / ranks, len(loads))
    gain = LendingGain(
        rebalance=layout.config.rebalance,
        busiest_rank_before=rows_before / even_rows,
        busiest_rank=rows_after / even_rows,
        lent_bytes=copies / len(loads) * compute.work.copy_bytes,
        seconds_saved=(rows_before - rows_with_copies) / len(loads) * compute.work.row_seconds(hardware),
    )
    return gain, np.divide(moved, len(loads))
