"""Two-layer MLPs as grouped GEMMs, with a hand-written backward pass.

The gate is applied before the down-projection. The backward pass then needs only the pre-activations and the rows that
arrived: it gathers and activates again, and no `[expert rows, hidden]` tensor is ever saved.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from ..kernels import Activation, ExpertInput
from ..kernels.projections import Projections
from .weights import AnyActivation, ExpertWeights, activate, activate_backward


class _Operands(NamedTuple):
    """The tensors from which one chunk's weight gradients are computed."""

    rows: ExpertInput
    grad: ExpertInput
    grad_pre: Tensor
    hidden: Tensor


class GroupedExperts:
    """Implements `LocalExperts` with all experts in each GEMM, so that the offsets stay on the device.

    Args:
        trainable: For each of the weights, whether it wants a gradient.
        scale: Multiplies the weights' gradients.
        projections: Computes the products with the experts' matrices.
        thin_projections: Computes the products with a single column that biases need. A user's GEMMs are spared those.
        is_aligned: Whether there is padding among each expert's rows, and not only after the last expert's.
        saves: Whether the backward pass wants the pre-activations.
    """

    def __init__(
        self,
        activation: AnyActivation,
        trainable: Sequence[bool],
        scale: float,
        weights: ExpertWeights,
        *,
        projections: Projections,
        thin_projections: Projections,
        is_aligned: bool,
        saves: bool,
    ) -> None:
        self._activation = activation
        self._scale = scale
        self._weights = weights
        self._projections = projections
        self._thin_projections = thin_projections
        self._is_aligned = is_aligned
        self._saves = saves
        self._grads: dict[str, Tensor | None] = dict.fromkeys(compress(ExpertWeights._fields, trainable))
        self._deferred: list[_Operands] = []

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        up, down, up_bias, down_bias, *_ = self._weights
        if isinstance(self._activation, Activation):
            pre, hidden = self._projections.project_up(rows, up.mT, up_bias, self._activation, keeps_pre=self._saves)
        else:
            pre = self._pre_activations(rows)
            hidden = activate(rows.kernels, self._activation, pre, rows.gates)
            if self._is_aligned:
                _clear_padding(rows, hidden)
        return self._projections.project(rows, down.mT, hidden, down_bias), pre

    def input_gradients(
        self,
        rows: ExpertInput,
        activations: Tensor | None,
        grad: ExpertInput,
        *,
        for_tokens: bool,
        defer: bool,
        is_last: bool,
    ) -> tuple[Tensor | None, Tensor]:
        up, down, _, down_bias, *_ = self._weights
        activation = self._activation
        pre = self._pre_activations(rows) if activations is None else activations
        if isinstance(activation, Activation):
            grad_pre, grad_gates, hidden = self._projections.project_down_backward(grad, down, activation, pre)
        else:
            grad_hidden = self._projections.project(grad, down)
            grad_pre, grad_gates, hidden = activate_backward(rows.kernels, activation, grad_hidden, pre, rows.gates)
            if self._is_aligned:
                _clear_padding(rows, grad_pre, hidden)
        if down_bias is not None:
            grad_gates += self._thin_projections.project(grad, down_bias[:, :, None]).squeeze(1)
        if self._grads:
            self._deferred.append(_Operands(rows=rows, grad=grad, grad_pre=grad_pre, hidden=hidden))
        del pre, hidden  # Unless the weight gradients are deferred, this memory can serve the next GEMM.
        if is_last:
            del self._weights  # Borrowed weights are freed now, and not only after the weight gradients.
        if not defer:
            self._add_weight_gradients(is_last)
        grad_rows = self._projections.project(rows, up, grad_pre) if for_tokens else None
        return grad_rows, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        if self._deferred:
            self._add_weight_gradients(is_last=True)
        up, down, up_bias, down_bias, *factors = map(self._grads.get, ExpertWeights._fields)
        up_bias = None if up_bias is None else up_bias.squeeze(2)
        down_bias = None if down_bias is None else down_bias.squeeze(2)
        return [up, down, up_bias, down_bias, *factors]

    def _pre_activations(self, rows: ExpertInput) -> Tensor:
        pre, _ = self._projections.project_up(rows, self._weights.up.mT, self._weights.up_bias, None, keeps_pre=True)
        assert pre is not None
        return pre

    def _add_weight_gradients(self, is_last: bool) -> None:
        for name, total in self._grads.items():
            projections = self._thin_projections if name.endswith("bias") else self._projections
            self._grads[name] = projections.sum_weight_gradients(
                _factors(name, self._deferred), self._scale, total, rows_first=name.startswith("down"), is_last=is_last
            )
        self._deferred = []


def _factors(name: str, chunks: list[_Operands]) -> list[tuple[ExpertInput, Tensor]]:
    """Returns each chunk's two operands whose product is the gradient of the weight `name`. A bias has a column."""
    factors = []
    for rows, grad, grad_pre, hidden in chunks:
        if name == "up":
            factors.append((rows, grad_pre))
        elif name == "down":
            factors.append((grad, hidden))
        elif name == "up_bias":
            held = len(rows.local) + (0 if rows.received is None else len(rows.received))
            factors.append((replace(rows, local=hidden.new_ones(held, 1), received=None), grad_pre))
        else:
            factors.append((grad, rows.gates[:, None].to(hidden.dtype)))
    return factors


def _clear_padding(rows: ExpertInput, *tensors: Tensor) -> None:
    """A model's own activation may give NaN for a row of zeros, and a gate of 0 would not remove that."""
    for tensor in tensors:
        tensor.masked_fill_(rows.gather_index[:, None] < 0, 0)
