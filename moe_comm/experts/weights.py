"""What stacked experts are made of: their weights, and an activation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.autocast import autocast_dtype
from ..kernels import Activation, Kernels

#: An activation that the kernels know, or any function that treats each row on its own.
AnyActivation = Activation | Callable[[Tensor], Tensor]


class ExpertWeights(NamedTuple):
    """The stacks that a pass computes with."""

    up: Tensor  # [experts, ffn, hidden], or [experts, 2 * ffn, hidden] if gated
    down: Tensor  # [experts, hidden, ffn]
    up_bias: Tensor | None = None  # [experts, ffn] or [experts, 2 * ffn]
    down_bias: Tensor | None = None  # [experts, hidden]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ExpertWeights":
        biases = [None if bias is None else function(bias) for bias in (self.up_bias, self.down_bias)]
        return ExpertWeights(function(self.up), function(self.down), *biases)

    def for_tokens(self, tokens: Tensor) -> "ExpertWeights":
        """Returns the weights in the dtype of `tokens`. Without autocast, they must have that dtype already."""
        weights = self.map(lambda weight: weight.to(tokens.dtype)) if autocast_dtype(tokens.device) else self
        if (weights.up.dtype, weights.up.device) != (tokens.dtype, tokens.device):
            raise ValueError(
                f"x is {tokens.dtype} on {tokens.device}, but the experts are {weights.up.dtype} on "
                f"{weights.up.device}: convert one of them, or use torch.autocast"
            )
        return weights


def activate(kernels: Kernels, activation: AnyActivation, pre: Tensor, gates: Tensor) -> Tensor:
    """Returns the activation of each row of `pre`, times that row's gate."""
    if isinstance(activation, Activation):
        return kernels.activate(activation, pre, gates)
    return (activation(pre) * gates[:, None]).to(pre.dtype).contiguous()


def activate_backward(
    kernels: Kernels, activation: AnyActivation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `pre` and of `gates`, and the result of `activate`, which it computes again."""
    if isinstance(activation, Activation):
        return kernels.activate_backward(activation, grad, pre, gates)
    with torch.enable_grad():
        inputs = pre.detach().requires_grad_(), gates.detach().requires_grad_()
        hidden = activate(kernels, activation, *inputs)
    grad_pre, grad_gates = torch.autograd.grad(hidden, inputs, grad)
    return grad_pre.contiguous(), grad_gates, hidden.detach()
