"""How a router's loss reaches the user's backward pass."""

from typing import Any

import torch
from torch import Tensor

from ..torch_compat import is_recomputing, is_reentrant_first_pass, write_once


class LatestLoss:
    """One layer's latest router loss. Each forward pass replaces it, so memory cannot grow."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        self.scale: float | Tensor | None = None  # If set, the layer adds the gradient itself.
        self.lost_its_graph = False

    def record(self, loss: Tensor | None, weights: Tensor, training: bool) -> Tensor:
        """Notes `loss`, and returns the routing `weights`, through which an attached loss gets its gradient."""
        if self.scale is None:
            if not is_recomputing():
                self.value = loss
                self.lost_its_graph = loss is not None and is_reentrant_first_pass(if_compiled=training)
        elif loss is not None:
            assert self.value is not None
            # In place, since a compiled checkpoint may not assign to an attribute.
            write_once(self.value, loss.detach(), add=False)
            return _WithLoss.apply(weights, loss * self.scale)
        return weights

    def attach(self, scale: float | Tensor | None, device: torch.device) -> None:
        if scale is None or self.scale is None or self.value is None or self.value.device != device:
            self.value = None if scale is None else torch.zeros((), dtype=torch.float32, device=device)
        self.scale, self.lost_its_graph = scale, False

    def __getstate__(self) -> dict[str, Any]:
        """A graph cannot be copied or pickled."""
        return {**vars(self), "value": None if self.value is None else self.value.detach()}


class _WithLoss(torch.autograd.Function):
    """Passes `weights` on. Backward goes on as if `loss` had been added to the total."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = loss.shape, loss.dtype
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(ctx.shape, dtype=ctx.dtype)
