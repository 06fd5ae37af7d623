"""Two-layer MLPs as grouped GEMMs, with a hand-written backward pass.

The gate is applied before the down-projection. Backward then needs only the pre-activations and the rows that
arrived: it gathers and activates again, and no `[expert rows, hidden]` tensor is ever saved.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import Activation, ExpertInput
from .weights import AnyActivation, ExpertWeights, activate, activate_backward


class _Operands(NamedTuple):
    """Those of one chunk's weight gradients."""

    rows: ExpertInput
    grad: ExpertInput
    grad_pre: Tensor
    hidden: Tensor


class GroupedExperts:
    """See `interface.LocalExperts`. All experts go into each GEMM, and the offsets stay on the device.

    Args:
        trainable: For each of the weights, whether it wants a gradient.
        scale: Multiplies the weights' gradients.
        gemms: `kernels.unfused_gemms`, or Triton's fused ones.
        saves: Whether the pre-activations are wanted for backward.
    """

    def __init__(
        self,
        activation: AnyActivation,
        trainable: Sequence[bool],
        scale: float,
        weights: Sequence[Any],
        gemms: Any,
        saves: bool,
    ) -> None:
        self._activation, self._weights, self._scale = activation, ExpertWeights(*weights), scale
        self._gemms, self._saves = gemms, saves
        self._grads: dict[str, Tensor | None] = {
            name: None for name, wants in zip(ExpertWeights._fields, trainable, strict=False) if wants
        }
        self._deferred: list[_Operands] = []

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        gemms, activation, (up, down, up_bias, down_bias) = self._gemms, self._activation, self._weights
        if isinstance(activation, Activation):
            pre, hidden = gemms.project_up(rows, up.mT, up_bias, activation, keeps_pre=self._saves)
        else:
            pre = self._pre_activations(rows)
            hidden = activate(rows.kernels, activation, pre, rows.gates)
        return gemms.gemm(rows, down.mT, hidden, down_bias), pre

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
        gemms, activation, (up, down, _, down_bias) = self._gemms, self._activation, self._weights
        pre = self._pre_activations(rows) if activations is None else activations
        if isinstance(activation, Activation):
            grad_pre, grad_gates, hidden = gemms.project_down_backward(grad, down, activation, pre)
        else:
            grad_hidden = gemms.gemm(grad, down)
            grad_pre, grad_gates, hidden = activate_backward(rows.kernels, activation, grad_hidden, pre, rows.gates)
        if down_bias is not None:
            grad_gates += gemms.gemm(grad, down_bias[:, :, None]).squeeze(1)
        if self._grads:
            self._deferred.append(_Operands(rows, grad, grad_pre, hidden))
        del pre, hidden  # Unless deferred, their memory can serve the next GEMM.
        if is_last:
            del self._weights  # Borrowed ones must not wait for the weight gradients.
        if not defer:
            self._add_weight_gradients(is_last)
        return gemms.gemm(rows, up, grad_pre) if for_tokens else None, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        if self._deferred:
            self._add_weight_gradients(is_last=True)
        up, down, *biases = (self._grads.get(name) for name in ExpertWeights._fields)
        return [up, down, *(None if bias is None else bias.squeeze(2) for bias in biases)]

    def _pre_activations(self, rows: ExpertInput) -> Tensor:
        return self._gemms.project_up(rows, self._weights.up.mT, self._weights.up_bias, None, keeps_pre=True)[0]

    def _add_weight_gradients(self, is_last: bool) -> None:
        for name, total in self._grads.items():
            factors, rows_first = [_factors(name, chunk) for chunk in self._deferred], name.startswith("down")
            self._grads[name] = self._gemms.weight_gradient(
                factors, self._scale, total, rows_first=rows_first, is_last=is_last
            )
        self._deferred = []


def _factors(name: str, chunk: _Operands) -> tuple[ExpertInput, Tensor]:
    """The two that the gradient of a weight is the product of. A bias's is one more GEMM, with a single column."""
    rows, grad, grad_pre, hidden = chunk
    if name == "up_bias":
        held = len(rows.own) + (0 if rows.received is None else len(rows.received))
        return replace(rows, own=hidden.new_ones(held, 1), received=None), grad_pre
    if name == "down_bias":
        return grad, rows.gates[:, None].to(hidden.dtype)
    return (rows, grad_pre) if name == "up" else (grad, hidden)
