"""Grouped GEMMs with the offsets on the device, for where `grouped_mm` has no kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import torch_kernels
from .launching import INTERPRETED, cdiv, launch, power_of_two, row_stride


@triton.jit
def _add_product(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr, WIDEN: tl.constexpr
) -> tl.tensor:
    if WIDEN:  # The interpreter has no arithmetic in bf16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _tile_of(program: tl.tensor, tiles_down: int, tiles_across: int) -> tuple[tl.tensor, tl.tensor]:
    """Walks the output in bands of eight tiles, so that programs that run together share operands in L2."""
    top = program // (8 * tiles_across) * 8
    height = tl.minimum(tiles_down - top, 8)
    within = program % (8 * tiles_across)
    return top + within % height, within // height


@triton.jit(do_not_specialize=["row_tiles"])
def grouped_gemm_kernel(
    left: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    row_tiles: int,
    GROUPS: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """The grid covers the most tiles that any permutation could need, and each program finds its own group."""
    row_tile, column_tile = _tile_of(tl.program_id(0), row_tiles, (N + BLOCK_N - 1) // BLOCK_N)
    groups = tl.arange(0, GROUPS_BLOCK)
    group_ends = tl.load(offsets + groups, groups < GROUPS, other=0)
    group_starts = tl.load(offsets + groups - 1, (groups > 0) & (groups < GROUPS), other=0)
    tiles = (group_ends - group_starts + BLOCK_M - 1) // BLOCK_M
    is_before = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(is_before.to(tl.int32))
    if group >= GROUPS:
        return
    start = (
        tl.load(offsets + group - 1, group > 0, other=0) + (row_tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_M
    )
    row = (start.to(tl.int64) + tl.arange(0, BLOCK_M))[:, None]
    real = row < tl.load(offsets + group)
    column = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :].to(tl.int64)
    inner = tl.arange(0, BLOCK_K)
    a = left + row * LEFT_STRIDE + inner[None, :]
    b = weights + group.to(tl.int64) * GROUP_STRIDE + inner[:, None] * K_STRIDE + column * N_STRIDE
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        remains = inner < K - done
        a_tile = tl.load(a, real & remains[None, :], other=0.0)
        b_tile = tl.load(b, remains[:, None] & (column < N), other=0.0)
        total = _add_product(total, a_tile, b_tile, PRECISION, WIDEN)
        a += BLOCK_K
        b += BLOCK_K * K_STRIDE
    tl.store(out + row * N + column, total, real & (column < N))


@triton.jit
def weight_gradient_kernel(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scale: float,
    ADD: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program sums one tile over all of its group's rows, in order, so the result is repeatable."""
    down: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    group = tl.program_id(0) // (down * across)
    m_tile, n_tile = _tile_of(tl.program_id(0) % (down * across), down, across)
    m = (m_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = (n_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    start, end = tl.load(offsets + group - 1, group > 0, other=0), tl.load(offsets + group)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        row = tl.arange(0, BLOCK_K).to(tl.int64) + first
        a_tile = tl.load(left + row[None, :] * LEFT_STRIDE + m, (row < end)[None, :] & (m < M), other=0.0)
        b_tile = tl.load(right + row[:, None] * RIGHT_STRIDE + n, (row < end)[:, None] & (n < N), other=0.0)
        total = _add_product(total, a_tile, b_tile, PRECISION, WIDEN)
    cells, inside = out + (group.to(tl.int64) * M + m) * N + n, (m < M) & (n < N)
    total *= scale
    if ADD:
        total += tl.load(cells, inside, other=0.0).to(tl.float32)
    tl.store(cells, total, inside)


def _tiling(dtype: torch.dtype, m: int | None, n: int, k: int | None) -> dict:
    """Sizes that vary with the batch are None. Three stages of these tiles fit any GPU since Ampere."""
    is_fp32 = dtype == torch.float32
    side, depth = (64, 32) if is_fp32 else (128, 64)
    block_m, block_n = power_of_two(m or side, 16, side), power_of_two(n, 16, side)
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": power_of_two(k or depth, 16, depth),
        # Triton's default is TF32 whatever torch has been told.
        "PRECISION": "ieee" if is_fp32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32",
        "WIDEN": INTERPRETED,
        "num_warps": 8 if block_m * block_n >= 128 * 128 else 4,
        "num_stages": 3,
    }


def grouped_gemm(left: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    if left.dtype == torch.float64:
        return torch_kernels.grouped_gemm(left, weights, offsets)
    groups, k, n = weights.shape
    out, tiling = left.new_empty(len(left), n), _tiling(left.dtype, None, n, k)
    row_tiles = len(left) // tiling["BLOCK_M"] + min(groups, len(left))  # A group may end in a partial tile.
    launch(
        grouped_gemm_kernel,
        row_tiles * cdiv(n, tiling["BLOCK_N"]),
        *(left, weights, offsets, out, row_tiles),
        GROUPS=groups,
        GROUPS_BLOCK=power_of_two(groups, 2, 1 << 20),
        K=k,
        N=n,
        LEFT_STRIDE=row_stride(left),
        GROUP_STRIDE=weights.stride(0),
        K_STRIDE=weights.stride(1),
        N_STRIDE=weights.stride(2),
        **tiling,
    )
    return out


def weight_gradient(left: Tensor, right: Tensor, offsets: Tensor, scale: float, total: Tensor | None) -> Tensor:
    if left.dtype == torch.float64:
        return torch_kernels.weight_gradient(left, right, offsets, scale, total)
    m, n = left.shape[1], right.shape[1]
    out, tiling = left.new_empty(len(offsets), m, n) if total is None else total, _tiling(left.dtype, m, n, None)
    launch(
        weight_gradient_kernel,
        len(offsets) * cdiv(m, tiling["BLOCK_M"]) * cdiv(n, tiling["BLOCK_N"]),
        *(left, right, offsets, out, float(scale)),
        ADD=total is not None,
        M=m,
        N=n,
        LEFT_STRIDE=row_stride(left),
        RIGHT_STRIDE=row_stride(right),
        **tiling,
    )
    return out
