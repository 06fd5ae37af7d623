"""Hand-written backward passes give first derivatives, in reverse mode. Asking them for more must be an error."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._compat.autograd import is_batched_gradient, is_in_dual_level, is_under_func_transform


def refuse_transforms(inputs: Iterable[Tensor | None]) -> None:
    """Raises under torch.func and in forward mode, whose tangents and batch dimensions the kernels would drop."""
    if is_under_func_transform():
        raise RuntimeError("moe_comm's experts do not work under torch.func's transforms: use torch.autograd.grad")
    if is_in_dual_level() and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise RuntimeError("moe_comm's experts have no forward-mode derivative: use backward, or finite differences")


def refuse_batched(grads: Iterable[Tensor]) -> None:
    if is_under_func_transform() or any(map(is_batched_gradient, grads)):
        raise RuntimeError(
            "moe_comm's experts take one gradient at a time: leave out is_grads_batched=True or vectorize=True"
        )


def first_order_only(grads: Sequence[Tensor | None], sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns `grads`, which under `create_graph=True` raise if they are differentiated.

    `sources` must lead to all that the gradients depend on. Torch's `once_differentiable` ties its error to none of
    it, so `torch.autograd.grad` would pass the error by, and return the rest of the derivative.
    """
    if not torch.is_grad_enabled():
        return list(grads)
    guarded = iter(_NoSecondDerivative.apply([grad for grad in grads if grad is not None], *sources))
    return [None if grad is None else next(guarded) for grad in grads]


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "moe_comm has no second derivatives, which a gradient penalty or a Hessian-vector product needs: "
            "take finite differences of gradients, or detach the gradient"
        )


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Returns `tensor` as it is, but with its gradient multiplied by `factor`."""
    return tensor if factor == 1 else _ScaleGradient.apply(tensor, factor)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.detach()  # A view of the input could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
