"""Whether a call lends experts, and the ids that then send its tokens after them.

In such a call, every rank has slots for borrowed experts after its own, and ids count slots. Dispatch needs to know
no more than that.
"""

import dataclasses
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels import Buckets, Kernels
from ...links import Link, LinkProfile
from ..counts import Counts, to_device
from ..layout import Layout
from ..plan import Lending, Needs
from ..wire import Wire
from .balancing import Limits, Move, Prices, plan_moves, rows_by_source

_MOST_BORROWED = 64
# Without a profile, CPUs are taken to have a slow network: crossing it by mistake costs more than not crossing.
CPU_LINKS = LinkProfile(Link(5e-5, 1e9), Link(1e-4, 12.5e6))
_GPU_LINKS = LinkProfile.preset()


class Compute(NamedTuple):
    """What the price of a copy is measured against."""

    expert_parameters: int
    dtype: torch.dtype
    needs: Needs
    cpu_threads: int = 0  # 0 on a GPU

    @property
    def seconds_per_row(self) -> float:
        flops = 50e9 * self.cpu_threads or (500e12 if self.dtype.itemsize == 2 else 100e12)
        return 2 * self.expert_parameters * (1 + any(self.needs) + bool(self.needs.experts)) / flops

    @property
    def copy_bytes(self) -> int:
        """The weights go out in each pass, and their gradients come back."""
        return self.expert_parameters * self.dtype.itemsize * (1 + any(self.needs) + bool(self.needs.experts))

    def prices(self, links: LinkProfile | None, ranks_per_node: int) -> Prices:
        links, row = links or (CPU_LINKS if self.cpu_threads else _GPU_LINKS), self.seconds_per_row
        sharing = max(ranks_per_node / (links.ports_per_node or ranks_per_node), 1)
        inside = links.inside_node.latency + self.copy_bytes / links.inside_node.bandwidth
        across = links.across_nodes.latency + self.copy_bytes * sharing / links.across_nodes.bandwidth
        # Counting again, waiting for that, and a second set of launches.
        return Prices(inside / row, across / row, (5e-3 if self.cpu_threads else 4e-4) / row)


def moves_for(counts: Counts, wire: Wire) -> list[Move]:
    if counts.loads is None or not counts.expert_parameters:
        return []
    compute = Compute(counts.expert_parameters, wire.dtype, counts.needs, counts.cpu_threads)
    return choose_moves(counts.layout, counts.loads, compute, wire.top_k)


def choose_moves(layout: Layout, loads: np.ndarray, compute: Compute, top_k: int) -> list[Move]:
    """`loads` is `[source rank, physical expert]`."""
    config, hierarchy = layout.config, layout.hierarchy
    prices = Prices() if config.rebalance else compute.prices(hierarchy.links, max(hierarchy.node_sizes))
    limits = Limits(_borrowed_slots(layout, top_k), config.max_borrowed or math.inf)
    return plan_moves(loads, hierarchy.node_of_member, prices, limits)


def _borrowed_slots(layout: Layout, top_k: int) -> int:
    """The same in every call, as kernels are compiled for it. Only those that are filled take memory."""
    own, max_rows = layout.experts_per_rank, layout.config.max_rows
    slots = min(layout.config.max_borrowed or own + layout.ranks, _MOST_BORROWED)
    if max_rows is not None and max_rows < layout.ranks * top_k:  # One token from every rank must fit in a round.
        return max(min(slots, max_rows // layout.ranks - own), 0)
    return slots


def with_borrowed_slots(layout: Layout, top_k: int) -> Layout:
    return dataclasses.replace(layout, borrowed_slots=_borrowed_slots(layout, top_k))


def lending_for(layout: Layout, loads: np.ndarray, moves: list[Move]) -> Lending:
    """This rank's part in `moves`."""
    me, own, nodes = layout.hierarchy.flat.rank, layout.experts_per_rank, layout.hierarchy.node_of_member
    shares = rows_by_source(loads, moves, nodes)[:, me].tolist()
    lend, borrow, moved = ([0] * layout.ranks for _ in range(3))
    for (expert, target, _), share in zip(moves, shares, strict=True):
        lend[target] += expert // own == me
        borrow[expert // own] += target == me
        moved[target] += share
        moved[expert // own] -= share
    lent = sorted((move for move in moves if move.expert // own == me), key=lambda move: move.target)
    rows = (
        int(loads[:, me * own : (me + 1) * own].sum()) - sum(move.rows for move in lent),
        sum(move.rows for move in moves if move.target == me),
    )
    crosses_nodes = any(nodes[move.expert // own] != nodes[move.target] for move in moves)
    return Lending([move.expert % own for move in lent], lend, borrow, shares, moved, rows, crosses_nodes)


def to_slots(
    layout: Layout, kernels: Kernels, ids: Tensor, load: np.ndarray, moves: list[Move], shares: list[int]
) -> Tensor:
    """Sends `shares[i]` of this rank's choices to the copy of `moves[i]`. `load` counts `ids` by expert."""
    own, width, tokens = layout.experts_per_rank, layout.slots_per_rank, len(ids)
    if tokens == 0:
        return ids
    experts, filled = np.arange(len(load)), Counter[int]()
    slots, counts = (experts // own * width + experts % own).tolist(), load.tolist()
    for (expert, target, _), share in zip(moves, shares, strict=True):
        slots.append(target * width + own + filled[target])
        filled[target] += 1
        counts.append(share)
        counts[expert] -= share
    # With the choices ordered by expert, each slot takes a range of them. The first range, below 0, is for no expert.
    order = np.lexsort((slots, [*experts, *(move.expert for move in moves)]))
    ends, slot_of_range = to_device([[0, *np.take(counts, order).cumsum()], [-1, *np.take(slots, order)]], ids.device)

    # Tokens are taken in steps of the golden ratio. So each range is spread over all chunks, and a token that follows
    # one of a rank's experts tends to follow the others too, which keeps it in one row.
    step = next(step for step in range(round(0.618 * tokens), 2 * tokens + 1) if math.gcd(step, tokens) == 1)
    spread = torch.arange(0, tokens * step, step, device=ids.device) % tokens
    position = kernels.permute(ids[spread], Buckets(0, 1, len(load)), ids.numel()).scatter_index
    return torch.empty_like(ids).index_copy_(0, spread, slot_of_range[torch.searchsorted(ends, position, right=True)])
