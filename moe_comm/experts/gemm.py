"""Grouped GEMMs over rows that are ordered by expert, in blocks that suit the device.

A GPU takes all experts as one block, with their offsets left on the device. A CPU takes a few experts at
a time, so that their rows are gathered, multiplied and activated while they are in cache.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import ExpertInput
from ..kernels.interface import HostKernels

_ROWS_WORTH_A_BLOCK = 2048  # Smaller blocks fit a nearer cache, but their calls cost more than that saves.


class Block(Protocol):
    """Some consecutive experts and their rows. A `whole` spans all blocks; the first to get None makes it."""

    @property
    def rows(self) -> slice: ...

    def gemm(self, left: Tensor, weights: Tensor) -> Tensor:
        """Each of the block's rows times its own expert's matrix, from `[experts, k, n]`."""

    def gemm_into(self, whole: Tensor | None, left: Tensor, weights: Tensor) -> Tensor:
        """The same, as the block's rows of `whole`."""

    def weight_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        """Sets `whole[e]` to `scale * left.T @ right` over the rows of each expert e, or adds that to it."""


def split_into_blocks(expert_input: ExpertInput) -> list[Block]:
    kernels, size = expert_input.kernels, expert_input.gather_index.shape[0]
    if kernels.NAME == "triton" or not expert_input.offsets.is_cpu:
        return [_DeviceBlock(kernels, expert_input.offsets, slice(0, size))]
    offsets = [0, *expert_input.offsets.tolist()]
    blocks: list[Block] = []
    first, experts = 0, len(offsets) - 1
    for end in range(1, experts + 1):
        if end == experts or offsets[end] - offsets[first] >= _ROWS_WORTH_A_BLOCK:
            counts = [b - a for a, b in itertools.pairwise(offsets[first : end + 1])]
            rows = slice(offsets[first], offsets[end])
            blocks.append(_HostBlock(cast(HostKernels, kernels), first, counts, rows, size, experts))
            first = end
    return blocks


@dataclass(slots=True)
class _HostBlock:
    kernels: HostKernels
    first: int
    counts: list[int]
    rows: slice
    all_rows: int
    all_experts: int

    def gemm(self, left: Tensor, weights: Tensor) -> Tensor:
        out = left.new_empty(left.shape[0], weights.shape[2])
        self._gemm(left, weights, out)
        return out

    def gemm_into(self, whole: Tensor | None, left: Tensor, weights: Tensor) -> Tensor:
        if whole is None:
            whole = left.new_empty(self.all_rows, weights.shape[2])
        self._gemm(left, weights, whole[self.rows])
        return whole

    def weight_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        if whole is None:
            whole = left.new_empty(self.all_experts, left.shape[1], right.shape[1])
        parts = left.T.split_with_sizes(self.counts, 1), right.split_with_sizes(self.counts)
        for expert, count, a, b in zip(itertools.count(self.first), self.counts, *parts, strict=False):
            if count:
                whole[expert].addmm_(a, b, beta=int(add), alpha=scale)
            elif not add:
                whole[expert].zero_()
        return whole

    def _gemm(self, left: Tensor, weights: Tensor, out: Tensor) -> None:
        done, start = self.kernels.gemm_few_rows(left, weights, self.first, self.counts, out), 0
        for expert, count in enumerate(self.counts, self.first):
            if count > done:
                torch.mm(left[start : start + count], weights[expert], out=out[start : start + count])
            start += count


@dataclass(slots=True)
class _DeviceBlock:
    kernels: Any
    offsets: Tensor
    rows: slice

    def _is_native(self, *operands: Tensor) -> bool:
        """Whether `grouped_mm` has a kernel for this. If not, it copies the offsets to the host and loops."""
        if self.rows.stop == 0 or len(self.offsets) >= 1024 or not _has_native_kernel(self.offsets.device):
            return False
        return all(operand.dtype == torch.bfloat16 and _is_aligned(operand) for operand in operands)

    def gemm(self, left: Tensor, weights: Tensor) -> Tensor:
        if self._is_native(left, weights):
            return F.grouped_mm(left, weights, offs=self.offsets)
        return self.kernels.grouped_gemm(left, weights, self.offsets)

    def gemm_into(self, whole: Tensor | None, left: Tensor, weights: Tensor) -> Tensor:
        return self.gemm(left, weights)

    def weight_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        if not self._is_native(left, right):
            return self.kernels.weight_gradient(left, right, self.offsets, scale, whole if add else None)
        # Only with a column-major left and a row-major right side may groups be empty or of any size.
        product = F.grouped_mm(left.T, right, offs=self.offsets)
        if add and whole is not None:
            return whole.add_(product, alpha=scale)
        return product if scale == 1 else product.mul_(scale)


@functools.cache
def _has_native_kernel(device: torch.device) -> bool:
    """Torch's CUTLASS kernel serves bf16 on compute capabilities 9 and 10: not an A100, nor a consumer card."""
    if device.type != "cuda" or torch.version.cuda is None:
        return device.type == "meta"
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_aligned(operand: Tensor) -> bool:
    """The kernel loads by TMA, in units of 16 bytes."""
    strides = [stride for stride in operand.stride() if stride != 1]
    sizes = [*operand.shape[1:], *strides, operand.storage_offset()]
    return len(strides) == operand.dim() - 1 and all(size % 8 == 0 for size in sizes)
