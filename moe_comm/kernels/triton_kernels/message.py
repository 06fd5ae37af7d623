"""The message of counts that each rank sends to every other, in one launch and with no atomics.

Each program reads the ids by itself, and writes a few of the message's numbers. The first writes the header, the next
ones a load each, and the rest the counts of one slice for one rank. `Kernels.count_message` has the contract.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import interface
from ..interface import Destinations
from .launching import launch, power_of_two

_NODE_ROWS = tl.constexpr(interface.NODE_ROWS)
_EXPERT_ROWS = tl.constexpr(interface.EXPERT_ROWS)
_OWN_EXPERT_ROWS = tl.constexpr(interface.OWN_EXPERT_ROWS)
_RANK_ROWS = tl.constexpr(interface.RANK_ROWS)
_TILE = tl.constexpr(2048)  # the ids that a program reads at once


@triton.jit
def _store_in_rows(first: tl.tensor, value: tl.tensor, width: int, ROWS: tl.constexpr) -> None:
    """Stores one number in the same column of `ROWS` rows, the first of which `first` points into."""
    for start in range(0, ROWS, 128):
        row = start + tl.arange(0, 128)
        tl.store(first + row.to(tl.int64) * width, value, row < ROWS)


@triton.jit
def _id_range(ids: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    lowest, highest = tl.zeros((_TILE,), tl.int32), tl.zeros((_TILE,), tl.int32)
    for start in range(0, size, _TILE):
        at = start + tl.arange(0, _TILE)
        expert = tl.load(ids + at, at < size, other=0)
        lowest, highest = tl.minimum(lowest, expert), tl.maximum(highest, expert)
    return tl.min(lowest), tl.max(highest)


@triton.jit
def _ids_within(ids: tl.tensor, size: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    found = tl.zeros((_TILE,), tl.int32)
    for start in range(0, size, _TILE):
        at = start + tl.arange(0, _TILE)
        expert = tl.load(ids + at, at < size, other=-1)
        found += ((expert >= first) & (expert < first + WIDTH)).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _count_for_rank(
    ids: tl.tensor,
    cells: tl.tensor,  # where the slice's columns begin in the message's first row
    rank: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    width: int,
    PER_NODE: tl.constexpr,
    SLOTS: tl.constexpr,
    OWN_SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    height: tl.constexpr = max(_TILE // CHOICES, 1)
    choice = tl.arange(0, CHOICES)[None, :]
    leader = rank - rank % PER_NODE  # the first rank of the node
    node_rows, rank_rows = tl.zeros((height,), tl.int32), tl.zeros((height,), tl.int32)
    expert_rows, own_rows = tl.zeros((height,), tl.int32), tl.zeros((height,), tl.int32)
    for start in range(begin, end, height):
        row = (start + tl.arange(0, height))[:, None]
        expert = tl.load(ids + row.to(tl.int64) * TOP_K + choice, (row < end) & (choice < TOP_K), other=-1)
        is_on_node = (expert >= leader * SLOTS) & (expert < (leader + PER_NODE) * SLOTS)
        is_on_rank = (expert >= rank * SLOTS) & (expert < (rank + 1) * SLOTS)
        node_rows += tl.max(is_on_node.to(tl.int32), 1)
        rank_rows += tl.max(is_on_rank.to(tl.int32), 1)
        expert_rows += tl.sum(is_on_rank.to(tl.int32), 1)
        own_rows += tl.sum((is_on_rank & (expert < rank * SLOTS + OWN_SLOTS)).to(tl.int32), 1)
    of_rank = cells + rank.to(tl.int64) * width
    tl.store(of_rank + _NODE_ROWS, tl.sum(node_rows))
    tl.store(of_rank + _EXPERT_ROWS, tl.sum(expert_rows))
    tl.store(of_rank + _OWN_EXPERT_ROWS, tl.sum(own_rows))
    of_node = cells + leader.to(tl.int64) * width
    _store_in_rows(of_node + _RANK_ROWS + rank - leader, tl.sum(rank_rows), width, PER_NODE)


@triton.jit(
    do_not_specialize=["rows", "slice_rows", "width"], do_not_specialize_on_alignment=["ids", "given_ids", "out"]
)
def message_kernel(
    ids: tl.tensor,
    given_ids: tl.tensor,
    out: tl.tensor,  # [ranks, width]
    header: tl.tuple,  # as `count_message` has encoded it
    rows: int,
    slice_rows: int,
    width: int,
    RANKS: tl.constexpr,
    PER_NODE: tl.constexpr,
    SLOTS: tl.constexpr,
    OWN_SLOTS: tl.constexpr,
    LOADS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    fields: tl.constexpr = len(header)
    if program == 0:
        for field in tl.static_range(fields):
            _store_in_rows(out + field, (header[field] // 16).to(tl.int32), width, RANKS)
        lowest, highest = _id_range(given_ids, rows * TOP_K)
        _store_in_rows(out + fields, lowest, width, RANKS)
        _store_in_rows(out + fields + 1, highest, width, RANKS)
    elif program <= LOADS:
        slots: tl.constexpr = RANKS * SLOTS // max(LOADS, 1)
        load = _ids_within(ids, rows * TOP_K, (program - 1) * slots, slots)
        _store_in_rows(out + fields + 1 + program, load, width, RANKS)
    else:
        part, rank = (program - 1 - LOADS) // RANKS, (program - 1 - LOADS) % RANKS
        cells = out + fields + 2 + LOADS + part * (_RANK_ROWS + PER_NODE)
        begin, end = part * slice_rows, tl.minimum((part + 1) * slice_rows, rows)
        _count_for_rank(ids, cells, rank, begin, end, width, PER_NODE, SLOTS, OWN_SLOTS, TOP_K, CHOICES)


def count_message(
    header: Sequence[int], ids: Tensor, given_ids: Tensor, to: Destinations, slice_rows: int, slices: int, out: Tensor
) -> None:
    rows, top_k = ids.shape
    # Triton specialises on each integer in a tuple. These are all 64-bit multiples of 16, whatever the header holds.
    # The kernel divides them by 16, and keeps the low 32 bits.
    encoded = tuple([value * 16 + 2**36 for value in header])
    launch(
        message_kernel,
        1 + to.loads + slices * to.ranks,
        *(ids, given_ids, out, encoded, rows, slice_rows, out.shape[1]),
        RANKS=to.ranks,
        PER_NODE=to.per_node,
        SLOTS=to.slots,
        OWN_SLOTS=to.own_slots,
        LOADS=to.loads,
        TOP_K=top_k,
        CHOICES=power_of_two(top_k, 1),
    )
