"""The experts' GEMMs together with the gathers, biases and activations round them.

`UnfusedProjections` runs these as separate kernels round any `Gemms`, and is the definition. Triton's `FusedGemms` does
each projection in one kernel.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .expert_input import ExpertInput
from .gemms import Gemms
from .interface import Activation, accumulation_dtype


class Projections(Protocol):
    """The parts of both passes through stacked experts that contain a GEMM.

    Weights are `[experts, k, n]`, with any strides. A result has a row for each expert row, and its rows after the last
    expert's are undefined.
    """

    def project_up(
        self, rows: ExpertInput, weights: Tensor, bias: Tensor | None, activation: Activation | None, *, keeps_pre: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the pre-activations `rows @ weights + bias` if `keeps_pre`, and any `activation` times the gates."""

    def project(
        self, rows: ExpertInput, weights: Tensor, left: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Returns `left @ weights + gates * bias`. `left` has a row for each expert row, and defaults to `rows`."""

    def project_down_backward(
        self, grad: ExpertInput, weights: Tensor, activation: Activation, pre: Tensor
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


class UnfusedProjections:
    """Implements `Projections` by a plain `Gemms`, with separate kernels for the gathers and the activations."""

    def __init__(self, gemms: Gemms) -> None:
        self._gemms = gemms

    def project_up(
        self, rows: ExpertInput, weights: Tensor, bias: Tensor | None, activation: Activation | None, *, keeps_pre: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        pre = self._gemms.multiply(rows.gather(), weights, rows.offsets)
        if bias is not None:
            pre += bias[_expert_of_row(rows)]
        hidden = None if activation is None else rows.kernels.activate(activation, pre, rows.gates)
        return (pre if keeps_pre else None), hidden

    def project(
        self, rows: ExpertInput, weights: Tensor, left: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        out = self._gemms.multiply(rows.gather() if left is None else left, weights, rows.offsets)
        if bias is not None:
            out.addcmul_(rows.gates[:, None], bias[_expert_of_row(rows)])
        return out

    def project_down_backward(
        self, grad: ExpertInput, weights: Tensor, activation: Activation, pre: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_hidden = self._gemms.multiply(grad.gather(), weights, grad.offsets)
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
