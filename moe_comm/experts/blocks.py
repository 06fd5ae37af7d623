"""Grouped GEMMs on a CPU, over blocks of a few experts."""

import itertools
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ..kernels import ExpertInput
from ..kernels.interface import HostKernels

_ROWS_WORTH_A_BLOCK = 2048  # Smaller blocks fit a nearer cache, but their calls cost more than that saves.


@dataclass(slots=True)
class Block:
    """Some consecutive experts and their rows. A `whole` spans all blocks; the first to get None makes it."""

    kernels: HostKernels
    first: int
    counts: list[int]
    rows: slice
    all_rows: int
    all_experts: int

    def gemm(self, left: Tensor, weights: Tensor) -> Tensor:
        """Each of the block's rows times its own expert's matrix, from `[experts, k, n]`."""
        out = left.new_empty(left.shape[0], weights.shape[2])
        self._gemm(left, weights, out)
        return out

    def gemm_into(self, whole: Tensor | None, left: Tensor, weights: Tensor) -> Tensor:
        """The same, as the block's rows of `whole`."""
        if whole is None:
            whole = left.new_empty(self.all_rows, weights.shape[2])
        self._gemm(left, weights, whole[self.rows])
        return whole

    def weight_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        """Sets `whole[e]` to `scale * left.T @ right` over the rows of each expert e, or adds that to it."""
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


def split_into_blocks(expert_input: ExpertInput) -> list[Block]:
    kernels, size = expert_input.kernels, expert_input.gather_index.shape[0]
    offsets = [0, *expert_input.offsets.tolist()]
    blocks: list[Block] = []
    first, experts = 0, len(offsets) - 1
    for end in range(1, experts + 1):
        if end == experts or offsets[end] - offsets[first] >= _ROWS_WORTH_A_BLOCK:
            counts = [b - a for a, b in itertools.pairwise(offsets[first : end + 1])]
            rows = slice(offsets[first], offsets[end])
            blocks.append(Block(cast(HostKernels, kernels), first, counts, rows, size, experts))
            first = end
    return blocks
