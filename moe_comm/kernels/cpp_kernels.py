"""The C++ kernels of `csrc/`. The Python side checks shapes and types, and the C++ code checks indices.

The C++ code knows fp32, bf16 and FP8. Calls in fp16 or fp64 go to the torch kernels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import moe_comm._native as native

from . import cpp_gemms, torch_kernels
from .cpp_arguments import Matrix, address_of, cpu, matrix, supported
from .interface import Activation, Buckets, Destinations, GateSum, MetadataGather, Permutation, RoutingMetadata

NAME = "cpp"

merge = torch_kernels.merge  # On a CPU, only a user's own GEMMs need chunks merged.
gemm_few_rows = cpp_gemms.gemm_few_rows
gemm_few_rows_packed = cpp_gemms.gemm_few_rows_packed
weight_gradient_few_rows = cpp_gemms.weight_gradient_few_rows
contract = cpp_gemms.contract
add_expanded = cpp_gemms.add_expanded
factor_gradient = cpp_gemms.factor_gradient
decode = cpp_gemms.decode


def _ids(ids: Tensor, top_k: int | None = None) -> Matrix:
    if ids.dtype != torch.int32:
        raise ValueError(f"expected int32 ids, got {ids.dtype}")
    return matrix(ids, top_k or ids.shape[1])


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    counts = ids.new_empty(slices, 2, buckets.count)
    native.count(_ids(ids), ids.shape[1], buckets, slice_rows, slices, counts.data_ptr())
    return counts


def count_message(
    header: Sequence[int], ids: Tensor, given_ids: Tensor, to: Destinations, slice_rows: int, slices: int, out: Tensor
) -> None:
    if given_ids.shape != ids.shape:
        raise ValueError(f"expected given ids of shape {tuple(ids.shape)}, got {tuple(given_ids.shape)}")
    given, message = address_of(given_ids, torch.int32, ids.shape[0]), address_of(out, torch.int32, to.ranks)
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
    gate_parts = [] if gates is None else [matrix(gates, top_k, rows)]
    if received is not None:
        arrived = received.ids.shape[0]
        id_parts.append(_ids(received.ids, top_k))
        if gates is not None:
            gate_parts.append(matrix(received.gates, top_k, arrived))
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
    if not supported(local, received, out):
        return torch_kernels.gather(local, received, index, out)
    width = local.shape[1]
    address = address_of(index, torch.int32, out.shape[0])
    native.gather(cpu(), matrix(local, width), matrix(received, width), address, matrix(out, width), width)


def pack(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    gather(local, received, index, out)
    if metadata is None:
        return None
    if metadata.local.gates.dtype != torch.float32:
        return torch_kernels.gather_metadata(metadata, index)
    height, top_k = metadata.out.ids.shape
    address = address_of(index, torch.int32, height)
    both_received = metadata.received or (None, None)
    for own, arrived, packed, padding in zip(metadata.local, both_received, metadata.out, (-1, 0), strict=True):
        if own.itemsize != 4 or packed.dtype != own.dtype or (arrived is not None and arrived.dtype != own.dtype):
            raise ValueError(f"expected int32 ids and fp32 gates, got {own.dtype} for {packed.dtype}")
        sources = matrix(own, top_k), matrix(arrived, top_k)
        native.gather_words(*sources, address, matrix(packed, top_k, height), top_k, padding)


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
        address_of(source, torch.float32, expert_rows),
        expert_rows,
        address_of(scatter_index, torch.int32, height),
        top_k,
        matrix(addend, top_k, height),
        matrix(out, top_k, height),
    )


def _gather_sum(source: Tensor, scatter_index: Tensor, addend: Tensor | None, out: Tensor) -> None:
    if not supported(source, addend, out):
        return torch_kernels.gather_sum(source, scatter_index, addend, out)
    height, width = out.shape
    native.gather_sum(
        cpu(),
        matrix(source, width),
        address_of(scatter_index, torch.int32, height),
        scatter_index.shape[1],
        matrix(addend, width, height),
        matrix(out, width),
        width,
    )


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    if not supported(pre):
        return torch_kernels.activate(activation, pre, gates)
    height = pre.shape[0]
    ffn = activation.output_width(pre)
    hidden = pre.new_empty(height, ffn)
    native.activate(
        cpu(),
        (activation.code, activation.gated, activation.clamp),
        matrix(pre, pre.shape[1]),
        address_of(gates, torch.float32, height),
        matrix(hidden, ffn),
        ffn,
    )
    return hidden


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if not supported(grad, pre):
        return torch_kernels.activate_backward(activation, grad, pre, gates)
    height, pre_width = pre.shape
    ffn = activation.output_width(pre)
    grad_pre = pre.new_empty(height, pre_width)
    hidden = pre.new_empty(height, ffn)
    grad_gates = gates.new_empty(height)
    native.activate_backward(
        cpu(),
        (activation.code, activation.gated, activation.clamp),
        matrix(grad, ffn, height),
        matrix(pre, pre_width),
        address_of(gates, torch.float32, height),
        matrix(grad_pre, pre_width),
        matrix(hidden, ffn),
        grad_gates.data_ptr(),
        ffn,
    )
    return grad_pre, grad_gates, hidden
