"""What `rebalance` would do for a trace's calls on another cluster, by the planner that runs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..dispatch.layout import Layout
from ..dispatch.rebalancing import Compute, choose_moves
from ..placement.balancing import Prices, predicted_rows
from .trace import Sample

_MOST_LOADS = 2048  # calls times ranks, in a layer


@dataclass
class LendingGain:
    """For one step. `seconds_saved` is the busiest ranks' compute, less the copies' time as if none were hidden."""

    rebalance: bool | None
    busiest_rank_before: float = 0  # call by call, in the worst layer: its rows over the mean
    busiest_rank: float = 0
    lent_bytes: float = 0
    seconds_saved: float = 0

    def add_layer(
        self, layout: Layout, calls: np.ndarray, compute: Compute, top_k: int, times: float, groups: int
    ) -> None:
        """`calls` is `[call, source rank, physical expert]`, and a step makes `times` such calls in each group."""
        layout = dataclasses.replace(layout, config=dataclasses.replace(layout.config, rebalance=self.rebalance))
        hierarchy, totals = layout.hierarchy, np.zeros(4)
        prices = compute.prices(hierarchy.links, max(hierarchy.node_sizes))
        for loads in calls:
            moves, by_rank = choose_moves(layout, loads, compute, top_k), loads.sum(0).reshape(layout.ranks, -1).sum(1)
            plan = by_rank.tolist(), moves, layout.experts_per_rank, hierarchy.node_of_member
            totals += by_rank.max(), predicted_rows(*plan, Prices()), predicted_rows(*plan, prices), len(moves)
        (before, after, priced, copies), mean = totals / len(calls), max(calls.sum() / len(calls) / layout.ranks, 1)
        self.busiest_rank_before = max(self.busiest_rank_before, before / mean)
        self.busiest_rank = max(self.busiest_rank, after / mean)
        self.lent_bytes += times * copies * compute.copy_bytes * groups
        self.seconds_saved += times * (before - priced) * compute.seconds_per_row


def loads_by_call(layout: Layout, samples: Sequence[Sequence[Sample]], tokens: int | None) -> np.ndarray:
    """`[call, source rank, physical expert]`. All ranks sample the same calls, and members take their loads in turn."""
    calls = min(*map(len, samples), max(_MOST_LOADS // layout.ranks, 1))
    loads = np.array([[s.load * ((tokens or s.tokens) / s.tokens) for s in own[:calls]] for own in samples])
    physical = np.concatenate(layout.experts_by_rank).astype(int)
    shares = loads[np.arange(layout.ranks) % len(samples)][:, :, physical] / np.bincount(physical)[physical]
    shares = np.pad(shares, [(0, 0), (0, 0), (0, layout.physical_experts - len(physical))])  # for unused slots
    return shares.swapaxes(0, 1).round().astype(np.int64)
