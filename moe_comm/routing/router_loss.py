"""Carries one layer's router loss to the user's backward pass.

The layer keeps the loss of each run for as long as a call of a module around it is under way. `layer/model_calls.py`
notes those calls, and picks the runs that `aux_loss` adds up.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import backward_retains_graph, is_recomputing, is_reentrant_first_pass

#: Puts the layers' runs and the modules' calls in order.
clock = itertools.count(1)


@dataclass(eq=False)
class _Run:
    """One forward pass of the layer."""

    tick: int
    loss: Tensor | None  # A compiled run has None here, and its loss in `RouterLoss.compiled`.
    trains: bool  # whether a backward pass can follow it
    follows: int = 0  # the tick of the run before it, if that is of the same kind and was never used
    hides_training: bool = False  # whether it has no gradients, and comes after a training run that was never used
    lost_its_graph: bool = False
    is_used: bool = False  # whether `aux_loss` or a backward pass has come to it

    def watch_backward(self, tensor: Tensor, *, frees_loss: bool) -> None:
        """Notes a backward pass through `tensor`, and lets go of the loss's graph if that pass finishes it.

        A finished graph would keep its gradient accumulators, which are bound to a stream, into the next step.
        """
        reference = weakref.ref(self)  # The graph holds the hook, and the run holds the graph.

        def on_backward(_: object) -> None:
            if (run := reference()) is not None:
                run.is_used = True
                if frees_loss and run.loss is not None and not backward_retains_graph():
                    run.loss = run.loss.detach()

        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(on_backward)


@dataclass
class _Collection:
    """Whether any loss of a layer has ever been trained on. A graph holds this, so it must not lead back to a loss."""

    was_possible: bool = False
    has_happened: bool = False

    def note(self, _: object) -> None:
        self.has_happened = True


class RouterLoss:
    """Holds one layer's router losses since the outermost module around it was called, so memory cannot grow."""

    def __init__(self) -> None:
        self.scale: float | Tensor | None = None  # If this is set, the layer adds the gradient itself.
        self.is_expected = False  # whether the router may have a loss
        self.open_calls: dict[object, int] = {}  # the tick at which each call around the layer began, by its hooks
        self._runs: list[_Run] = []
        self._collection = _Collection()
        # A compiled graph keeps one running sum in place of the runs' losses. `mark_model_call` restarts it.
        self.compiled: Tensor | None = None
        self._compiled_lost_its_graph = False
        self._is_in_model_call = False
        self._has_begun_sum = False
        self._is_whole_sum = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not been called yet. A graph could not be copied or pickled anyway."""
        compiled = None if self.scale is None else self.compiled
        return {**vars(RouterLoss()), "scale": self.scale, "is_expected": self.is_expected, "compiled": compiled}

    def record(self, loss: Tensor | None, gates: Tensor, *, shares_graph: bool) -> Tensor:
        """Notes `loss`, and returns the `gates`, through which an attached loss gets its gradient.

        `shares_graph` says that a backward pass through the gates alone also finishes the graph of the loss.
        """
        if loss is None and not self._runs:
            return gates
        if not is_recomputing():
            self._keep(loss, gates, shares_graph)
        if loss is None or self.scale is None:
            return gates
        # The product saves its scale, and a loop may write the next one into that tensor before the backward pass.
        return _WithLoss.apply(gates, loss * (self.scale.clone() if isinstance(self.scale, Tensor) else self.scale))

    def _keep(self, loss: Tensor | None, gates: Tensor, shares_graph: bool) -> None:
        lacks_graph = is_reentrant_first_pass()
        run = self._add_run(loss, trains=torch.is_grad_enabled() or lacks_graph)
        if self.scale is None:
            self.compiled = None
        if loss is None:
            run.is_used = True  # There is nothing to miss.
            return
        self.is_expected = True
        if not self._collection.has_happened:
            self._collection.was_possible |= lacks_graph or loss.requires_grad
            self._collection.has_happened = self.scale is not None
            if loss.grad_fn is not None:
                loss.grad_fn.register_prehook(self._collection.note)
        run.watch_backward(gates, frees_loss=shares_graph)
        if self.scale is None:
            run.lost_its_graph = lacks_graph
            run.watch_backward(loss, frees_loss=True)
        else:
            run.loss = loss.detach()
            if self.compiled is not None:
                self.compiled.copy_(run.loss)  # An `aux_loss` that is itself compiled reads it there.

    def record_compiled(
        self, loss: Tensor | None, gates: Tensor, training: bool, note: Callable[..., None], mark: Tensor
    ) -> Tensor:
        """Does what `record` does, for a layer that is compiled whole. The operation `note` calls `note_attached`."""
        if self.scale is not None:
            if loss is None:
                return gates
            assert self.compiled is not None
            # The figure changes in place, since a compiled checkpoint may not assign to an attribute.
            note(self.compiled.data, loss.detach(), mark)
            return _WithLoss.apply(gates, loss * self.scale)
        if self._is_in_model_call and self._has_begun_sum and self.compiled is not None:
            loss = self.compiled if loss is None else self.compiled + loss
        self.compiled = loss
        self._has_begun_sum = True
        self._is_whole_sum = self._is_in_model_call
        self._compiled_lost_its_graph = loss is not None and is_reentrant_first_pass(if_compiled=training)
        return gates

    def count_compiled_call(self) -> None:
        """Notes a run. The layer's compiled operation calls it each time that its graph runs."""
        if self.scale is None and not is_recomputing():
            self._add_run(None, trains=False)

    def note_attached(self, figure: Tensor, loss: Tensor) -> None:
        """Adds the `loss` of a compiled run to the `figure` that `aux_loss` shows."""
        if is_recomputing():
            return
        self._add_run(None, trains=False)
        if len(self._runs) > 1:
            figure.add_(loss)
        else:
            figure.copy_(loss)

    def mark_model_call(self, has_begun: bool) -> None:
        """Restarts the sum of a compiled graph, where a call of the parallelized model begins or ends."""
        if self.scale is None:
            self._is_in_model_call = has_begun
            self._has_begun_sum = False

    def attach(self, scale: float | Tensor | None, device: torch.device) -> None:
        if scale is None or self.scale is None or self.compiled is None or self.compiled.device != device:
            self.forget()
            self.compiled = None if scale is None else torch.zeros((), dtype=torch.float32, device=device)
        self.scale = scale

    def forget(self) -> None:
        """Lets go of the losses and their graphs, as after a pass that has failed."""
        self._runs = []
        self._compiled_lost_its_graph = False
        if self.scale is None:
            self.compiled = None

    def _add_run(self, loss: Tensor | None, *, trains: bool) -> _Run:
        run = _Run(next(clock), loss, trains)
        if self._runs:
            previous = self._runs[-1]
            if not previous.is_used:
                run.follows = previous.tick if previous.trains == trains else 0
                run.hides_training = not trains and (previous.trains or previous.hides_training)
            oldest_wanted = min(self.open_calls.values(), default=run.tick)
            if self._runs[0].tick < oldest_wanted:
                self._runs = [earlier for earlier in self._runs if earlier.tick > oldest_wanted]
        self._runs.append(run)
        return run

    @property
    def is_uncollected(self) -> bool:
        """Whether the layer has had losses to train on, and no backward pass has come to any of them."""
        return self._collection.was_possible and not self._collection.has_happened and self.scale is None

    @property
    def latest_tick(self) -> int:
        return self._runs[-1].tick if self._runs else 0

    @property
    def ran_in_graph(self) -> bool:
        """Whether the latest run was part of a compiled graph."""
        return self.compiled is not None and bool(self._runs) and self._runs[-1].loss is None

    def note_use(self) -> None:
        """Notes that `aux_loss` has had its chance to read the losses so far."""
        for run in self._runs:
            run.is_used = True

    def was_used_since(self, tick: int) -> bool:
        return any(run.is_used and run.tick > tick for run in self._runs)

    def since(self, tick: int, in_doubt_after: float, name: str) -> Iterator[Tensor]:
        """Yields the losses of the runs from `tick` on.

        It raises if that leaves out an unused run after `in_doubt_after`, which may be of the same call of the model.
        """
        runs = [run for run in self._runs if run.tick >= tick]
        if not runs:
            return
        may_miss_a_run = runs[0].follows > min(tick, in_doubt_after)
        if self.compiled is not None and any(run.loss is None for run in runs):
            if self.scale is not None:
                yield self.compiled
                return
            if not self._is_whole_sum and (len(runs) > 1 or may_miss_a_run):
                times = len(runs) if len(runs) > 1 else "several"
                raise RuntimeError(
                    f"layer {name!r} is compiled whole and was called {times} times, but only its last router "
                    "loss is at hand: call moe_comm.parallelize on the whole model, which also works in one process"
                )
            self._take_over_sum(runs[-1], self.compiled)
        elif any(run.loss is not None for run in runs):
            if may_miss_a_run:
                raise RuntimeError(
                    f"layer {name!r} has run several times, and aux_loss cannot tell which runs belong to the latest "
                    "call of the model: call moe_comm.parallelize first, and call model(...) and not model.forward(...)"
                    ". If you call parts of the model, ask for each part's aux_loss after its call"
                )
            if self.scale is None and torch.is_grad_enabled() and all(run.hides_training for run in runs):
                raise RuntimeError(
                    f"the router loss of layer {name!r} has no gradient, because a pass without gradients has "
                    "followed the training pass: call aux_loss before that pass, or under torch.no_grad() to log it"
                )
        for run in runs:
            _require_graph(name, run.lost_its_graph)
            if run.loss is not None:
                yield run.loss

    def _take_over_sum(self, run: _Run, total: Tensor) -> None:
        """Moves a compiled graph's sum to its last run, where a backward pass can release it."""
        run.loss = total
        run.lost_its_graph = self._compiled_lost_its_graph
        run.follows = 0
        run.hides_training = False
        run.watch_backward(total, frees_loss=True)
        self.compiled = None

    def compiled_loss(self, name: str) -> Tensor | None:
        _require_graph(name, self._compiled_lost_its_graph)
        return self.compiled


def _require_graph(name: str, has_lost_it: bool) -> None:
    if has_lost_it and torch.is_grad_enabled():
        raise RuntimeError(
            f"the router loss of layer {name!r} has no gradient, because reentrant checkpointing ran the "
            "layer without one: pass use_reentrant=False, or call moe_comm.attach_aux_loss(model, scale)"
        )


class _WithLoss(torch.autograd.Function):
    """Passes `gates` on. The backward pass goes on as if `loss` had been added to the total."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, loss: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = loss.shape, loss.dtype
        return gates.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(ctx.shape, dtype=ctx.dtype)
