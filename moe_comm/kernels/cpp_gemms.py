"""The C++ kernels that multiply by experts' matrices and factors, and that decode packed stacks."""

import sys

import torch
from torch import Tensor

import moe_comm._native as native

from . import torch_kernels
from .cpp_arguments import AVX512, ROW_FORMATS, Matrix, cpu, matrix, supported
from .packing import FORMATS, Packing

#: Up to this many rows, reading a matrix takes longer than the product, so that a BLAS cannot be faster.
_FEW_ROWS = 16
#: Up to this many rows, writing out a decoded matrix costs more than a BLAS then saves.
_FEW_ROWS_PACKED = 96
#: An expert's rows must stay in the L2 cache while its matrix streams past them. This is 640 KiB.
_FLOATS_IN_CACHE = 160 * 1024
_ANY_ROWS = sys.maxsize

_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.float8_e4m3fn)

#: The fields of the C++ `Stack`: its data, the height and the width of an expert's matrix, and any packing.
_Stack = tuple[Matrix, int, int, tuple[int, ...] | None]


def gemm_few_rows(left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> int:
    _, depth, width = weights.shape
    transposes = weights.stride() == (depth * width, 1, depth)
    rows, columns = (width, depth) if transposes else (depth, width)
    few_rows = _FEW_ROWS if max(counts) <= _FEW_ROWS else _few_rows(left.dtype, columns, counts, is_packed=False)
    is_dense = left.stride(1) == out.stride(1) == 1 and (transposes or weights.is_contiguous())
    if min(counts) > few_rows or not is_dense or not supported(left, weights, out):
        return -1
    operands = cpu(), matrix(left, depth), _stack(weights, rows, columns, first), (counts, few_rows), matrix(out, width)
    if transposes:
        native.contract(*operands)
    else:
        native.expand(*operands, False)
    return few_rows


def gemm_few_rows_packed(
    left: Tensor, packed: Tensor, packing: Packing, transposes: bool, counts: list[int], out: Tensor
) -> int:
    few_rows = _few_rows(left.dtype, packing.columns, counts, is_packed=True)
    if min(counts) > few_rows or not supported(left, out) or packing.scale_dtype not in _SCALE_TYPES:
        return -1
    stack, groups = _packed_stack(packed, packing), (counts, few_rows)
    if transposes:
        native.contract(cpu(), matrix(left, packing.columns), stack, groups, matrix(out, packing.rows))
    else:
        native.expand(cpu(), matrix(left, packing.rows), stack, groups, matrix(out, packing.columns), False)
    return few_rows


def _few_rows(dtype: torch.dtype, columns: int, counts: list[int], is_packed: bool) -> int:
    """Returns the most rows for which the C++ kernels beat a BLAS, on matrices whose rows have `columns` values."""
    threads, instruction_set = cpu()
    if threads > 1 and len(counts) - counts.count(0) < 2 * threads:
        return _FEW_ROWS  # A thread takes a whole expert, whereas a BLAS can share one among all threads.
    at_least = _FEW_ROWS_PACKED if is_packed else _FEW_ROWS
    if instruction_set != AVX512 or dtype != torch.float32:
        return at_least  # A BLAS may have matrix instructions here.
    # The shorter the rows are, the more of the time goes into adding up the lanes of each result.
    return max(at_least, min(columns // 4, _FLOATS_IN_CACHE // columns))


def weight_gradient_few_rows(
    left: Tensor, right: Tensor, first: int, counts: list[int], out: Tensor, scale: float, adds: bool
) -> int:
    is_dense = left.stride(1) == right.stride(1) == 1 and out.is_contiguous()
    if min(counts) > _FEW_ROWS or not is_dense or not supported(left, right, out):
        return -1
    _, height, width = out.shape
    operands = matrix(left, height), matrix(right, width)
    native.weight_gradient(cpu(), *operands, (counts, _FEW_ROWS), _stack(out, height, width, first), scale, adds)
    return _FEW_ROWS


def contract(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    if not supported(left, factor, out):
        return torch_kernels.contract(left, factor, counts, out)
    _, rank, width = factor.shape
    native.contract(cpu(), matrix(left, width), _factor(factor), (counts, _ANY_ROWS), matrix(out, rank))


def add_expanded(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    if not supported(left, factor, out):
        return torch_kernels.add_expanded(left, factor, counts, out)
    _, rank, width = factor.shape
    native.expand(cpu(), matrix(left, rank), _factor(factor), (counts, _ANY_ROWS), matrix(out, width), True)


def factor_gradient(left: Tensor, right: Tensor, counts: list[int], out: Tensor, scale: float, adds: bool) -> None:
    if not supported(left, right, out):
        return torch_kernels.factor_gradient(left, right, counts, out, scale, adds)
    _, rank, width = out.shape
    operands = matrix(left, rank), matrix(right, width)
    native.weight_gradient(cpu(), *operands, (counts, _ANY_ROWS), _factor(out), scale, adds)


def decode(packed: Tensor, packing: Packing, out: Tensor) -> None:
    if out.shape != (len(packed), packing.rows, packing.columns):
        raise ValueError(f"expected {len(packed)} matrices of {packing.rows} x {packing.columns}, got {out.shape}")
    if packing.scale_dtype not in _SCALE_TYPES:
        return torch_kernels.decode(packed, packing, out)
    if out.is_contiguous() and supported(out):
        data, _, _, fields = _packed_stack(packed, packing)
        values, *_ = _stack(out, packing.rows, packing.columns)
        return native.decode(cpu(), data, fields, values)
    in_fp32 = out.new_empty(1, packing.rows, packing.columns, dtype=torch.float32)
    for expert in range(len(packed)):
        decode(packed[expert : expert + 1], packing, in_fp32)
        out[expert] = in_fp32[0]


def _stack(stack: Tensor, height: int, width: int, first: int = 0) -> _Stack:
    """Describes a dense stack from expert `first` on, with `height` rows of `width` for each."""
    experts, dtype = stack.shape[0], stack.dtype
    if not stack.is_cpu or dtype is torch.uint8 or not 0 <= first <= experts:
        raise ValueError(f"expected a CPU stack of floats with an expert {first}, got {experts} on {stack.device}")
    stride = width * dtype.itemsize
    data = stack.data_ptr() + first * height * stride, (experts - first) * height, stride, ROW_FORMATS[dtype]
    return data, height, width, None


def _factor(factor: Tensor) -> _Stack:
    if not factor.is_contiguous():
        raise ValueError(f"expected a contiguous factor, got the strides {factor.stride()} for {tuple(factor.shape)}")
    return _stack(factor, factor.shape[1], factor.shape[2])


def _packed_stack(packed: Tensor, packing: Packing) -> _Stack:
    experts, size = packed.shape
    if not packed.is_cpu or packed.dtype != torch.uint8 or size != packing.nbytes or packed.stride(1) != 1:
        raise ValueError(
            f"expected a CPU stack with {packing.nbytes} dense bytes for each expert, "
            f"got shape {tuple(packed.shape)} of {packed.dtype} on {packed.device}"
        )
    types = FORMATS.index(packing.format), _SCALE_TYPES.index(packing.scale_dtype)
    starts = packing.scales_start, packing.global_scales_start
    fields = *types, packing.rows, packing.columns, *packing.block, packing.parts, *starts, packing.divides
    data = packed.data_ptr(), experts, packed.stride(0), ROW_FORMATS[torch.uint8]
    return data, packing.rows, packing.columns, fields
