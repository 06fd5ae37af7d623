"""The experts' weight gradients, over several chunks at once. `kernels/projections.py` has the contract."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import fp8
from ..expert_input import ExpertInput
from ..gpu import gpu_of, grid_size
from ..tiles import Problem, tile_for
from .launching import cdiv, launch, power_of_two, row_stride
from .operands import load_rows
from .products import add_product, compile_options, quarters_of, tile_of

#: A launch is always given this many chunks, so that their real number compiles nothing.
_CHUNKS = 4


@triton.jit
def _pick(four: tl.tuple, number: tl.tensor) -> tl.tensor:
    return tl.where(number < 2, tl.where(number == 0, four[0], four[1]), tl.where(number == 2, four[2], four[3]))


@triton.jit(
    do_not_specialize=[
        "local_rows0",
        "local_rows1",
        "local_rows2",
        "local_rows3",
        "groups",
        "chunks",
        "adds",
        "is_last",
    ]
)
def weight_gradient_kernel(
    total: tl.tensor,  # fp32: read if `adds`, and written unless `is_last`
    out: tl.tensor,
    local_parts: tl.tuple,
    receiveds: tl.tuple,
    indices: tl.tuple,
    offsets: tl.tuple,
    others: tl.tuple,
    local_rows0: int,  # These are no tuple, because Triton always specialises on a tuple's integers.
    local_rows1: int,
    local_rows2: int,
    local_rows3: int,
    groups: int,
    chunks: int,
    adds: int,
    is_last: int,
    scale: float,
    ROWS_FIRST: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program sums one tile over all of its group's rows, in order, so the result is repeatable."""
    dtype: tl.constexpr = out.dtype.element_ty
    down: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    for number in range(tl.program_id(0), groups * down * across, tl.num_programs(0)):
        group = number // (down * across)
        m_tile, n_tile = tile_of(number % (down * across), down, across)
        top, left = m_tile * BLOCK_M, n_tile * BLOCK_N
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for chunk in range(chunks):
            local, index, other = _pick(local_parts, chunk), _pick(indices, chunk), _pick(others, chunk)
            received = None if receiveds is None else _pick(receiveds, chunk)
            local_rows, ends = _pick((local_rows0, local_rows1, local_rows2, local_rows3), chunk), _pick(offsets, chunk)
            start, end = tl.load(ends + group - 1, group > 0, other=0), tl.load(ends + group)
            # Each step loads the next one's indices, or its rows would have to wait for them.
            source = tl.load(index + start + tl.arange(0, BLOCK_K), start + tl.arange(0, BLOCK_K) < end, other=-1)
            for first in range(start, end, BLOCK_K):
                row = first + tl.arange(0, BLOCK_K)
                in_order = tl.where(row < end, row, -1)
                if ROWS_FIRST:
                    a = load_rows(
                        local, received, local_rows, source, top, BLOCK_M, M, LOCAL_STRIDE, RECEIVED_STRIDE, dtype
                    )
                    b = load_rows(other, None, 0, in_order, left, BLOCK_N, N, OTHER_STRIDE, 0, dtype)
                else:
                    a = load_rows(other, None, 0, in_order, top, BLOCK_M, M, OTHER_STRIDE, 0, dtype)
                    b = load_rows(
                        local, received, local_rows, source, left, BLOCK_N, N, LOCAL_STRIDE, RECEIVED_STRIDE, dtype
                    )
                product = add_product(product, tl.trans(a), b, PRECISION)
                source = tl.load(index + row + BLOCK_K, row + BLOCK_K < end, other=-1)

        m, matrix = (top + tl.arange(0, BLOCK_M))[:, None], group.to(tl.int64) * M * N
        quarters = quarters_of(product)
        for quarter in tl.static_range(4):
            n = (left + quarter * (BLOCK_N // 4) + tl.arange(0, BLOCK_N // 4))[None, :]
            part, inside = quarters[quarter] * scale, (m < M) & (n < N)
            if adds:
                part += tl.load(total + matrix + (m * N + n), inside, other=0.0)
            if is_last:
                tl.store(out + matrix + (m * N + n), part, inside)
            else:
                tl.store(total + matrix + (m * N + n), part, inside)


def weight_gradient(
    chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float, total: Tensor | None, *, rows_first: bool, is_last: bool
) -> Tensor:
    if len(chunks) > _CHUNKS:
        total = weight_gradient(chunks[:-_CHUNKS], scale, total, rows_first=rows_first, is_last=False)
        chunks = chunks[-_CHUNKS:]
    unused = [chunks[0]] * (_CHUNKS - len(chunks))
    inputs, others = zip(*chunks, *unused, strict=True)
    first, other = chunks[0]
    groups, device, adds = len(first.offsets), other.device, total is not None
    m, n = first.local.shape[1], other.shape[1]
    if not rows_first:
        m, n = n, m
    if total is None:
        total = other.new_empty((0,) if is_last else (groups, m, n), dtype=torch.float32)
    out = total if adds and other.dtype == total.dtype else other.new_empty((groups, m, n) if is_last else (0,))

    received = (first.local if first.received is None else first.received).dtype
    tile = tile_for(Problem("weight gradient", other.dtype, received, (m, n)), gpu_of(device), "large")
    most = fp8.BLOCK if received == torch.uint8 else 256
    block_m, block_n = power_of_two(m, 16, min(tile.m, most)), power_of_two(n, 16, min(tile.n, most))
    launch(
        weight_gradient_kernel,
        grid_size(device, groups * cdiv(m, block_m) * cdiv(n, block_n), tile.blocks_per_sm),
        total,
        out,
        tuple(rows.local for rows in inputs),
        None if first.received is None else tuple(rows.received for rows in inputs),
        tuple(rows.gather_index for rows in inputs),
        tuple(rows.offsets for rows in inputs),
        others,
        *[len(rows.local) for rows in inputs],
        groups,
        len(chunks),
        int(adds),
        int(is_last),
        float(scale),
        ROWS_FIRST=rows_first,
        M=m,
        N=n,
        LOCAL_STRIDE=row_stride(first.local),
        RECEIVED_STRIDE=row_stride(first.received),
        OTHER_STRIDE=row_stride(other),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=tile.k,
        **compile_options(other.dtype, tile),
    )
    return out if is_last else total
