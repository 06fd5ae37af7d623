"""Grouped GEMMs on a CPU, over blocks of a few experts."""

import bisect
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import ExpertInput
from ..kernels.interface import CpuKernels
from ..kernels.packed_weights import PackedWeights
from ..kernels.projections import Matrices

_ROWS_WORTH_A_BLOCK = 2048  # Smaller blocks fit a nearer cache, but their calls cost more than that saves.


@dataclass(slots=True)
class Block:
    """Some consecutive experts and their rows.

    An argument named `whole` is a result that spans all blocks. The first block gets None for it, and allocates it.
    """

    kernels: CpuKernels
    first: int  # the block's first expert
    counts: list[int]  # the number of rows of each of its experts
    rows: slice | None  # None if the block has all rows
    all_rows: int
    all_experts: int

    def of(self, whole: Tensor) -> Tensor:
        """Returns the block's rows of `whole`."""
        return whole if self.rows is None else whole[self.rows]

    def put_into(self, whole: Tensor | None, values: Tensor) -> Tensor:
        """Writes `values`, one for each of the block's rows, into `whole`, and returns `whole`."""
        if whole is None and self.rows is None:
            return values
        if whole is None:
            whole = values.new_empty(self.all_rows)
        self.of(whole).copy_(values)
        return whole

    def gemm(self, left: Tensor, weights: Matrices) -> Tensor:
        """Multiplies each of the block's rows by its expert's matrix in `weights`, which is `[all experts, k, n]`."""
        out = left.new_empty(left.shape[0], weights.shape[2])
        self._gemm(left, weights, out)
        return out

    def gemm_into(self, whole: Tensor | None, left: Tensor, weights: Matrices) -> Tensor:
        """Writes the result of `gemm` into the block's rows of `whole`, and returns `whole`."""
        if whole is None:
            whole = left.new_empty(self.all_rows, weights.shape[2])
        self._gemm(left, weights, self.of(whole))
        return whole

    def weight_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        """Sets `whole[e]` to `scale * left.T @ right` over the rows of each expert e, or adds that to it."""
        if whole is None:
            whole = left.new_empty(self.all_experts, left.shape[1], right.shape[1])
        few_rows = self.kernels.weight_gradient_few_rows(left, right, self.first, self.counts, whole, scale, add)
        if max(self.counts) <= few_rows:
            return whole
        lefts = left.T.split_with_sizes(self.counts, 1)
        rights = right.split_with_sizes(self.counts)
        for expert, (count, a, b) in enumerate(zip(self.counts, lefts, rights, strict=True), self.first):
            if count > max(few_rows, 0):
                whole[expert].addmm_(a, b, beta=1 if add else 0, alpha=scale)
            elif count > few_rows and not add:
                whole[expert].zero_()
        return whole

    def contract(self, left: Tensor, factor: Tensor) -> Tensor:
        """Multiplies each row by the transpose of its expert's matrix in `factor`, `[all experts, LoRA rank, n]`."""
        out = left.new_empty(left.shape[0], factor.shape[1])
        self.kernels.contract(left, self._own(factor), self.counts, out)
        return out

    def add_expanded(self, out: Tensor, left: Tensor, factor: Tensor) -> None:
        """Adds each row of `left`, times its expert's matrix in `factor`, to `out`, which has the block's rows."""
        self.kernels.add_expanded(left, self._own(factor), self.counts, out)

    def factor_gradient_into(
        self, whole: Tensor | None, left: Tensor, right: Tensor, scale: float, add: bool
    ) -> Tensor:
        """Does what `weight_gradient_into` does, for a `left` that is only as wide as LoRA's rank."""
        if whole is None:
            whole = left.new_empty(self.all_experts, left.shape[1], right.shape[1])
        self.kernels.factor_gradient(left, right, self.counts, self._own(whole), scale, add)
        return whole

    def _own(self, stack: Tensor) -> Tensor:
        return stack[self.first : self.first + len(self.counts)]

    def _gemm(self, left: Tensor, weights: Matrices, out: Tensor) -> None:
        if isinstance(weights, PackedWeights):
            return self._packed_gemm(left, weights, out)
        few_rows = max(self.kernels.gemm_few_rows(left, weights, self.first, self.counts, out), 0)
        start = 0
        for expert, count in enumerate(self.counts, self.first):
            if count > few_rows:
                torch.mm(left[start : start + count], weights[expert], out=out[start : start + count])
            start += count

    def _packed_gemm(self, left: Tensor, weights: PackedWeights, out: Tensor) -> None:
        packed, packing, is_transposed = self._own(weights.stack), weights.packing, weights.is_transposed
        few_rows = max(self.kernels.gemm_few_rows_packed(left, packed, packing, is_transposed, self.counts, out), 0)
        if max(self.counts) <= few_rows:
            return
        decoded = left.new_empty(1, packing.rows, packing.columns)
        matrix = decoded[0].T if is_transposed else decoded[0]
        for expert, rows, result in zip(packed.split(1), left.split(self.counts), out.split(self.counts), strict=True):
            if len(rows) > few_rows:
                self.kernels.decode(expert, packing, decoded)
                torch.mm(rows, matrix, out=result)


def split_into_blocks(expert_input: ExpertInput) -> list[Block]:
    """Cuts the experts into one or more blocks, each of which ends as soon as it has enough rows."""
    offsets = [0, *expert_input.offsets.tolist()]
    counts = list(map(operator.sub, offsets[1:], offsets))
    experts, all_rows = len(counts), expert_input.gather_index.shape[0]
    blocks: list[Block] = []
    first = 0
    while first < experts:
        end = min(bisect.bisect_left(offsets, offsets[first] + _ROWS_WORTH_A_BLOCK), experts)
        has_all_rows = offsets[end] - offsets[first] == all_rows
        block = Block(
            kernels=expert_input.kernels,  # type: ignore[arg-type]
            first=first,
            counts=counts[first:end],
            rows=None if has_all_rows else slice(offsets[first], offsets[end]),
            all_rows=all_rows,
            all_experts=experts,
        )
        blocks.append(block)
        first = end
    return blocks
