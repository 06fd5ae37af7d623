"""Whether a call lends experts, and the ids that then send its tokens after them.

In such a call, every rank has slots for borrowed experts after its own, and ids count slots. Dispatch needs to know
no more than that.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels import Buckets, Kernels
from ...kernels.torch_kernels import to_device
from ...links import LinkProfile
from ...pricing.experts import ExpertWork, Prices
from ...pricing.following import Move, token_seconds
from ...pricing.hardware import CPU, GPU, Hardware, cpu_with
from ..counts import Counts
from ..layout import Layout
from ..plan import Lending, Needs
from ..wire import Wire
from .balancing import Limits, is_balanced, most_borrowed, plan_moves, predicted_rows, rows_by_source

_GOLDEN_RATIO = 0.618


class Compute(NamedTuple):
    """What a call asks of its experts, and on which kind of rank. The price of a copy is measured against this."""

    expert_parameters: int
    dtype: torch.dtype
    needs: Needs
    cpu_threads: int = 0  # This is 0 on a GPU.
    #: One expert's bytes in each weight, with the two stacks first. By default, all have `dtype`, and train alike.
    weight_bytes: tuple[int, ...] = ()

    @property
    def work(self) -> ExpertWork:
        passes = 2 if any(self.needs) else 1
        if not self.weight_bytes:
            return ExpertWork(self.expert_parameters, self.dtype.itemsize, passes + bool(self.needs.experts))
        trainable = self.needs.of_weights(len(self.weight_bytes))
        moved = passes * sum(self.weight_bytes) + sum(itertools.compress(self.weight_bytes, trainable))
        # The gradients of biases and of LoRA's factors are too small to count as a sweep.
        return ExpertWork(self.expert_parameters, self.dtype.itemsize, passes + any(trainable[:2]), moved)

    @property
    def hardware(self) -> Hardware:
        return cpu_with(self.cpu_threads) if self.cpu_threads else GPU


@functools.lru_cache(maxsize=1024)
def _lending_prices(compute: Compute, profile: LinkProfile | None, ranks_per_node: int) -> Prices:
    return compute.work.lending_prices(compute.hardware, profile, ranks_per_node)


def moves_for(counts: Counts, wire: Wire, weight_bytes: tuple[int, ...]) -> list[Move]:
    """Returns the copies that a call should lend. A balanced call reads only each rank's total."""
    if not counts.expert_parameters:
        return []
    layout = counts.layout
    compute = Compute(counts.expert_parameters, wire.dtype, counts.needs, counts.cpu_threads, weight_bytes)
    if is_balanced(counts.rows_by_rank, _prices(layout, compute)):
        return []
    return choose_moves(layout, counts.loads, compute, wire, counts.total_loads)


def choose_moves(
    layout: Layout, loads: np.ndarray, compute: Compute, wire: Wire, by_expert: np.ndarray | None = None
) -> list[Move]:
    """`loads` is `[source rank, physical expert]`, and `by_expert` its sum over the sources, if that is at hand."""
    if by_expert is None:
        by_expert = loads.sum(0)
    hierarchy, prices = layout.hierarchy, _prices(layout, compute)
    limits = Limits(borrowed=_borrowed_slots(layout, wire.top_k), lent=layout.config.max_borrowed or math.inf)
    moves = plan_moves(loads, hierarchy.node_of_member, prices, limits, by_expert)
    if not moves or layout.config.rebalance:
        return moves

    # The moves save the experts' time, but the tokens that follow them may take longer on the wire.
    by_rank = np.add.reduce(by_expert.reshape(layout.ranks, -1), 1).tolist()
    rows_after = predicted_rows(by_rank, moves, layout.experts_per_rank, hierarchy.node_of_member, prices)
    links = hierarchy.links or (CPU if compute.cpu_threads else GPU).links
    two_hops = len(layout.levels(wire.top_k)) == 2
    (tokens,) = token_seconds(by_expert[None], [moves], hierarchy.node_sizes, links, wire.top_k, two_hops=two_hops)
    there_and_back = wire.to_experts(with_metadata=True).row_bytes + wire.from_experts().row_bytes
    row_bytes = there_and_back * (2 if any(compute.needs) else 1)
    return [] if tokens.outweigh((max(by_rank) - rows_after) * prices.row_seconds, row_bytes) else moves


def _prices(layout: Layout, compute: Compute) -> Prices:
    if layout.config.rebalance:
        return Prices()  # The user wants lending whatever it costs.
    return _lending_prices(compute, layout.hierarchy.links, max(layout.hierarchy.node_sizes))


def _borrowed_slots(layout: Layout, top_k: int) -> int:
    """Returns how many slots a rank has for copies. Only those that are filled take memory.

    The number is the same in every call, because kernels are compiled for it.
    """
    per_rank, max_rows = layout.experts_per_rank, layout.config.max_rows
    slots = most_borrowed(per_rank, layout.ranks, layout.config.max_borrowed)
    if max_rows is not None and max_rows < layout.ranks * top_k:  # One token from every rank must fit in a round.
        return max(min(slots, max_rows // layout.ranks - per_rank), 0)
    return slots


def with_borrowed_slots(layout: Layout, top_k: int) -> Layout:
    return layout.with_borrowed_slots(_borrowed_slots(layout, top_k))


def lending_for(layout: Layout, loads: np.ndarray, moves: list[Move]) -> Lending:
    """Returns this rank's part in `moves`."""
    rank, ranks = layout.hierarchy.flat.rank, layout.ranks
    per_rank, node_of = layout.experts_per_rank, layout.hierarchy.node_of_member
    shares = rows_by_source(loads, moves, node_of, slice(rank, rank + 1))[:, 0].tolist()
    lend, borrow, moved = [0] * ranks, [0] * ranks, [0] * ranks
    own_rows = int(loads[:, rank * per_rank : (rank + 1) * per_rank].sum())
    borrowed_rows = 0
    crosses_nodes = False
    lent = []  # each copy's borrower and local expert
    for (expert, target, rows), share in zip(moves, shares, strict=True):
        lender = expert // per_rank
        if lender == rank:
            lend[target] += 1
            own_rows -= rows
            lent.append((target, expert % per_rank))
        if target == rank:
            borrow[lender] += 1
            borrowed_rows += rows
        if node_of[lender] != node_of[target]:
            crosses_nodes = True
        moved[target] += share
        moved[lender] -= share
    return Lending(
        lent=[expert for _, expert in sorted(lent)],
        lend=lend,
        borrow=borrow,
        shares=shares,
        moved=moved,
        rows=(own_rows, borrowed_rows),
        crosses_nodes=crosses_nodes,
    )


def to_slots(
    layout: Layout, kernels: Kernels, ids: Tensor, load: np.ndarray, moves: list[Move], shares: list[int]
) -> Tensor:
    """Returns `ids` as slots, with `shares[i]` sent to the copy of `moves[i]`. `load` counts `ids` by expert."""
    tokens = ids.shape[0]
    if tokens == 0:
        return ids
    per_rank, width = layout.experts_per_rank, layout.slots_per_rank
    experts = np.arange(len(load))
    slots = (experts // per_rank * width + experts % per_rank).tolist()
    counts = load.tolist()
    expert_of_slot, filled = experts.tolist(), [0] * layout.ranks
    for (expert, target, _), share in zip(moves, shares, strict=True):
        slots.append(target * width + per_rank + filled[target])
        expert_of_slot.append(expert)
        filled[target] += 1
        counts.append(share)
        counts[expert] -= share
    # With the choices ordered by expert, each slot takes a range of them. The first range, below 0, is for no expert.
    order = np.lexsort((slots, expert_of_slot))
    ranges = [0, *np.array(counts)[order].cumsum().tolist()], [-1, *np.array(slots)[order].tolist()]
    ends, slot_of_range = to_device(ranges, ids.device).unbind()

    # Tokens are taken in strides of the golden ratio. So each range is spread over all chunks, and a token that follows
    # one of a rank's experts tends to follow the others too, which keeps it in one row.
    stride = round(_GOLDEN_RATIO * tokens)
    while math.gcd(stride, tokens) != 1:
        stride += 1
    spread = torch.arange(0, tokens * stride, stride, device=ids.device) % tokens
    position = kernels.permute(ids[spread], Buckets(0, 1, len(load)), ids.numel()).scatter_index
    return torch.empty_like(ids).index_copy_(0, spread, slot_of_range[torch.searchsorted(ends, position, right=True)])
