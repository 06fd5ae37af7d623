"""What stacked experts are made of: their weights, and an activation."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._util.autocast import autocast_dtype
from ..kernels import Activation, Kernels
from ..kernels.packing import Packings

#: An activation that the kernels know, or any function that treats each row on its own.
AnyActivation = Activation | Callable[[Tensor], Tensor]

Projection = Literal["up", "down"]


class Factors(NamedTuple):
    """What LoRA adds to one projection. Each expert's matrix gains `b.T @ a`."""

    a: Tensor  # [experts, LoRA rank, in]
    b: Tensor  # [experts, LoRA rank, out], with the adapter's scaling


class ExpertWeights(NamedTuple):
    """The stacks that a pass computes with.

    A projection with factors computes `x @ matrix.T + (x @ a.T) @ b`. So `b` is LoRA's B transposed and times its
    scaling, and both factors have a row for each rank of the adapter. They are contiguous.
    """

    up: Tensor  # [experts, width, hidden], where the width is ffn, or 2 * ffn if gated; or packed, [experts, bytes]
    down: Tensor  # [experts, hidden, ffn], or packed
    up_bias: Tensor | None = None  # [experts, width]
    down_bias: Tensor | None = None  # [experts, hidden]
    up_a: Tensor | None = None  # [experts, LoRA rank, hidden]
    up_b: Tensor | None = None  # [experts, LoRA rank, width]
    down_a: Tensor | None = None  # [experts, LoRA rank, ffn]
    down_b: Tensor | None = None  # [experts, LoRA rank, hidden]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ExpertWeights":
        stacks: list[Any] = [None if stack is None else function(stack) for stack in self]
        return ExpertWeights(*stacks)

    def for_tokens(self, tokens: Tensor) -> "ExpertWeights":
        """Returns the weights in the dtype of `tokens`. Without autocast, they must have that dtype already.

        Packed stacks stay as they are, since they can be decoded to any dtype.
        """
        weights = self
        if autocast_dtype(tokens.device):
            weights = self.map(lambda stack: stack.to(tokens.dtype) if stack.is_floating_point() else stack)
        if weights.up.dtype not in (tokens.dtype, torch.uint8) or weights.up.device != tokens.device:
            raise ValueError(
                f"x is {tokens.dtype} on {tokens.device}, but the experts are {weights.up.dtype} on "
                f"{weights.up.device}: convert one of them, or use torch.autocast"
            )
        return weights


class Stacked(NamedTuple):
    """All that a pass needs to know of stacked experts."""

    weights: ExpertWeights
    activation: AnyActivation
    packings: Packings | None = None  # None if `up` and `down` are floats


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
