"""Counting and permuting rows by destination, with no host reads and no atomics.

Permuting is a counting sort in two launches: each block of rows is counted by bucket, and then places its rows after
those of the blocks before it. Each slice of the rows is sorted on its own, in the same launches.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Buckets, Permutation, RoutingMetadata
from .launching import cdiv, launch, power_of_two, row_stride

#: The scatter index of a received row that has no expert at all. The sums on the way back pass such rows by.
PADDING = tl.constexpr(-2)

#: This rank's ids and the received ids, and for a permutation then their gates. All but the first may be None.
Sources = tuple[Any, ...]

_MOST_BLOCKS = 128  # The blocks of a slice are limited, since each of them reads the counts of all.
_SIZES = ["local_rows", "rows", "slice_rows", "blocks", "block_rows", "first", "skip"]


@triton.jit
def load_metadata(
    local: tl.tensor,
    received: tl.tensor,
    local_rows: tl.tensor,
    row: tl.tensor,
    choice: tl.tensor,
    real: tl.tensor,
    OTHER: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Loads ids or gates, from a rank's own routing or from the tails of the rows that it received."""
    at = local + row.to(tl.int64) * LOCAL_STRIDE
    if received is not None:
        at = tl.where(row < local_rows, at, received + (row - local_rows).to(tl.int64) * RECEIVED_STRIDE)
    return tl.load(at + choice, real, other=OTHER)


@triton.jit
def _bucket_of(expert: tl.tensor, first: int, skip: int, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Returns the bucket of each expert, or -1 for one that is in none or in the skipped one."""
    bucket = (expert - first) // WIDTH
    return tl.where((expert >= first) & (bucket < COUNT) & (bucket != skip), bucket, -1)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["ids", "received_ids"])
def count_kernel(
    ids: tl.tensor,
    received_ids: tl.tensor,
    counts: tl.tensor,  # [slices, blocks, 2, buckets]
    local_rows: int,
    rows: int,
    slice_rows: int,
    blocks: int,
    block_rows: int,
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    part = tl.program_id(0) // blocks  # the number of the slice
    block = tl.program_id(0) % blocks
    bucket = tl.arange(0, BUCKETS)
    end = tl.minimum(part * slice_rows + tl.minimum((block + 1) * block_rows, slice_rows), rows)
    rows_in = tl.zeros((BUCKETS,), tl.int32)
    ids_in = tl.zeros((BUCKETS,), tl.int32)
    for start in range(part * slice_rows + block * block_rows, end, ROWS):
        row = start + tl.arange(0, ROWS)
        hits = tl.zeros((ROWS, BUCKETS), tl.int32)
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, local_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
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
    local_rows: int,
    rows: int,
    slice_rows: int,
    blocks: int,
    block_rows: int,
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    part = tl.program_id(0) // blocks  # the number of the slice
    block = tl.program_id(0) % blocks
    bucket = tl.arange(0, BUCKETS)

    # Each bucket starts after the rows of the buckets before it, and this block after those of the blocks before it.
    totals = tl.zeros((BUCKETS,), tl.int32)
    before = tl.zeros((BUCKETS,), tl.int32)
    for start in range(0, blocks, ROWS):
        other = (start + tl.arange(0, ROWS))[:, None]
        cells = counts + (part * blocks + other).to(tl.int64) * (2 * COUNT) + bucket[None, :]
        found = tl.load(cells, (other < blocks) & (bucket < COUNT)[None, :], other=0)
        totals += tl.sum(found, 0)
        before += tl.sum(tl.where(other < block, found, 0), 0)
    spaced = spacing * tl.where((skip >= 0) & (bucket > skip), bucket - 1, bucket)
    starts = tl.where(spacing > 0, spaced, tl.cumsum(totals, 0) - totals)
    if block == 0:  # This test is not part of the mask, where Triton 3.9's interpreter rejects a scalar.
        tl.store(offsets + part * COUNT + bucket, starts + totals, bucket < COUNT)
    base = part.to(tl.int64) * size

    # The blocks share the padding out: what follows the last row or, if buckets are spaced, each one's last row.
    for start in range(tl.where(spacing > 0, 0, tl.sum(totals)) + block * ROWS, size, blocks * ROWS):
        position = start + tl.arange(0, ROWS)
        within = position[:, None] - starts[None, :]
        is_padding = (tl.sum(((within >= 0) & (within < totals[None, :])).to(tl.int32), 1) == 0) & (position < size)
        tl.store(index + base + position, -1, is_padding)
        if gates is not None:
            tl.store(permuted_gates + base + position, 0, is_padding)

    # Each row takes the next free position in every bucket that it has an id in.
    free = starts + before
    end = tl.minimum(part * slice_rows + tl.minimum((block + 1) * block_rows, slice_rows), rows)
    for start in range(part * slice_rows + block * block_rows, end, ROWS):
        row = start + tl.arange(0, ROWS)
        unplaced = tl.zeros((ROWS, BUCKETS), tl.int32)
        nowhere = tl.where(row >= local_rows, PADDING, -1)  # the scatter index of an id that gets no position
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, local_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
            unplaced |= (_bucket_of(expert, first, skip, WIDTH, COUNT)[:, None] == bucket[None, :]).to(tl.int32)
            nowhere = tl.where(expert >= 0, -1, nowhere)
        position_after = free[None, :] + tl.cumsum(unplaced, 0)
        free += tl.sum(unplaced, 0)
        for choice in range(TOP_K):
            expert = load_metadata(ids, received_ids, local_rows, row, choice, row < end, -1, STRIDES[0], STRIDES[1])
            takes = tl.where(_bucket_of(expert, first, skip, WIDTH, COUNT)[:, None] == bucket[None, :], unplaced, 0)
            unplaced -= takes  # A row's later ids in the same bucket get no position.
            position = tl.sum(takes * position_after, 1) - 1
            is_placed = (position >= 0) & (position < size)
            tl.store(
                scatter_index + row.to(tl.int64) * TOP_K + choice, tl.where(is_placed, position, nowhere), row < end
            )
            tl.store(index + base + position, row - part * slice_rows, is_placed)
            if gates is not None:
                gate = load_metadata(
                    gates, received_gates, local_rows, row, choice, is_placed, 0, STRIDES[2], STRIDES[3]
                )
                tl.store(permuted_gates + base + position, gate, is_placed)


def _count_blocks(
    sources: Sources, buckets: Buckets, slice_rows: int, slices: int
) -> tuple[Tensor, tuple[int, ...], dict[str, object]]:
    """Counts each block's rows and ids by bucket. Also returns the sizes and constants for `place_kernel`."""
    ids, received_ids = sources[:2]
    rows = len(ids) if received_ids is None else len(ids) + len(received_ids)
    tile_width = power_of_two(buckets.count, 4)
    tile_height = min(max(1024 // tile_width, 1), 256)
    block_rows = tile_height * max(cdiv(slice_rows, tile_height * _MOST_BLOCKS), 1)
    blocks = max(cdiv(slice_rows, block_rows), 1)
    sizes = len(ids), rows, slice_rows, blocks, block_rows, buckets.first, buckets.skip
    shape = {
        "WIDTH": buckets.width,
        "COUNT": buckets.count,
        "TOP_K": ids.shape[1],
        "ROWS": tile_height,
        "BUCKETS": tile_width,
    }
    strides = tuple(map(row_stride, sources))
    counts = ids.new_empty(slices, blocks, 2, buckets.count)
    launch(count_kernel, slices * blocks, ids, received_ids, counts, *sizes, STRIDES=strides[:2], **shape)
    return counts, sizes, {"STRIDES": strides, **shape}


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    counts, _, _ = _count_blocks((ids, None), buckets, slice_rows, slices)
    if counts.shape[1] == 1:  # A slice of one block needs no launch to add its blocks up.
        return counts[:, 0]
    return counts.sum(1, dtype=counts.dtype)


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    received_ids, received_gates = received or (None, None)
    rows = len(ids) if received_ids is None else len(ids) + len(received_ids)
    sources = ids, received_ids, gates, None if gates is None else received_gates
    return _permute(sources, buckets, rows, 1, size, spacing)[0]


def permute_slices(
    ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    return _permute((ids[: slice_rows * slices], None, None, None), buckets, slice_rows, slices, size, spacing)


def _permute(
    sources: Sources, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    ids, _, gates, _ = sources
    counts, sizes, constants = _count_blocks(sources, buckets, slice_rows, slices)
    rows = sizes[1]
    index = ids.new_empty(slices, size)
    scatter_index = ids.new_empty(rows, ids.shape[1])
    offsets = ids.new_empty(slices, buckets.count)
    permuted_gates = None if gates is None else gates.new_empty(slices, size)
    results = index, scatter_index, offsets, permuted_gates
    launch(place_kernel, slices * counts.shape[1], *sources, counts, *results, size, spacing, *sizes, **constants)
    return [
        Permutation(
            index[number],
            scatter_index[number * slice_rows :][:slice_rows],
            offsets[number],
            None if permuted_gates is None else permuted_gates[number],
        )
        for number in range(slices)
    ]
