"""Runs an operation as two autograd nodes, with a gap between them for other work.

Autograd runs nodes in the reverse order of their creation. So whatever is computed between `launch` and `wait`
has its backward pass between theirs, and overlaps the gradients' exchanges just as it did the tokens'.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..torch_compat import without_autocast
from .schedule import run_to_end

T = TypeVar("T")
Tensors = Sequence[Tensor | None]


class Operation(Protocol):
    """Two generators that each pause exactly once, with exchanges in flight."""

    def forward(self, *inputs: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        """Returns the outputs, and the tensors that backward needs."""

    def backward(self, saved: Any, *grads: Tensor) -> Generator[None, None, Tensors]:
        """Returns a gradient or None for each input."""


class Pending(Generic[T]):
    """An exchange in flight. Every rank must call `wait`."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


def launch(operation: Operation, inputs: Tensors, differentiable: bool) -> Callable[[], tuple[Tensor, ...]]:
    """Starts `operation`, and returns the function that finishes it."""
    assert inputs[0] is not None
    call = _Call(operation, inputs[0].device)
    if not differentiable:
        call.start(operation.forward(*(None if tensor is None else tensor.detach() for tensor in inputs)))
        return lambda: call.finish()[0]
    # A rank whose own inputs need no gradient must still serve the others in backward.
    anchor = torch.empty(0, device=call.device, requires_grad=True)
    ticket = _Start.apply(call, anchor, *inputs)
    return lambda: _Wait.apply(call, ticket)


class _Call:
    """Holds the paused generator of whichever pass is under way."""

    def __init__(self, operation: Operation, device: torch.device) -> None:
        self.operation, self.device = operation, device
        self._steps: Generator[None, None, Any] | None = None

    def start(self, steps: Generator[None, None, Any]) -> None:
        self._steps = steps
        with without_autocast(self.device):
            next(steps)

    def finish(self) -> Any:
        steps, self._steps = self._steps, None
        if steps is None:
            raise RuntimeError(
                "an MoE layer computes the gradients of its inputs and weights in one pass, so backward cannot "
                "be split in two: use a pipeline schedule that is not a zero-bubble one"
            )
        with without_autocast(self.device):
            return run_to_end(steps)


class _Start(torch.autograd.Function):
    """Takes every input, so that a backward pass that wants any gradient also waits for its exchanges."""

    @staticmethod
    def forward(ctx: Any, call: _Call, anchor: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.call = call
        call.start(call.operation.forward(*inputs))
        return torch.empty_like(anchor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = zip(ctx.call.finish(), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(grad if needed else None for grad, needed in grads)


class _Wait(torch.autograd.Function):
    """Saves last, and always saves something.

    Activation checkpointing recomputes at the first use of a saved tensor, and stops after the last one is
    saved. This way every rank starts and stops at the same place, with nothing in flight.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        outputs, saved = call.finish()
        ctx.save_for_backward(ticket, *saved)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ticket, *saved = ctx.saved_tensors
        ctx.call.start(ctx.call.operation.backward(saved, *grads))
        return None, torch.empty_like(ticket)
