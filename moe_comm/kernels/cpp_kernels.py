"""The C++ kernels of `csrc/`. This module checks shapes and types, and the C++ code checks indices.

The C++ code knows fp32, bf16 and FP8. Calls in fp16 or fp64 go to the torch kernels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import moe_comm._native as native

from . import fp8, torch_kernels
from .interface import Activation, Buckets, Destinations, GateSum, MetadataGather, Permutation, RoutingMetadata
from .packing import FORMATS, Packing

NAME = "cpp"

merge = torch_kernels.merge  # On a CPU, only a user's own GEMMs need chunks merged.

# The instruction set follows torch's choice, which ATEN_CPU_CAPABILITY can lower.
INSTRUCTION_SET = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.float8_e4m3fn)
_ABSENT = (0, 0, 0, 0)


def _cpu() -> tuple[int, int]:
    """Returns the fields of the C++ `Cpu`."""
    return torch.get_num_threads(), INSTRUCTION_SET


def _supported(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110 (A generator would cost a Python call for each tensor.)
        if tensor is not None and tensor.dtype not in _FORMATS:
            return False
    return True


def _matrix(tensor: Tensor | None, width: int, rows: int | None = None) -> tuple[int, int, int, int]:
    """Checks that `tensor` has dense rows of `width` channels, and returns the fields of the C++ `Matrix`."""
    if tensor is None:
        return _ABSENT
    height, columns = tensor.shape
    stride, column_stride = tensor.stride()
    dtype = tensor.dtype
    needed = fp8.row_bytes(width) if dtype is torch.uint8 else width
    scattered = column_stride != 1 and columns > 1 and height > 0
    if not tensor.is_cpu or columns != needed or scattered or rows not in (None, height):
        raise ValueError(
            f"expected a CPU matrix of {height if rows is None else rows} dense rows of {needed}, "
            f"got shape {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr(), height, stride * dtype.itemsize, _FORMATS.get(dtype, 0)


def _address(tensor: Tensor, dtype: torch.dtype, rows: int) -> int:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and tensor.shape[0] == rows):
        raise ValueError(
            f"expected {rows} contiguous rows of {dtype} on the CPU, "
            f"got shape {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()


def _ids(ids: Tensor, top_k: int | None = None) -> tuple[int, int, int, int]:
    if ids.dtype != torch.int32:
        raise ValueError(f"expected int32 ids, got {ids.dtype}")
    return _matrix(ids, top_k or ids.shape[1])


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    counts = ids.new_empty(slices, 2, buckets.count)
    native.count(_ids(ids), ids.shape[1], buckets, slice_rows, slices, counts.data_ptr())
    return counts


def count_message(
    header: Sequence[int], ids: Tensor, given_ids: Tensor, to: Destinations, slice_rows: int, slices: int, out: Tensor
) -> None:
    if given_ids.shape != ids.shape:
        raise ValueError(f"expected given ids of shape {tuple(ids.shape)}, got {tuple(given_ids.shape)}")
    given, message = _address(given_ids, torch.int32, ids.shape[0]), _address(out, torch.int32, to.ranks)
    native.count_message(header, _ids(ids), given, ids.shape[1], to, slice_rows, slices, message, out.shape[1])


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    if gates is not None and gates.dtype != torch.float32:
        return torch_kernels.permute(ids, buckets, size, spacing, gates, received)
    rows, top_k = ids.shape
    id_parts = [_ids(ids)]
    gate_parts = [] if gates is None else [_matrix(gates, top_k, rows)]
    if received is not None:
        arrived = received.ids.shape[0]
        id_parts.append(_ids(received.ids, top_k))
        if gates is not None:
            gate_parts.append(_matrix(received.gates, top_k, arrived))
        rows += arrived
    index, scatter_index, offsets = ids.new_empty(size), ids.new_empty(rows, top_k), ids.new_empty(buckets.count)
    permuted_gates = None if gates is None else gates.new_empty(size)
    outputs = index.data_ptr(), scatter_index.data_ptr(), offsets.data_ptr()
    gates_out = 0 if permuted_gates is None else permuted_gates.data_ptr()
    native.permute(id_parts, top_k, buckets, size, spacing, gate_parts, *outputs, gates_out)
    return Permutation(index, scatter_index, offsets, permuted_gates)


def permute_slices(
    ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    return [permute(ids[n * slice_rows : (n + 1) * slice_rows], buckets, size, spacing) for n in range(slices)]


def gather(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor) -> None:
    if not _supported(local, received, out):
        return torch_kernels.gather(local, received, index, out)
    width = local.shape[1]
    address = _address(index, torch.int32, out.shape[0])
    native.gather(_cpu(), _matrix(local, width), _matrix(received, width), address, _matrix(out, width), width)


def pack(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    gather(local, received, index, out)
    if metadata is None:
        return None
    if metadata.local.gates.dtype != torch.float32:
        return torch_kernels.gather_metadata(metadata, index)
    height, top_k = metadata.out.ids.shape
    address = _address(index, torch.int32, height)
    both_received = metadata.received or (None, None)
    for own, arrived, packed, padding in zip(metadata.local, both_received, metadata.out, (-1, 0), strict=True):
        if own.itemsize != 4 or packed.dtype != own.dtype or (arrived is not None and arrived.dtype != own.dtype):
            raise ValueError(f"expected int32 ids and fp32 gates, got {own.dtype} for {packed.dtype}")
        sources = _matrix(own, top_k), _matrix(arrived, top_k)
        native.gather_words(*sources, address, _matrix(packed, top_k, height), top_k, padding)


def gather_sum(
    source: Tensor | None,
    scatter_index: Tensor,
    addend: Tensor | None,
    out: Tensor | None,
    gates: GateSum | None = None,
) -> None:
    if source is not None and out is not None:
        _gather_sum(source, scatter_index, addend, out)
    if gates is not None and gates.source.dim() == 1:
        _gather_by_choice(gates, scatter_index)
    elif gates is not None:
        _gather_sum(gates.source, scatter_index, gates.addend, gates.out)


def _gather_by_choice(gates: GateSum, scatter_index: Tensor) -> None:
    source, addend, out = gates
    if out.dtype != torch.float32 or source.dtype != out.dtype or (addend is not None and addend.dtype != out.dtype):
        return torch_kernels.gather_sum(None, scatter_index, None, None, gates)
    height, top_k = scatter_index.shape
    expert_rows = source.shape[0]
    native.gather_by_choice(
        _address(source, torch.float32, expert_rows),
        expert_rows,
        _address(scatter_index, torch.int32, height),
        top_k,
        _matrix(addend, top_k, height),
        _matrix(out, top_k, height),
    )


def _gather_sum(source: Tensor, scatter_index: Tensor, addend: Tensor | None, out: Tensor) -> None:
    if not _supported(source, addend, out):
        return torch_kernels.gather_sum(source, scatter_index, addend, out)
    height, width = out.shape
    native.gather_sum(
        _cpu(),
        _matrix(source, width),
        _address(scatter_index, torch.int32, height),
        scatter_index.shape[1],
        _matrix(addend, width, height),
        _matrix(out, width),
        width,
    )


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    if not _supported(pre):
        return torch_kernels.activate(activation, pre, gates)
    height = pre.shape[0]
    ffn = activation.output_width(pre)
    hidden = pre.new_empty(height, ffn)
    native.activate(
        _cpu(),
        (activation.code, activation.gated, activation.clamp),
        _matrix(pre, pre.shape[1]),
        _address(gates, torch.float32, height),
        _matrix(hidden, ffn),
        ffn,
    )
    return hidden


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if not _supported(grad, pre):
        return torch_kernels.activate_backward(activation, grad, pre, gates)
    height, pre_width = pre.shape
    ffn = activation.output_width(pre)
    grad_pre = pre.new_empty(height, pre_width)
    hidden = pre.new_empty(height, ffn)
    grad_gates = gates.new_empty(height)
    native.activate_backward(
        _cpu(),
        (activation.code, activation.gated, activation.clamp),
        _matrix(grad, ffn, height),
        _matrix(pre, pre_width),
        _address(gates, torch.float32, height),
        _matrix(grad_pre, pre_width),
        _matrix(hidden, ffn),
        grad_gates.data_ptr(),
        ffn,
    )
    return grad_pre, grad_gates, hidden


def gemm_few_rows(left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> int:
    _, depth, width = weights.shape
    if weights.stride() == (depth * width, 1, depth):
        gemm, few_rows, shape = native.gemm_few_rows, native.FEW_ROWS, (width, depth)
    elif weights.is_contiguous():
        gemm, few_rows, shape = native.gemm_few_rows_by_depth, native.FEW_ROWS_BACKWARD, (depth, width)
    else:
        return -1
    if min(counts) > few_rows or left.stride(1) != 1 or out.stride(1) != 1 or not _supported(left, weights, out):
        return -1
    gemm(_cpu(), _matrix(left, depth), _stack(weights, first, *shape), counts, _matrix(out, width), depth, width)
    return few_rows


def weight_gradient_few_rows(
    left: Tensor, right: Tensor, first: int, counts: list[int], out: Tensor, scale: float, adds: bool
) -> int:
    is_dense = left.stride(1) == right.stride(1) == 1 and out.is_contiguous()
    if min(counts) > native.FEW_ROWS_BACKWARD or not is_dense or not _supported(left, right, out):
        return -1
    _, height, width = out.shape
    operands = _matrix(left, height), _matrix(right, width)
    native.weight_gradient_few_rows(
        _cpu(), *operands, counts, _stack(out, first, height, width), height, width, scale, adds
    )
    return native.FEW_ROWS_BACKWARD


def _stack(stack: Tensor, first: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Returns the C++ `Matrix` of a dense stack from expert `first` on, with `height` rows of `width` for each."""
    experts, dtype = stack.shape[0], stack.dtype
    if not stack.is_cpu or dtype is torch.uint8 or not 0 <= first <= experts:
        raise ValueError(f"expected a CPU stack of floats with an expert {first}, got {experts} on {stack.device}")
    stride = width * dtype.itemsize
    return stack.data_ptr() + first * height * stride, (experts - first) * height, stride, _FORMATS[dtype]


def gemm_few_rows_packed(
    left: Tensor, packed: Tensor, packing: Packing, transposes: bool, counts: list[int], out: Tensor
) -> int:
    if min(counts) > native.FEW_ROWS_PACKED or not _supported(left, out) or packing.scale_dtype not in _SCALE_TYPES:
        return -1
    stack = _packed_rows(packed, packing), packing.rows, packing.columns, _packing(packing)
    if transposes:
        native.contract(_cpu(), _matrix(left, packing.columns), stack, counts, _matrix(out, packing.rows))
    else:
        native.expand(_cpu(), _matrix(left, packing.rows), stack, counts, _matrix(out, packing.columns), False)
    return native.FEW_ROWS_PACKED


def contract(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    if not _supported(left, factor, out):
        return torch_kernels.contract(left, factor, counts, out)
    _, rank, width = factor.shape
    native.contract(_cpu(), _matrix(left, width), _factor(factor), counts, _matrix(out, rank))


def add_expanded(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    if not _supported(left, factor, out):
        return torch_kernels.add_expanded(left, factor, counts, out)
    _, rank, width = factor.shape
    native.expand(_cpu(), _matrix(left, rank), _factor(factor), counts, _matrix(out, width), True)


def factor_gradient(left: Tensor, right: Tensor, counts: list[int], out: Tensor, scale: float, adds: bool) -> None:
    if not _supported(left, right, out):
        return torch_kernels.factor_gradient(left, right, counts, out, scale, adds)
    _, rank, width = out.shape
    native.factor_gradient(_cpu(), _matrix(left, rank), _matrix(right, width), counts, _factor(out), scale, adds)


def decode(packed: Tensor, packing: Packing, out: Tensor) -> None:
    if out.shape != (len(packed), packing.rows, packing.columns):
        raise ValueError(f"expected {len(packed)} matrices of {packing.rows} x {packing.columns}, got {out.shape}")
    if packing.scale_dtype not in _SCALE_TYPES:
        return torch_kernels.decode(packed, packing, out)
    if out.is_contiguous() and _supported(out):
        values = _stack(out, 0, packing.rows, packing.columns)
        return native.decode(_cpu(), _packed_rows(packed, packing), _packing(packing), values)
    in_fp32 = out.new_empty(1, packing.rows, packing.columns, dtype=torch.float32)
    for expert in range(len(packed)):
        decode(packed[expert : expert + 1], packing, in_fp32)
        out[expert] = in_fp32[0]


def _factor(factor: Tensor) -> tuple[tuple[int, int, int, int], int, int, None]:
    """Returns the fields of the C++ `Stack`."""
    _, rank, width = factor.shape
    if not factor.is_contiguous():
        raise ValueError(f"expected a contiguous factor, got the strides {factor.stride()} for {tuple(factor.shape)}")
    return _stack(factor, 0, rank, width), rank, width, None


def _packed_rows(packed: Tensor, packing: Packing) -> tuple[int, int, int, int]:
    """Returns the C++ `Matrix` that has a row of bytes for each expert."""
    experts, size = packed.shape
    if not packed.is_cpu or packed.dtype != torch.uint8 or size != packing.nbytes or packed.stride(1) != 1:
        raise ValueError(
            f"expected a CPU stack with {packing.nbytes} dense bytes for each expert, "
            f"got shape {tuple(packed.shape)} of {packed.dtype} on {packed.device}"
        )
    return packed.data_ptr(), experts, packed.stride(0), _FORMATS[torch.uint8]


def _packing(packing: Packing) -> tuple[int, ...]:
    """Returns the fields of the C++ `Packing`."""
    types = FORMATS.index(packing.format), _SCALE_TYPES.index(packing.scale_dtype)
    starts = packing.scales_start, packing.global_scales_start
    return *types, packing.rows, packing.columns, *packing.block, packing.parts, *starts, packing.divides
