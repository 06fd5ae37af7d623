"""The C++ kernels of `csrc/`. This module checks shapes and types, and the C++ code checks indices.

The C++ code knows fp32, bf16 and FP8. Calls in fp16 or fp64 go to the torch kernels.
"""

import torch
from torch import Tensor

import moe_comm._native as native

from . import fp8, torch_kernels
from .interface import Activation, Buckets, GateSum, MetadataGather, Permutation, RoutingMetadata

NAME = "cpp"

merge = torch_kernels.merge  # On a CPU, only a user's own GEMMs need chunks merged.

# The instruction set follows torch's choice, which ATEN_CPU_CAPABILITY can lower.
INSTRUCTION_SET = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}
_ABSENT = (0, 0, 0, 0)


def _cpu() -> tuple[int, int]:
    """Returns the fields of the C++ `Cpu`."""
    return torch.get_num_threads(), INSTRUCTION_SET


def _supported(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype in _FORMATS for tensor in tensors)


def _matrix(tensor: Tensor | None, width: int, rows: int | None = None) -> tuple[int, int, int, int]:
    """Checks that `tensor` has dense rows of `width` channels, and returns the fields of the C++ `Matrix`."""
    if tensor is None:
        return _ABSENT
    height, columns = tensor.shape
    stride, column_stride = tensor.stride()
    needed = fp8.row_bytes(width) if tensor.dtype == torch.uint8 else width
    scattered = column_stride != 1 and columns > 1 and height > 0
    if not tensor.is_cpu or columns != needed or scattered or rows not in (None, height):
        raise ValueError(
            f"expected a CPU matrix of {height if rows is None else rows} dense rows of {needed}, "
            f"got shape {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr(), height, stride * tensor.itemsize, _FORMATS.get(tensor.dtype, 0)


def _address(tensor: Tensor, dtype: torch.dtype, rows: int) -> int:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and tensor.shape[0] == rows):
        raise ValueError(
            f"expected {rows} contiguous rows of {dtype} on the CPU, "
            f"got shape {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()


def _ids(ids: Tensor) -> tuple[int, int, int, int]:
    if ids.dtype != torch.int32:
        raise ValueError(f"expected int32 ids, got {ids.dtype}")
    return _matrix(ids, ids.shape[1])


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    counts = ids.new_empty(slices, 2, buckets.count)
    native.count(_ids(ids), ids.shape[1], buckets, slice_rows, slices, counts.data_ptr())
    return counts


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    ids, gates = torch_kernels.joined(ids, gates, received)
    if gates is not None and gates.dtype != torch.float32:
        return torch_kernels.permute(ids, buckets, size, spacing, gates)
    height, top_k = ids.shape
    result = Permutation(
        gather_index=ids.new_empty(size),
        scatter_index=ids.new_empty(height, top_k),
        offsets=ids.new_empty(buckets.count),
        gates=None if gates is None else gates.new_empty(size),
    )
    outputs = (0 if tensor is None else tensor.data_ptr() for tensor in result)
    native.permute(_ids(ids), top_k, buckets, size, spacing, _matrix(gates, top_k, height), *outputs)
    return result


def permute_slices(
    ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    return [permute(ids[number * slice_rows :][:slice_rows], buckets, size, spacing) for number in range(slices)]


def gather(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor) -> None:
    if not _supported(local, received, out):
        return torch_kernels.gather(local, received, index, out)
    width = local.shape[1]
    address = _address(index, torch.int32, out.shape[0])
    native.gather(_cpu(), _matrix(local, width), _matrix(received, width), address, _matrix(out, width), width)


def pack(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    gather(local, received, index, out)
    if metadata is not None:
        torch_kernels.gather_metadata(metadata, index)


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
        torch_kernels.gather_sum(None, scatter_index, None, None, gates)
    elif gates is not None:
        _gather_sum(gates.source, scatter_index, gates.addend, gates.out)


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
    is_dense = left.stride(1) == out.stride(1) == 1 and weights.mT.is_contiguous()
    if min(counts) > native.FEW_ROWS or not is_dense or not _supported(left, weights, out):
        return 0
    _, depth, width = weights.shape
    matrices = weights[first:].mT.flatten(0, 1)
    native.gemm_few_rows(
        _cpu(), _matrix(left, depth), _matrix(matrices, depth), counts, _matrix(out, width), depth, width
    )
    return native.FEW_ROWS
