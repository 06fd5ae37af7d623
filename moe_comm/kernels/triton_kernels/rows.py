"""Kernels that move rows: gathers onto the wire and off it, and the sums on the way back."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import fp8, torch_kernels
from ..interface import GateSum, MetadataGather
from .launching import cdiv, groups_block, launch, power_of_two, row_strides
from .operands import encode, load_rows, scale_of
from .planning import PADDING, load_metadata

_TILE = 4096  # elements per program


@triton.jit(
    do_not_specialize=["rows", "local_rows"],
    do_not_specialize_on_alignment=["index", "ids", "gates", "received_ids", "received_gates", "out_ids", "out_gates"],
)
def gather_kernel(
    local: tl.tensor,
    received: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    received_ids: tl.tensor,
    received_gates: tl.tensor,
    out_ids: tl.tensor,
    out_gates: tl.tensor,
    rows: int,
    local_rows: int,
    CLEARS_PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    METADATA_STRIDES: tl.constexpr,  # the row strides of the six tensors from `ids` to `out_gates`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    start = tl.program_id(0) % tiles * COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = tl.load(index + row, row < rows, other=-1)
    is_written = row < rows if CLEARS_PADDING else source >= 0
    values = load_rows(
        local, received, local_rows, source, start, COLUMNS, WIDTH, LOCAL_STRIDE, RECEIVED_STRIDE, tl.float32
    )
    if out.dtype.element_ty == tl.uint8:
        values, scale = encode(values)
        tl.store(scale_of(out + row * OUT_STRIDE, start, WIDTH), scale, is_written)
    column = (start + tl.arange(0, COLUMNS))[None, :]
    tl.store(out + row[:, None] * OUT_STRIDE + column, values, is_written[:, None] & (column < WIDTH))

    if ids is not None:  # noqa: SIM102 (The first test is made when compiling, and the second when running.)
        if start == 0:
            for first in range(0, TOP_K, 8):
                choice = first + tl.arange(0, 8)[None, :]
                at = source[:, None]
                inside = (row < rows)[:, None] & (choice < TOP_K)
                real = inside & (at >= 0)
                found = load_metadata(
                    ids, received_ids, local_rows, at, choice, real, -1, METADATA_STRIDES[0], METADATA_STRIDES[2]
                )
                tl.store(out_ids + row[:, None] * METADATA_STRIDES[4] + choice, found, inside)
                gate = load_metadata(
                    gates, received_gates, local_rows, at, choice, real, 0, METADATA_STRIDES[1], METADATA_STRIDES[3]
                )
                tl.store(out_gates + row[:, None] * METADATA_STRIDES[5] + choice, gate, inside)


@triton.jit(
    do_not_specialize=["rows"],
    do_not_specialize_on_alignment=["scatter_index", "gates", "gates_addend", "gates_out"],
)
def gather_sum_kernel(
    scatter_index: tl.tensor,
    source: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    gates_addend: tl.tensor,
    gates_out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDES: tl.constexpr,  # the row strides of the six tensors from `source` to `gates_out`
    GATES_BY_CHOICE: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = tl.load(scatter_index + row * TOP_K, row < rows, other=PADDING) != PADDING
    if source is not None:
        column = (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        inside = real[:, None] & (column < WIDTH)
        _sum(scatter_index, source, addend, out, row, column, real, inside, TOP_K, STRIDES[0], STRIDES[1], STRIDES[2])
    if gates is not None:  # noqa: SIM102
        if tl.program_id(0) % tiles == 0:
            choice = tl.arange(0, CHOICES)[None, :]
            chosen = real[:, None] & (choice < TOP_K)
            if GATES_BY_CHOICE:
                position = tl.load(scatter_index + row[:, None] * TOP_K + choice, chosen, other=-1)
                gate = tl.load(gates + position, position >= 0, other=0.0)
                if gates_addend is not None:
                    gate += tl.load(gates_addend + row[:, None] * STRIDES[4] + choice, chosen, other=0.0)
                tl.store(gates_out + row[:, None] * STRIDES[5] + choice, gate, chosen)
            else:
                _sum(
                    scatter_index, gates, gates_addend, gates_out, row, choice, real, chosen,
                    TOP_K, STRIDES[3], STRIDES[4], STRIDES[5],
                )  # fmt: skip


@triton.jit
def _sum(
    scatter_index: tl.tensor,
    source: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    inside: tl.tensor,
    TOP_K: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    total = tl.zeros(inside.shape, tl.float32)
    if addend is not None:
        total = tl.load(addend + row[:, None] * ADDEND_STRIDE + column, inside, other=0.0).to(tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=8):  # Unrolling keeps several loads in flight.
        position = tl.load(scatter_index + row * TOP_K + choice, real, other=-1).to(tl.int64)[:, None]
        total += tl.load(source + position * SOURCE_STRIDE + column, inside & (position >= 0), other=0.0).to(tl.float32)
    tl.store(out + row[:, None] * OUT_STRIDE + column, total, inside)


@triton.jit(
    do_not_specialize=["local_rows", "groups", "chunks", "chunk"], do_not_specialize_on_alignment=["index", "offsets"]
)
def merge_kernel(
    local: tl.tensor,
    received: tl.tensor,
    index: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    local_rows: int,
    groups: int,
    chunks: int,
    chunk: int,
    scale: float,
    SEARCHES: tl.constexpr,
    WIDTH: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    start = tl.program_id(0) % tiles * COLUMNS
    row = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    ends = offsets + chunk * groups
    real = row < tl.load(ends + groups - 1)
    # A binary search of the offsets finds each row's group.
    group = tl.zeros((ROWS,), tl.int32)
    for search in tl.static_range(SEARCHES):
        further = group + (1 << (SEARCHES - 1 - search))
        group = tl.where(tl.load(ends + further - 1, further < groups, other=0x7FFFFFFF) <= row, further, group)
    # A row follows the earlier chunks' rows up to its group's end, and the later chunks' up to its group's start.
    position = row.to(tl.int64)
    for other in range(chunks):
        last = tl.where(other > chunk, group - 1, group)
        last = tl.where(other == chunk, -1, last)  # Triton 3.9's interpreter rejects a scalar as part of a mask.
        position += tl.load(offsets + other * groups + last, last >= 0, other=0)
    source = tl.where(real, row, -1) if index is None else tl.load(index + row, real, other=-1)
    values = load_rows(
        local, received, local_rows, source, start, COLUMNS, WIDTH, LOCAL_STRIDE, RECEIVED_STRIDE, tl.float32
    )
    column = (start + tl.arange(0, COLUMNS))[None, :]
    tl.store(out + position[:, None] * WIDTH + column, values * scale, real[:, None] & (column < WIDTH))


@functools.cache
def _tile(width: int, has_fp8: bool) -> tuple[int, int, int]:
    """Returns the rows and the columns that a program gathers, and the number of programs across `width`."""
    columns = fp8.BLOCK if has_fp8 else power_of_two(width, 16, 512)  # An FP8 tile must lie within one scale block.
    return _TILE // columns, columns, cdiv(width, columns)


@functools.cache
def _sum_tile(width: int, top_k: int) -> tuple[int, int, int, int]:
    """Returns the same for a program that sums, and then the number of choices that it has room for."""
    columns, choices = power_of_two(width, 4, 512), power_of_two(top_k, 1)
    # A program takes only half a tile, since each of its threads keeps several loads in flight.
    return _TILE // 2 // max(columns, choices), columns, cdiv(width, columns), choices


def _tiling(local: Tensor, received: Tensor | None, out: Tensor, rows: int) -> tuple[int, dict]:
    """Returns the number of programs and the compile-time arguments for gathering `rows` rows into `out`."""
    width = local.shape[1]
    has_fp8 = out.dtype == torch.uint8 or (received is not None and received.dtype == torch.uint8)
    tile_rows, columns, across = _tile(width, has_fp8)
    constants = {
        "WIDTH": width,
        "ROWS": tile_rows,
        "COLUMNS": columns,
        "LOCAL_STRIDE": local.stride(0),
        "RECEIVED_STRIDE": 0 if received is None else received.stride(0),
    }
    return cdiv(rows, tile_rows) * across, constants


def gather(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor) -> None:
    if local.dtype == torch.float64:
        return torch_kernels.gather(local, received, index, out)
    _gather(local, received, index, out, None, clears_padding=True)


def pack(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    if local.dtype == torch.float64:
        return torch_kernels.pack(local, received, index, out, metadata)
    _gather(local, received, index, out, metadata, clears_padding=False)


def _gather(
    local: Tensor,
    received: Tensor | None,
    index: Tensor,
    out: Tensor,
    metadata: MetadataGather | None,
    clears_padding: bool,
) -> None:
    ids_and_gates: tuple[Tensor | None, ...] = (None,) * 6
    top_k = 0
    if metadata is not None:
        received_metadata = metadata.received or (None, None)
        ids_and_gates = (*metadata.local, *received_metadata, *metadata.out)
        top_k = metadata.local.ids.shape[1]
    rows = index.shape[0]
    programs, constants = _tiling(local, received, out, rows)
    launch(
        gather_kernel,
        programs,
        *(local, received, index, out, *ids_and_gates, rows, local.shape[0]),
        CLEARS_PADDING=clears_padding,
        OUT_STRIDE=out.stride(0),
        TOP_K=top_k,
        METADATA_STRIDES=row_strides(ids_and_gates),
        **constants,
    )


def gather_sum(
    source: Tensor | None,
    scatter_index: Tensor,
    addend: Tensor | None,
    out: Tensor | None,
    gates: GateSum | None = None,
) -> None:
    gate_tensors = (None, None, None) if gates is None else gates
    tensors = source, addend, out, *gate_tensors
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch_kernels.gather_sum(source, scatter_index, addend, out, gates)
    rows, top_k = scatter_index.shape
    width = 1 if out is None else out.shape[1]
    tile_rows, columns, across, choices = _sum_tile(width, top_k)
    launch(
        gather_sum_kernel,
        cdiv(rows, tile_rows) * across,
        *(scatter_index, *tensors, rows),
        WIDTH=width,
        TOP_K=top_k,
        STRIDES=row_strides(tensors),
        GATES_BY_CHOICE=gates is not None and gates.source.dim() == 1,
        CHOICES=choices,
        ROWS=tile_rows,
        COLUMNS=columns,
    )


def merge(
    local: Tensor, received: Tensor | None, index: Tensor | None, offsets: Tensor, chunk: int, scale: float, out: Tensor
) -> None:
    if local.dtype == torch.float64:
        return torch_kernels.merge(local, received, index, offsets, chunk, scale, out)
    chunks, groups = offsets.shape
    programs, constants = _tiling(local, received, out, (local if index is None else index).shape[0])
    arguments = local, received, index, offsets, out, local.shape[0], groups, chunks, chunk, float(scale)
    launch(merge_kernel, programs, *arguments, SEARCHES=(groups_block(groups) - 1).bit_length(), **constants)
