"""Gather and gather-sum. FP8 is encoded and decoded in the gather, by integer arithmetic that an A100 has too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import fp8, torch_kernels
from .launching import cdiv, launch, power_of_two, row_stride

_TILE = 4096  # elements per program


@triton.jit
def _decode(byte: tl.tensor) -> tl.tensor:
    code = byte.to(tl.int32) & 0x7F
    normal = ((code << 20) + (120 << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.where(code < 8, code.to(tl.float32) * (1.0 / 512), normal)
    return (magnitude.to(tl.int32, bitcast=True) | (byte.to(tl.int32) >> 7 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _encode(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of a tile that is one scale block wide, and each row's scale."""
    # As integers, infinity and NaN compare above every finite magnitude.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    exponent = tl.maximum((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23, 9) - 8
    scaled = (values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.int32, bitcast=True)
    bits = scaled & 0x7FFFFFFF
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth 2^-9, so this addition rounds to FP8's subnormal steps.
    subnormal = (bits.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True)
    code = (tl.where(bits < (121 << 23), subnormal, normal) & 0x7F) | ((scaled >> 24) & 0x80)
    scale = tl.where(largest >= 0x7F800000, 0x7FC00000, exponent << 23)
    return code.to(tl.uint8), scale.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "local_rows", "remote_rows"], do_not_specialize_on_alignment=["index"])
def gather_kernel(
    local: tl.tensor,
    remote: tl.tensor,
    remote_scales: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    rows: int,
    local_rows: int,
    remote_rows: int,
    WIDTH: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    REMOTE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) % tiles
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = tl.load(index + row, row < rows, other=-1).to(tl.int64)

    is_local = (source >= 0) & (source < local_rows)
    values = tl.load(local + source[:, None] * LOCAL_STRIDE + column, is_local[:, None] & (column < WIDTH), other=0.0)
    values = values.to(tl.float32)
    if remote is not None:
        source -= local_rows
        is_remote = (source >= 0) & (source < remote_rows)
        pointers = remote + source[:, None] * REMOTE_STRIDE + column
        arrived = tl.load(pointers, is_remote[:, None] & (column < WIDTH), other=0.0)
        if remote_scales is not None:
            scale = tl.load(remote_scales + source * (REMOTE_STRIDE // 4) + tile, is_remote, other=0.0)
            arrived = _decode(arrived) * scale[:, None]
        values = tl.where(is_remote[:, None], arrived.to(tl.float32), values)

    if out_scales is not None:
        values, scale = _encode(values)
        tl.store(out_scales + row * (OUT_STRIDE // 4) + tile, scale, row < rows)
    tl.store(out + row[:, None] * OUT_STRIDE + column, values, (row < rows)[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["rows", "source_rows"], do_not_specialize_on_alignment=["scatter_index"])
def gather_sum_kernel(
    source: tl.tensor,
    scatter_index: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    rows: int,
    source_rows: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows)[:, None] & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if addend is not None:
        total = tl.load(addend + row[:, None] * ADDEND_STRIDE + column, inside, other=0.0).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        position = tl.load(scatter_index + row * TOP_K + choice, row < rows, other=-1).to(tl.int64)[:, None]
        exists = (position >= 0) & (position < source_rows) & (column < WIDTH)
        total += tl.load(source + position * SOURCE_STRIDE + column, exists, other=0.0).to(tl.float32)
    tl.store(out + row[:, None] * OUT_STRIDE + column, total, inside)


def _with_scales(matrix: Tensor | None, width: int) -> tuple[Tensor | None, Tensor | None]:
    return fp8.split(matrix, width) if matrix is not None and matrix.dtype == torch.uint8 else (matrix, None)


def gather(local: Tensor, remote: Tensor | None, rows: Tensor, out: Tensor) -> None:
    if local.dtype == torch.float64:
        return torch_kernels.gather(local, remote, rows, out)
    width = local.shape[1]
    (remote, remote_scales), (codes, out_scales) = _with_scales(remote, width), _with_scales(out, width)
    columns = power_of_two(width, 16, 512) if remote_scales is None and out_scales is None else fp8.BLOCK
    launch(
        gather_kernel,
        cdiv(len(rows), _TILE // columns) * cdiv(width, columns),
        *(local, remote, remote_scales, rows, codes, out_scales),
        *(len(rows), len(local), 0 if remote is None else len(remote)),
        WIDTH=width,
        LOCAL_STRIDE=row_stride(local),
        REMOTE_STRIDE=row_stride(remote),
        OUT_STRIDE=row_stride(out),
        ROWS=_TILE // columns,
        COLUMNS=columns,
    )


def gather_sum(source: Tensor, scatter_index: Tensor, addend: Tensor | None, out: Tensor) -> None:
    if torch.float64 in (source.dtype, out.dtype):
        return torch_kernels.gather_sum(source, scatter_index, addend, out)
    rows, width = out.shape
    columns = power_of_two(width, 4, 512)
    block = _TILE // 2 // columns  # Half a tile, since each thread keeps a load in flight for every choice.
    launch(
        gather_sum_kernel,
        cdiv(rows, block) * cdiv(width, columns),
        *(source, scatter_index, addend, out, rows, len(source)),
        WIDTH=width,
        TOP_K=scatter_index.shape[1],
        SOURCE_STRIDE=row_stride(source),
        ADDEND_STRIDE=row_stride(addend),
        OUT_STRIDE=row_stride(out),
        ROWS=block,
        COLUMNS=columns,
    )
