"""Counting and permuting rows by destination, with no host reads and no atomics.

Permuting is a counting sort in two launches: each block of rows is counted by bucket, and then places its rows after
those of the blocks before it. Each slice of the rows is sorted on its own, in the same launches.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Buckets, Permutation, RoutingMetadata
from .launching import launch, power_of_two

#: The scatter index of a received row that has no expert at all. The sums on the way back pass such rows by.
PADDING = tl.constexpr(-2)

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


@functools.cache
def _constants(width: int, count: int, top_k: int) -> dict[str, int]:
    tile_width = power_of_two(count, 4)
    tile_height = min(max(1024 // tile_width, 1), 256)
    return {"WIDTH": width, "COUNT": count, "TOP_K": top_k, "ROWS": tile_height, "BUCKETS": tile_width}


def _count_blocks(
    ids: Tensor, received_ids: Tensor | None, buckets: Buckets, slice_rows: int, slices: int
) -> tuple[Tensor, tuple[int, ...], tuple[int, int], dict[str, int]]:
    """Counts each block's rows and ids by bucket. Also returns the sizes, strides and constants for `place_kernel`."""
    local_rows, top_k = ids.shape
    rows, received_stride = local_rows, 0
    if received_ids is not None:
        rows, received_stride = rows + received_ids.shape[0], received_ids.stride(0)
    constants = _constants(buckets.width, buckets.count, top_k)
    last_row = max(slice_rows - 1, 0)
    block_rows = constants["ROWS"] * (last_row // (constants["ROWS"] * _MOST_BLOCKS) + 1)
    blocks = last_row // block_rows + 1
    sizes = local_rows, rows, slice_rows, blocks, block_rows, buckets.first, buckets.skip
    strides = ids.stride(0), received_stride
    counts = ids.new_empty(slices, blocks, 2, buckets.count)
    launch(count_kernel, slices * blocks, ids, received_ids, counts, *sizes, STRIDES=strides, **constants)
    return counts, sizes, strides, constants


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    counts = _count_blocks(ids, None, buckets, slice_rows, slices)[0]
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
    rows = ids.shape[0] if received is None else ids.shape[0] + received.ids.shape[0]
    return _permute(ids, gates, received, buckets, rows, 1, size, spacing)


def permute_slices(
    ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    joined = _permute(ids[: slice_rows * slices], None, None, buckets, slice_rows, slices, size, spacing)
    if slices == 1:
        return [joined]
    indices, offsets = joined.gather_index.view(slices, size), joined.offsets.view(slices, buckets.count)
    return [
        Permutation(indices[n], joined.scatter_index[n * slice_rows : (n + 1) * slice_rows], offsets[n], None)
        for n in range(slices)
    ]


def _permute(
    ids: Tensor,
    gates: Tensor | None,
    received: RoutingMetadata | None,
    buckets: Buckets,
    slice_rows: int,
    slices: int,
    size: int,
    spacing: int,
) -> Permutation:
    """Returns the permutations of all slices, one after another."""
    received_ids = received_gates = permuted_gates = None
    gate_stride = received_gate_stride = 0
    if received is not None:
        received_ids = received.ids
    if gates is not None:
        permuted_gates, gate_stride = gates.new_empty(slices * size), gates.stride(0)
        if received is not None:
            received_gates, received_gate_stride = received.gates, received.gates.stride(0)
    counts, sizes, id_strides, constants = _count_blocks(ids, received_ids, buckets, slice_rows, slices)
    order = Permutation(
        gather_index=ids.new_empty(slices * size),
        scatter_index=ids.new_empty(sizes[1], ids.shape[1]),
        offsets=ids.new_empty(slices * buckets.count),
        gates=permuted_gates,
    )
    launch(
        place_kernel,
        slices * counts.shape[1],
        *(ids, received_ids, gates, received_gates, counts, *order, size, spacing, *sizes),
        STRIDES=(*id_strides, gate_stride, received_gate_stride),
        **constants,
    )
    return order
