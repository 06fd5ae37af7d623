"""The experts' GEMMs together with the gathers, biases and activations round them.

`UnfusedProjections` runs these as separate kernels round any `Gemms`, and is the definition. Triton's `FusedGemms` does
each projection in one kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .expert_input import ExpertInput
from .gemms import Gemms
from .interface import Activation, accumulation_dtype
from .packed_weights import PackedWeights, multiply_packed

#: The experts' matrices, `[experts, k, n]`. A tensor may have any strides.
Matrices = Tensor | PackedWeights


class LowRank(NamedTuple):
    """The term `narrow @ factor` that LoRA adds to a product. Both tensors are contiguous."""

    narrow: Tensor  # [expert rows, LoRA rank]: the product's left operand times the other factor
    factor: Tensor  # [experts, LoRA rank, n]


class Projections(Protocol):
    """The parts of both passes through stacked experts that contain a GEMM.

    A result has a row for each expert row, and its rows after the last expert's are undefined. A `low_rank` term is
    added to the product with the weights, before any activation.
    """

    def project_up(
        self,
        rows: ExpertInput,
        weights: Matrices,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        keeps_pre: bool,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the pre-activations `rows @ weights + bias` if `keeps_pre`, and any `activation` times the gates."""

    def project(
        self,
        rows: ExpertInput,
        weights: Matrices,
        left: Tensor | None = None,
        bias: Tensor | None = None,
        low_rank: LowRank | None = None,
    ) -> Tensor:
        """Returns `left @ weights + gates * bias`. `left` has a row for each expert row, and defaults to `rows`."""

    def project_down_backward(
        self, grad: ExpertInput, weights: Matrices, activation: Activation, pre: Tensor, low_rank: LowRank | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `Kernels.activate_backward` gives for the gradient `grad @ weights`."""

    def sum_weight_gradients(
        self,
        chunks: Sequence[tuple[ExpertInput, Tensor]],
        scale: float,
        total: Tensor | None,
        *,
        rows_first: bool,
        is_last: bool,
    ) -> Tensor:
        """Returns, for each expert, the sum of `scale * rows.T @ other` over the pairs `(rows, other)` in `chunks`.

        Unless `rows_first`, the products are transposed. They are added to `total`, which is an earlier call's result.
        The sum stays in at least fp32 until the call that `is_last`.
        """

    def narrow(self, rows: ExpertInput, factor: Tensor, left: Tensor | None = None) -> Tensor:
        """Returns `left @ factor.mT` for a factor `[experts, LoRA rank, k]`. `left` is as in `project`."""

    def add_low_rank(self, rows: ExpertInput, low_rank: LowRank, out: Tensor) -> None:
        """Adds the term to `out`, which is contiguous."""

    def sum_factor_gradients(
        self, chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float, total: Tensor | None, *, is_last: bool
    ) -> Tensor:
        """Does what `sum_weight_gradients` does without `rows_first`, where each pair's second tensor is narrow."""


class UnfusedProjections:
    """Implements `Projections` by a plain `Gemms`, with separate kernels for the gathers and the activations.

    Args:
        thin: Adds the low-rank terms. By default, `gemms` computes those too.
    """

    def __init__(self, gemms: Gemms, thin: Projections | None = None) -> None:
        self._gemms = gemms
        self._thin = thin

    def project_up(
        self,
        rows: ExpertInput,
        weights: Matrices,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        keeps_pre: bool,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        pre = self.project(rows, weights, low_rank=low_rank)
        if bias is not None:
            pre += bias[_expert_of_row(rows)]
        hidden = None if activation is None else rows.kernels.activate(activation, pre, rows.gates)
        return (pre if keeps_pre else None), hidden

    def project(
        self,
        rows: ExpertInput,
        weights: Matrices,
        left: Tensor | None = None,
        bias: Tensor | None = None,
        low_rank: LowRank | None = None,
    ) -> Tensor:
        if isinstance(weights, PackedWeights):
            out = multiply_packed(self._gemms, rows, rows.gather() if left is None else left, weights)
        else:
            out = self._gemms.multiply(rows.gather() if left is None else left, weights, rows.offsets)
        if low_rank is not None:
            (self._thin or self).add_low_rank(rows, low_rank, out)
        if bias is not None:
            out.addcmul_(rows.gates[:, None], bias[_expert_of_row(rows)])
        return out

    def project_down_backward(
        self, grad: ExpertInput, weights: Matrices, activation: Activation, pre: Tensor, low_rank: LowRank | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_hidden = self.project(grad, weights, low_rank=low_rank)
        return grad.kernels.activate_backward(activation, grad_hidden, pre, grad.gates)

    def sum_weight_gradients(
        self,
        chunks: Sequence[tuple[ExpertInput, Tensor]],
        scale: float,
        total: Tensor | None,
        *,
        rows_first: bool,
        is_last: bool,
    ) -> Tensor:
        offsets, rows, other = _merged(chunks, scale)
        left, right = (rows, other) if rows_first else (other, rows)
        product = self._gemms.weight_gradient(left, right, offsets)
        if total is not None:
            product = total.add_(product)
        return product.to(other.dtype if is_last else accumulation_dtype(other.dtype))

    def narrow(self, rows: ExpertInput, factor: Tensor, left: Tensor | None = None) -> Tensor:
        return self.project(rows, factor.mT, left)

    def add_low_rank(self, rows: ExpertInput, low_rank: LowRank, out: Tensor) -> None:
        out += self.project(rows, low_rank.factor, low_rank.narrow)

    def sum_factor_gradients(
        self, chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float, total: Tensor | None, *, is_last: bool
    ) -> Tensor:
        return self.sum_weight_gradients(chunks, scale, total, rows_first=False, is_last=is_last)


def _merged(chunks: Sequence[tuple[ExpertInput, Tensor]], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Joins the chunks expert by expert, and returns the offsets, the rows times `scale`, and the other operand.

    Scaling and copying the operands moves fewer bytes than scaling and adding the products would. The offsets are sums
    of the chunks' offsets, so they keep any alignment that those have.
    """
    first, first_other = chunks[0]
    if len(chunks) == 1:
        rows = first.local.new_empty(first_other.shape[0], first.local.shape[1])
        first.kernels.merge(first.local, first.received, first.gather_index, first.offsets[None], 0, scale, rows)
        return first.offsets, rows, first_other
    size = sum(other.shape[0] for _, other in chunks)
    rows = first.local.new_empty(size, first.local.shape[1])
    offsets = torch.stack([part.offsets for part, _ in chunks])
    others = first_other.new_empty(size, first_other.shape[1])
    for number, (part, other) in enumerate(chunks):
        part.kernels.merge(part.local, part.received, part.gather_index, offsets, number, scale, rows)
        part.kernels.merge(other, None, None, offsets, number, 1.0, others)
    return offsets.sum(0, dtype=torch.int32), rows, others


def _expert_of_row(rows: ExpertInput) -> Tensor:
    numbers = torch.arange(len(rows.gather_index), dtype=torch.int32, device=rows.offsets.device)
    return torch.searchsorted(rows.offsets[:-1], numbers, right=True)
