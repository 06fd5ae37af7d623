"""How a router's loss reaches the user's backward pass.

A layer may be called several times in one call of the model, as in a looped transformer. So each loss is stored with
the calls of the modules round the layer, and `latest_losses` picks those of the latest call of the model.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import backward_retains_graph, is_recomputing, is_reentrant_first_pass
from .._compat.frames import running_module_calls

_call_numbers = itertools.count(1)


@dataclass(eq=False)
class _Entry:
    calls: list[tuple[int, int]]  # of each module round the layer, from the inside out: its id, and its call's number
    loss: Tensor | None  # None for a compiled call, whose loss is in `RouterLoss.compiled`
    lost_its_graph: bool = False

    def scope(self, modules: Collection[int]) -> tuple[int, int]:
        """The outermost call that is one of these modules'."""
        return next((call for call in reversed(self.calls) if call[0] in modules), self.calls[0])

    def release_after_backward(self, tensor: Tensor) -> None:
        """A finished graph would keep its gradient accumulators, which are bound to a stream, into the next step."""
        entry = weakref.ref(self)  # The graph holds the hook.

        def release(_: object) -> None:
            if (own := entry()) is not None and own.loss is not None and not backward_retains_graph():
                own.loss = own.loss.detach()

        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(release)


class RouterLoss:
    """One layer's router losses, since the outermost module round it was called. So memory cannot grow."""

    def __init__(self) -> None:
        self.scale: float | Tensor | None = None  # If set, the layer adds the gradient itself.
        self._entries: list[_Entry] = []
        # A compiled graph cannot look at the stack, and keeps one running sum. `mark_model_call` restarts it.
        self.compiled: Tensor | None = None
        self._compiled_lost_its_graph = self._is_in_model_call = self._has_begun_sum = self._is_whole_sum = False

    def record(self, loss: Tensor | None, gates: Tensor, *, shares_graph: bool) -> Tensor:
        """Notes `loss`, and returns the `gates`, through which an attached loss gets its gradient.

        `shares_graph` says that a backward pass through the gates alone also finishes the graph of the loss.
        """
        if loss is None and not self._entries:
            return gates
        if not is_recomputing():
            if self.scale is None:
                self.compiled = None
            elif loss is not None and self.compiled is not None:
                self.compiled.copy_(loss.detach())  # For an `aux_loss` that is itself compiled.
            entry = self._add(loss if loss is None or self.scale is None else loss.detach())
            entry.lost_its_graph = loss is not None and self.scale is None and is_reentrant_first_pass()
            if loss is not None and self.scale is None:
                for tensor in (loss, gates) if shares_graph else (loss,):
                    entry.release_after_backward(tensor)
        return gates if loss is None or self.scale is None else _WithLoss.apply(gates, loss * self.scale)

    def record_compiled(
        self, loss: Tensor | None, gates: Tensor, training: bool, note: Callable[..., None], mark: Tensor
    ) -> Tensor:
        """`record` for a layer that is compiled whole. `note` is the operation that calls `note_attached`."""
        if self.scale is not None:
            if loss is None:
                return gates
            assert self.compiled is not None
            # In place, since a compiled checkpoint may not assign to an attribute.
            note(self.compiled.data, loss.detach(), mark)
            return _WithLoss.apply(gates, loss * self.scale)
        if self._is_in_model_call and self._has_begun_sum and self.compiled is not None:
            loss = self.compiled if loss is None else self.compiled + loss
        self.compiled, self._has_begun_sum, self._is_whole_sum = loss, True, self._is_in_model_call
        self._compiled_lost_its_graph = loss is not None and is_reentrant_first_pass(if_compiled=training)
        return gates

    def count_compiled_call(self) -> None:
        """Runs each time that the compiled graph does."""
        if self.scale is None and not is_recomputing():
            self._add(None)

    def note_attached(self, figure: Tensor, loss: Tensor) -> None:
        if not is_recomputing():
            self._add(None)
            figure.add_(loss) if len(self._entries) > 1 else figure.copy_(loss)

    def mark_model_call(self, has_begun: bool) -> None:
        if self.scale is None:
            self._is_in_model_call, self._has_begun_sum = has_begun, False

    def attach(self, scale: float | Tensor | None, device: torch.device) -> None:
        if scale is None or self.scale is None or self.compiled is None or self.compiled.device != device:
            self.forget()
            self.compiled = None if scale is None else torch.zeros((), dtype=torch.float32, device=device)
        self.scale = scale

    def forget(self) -> None:
        """Lets go of the graph of a pass that has failed."""
        self._entries, self._compiled_lost_its_graph = [], False
        if self.scale is None:
            self.compiled = None

    def _add(self, loss: Tensor | None) -> _Entry:
        calls = [(id(module), own.setdefault(__name__, next(_call_numbers))) for module, own in running_module_calls()]
        entry = _Entry(calls or [(id(self), next(_call_numbers))], loss)
        if self._entries and self._entries[-1].calls[-1] != entry.calls[-1]:
            self._entries = []
        self._entries.append(entry)
        return entry

    def _losses(self, name: str, entries: list[_Entry]) -> Iterator[Tensor]:
        if self.compiled is not None and any(entry.loss is None for entry in entries):
            if self.scale is not None:
                yield self.compiled
                return
            if len(entries) > 1 and not self._is_whole_sum:
                raise RuntimeError(
                    f"layer {name!r} is compiled whole and was called {len(entries)} times, but only its last router "
                    "loss is at hand: call moe_comm.parallelize on the whole model, which also works in one process"
                )
            last = entries[-1]  # It takes the sum over, now that Python runs again.
            last.loss, last.lost_its_graph, self.compiled = self.compiled, self._compiled_lost_its_graph, None
            last.release_after_backward(last.loss)
        for entry in entries:
            require_graph(name, entry.lost_its_graph)
            if entry.loss is not None:
                yield entry.loss

    def compiled_loss(self, name: str) -> Tensor | None:
        require_graph(name, self._compiled_lost_its_graph)
        return self.compiled

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not been called yet. A graph could not be copied or pickled anyway."""
        return {**vars(RouterLoss()), "scale": self.scale, "compiled": None if self.scale is None else self.compiled}


def latest_losses(layers: Mapping[str, RouterLoss], modules: Collection[int]) -> Iterator[Tensor]:
    """Those of the latest call of a model. `modules` are the ids of all that it is made of.

    Where only parts of the model were called, as of a `ModuleList`, the latest call of each part counts.
    """
    latest = dict(sorted(entry.scope(modules) for layer in layers.values() for entry in layer._entries))
    for name, layer in layers.items():
        yield from layer._losses(name, [entry for entry in layer._entries if entry.scope(modules) in latest.items()])


def require_graph(name: str, has_lost_it: bool) -> None:
    if has_lost_it and torch.is_grad_enabled():
        raise RuntimeError(
            f"the router loss of layer {name!r} has no gradient, because reentrant checkpointing ran the "
            "layer without one: pass use_reentrant=False, or call moe_comm.attach_aux_loss(model, scale)"
        )


class _WithLoss(torch.autograd.Function):
    """Passes `gates` on. Backward goes on as if `loss` had been added to the total."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, loss: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = loss.shape, loss.dtype
        return gates.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(ctx.shape, dtype=ctx.dtype)
