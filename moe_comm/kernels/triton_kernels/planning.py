"""Counting and permutation rows by destination, with no host reads.

Permuting is a counting sort: count each block of rows by bucket, take a running sum, and let each block place
its rows from its own offsets. The only atomics add integers, so the order is fixed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Buckets, Permutation
from .launching import cdiv, launch, power_of_two, row_stride


@triton.jit
def _bucket_of(
    pointers: tl.tensor, real: tl.tensor, first: int, skip: int, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    offset = tl.load(pointers, real, other=-1) - first
    bucket = offset // WIDTH
    return tl.where((offset >= 0) & (bucket < COUNT) & (bucket != skip), bucket, -1)


@triton.jit(do_not_specialize=["rows", "step", "slices", "first", "skip"], do_not_specialize_on_alignment=["ids"])
def count_kernel(
    ids: tl.tensor,
    counts: tl.tensor,  # [2, buckets, slices]
    rows: int,
    step: int,
    slices: int,
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    IDS_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (COUNT + BUCKETS - 1) // BUCKETS
    bucket = tl.program_id(0) % tiles * BUCKETS + tl.arange(0, BUCKETS)
    block = tl.program_id(0) // tiles
    part = tl.cast(block % slices, tl.int64)
    within = block // slices * ROWS + tl.arange(0, ROWS)
    row = part * step + within
    real = (within < step) & (row < rows)
    hits = tl.zeros((ROWS, BUCKETS), tl.int32)
    for column in range(TOP_K):
        chosen = _bucket_of(ids + row * IDS_STRIDE + column, real, first, skip, WIDTH, COUNT)
        hits += (chosen[:, None] == bucket[None, :]).to(tl.int32)
    cell = counts + bucket.to(tl.int64) * slices + part
    tl.atomic_add(cell, tl.sum(tl.minimum(hits, 1), 0), bucket < COUNT, sem="relaxed")
    tl.atomic_add(cell + COUNT * tl.cast(slices, tl.int64), tl.sum(hits, 0), bucket < COUNT, sem="relaxed")


@triton.jit(
    do_not_specialize=["rows", "blocks", "size", "spacing", "first", "skip"],
    do_not_specialize_on_alignment=["ids", "gates"],
)
def place_kernel(
    ids: tl.tensor,
    gates: tl.tensor,
    totals: tl.tensor,  # [buckets, blocks]: the rows up to and including that block of that bucket
    index: tl.tensor,
    scatter_index: tl.tensor,
    offsets: tl.tensor,
    permuted_gates: tl.tensor,
    rows: int,
    blocks: int,
    size: int,
    spacing: int,
    first: int,
    skip: int,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    IDS_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (COUNT + BUCKETS - 1) // BUCKETS
    tile, block = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    bucket = tile * BUCKETS + tl.arange(0, BUCKETS)
    exists = bucket < COUNT
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < rows

    before = totals + bucket.to(tl.int64) * blocks - 1
    packed_start = tl.load(before, exists & (bucket > 0), other=0)
    spaced_start = spacing * (bucket - ((skip >= 0) & (bucket > skip)).to(tl.int32))
    shift = tl.where(spacing > 0, spaced_start - packed_start, 0)
    tl.store(offsets + bucket, tl.load(before + blocks, exists) + shift, exists & (block == 0))
    start = tl.load(before + block, exists & (bucket + block > 0), other=0) + shift

    unplaced = tl.zeros((ROWS, BUCKETS), tl.int32)
    for column in range(TOP_K):
        chosen = _bucket_of(ids + row * IDS_STRIDE + column, real, first, skip, WIDTH, COUNT)
        unplaced |= (chosen[:, None] == bucket[None, :]).to(tl.int32)
    position_after = start[None, :] + tl.cumsum(unplaced, 0)

    for column in range(TOP_K):
        chosen = _bucket_of(ids + row * IDS_STRIDE + column, real, first, skip, WIDTH, COUNT)
        takes = unplaced * (chosen[:, None] == bucket[None, :]).to(tl.int32)
        unplaced -= takes  # A row's later ids in the same bucket get no position.
        position = tl.sum(takes * position_after, 1) - 1
        position = tl.where(position < size, position, -1)
        tl.store(scatter_index + row * TOP_K + column, position, real & (tl.maximum(chosen, 0) // BUCKETS == tile))
        tl.store(index + position, row.to(tl.int32), position >= 0)
        if gates is not None:
            gate = tl.load(gates + row * GATES_STRIDE + column, position >= 0)
            tl.store(permuted_gates + position, gate, position >= 0)


def _constants(ids: Tensor, buckets: Buckets) -> dict[str, int]:
    tile = power_of_two(buckets.count, 4, 32)
    shape = {"WIDTH": buckets.width, "COUNT": buckets.count, "TOP_K": ids.shape[1]}
    return {**shape, "IDS_STRIDE": row_stride(ids), "ROWS": min(4096 // tile, 256), "BUCKETS": tile}


def count(ids: Tensor, buckets: Buckets, step: int, slices: int) -> Tensor:
    constants = _constants(ids, buckets)
    counts = ids.new_zeros(2, buckets.count, slices)
    programs = slices * cdiv(step, constants["ROWS"]) * cdiv(buckets.count, constants["BUCKETS"])
    launch(count_kernel, programs, ids, counts, len(ids), step, slices, buckets.first, buckets.skip, **constants)
    return counts.permute(2, 0, 1)


def permute(ids: Tensor, buckets: Buckets, size: int, spacing: int = 0, gates: Tensor | None = None) -> Permutation:
    constants = _constants(ids, buckets)
    blocks = max(cdiv(len(ids), constants["ROWS"]), 1)
    totals = count(ids, buckets, constants["ROWS"], blocks)[:, 0].T.flatten().cumsum(0, dtype=torch.int32)
    result = Permutation(
        gather_index=ids.new_full((size,), -1),
        scatter_index=ids.new_empty(ids.shape),
        offsets=ids.new_empty(buckets.count),
        gates=None if gates is None else gates.new_zeros(size),
    )
    launch(
        place_kernel,
        blocks * cdiv(buckets.count, constants["BUCKETS"]),
        *(ids, gates, totals, *result),
        *(len(ids), blocks, size, spacing, buckets.first, buckets.skip),
        GATES_STRIDE=row_stride(gates),
        **constants,
    )
    return result
