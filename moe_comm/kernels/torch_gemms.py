"""The experts' matrix products by torch's `grouped_mm`."""

import itertools

import torch
from torch import Tensor

from .gemms import Gemms
from .gpu import gpu_of, grouped_mm


class TorchGemms(Gemms):
    """Calls `grouped_mm` where it has a kernel. Elsewhere it reads the offsets on the host, and loops over experts."""

    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        if len(rows) == 0:
            return rows.new_empty(0, weights.shape[2])
        if has_native_kernel(len(offsets), rows, weights):
            return grouped_mm(rows, weights, offsets)
        out = rows.new_empty(len(rows), weights.shape[2])
        for group, matrix in zip(_groups(offsets), weights, strict=True):
            torch.mm(rows[group], matrix, out=out[group])
        return out

    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        if len(left) == 0:
            return left.new_zeros(len(offsets), left.shape[1], right.shape[1])
        if has_native_kernel(len(offsets), left, right):
            # Groups may be empty or of any size only if the left side is column-major and the right side row-major.
            return grouped_mm(left.T, right, offsets)
        return torch.stack([left[group].T @ right[group] for group in _groups(offsets)])


def has_native_kernel(groups: int, *operands: Tensor) -> bool:
    """Whether `grouped_mm` has a CUTLASS kernel for the operands. It has one for bf16 on compute capability 9 or 10."""
    if groups >= 1024 or gpu_of(operands[0].device).architecture // 10 not in (9, 10):
        return False
    return all(operand.dtype == torch.bfloat16 and _suits_tma(operand) for operand in operands)


def _suits_tma(operand: Tensor) -> bool:
    """The CUTLASS kernel loads by TMA, which needs one dense dimension and everything else in units of 16 bytes."""
    strides = [stride for stride in operand.stride() if stride != 1]
    sizes = [*operand.shape[1:], *strides, operand.storage_offset()]
    return len(strides) == operand.dim() - 1 and all(size % 8 == 0 for size in sizes)


def _groups(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *offsets.tolist()])]
