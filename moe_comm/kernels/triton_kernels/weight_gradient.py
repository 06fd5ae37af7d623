"""The experts' weight gradients, over several chunks at once. `kernels/projections.py` has the contract."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..expert_input import ExpertInput
from ..gpu import Gpu, gpu_of, most_programs
from ..tiles import Problem, tile_for
from ..tuning import Tuning, stored_tuning
from .launching import cdiv, launch, power_of_two
from .operands import load_rows, received_rows
from .products import HALF_PRECISION, add_product, compile_options, fp32_precision, quarters_of, tile_of

#: A launch is always given this many chunks, so that their real number compiles nothing.
_CHUNKS = 4
_CLEARERS = 32  # programs for each idle expert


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
    total: tl.tensor,  # fp32: read if `adds`, and written unless `is_last`. It is None for a sum in one launch.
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
    TRANSPOSES: tl.constexpr,  # whether the product is stored as `[N, M]`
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
        if total is None:
            n = (left + tl.arange(0, BLOCK_N))[None, :]
            tl.store(
                out + matrix + (n * M + m if TRANSPOSES else m * N + n), (product * scale).to(dtype), (m < M) & (n < N)
            )
        else:
            quarters = quarters_of(product)
            for quarter in tl.static_range(4):
                n = (left + quarter * (BLOCK_N // 4) + tl.arange(0, BLOCK_N // 4))[None, :]
                cell, inside = matrix + (n * M + m if TRANSPOSES else m * N + n), (m < M) & (n < N)
                part = quarters[quarter] * scale
                if adds:
                    part += tl.load(total + cell, inside, other=0.0)
                if is_last:
                    tl.store(out + cell, part, inside)
                else:
                    tl.store(total + cell, part, inside)


class _Setup(NamedTuple):
    """All about a weight gradient that stays the same from call to call."""

    tiles: int  # for each expert
    most_programs: int
    constants: dict[str, object]
    compiled: set[torch.device]


@functools.lru_cache(maxsize=1024)
def _setup(
    dtype: torch.dtype,
    m: int,
    n: int,
    rows_first: bool,
    of_factor: bool,
    strides: tuple[int, int, int],
    precision: str,
    gpu: Gpu,
    tuning: Tuning,
) -> _Setup:
    tile = tile_for(Problem("factor gradient" if of_factor else "weight gradient", dtype, (m, n)), gpu, "large", tuning)
    block_m, block_n = power_of_two(m, 16, tile.m), power_of_two(n, 16, tile.n)
    constants = {
        "ROWS_FIRST": rows_first,
        "TRANSPOSES": of_factor,
        "M": m,
        "N": n,
        **dict(zip(("LOCAL_STRIDE", "RECEIVED_STRIDE", "OTHER_STRIDE"), strides, strict=True)),
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": tile.k,
        **compile_options(precision, tile),
    }
    tiles = cdiv(m, block_m) * cdiv(n, block_n)
    return _Setup(tiles, most_programs(gpu, tile.blocks_per_sm), constants, compiled=set())


def weight_gradient(
    chunks: Sequence[tuple[ExpertInput, Tensor]],
    scale: float,
    total: Tensor | None,
    *,
    rows_first: bool,
    is_last: bool,
    of_factor: bool = False,
) -> Tensor:
    if len(chunks) > _CHUNKS:
        total = weight_gradient(
            chunks[:-_CHUNKS], scale, total, rows_first=rows_first, is_last=False, of_factor=of_factor
        )
        chunks = chunks[-_CHUNKS:]
    operands = []
    for rows, other in chunks:
        operands.append((rows.local, received_rows(rows), rows.gather_index, rows.offsets, other, rows.local.shape[0]))
    local, received, _, offsets, other, _ = operands[0]
    operands += operands[:1] * (_CHUNKS - len(chunks))
    local_parts, receiveds, indices, all_offsets, others, local_rows = zip(*operands, strict=True)

    dtype, device, groups = other.dtype, other.device, offsets.shape[0]
    m, n = (local.shape[1], other.shape[1]) if rows_first else (other.shape[1], local.shape[1])
    strides = local.stride(0), 0 if received is None else received.stride(0), other.stride(0)
    precision = fp32_precision() if dtype == torch.float32 else HALF_PRECISION
    setup = _setup(dtype, m, n, rows_first, of_factor, strides, precision, gpu_of(device), stored_tuning())

    shape = (groups, n, m) if of_factor else (groups, m, n)
    adds = total is not None
    if total is None and not is_last:
        total = other.new_empty(shape, dtype=torch.float32)
    if total is not None and total.dtype == dtype:
        out = total
    else:
        out = other.new_empty(shape if is_last else (0,))
    arguments = (
        *(out, local_parts, None if received is None else receiveds, indices, all_offsets, others, *local_rows),
        *(groups, len(chunks), int(adds), int(is_last), float(scale)),
    )
    if device not in setup.compiled:
        # The number of tokens decides whether a sum takes one launch, so the first call compiles both forms.
        other_form = other.new_empty(0, dtype=torch.float32) if total is None else None
        launch(weight_gradient_kernel, 0, other_form, *arguments, **setup.constants)
        setup.compiled.add(device)
    launch(weight_gradient_kernel, min(groups * setup.tiles, setup.most_programs), total, *arguments, **setup.constants)
    return out if is_last or total is None else total


def factor_gradient(
    chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float, total: Tensor | None, *, is_last: bool
) -> Tensor:
    """From sm90 on, tensor cores want tiles of 64 rows. So this multiplies the wide side first, and transposes."""
    return weight_gradient(chunks, scale, total, rows_first=True, is_last=is_last, of_factor=True)


@triton.jit(do_not_specialize_on_alignment=["offsets"])
def clear_idle_kernel(gradients: tl.tensor, offsets: tl.tensor, SIZE: tl.constexpr, PROGRAMS: tl.constexpr) -> None:
    block: tl.constexpr = 4096
    group = tl.program_id(0) // PROGRAMS
    if tl.load(offsets + group) == tl.load(offsets + group - 1, group > 0, other=0):
        for number in range(tl.program_id(0) % PROGRAMS, (SIZE + block - 1) // block, PROGRAMS):
            cell = tl.cast(number, tl.int64) * block + tl.arange(0, block)
            tl.store(gradients + group.to(tl.int64) * SIZE + cell, 0.0, cell < SIZE)


def clear_idle_experts(gradients: Tensor, offsets: Tensor) -> None:
    """Does what `torch_gemms.clear_idle_experts` does, and leaves the other experts' memory untouched."""
    groups, m, n = gradients.shape
    assert gradients.is_contiguous() or gradients.mT.is_contiguous()
    launch(clear_idle_kernel, groups * _CLEARERS, gradients, offsets, SIZE=m * n, PROGRAMS=_CLEARERS)
