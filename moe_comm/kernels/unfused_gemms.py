"""The experts' GEMMs as separate gathers, `grouped_mm` calls and activations. The fused ones are tested against these.

Weights are `[experts, k, n]`, with any strides. Results have a row for each expert row, and leave those of padding
undefined. Where `grouped_mm` has no kernel, the offsets are read on the host.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .expert_input import ExpertInput
from .gpu import gpu_of, grouped_mm
from .interface import Activation, accumulation_dtype


def project_up(
    rows: ExpertInput, weights: Tensor, bias: Tensor | None, activation: Activation | None, *, keeps_pre: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The pre-activations `rows @ weights + bias`, if they are to be kept, and `activation` of them times the gates."""
    pre = _grouped_gemm(rows.gather(), weights, rows.offsets)
    if bias is not None:
        pre += bias[_expert_of_row(rows)]
    hidden = None if activation is None else rows.kernels.activate(activation, pre, rows.gates)
    return pre if keeps_pre else None, hidden


def gemm(rows: ExpertInput, weights: Tensor, left: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """`left @ weights + gates * bias`. `left` is in the order of the expert rows, and by default is those rows."""
    out = _grouped_gemm(rows.gather() if left is None else left, weights, rows.offsets)
    return out if bias is None else out.addcmul_(rows.gates[:, None], bias[_expert_of_row(rows)])


def project_down_backward(
    grad: ExpertInput, weights: Tensor, activation: Activation, pre: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`Kernels.activate_backward` of `grad @ weights`."""
    return grad.kernels.activate_backward(activation, gemm(grad, weights), pre, grad.gates)


def weight_gradient(
    chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float, total: Tensor | None, *, rows_first: bool, is_last: bool
) -> Tensor:
    """For each expert, the sum over `chunks` of `scale * rows.T @ other` if `rows_first`, or else of its transpose.

    It is added to `total`, an earlier call's result. That stays in at least fp32 until the call that `is_last`.
    """
    offsets, rows, other = _merged(chunks, scale)
    left, right = (rows, other) if rows_first else (other, rows)
    if len(left) == 0:
        product = left.new_zeros(len(offsets), left.shape[1], right.shape[1])
    elif has_native_kernel(len(offsets), left, right):
        # Only with a column-major left and a row-major right side may groups be empty or of any size.
        product = grouped_mm(left.T, right, offsets)
    else:
        product = torch.stack([left[group].T @ right[group] for group in _groups(offsets)])
    if total is not None:
        product = total.add_(product)
    return product.to(other.dtype if is_last else accumulation_dtype(other.dtype))


def _merged(chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The chunks as one. Scaling and copying operands moves fewer bytes than scaling and adding the products would."""
    (first, other), size = chunks[0], sum(len(other) for _, other in chunks)
    rows = first.own.new_empty(size, first.own.shape[1])
    if len(chunks) == 1:
        first.kernels.merge(first.own, first.received, first.gather_index, first.offsets[None], 0, scale, rows)
        return first.offsets, rows, other
    offsets, others = torch.stack([part.offsets for part, _ in chunks]), other.new_empty(size, other.shape[1])
    for number, (part, other) in enumerate(chunks):
        part.kernels.merge(part.own, part.received, part.gather_index, offsets, number, scale, rows)
        part.kernels.merge(other, None, None, offsets, number, 1.0, others)
    return offsets.sum(0, dtype=torch.int32), rows, others


def _grouped_gemm(left: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    if len(left) == 0:
        return left.new_empty(0, weights.shape[2])
    if has_native_kernel(len(offsets), left, weights):
        return grouped_mm(left, weights, offsets)
    out = left.new_empty(len(left), weights.shape[2])
    for group, matrix in zip(_groups(offsets), weights, strict=True):
        torch.mm(left[group], matrix, out=out[group])
    return out


def _groups(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *offsets.tolist()])]


def _expert_of_row(rows: ExpertInput) -> Tensor:
    numbers = torch.arange(len(rows.gather_index), dtype=torch.int32, device=rows.offsets.device)
    return torch.searchsorted(rows.offsets[:-1], numbers, right=True)


def has_native_kernel(groups: int, *operands: Tensor) -> bool:
    """Torch's CUTLASS kernel serves bf16 on compute capabilities 9 and 10: not an A100, nor a consumer card."""
    if groups >= 1024 or gpu_of(operands[0].device).architecture // 10 not in (9, 10):
        return False
    return all(operand.dtype == torch.bfloat16 and _is_aligned(operand) for operand in operands)


def _is_aligned(operand: Tensor) -> bool:
    """The kernel loads by TMA, in units of 16 bytes."""
    strides = [stride for stride in operand.stride() if stride != 1]
    sizes = [*operand.shape[1:], *strides, operand.storage_offset()]
    return len(strides) == operand.dim() - 1 and all(size % 8 == 0 for size in sizes)
