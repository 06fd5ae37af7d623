"""Counting and permuting rows by destination, with no host reads and no atomics.

Permuting is a counting sort in two launches: each block of rows is counted by bucket, and then places its rows after
those of the blocks before it. Each slice of the rows is sorted on its own, in the same launches.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Buckets, Permutation, RoutingMetadata
from .launching import cdiv, launch, power_of_two, row_stride

#: The scatter index of a received row that has no expert at all. The sums on the way back pass such rows by.
PADDING = tl.constexpr(-2)

_MOST_BLOCKS = 128  # in a slice, since each reads the counts of all
_SIZES = ["own_rows", "rows", "step", "blocks", "span", "first", "skip"]


@triton.jit
def load_metadata(
    own: tl.tensor,
    received: tl.tensor,
    own_rows: tl.tensor,
    row: tl.tensor,
    choice: tl.tensor,
    real: tl.tensor,
    OTHER: tl.constexpr,
    OWN_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Ids or gates, from a rank's own routing or from the tails of the rows that it received."""
    at = own + row.to(tl.int64) * OWN_STRIDE
    if received is not None:
        at = tl.where(row < own_rows, at, received + (row - own_rows).to(tl.int64) * RECEIVED_STRIDE)
    return tl.load(at + choice, real, other=OTHER)


@triton.jit
def _bucket_of(expert: tl.tensor, first: int, skip: int, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    bucket = (expert - first) // WIDTH
    return tl.where((expert >= first) & (bucket < COUNT) & (bucket != skip), bucket, -1)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["ids", "received_ids"])
def count_kernel(
    ids: tl.tensor,
    received_ids: tl.tensor,
    counts: tl.tensor,  # [slices, blocks, 2, buckets]
    own_rows: int,
    rows: int,
    step: int,  # rows in a slice
    blocks: int,
    span: int,  # rows in a block
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    part, block, bucket = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.arange(0, BUCKETS)
    end = tl.minimum(part * step + tl.minimum((block + 1) * span, step), rows)
    rows_in, ids_in = tl.zeros((BUCKETS,), tl.int32), tl.zeros((BUCKETS,), tl.int32)
    for start in range(part * step + block * span, end, ROWS):
        row, hits = start + tl.arange(0, ROWS), tl.zeros((ROWS, BUCKETS), tl.int32)
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, own_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
            hits += (_bucket_of(expert, first, skip, WIDTH, COUNT)[:, None] == bucket[None, :]).to(tl.int32)
        rows_in += tl.sum(tl.minimum(hits, 1), 0)
        ids_in += tl.sum(hits, 0)
    cell = counts + tl.program_id(0).to(tl.int64) * (2 * COUNT) + bucket
    tl.store(cell, rows_in, bucket < COUNT)
    tl.store(cell + COUNT, ids_in, bucket < COUNT)


@triton.jit(
    do_not_specialize=[*_SIZES, "size", "spacing"],
    do_not_specialize_on_alignment=["ids", "received_ids", "gates", "received_gates"],
)
def place_kernel(
    ids: tl.tensor,
    received_ids: tl.tensor,
    gates: tl.tensor,
    received_gates: tl.tensor,
    counts: tl.tensor,
    index: tl.tensor,  # [slices, size]
    scatter_index: tl.tensor,  # [rows, k]
    offsets: tl.tensor,  # [slices, buckets]
    permuted_gates: tl.tensor,  # [slices, size]
    size: int,
    spacing: int,
    own_rows: int,
    rows: int,
    step: int,
    blocks: int,
    span: int,
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    part, block, bucket = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.arange(0, BUCKETS)
    totals, before = tl.zeros((BUCKETS,), tl.int32), tl.zeros((BUCKETS,), tl.int32)
    for start in range(0, blocks, ROWS):
        other = (start + tl.arange(0, ROWS))[:, None]
        cells = counts + (part * blocks + other).to(tl.int64) * (2 * COUNT) + bucket[None, :]
        found = tl.load(cells, (other < blocks) & (bucket < COUNT)[None, :], other=0)
        totals += tl.sum(found, 0)
        before += tl.sum(tl.where(other < block, found, 0), 0)
    spaced = spacing * tl.where((skip >= 0) & (bucket > skip), bucket - 1, bucket)
    starts = tl.where(spacing > 0, spaced, tl.cumsum(totals, 0) - totals)
    tl.store(offsets + part * COUNT + bucket, starts + totals, (bucket < COUNT) & (block == 0))
    base = part.to(tl.int64) * size

    # The blocks share the padding out: what follows the last row or, if buckets are spaced, each one's last row.
    for start in range(tl.where(spacing > 0, 0, tl.sum(totals)) + block * ROWS, size, blocks * ROWS):
        position = start + tl.arange(0, ROWS)
        within = position[:, None] - starts[None, :]
        is_padding = (tl.sum(((within >= 0) & (within < totals[None, :])).to(tl.int32), 1) == 0) & (position < size)
        tl.store(index + base + position, -1, is_padding)
        if gates is not None:
            tl.store(permuted_gates + base + position, 0, is_padding)

    free = starts + before
    end = tl.minimum(part * step + tl.minimum((block + 1) * span, step), rows)
    for start in range(part * step + block * span, end, ROWS):
        row = start + tl.arange(0, ROWS)
        unplaced, highest = tl.zeros((ROWS, BUCKETS), tl.int32), tl.full((ROWS,), -1, tl.int32)
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, own_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
            unplaced |= (_bucket_of(expert, first, skip, WIDTH, COUNT)[:, None] == bucket[None, :]).to(tl.int32)
            highest = tl.maximum(highest, expert)
        position_after = free[None, :] + tl.cumsum(unplaced, 0)
        free += tl.sum(unplaced, 0)
        nowhere = tl.where((highest < 0) & (row >= own_rows), PADDING, -1)
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, own_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
            takes = tl.where(_bucket_of(expert, first, skip, WIDTH, COUNT)[:, None] == bucket[None, :], unplaced, 0)
            unplaced -= takes  # A row's later ids in the same bucket get no position.
            position = tl.sum(takes * position_after, 1) - 1
            is_placed = (position >= 0) & (position < size)
            tl.store(
                scatter_index + row.to(tl.int64) * TOP_K + choice, tl.where(is_placed, position, nowhere), row < end
            )
            tl.store(index + base + position, row - part * step, is_placed)
            if gates is not None:
                gate = load_metadata(gates, received_gates, own_rows, row, choice, is_placed, 0, STRIDES[2], STRIDES[3])
                tl.store(permuted_gates + base + position, gate, is_placed)


def _count_blocks(sources: tuple, buckets: Buckets, step: int, slices: int) -> tuple[Tensor, tuple, dict]:
    """`sources` are the own and the received ids, and then the gates. Returns what `place_kernel` needs."""
    (ids, received, *_), width = sources, power_of_two(buckets.count, 4)
    height = min(max(1024 // width, 1), 256)
    span = height * max(cdiv(step, height * _MOST_BLOCKS), 1)
    blocks, rows = max(cdiv(step, span), 1), len(ids) + (0 if received is None else len(received))
    sizes = len(ids), rows, step, blocks, span, buckets.first, buckets.skip
    shape = {"WIDTH": buckets.width, "COUNT": buckets.count, "TOP_K": ids.shape[1], "ROWS": height, "BUCKETS": width}
    counts, strides = ids.new_empty(slices, blocks, 2, buckets.count), tuple(map(row_stride, sources))
    launch(count_kernel, slices * blocks, ids, received, counts, *sizes, STRIDES=strides[:2], **shape)
    return counts, sizes, {"STRIDES": strides, **shape}


def count(ids: Tensor, buckets: Buckets, step: int, slices: int) -> Tensor:
    counts = _count_blocks((ids, None), buckets, step, slices)[0]
    return counts[:, 0] if counts.shape[1] == 1 else counts.sum(1, dtype=counts.dtype)


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    more_ids, more_gates = received or (None, None)
    sources = ids, more_ids, gates, None if gates is None else more_gates
    return _permute(sources, buckets, len(ids) + (0 if more_ids is None else len(more_ids)), 1, size, spacing)[0]


def permute_slices(ids: Tensor, buckets: Buckets, step: int, slices: int, size: int, spacing: int) -> list[Permutation]:
    return _permute((ids[: step * slices], None, None, None), buckets, step, slices, size, spacing)


def _permute(sources: tuple, buckets: Buckets, step: int, slices: int, size: int, spacing: int) -> list[Permutation]:
    (ids, _, gates, _), (counts, sizes, constants) = sources, _count_blocks(sources, buckets, step, slices)
    index, scatter_index = ids.new_empty(slices, size), ids.new_empty(sizes[1], ids.shape[1])
    offsets, gates = ids.new_empty(slices, buckets.count), None if gates is None else gates.new_empty(slices, size)
    results = index, scatter_index, offsets, gates
    launch(place_kernel, slices * counts.shape[1], *sources, counts, *results, size, spacing, *sizes, **constants)
    return [
        Permutation(index[n], scatter_index[n * step :][:step], offsets[n], None if gates is None else gates[n])
        for n in range(slices)
    ]
