"""The experts' matrix products by torch's `grouped_mm`."""

import functools
import itertools
from collections.abc import Callable, Sized

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.cuda import sm_carveout
from .gemms import Gemms
from .gpu import SMS_FOR_NCCL, gpu_of


def clear_idle_experts(gradients: Tensor, offsets: Tensor) -> None:
    """Writes zeros over the matrix of each expert that has no rows."""
    is_idle = offsets == F.pad(offsets[:-1], (1, 0))
    gradients.masked_fill_(is_idle[:, None, None], 0)


class TorchGemms(Gemms):
    """Calls `grouped_mm` where it has a kernel. Elsewhere it reads the offsets on the host, and loops over experts.

    Args:
        exchanges: The long exchanges that are in flight, as a collection that its owner keeps up to date.
        clear_idle: Does what `clear_idle_experts` does.
    """

    def __init__(
        self, exchanges: Sized = (), clear_idle: Callable[[Tensor, Tensor], None] = clear_idle_experts
    ) -> None:
        self._exchanges = exchanges
        self._clear_idle = clear_idle

    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        if rows.shape[0] == 0:
            return rows.new_empty(0, weights.shape[2])
        if has_native_kernel(offsets.shape[0], rows, weights):
            return self._grouped_mm(rows, weights, offsets)
        out = rows.new_empty(len(rows), weights.shape[2])
        for group, matrix in zip(_groups(offsets), weights, strict=True):
            torch.mm(rows[group], matrix, out=out[group])
        return out

    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        if left.shape[0] == 0:
            return left.new_zeros(len(offsets), left.shape[1], right.shape[1])
        if has_native_kernel(offsets.shape[0], left, right):
            # Groups may be empty or of any size only if the left side is column-major and the right side row-major.
            gradients = self._grouped_mm(left.T, right, offsets)
            # On compute capability 10, `grouped_mm` has returned garbage for an empty group (pytorch/pytorch#172439).
            self._clear_idle(gradients, offsets)
            return gradients
        return torch.stack([left[group].T @ right[group] for group in _groups(offsets)])

    def _grouped_mm(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        if len(self._exchanges) == 0:
            return F.grouped_mm(left, right, offs=offsets)
        # This kernel shares its tiles out among the SMs in advance, and takes twice as long if NCCL holds even one.
        with sm_carveout(min(SMS_FOR_NCCL, gpu_of(left.device).sms // 4)):
            return F.grouped_mm(left, right, offs=offsets)


def has_native_kernel(groups: int, *operands: Tensor) -> bool:
    """Whether `grouped_mm` has a CUTLASS kernel for the operands. It has one for bf16 on compute capability 9 or 10."""
    if groups >= 1024 or gpu_of(operands[0].device).architecture // 10 not in (9, 10):
        return False
    for operand in operands:
        if not _suits_cutlass(operand.dtype, operand.shape[1:], operand.stride(), operand.storage_offset() % 8):
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _suits_cutlass(dtype: torch.dtype, inner_sizes: tuple[int, ...], strides: tuple[int, ...], offset: int) -> bool:
    """The CUTLASS kernel loads by TMA, which needs one dense dimension and everything else in units of 16 bytes."""
    wide_strides = [stride for stride in strides if stride != 1]
    is_aligned = all(size % 8 == 0 for size in (*inner_sizes, *wide_strides, offset))
    return dtype == torch.bfloat16 and len(wide_strides) == len(strides) - 1 and is_aligned


def _groups(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *offsets.tolist()])]
