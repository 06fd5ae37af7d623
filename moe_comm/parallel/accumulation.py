"""Gradient accumulation, in which one micro-batch's backward pass overlaps with the next one's forward pass."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._compat.compiler import uses_cuda_graphs
from .._compat.ddp import arm_ddp, can_arm_ddp_late
from .._compat.fsdp import FsdpUnits
from .._compat.tensors import version_of
from ..comm.groups import Group
from ..comm.lockstep import any_flag, check_in_step
from ..layer.first_passes import FirstPasses
from ..layer.interleaving import Interleaver
from ..layer.order import CallOrder, Circumstances, watch_calls
from ..routing.base import LinearRouter
from .discovery import Model, layers, parallelism_of, topology_of
from .inputs import is_deferring, own_copy
from .views import Views

B = TypeVar("B")


def accumulate_gradients(
    model: Model, micro_batches: Iterable[B], loss_fn: Callable[[B], Tensor], *, sync_each_batch: bool = False
) -> list[Tensor]:
    """Gives the gradients of `for b in micro_batches: loss_fn(b).backward()`, and reduces them over replicas once.

    Each backward pass takes turns with the next forward pass, so that one computes while the other's tokens travel.
    Where that would not be safe, they run one after the other, and a warning says why. Every rank calls it, with
    equally many micro-batches. A backward pass sees the model's state, such as a scale or the active adapter, as its
    own forward pass left it.

    Args:
        model: Everything that `loss_fn` trains, as `parallelize` returned it or in your own DDP wrapper.
        micro_batches: Any iterable. It is read one item at a time. Unless it is a list, a tuple or a tensor, `loss_fn`
            gets copies of each item's tensors and arrays, so a loader may refill its buffers.
        loss_fn: A function that calls the model on one micro-batch and returns the scalar loss, including any scaling
            and router losses.
        sync_each_batch: Makes FSDP reduce after every micro-batch. That sends more bytes, but keeps no unsharded
            gradients.

    Returns:
        What `loss_fn` returned for each micro-batch, detached.

    Raises:
        TypeError: If `loss_fn` returns anything but a tensor. An exception from either pass is passed on unchanged.
        ValueError: On every rank, if the ranks have different numbers of micro-batches.
        RuntimeError: On every rank, if a checkpointed layer gave other values when it was recomputed. The gradients
            are then wrong.
    """
    count = operator.length_hint(micro_batches)  # A wrong one costs only a little time.
    if not isinstance(micro_batches, list | tuple | Tensor):
        micro_batches = map(own_copy, micro_batches)
    with closing(Accumulation(model, sync_each_batch=sync_each_batch)) as accumulation:

        def forward(batch: B) -> Tensor:
            loss = loss_fn(batch)
            if not isinstance(loss, Tensor):
                raise TypeError(f"loss_fn must return the loss as a tensor, not {type(loss).__name__}")
            accumulation.defer(loss, loss.backward)
            return loss.detach()

        losses = [
            accumulation.run(functools.partial(forward, batch), is_last=number == count)
            for number, batch in enumerate(micro_batches, 1)
        ]
        accumulation.finish()
    return losses


class _Deferred(NamedTuple):
    loss: Tensor
    backward: Callable[[], object]


#: The identity and the version of each tensor, by its owner and the words for it in a warning.
_Versions = dict[tuple[object, str], tuple[int, int]]


class Accumulation:
    """Runs the micro-batches of one optimizer step.

    Give each forward pass to `run`, and have it hand its backward pass to `defer`. Call `finish` after the last.
    """

    def __init__(self, model: Model, *, sync_each_batch: bool = False) -> None:
        roots = [model] if isinstance(model, nn.Module) else model
        self._modules = [module for root in roots for module in root.modules()]
        self._layers = {layer.order: layer for layer in layers(model)}
        self._ddp = [module for module in self._modules if isinstance(module, DistributedDataParallel)]
        self._fsdp = FsdpUnits([module for module in self._modules if isinstance(module, FSDPModule)])
        marks = [mark for module in self._modules if (mark := parallelism_of(module))]
        self._averagers = {mark.averager for mark in marks if mark.averager is not None}
        # These say whether FSDP and DDP keep their gradients unreduced until the last backward pass.
        self._holds_fsdp = not sync_each_batch
        self._holds_ddp = all(map(can_arm_ddp_late, self._ddp))

        spread = [layer for layer in self._layers.values() if layer.layout.ranks > 1]
        self._device = spread[0].device_or(None) if spread else torch.device("cpu")
        self._interleaver = Interleaver(self._device, [self._fsdp.keep_state]) if spread else None
        self._group = self._stage = Group()  # The first has the ranks whose collectives must come in one order.
        if (topology := topology_of(model)) is not None:
            has_fsdp = any(isinstance(module, FSDPModule) for module in self._modules)
            self._stage = topology.stage.flat
            self._group = self._stage if has_fsdp else topology.experts.flat
            self._device = self._device if spread else topology.device
        self._views = Views(self._modules)
        # Frozen parameters are left out, since a parametrization such as PEFT's counts as a change to one.
        self._parameters = [(root, name, p) for root in roots for name, p in root.named_parameters() if p.requires_grad]
        self._count = 0  # of the micro-batches so far
        self._differs: list[Tensor] = []  # for each recomputation that was compared with its first pass
        # The rest is about the micro-batch whose backward pass is waiting.
        self._deferred: list[_Deferred] = []
        self._calls: dict[CallOrder, Circumstances] = {}
        self._first_passes: FirstPasses | None = None
        self._obstacle: str | None = None  # why that pass must run alone

    def defer(self, loss: Tensor, backward: Callable[[], object]) -> None:
        self._deferred.append(_Deferred(loss, backward))

    def run(self, forward: Callable[[], Tensor], *, is_last: bool = False) -> Tensor:
        """Runs `forward` beside the backward pass that is waiting.

        Nothing hides the exchanges of the last backward pass, so with `is_last` the layers cut their calls into chunks.
        """
        with self._cleaning_up():
            self._agree(f"the start of micro-batch {self._count + 1}")
        self._count += 1
        waiting, self._deferred = self._deferred, []
        calls: dict[CallOrder, Circumstances] = {}
        first_passes = FirstPasses()

        def backward() -> None:
            with self._comparing():
                while waiting:
                    waiting.pop(0).backward()

        def watched_forward() -> Tensor:
            token = is_deferring.set(True)
            try:
                with watch_calls(calls), first_passes.in_use():
                    return forward()
            finally:
                is_deferring.reset(token)

        if waiting and self._obstacle and self._interleaver is not None:
            warn_of_plain_loop(self._obstacle)
        with self._cleaning_up(), self._holding_back():
            if waiting and not self._obstacle and self._interleaver is not None:
                versions = self._versions()
                before_turn = functools.partial(self._resume_forward, calls), self._views.show_backward
                result = self._interleaver.run(watched_forward, backward, before_turn, is_last=is_last)
            else:
                with self._as_it_was_left():
                    backward()
                self._views.watch(everything=True)
                versions = self._versions()
                result = watched_forward()
        self._views.end_forward()
        # A model that changes its own tensors is recomputed with other values in the plain loop too.
        unsteady = "CUDA graphs are in use" if uses_cuda_graphs(self._device) else self._changed_since(versions)
        self._calls, self._first_passes = calls, None if unsteady else first_passes
        self._obstacle = unsteady or self._find_obstacle(calls)
        return result

    def finish(self) -> None:
        """Runs the last backward pass, which reduces the gradients of all."""
        with self._cleaning_up():
            self._agree(f"the end of {self._count} micro-batches")
            with self._as_it_was_left(), self._comparing():
                while self._deferred:
                    loss, backward = self._deferred.pop(0)
                    if self._holds_ddp:
                        for ddp in self._ddp:
                            arm_ddp(ddp, loss)
                    backward()
        differs = bool(self._differs) and bool(torch.stack([each.to(self._device) for each in self._differs]).any())
        if any_flag(self._stage, "the end of accumulate_gradients", self._device, differs):
            raise RuntimeError(
                "the gradients of this step are wrong, because a checkpointed MoE layer gave other values when it was "
                "recomputed. The loader or the next micro-batch has probably changed state that it reads: pass that "
                "state as an argument, assign it to an attribute of a module, or use a plain loop. With dropout, keep "
                "the checkpoint's preserve_rng_state=True"
            )

    def close(self) -> None:
        if self._deferred:  # The step was given up between two micro-batches.
            self._deferred = []
            self._fsdp.forget_step()

    def _agree(self, doing: str) -> None:
        """Raises unless the other ranks have come as far. They also settle whether the waiting pass may overlap."""
        doing = f"accumulate_gradients, at {doing}"
        if self._count == 0 and self._stage.size > self._group.size:
            # Replicas may have fewer micro-batches, but need one to reduce their gradients in.
            check_in_step(self._group, "the start of accumulate_gradients", self._device)
            check_in_step(self._stage, doing, self._device)
        # An obstacle, such as a cache that grows, may arise on one rank alone.
        elif any_flag(self._group, doing, self._device, self._obstacle is not None):
            self._obstacle = self._obstacle or "another rank must"

    def _resume_forward(self, calls: dict[CallOrder, Circumstances]) -> None:
        self._views.show_forward()
        latest = next(reversed(calls), None)
        if latest is None or latest is next(reversed(self._calls), None):  # `loss_fn` itself may run in this turn.
            self._views.watch(everything=True)
        elif self._first_passes is not None and self._first_passes.has_samples:
            self._views.watch(everything=False)

    @contextmanager
    def _as_it_was_left(self) -> Iterator[None]:
        """Shows a backward pass that runs alone the state that its forward pass left."""
        self._views.show_backward()
        yield
        self._views.show_forward()

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        """Compares the recomputations of the waiting backward pass with their first passes."""
        first_passes = self._first_passes
        if first_passes is None or not first_passes.has_samples:
            yield
            return
        # A GPU's autograd thread would not see the context.
        with first_passes.in_use(), torch.autograd.set_multithreading_enabled(False):
            yield
        self._differs += first_passes.differs

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        """Puts off all reductions. The last forward pass needs that too, or DDP would reduce the pass beside it."""
        with ExitStack() as contexts:
            if self._holds_ddp:
                for ddp in self._ddp:
                    contexts.enter_context(ddp.no_sync())
                for averager in self._averagers:
                    contexts.enter_context(averager.no_sync())
            contexts.enter_context(self._fsdp.more_to_come(reduces=not self._holds_fsdp))
            yield

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._deferred = []
            self._views.show_forward()
            self._fsdp.forget_step()
            raise

    def _versions(self) -> _Versions:
        """Leaves out the routers' loads, which only the loss over the global batch reads."""
        tensors: dict[tuple[object, str], Tensor] = {
            (module, f"the buffer {name!r} of {type(module).__name__}"): buffer
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
            if not (name == "load" and isinstance(module, LinearRouter))
        }
        tensors |= {(root, f"the parameter {name!r}"): parameter for root, name, parameter in self._parameters}
        tensors |= {(id(tensor), f"the tensor {name!r}"): tensor for tensor, name in self._views.tensors.items()}
        return {key: (id(tensor), version_of(tensor)) for key, tensor in tensors.items()}

    def _changed_since(self, before: _Versions) -> str | None:
        for (owner, words), version in self._versions().items():
            if before.get((owner, words)) != version:
                return f"each forward pass changes {words}"
        return None

    def _find_obstacle(self, calls: dict[CallOrder, Circumstances]) -> str | None:
        """Says why the micro-batch that has just run must not overlap its backward pass with the next."""
        if not self._holds_ddp:
            return "DDP has static_graph or delayed reduction, with which it cannot hold gradients back"
        for order, call in calls.items():
            layer = self._layers.get(order)
            if layer is None or call.ddp not in (None, *self._ddp):
                return "loss_fn trains more than the model that was given: pass all of it, in its DDP wrapper"
            shared = layer.shared_with_recomputation() if call.is_checkpointed else None
            if shared is not None:
                return f"a recomputation would share {shared} with the next forward pass"
        return None


@functools.cache
def warn_of_plain_loop(obstacle: str) -> None:
    warnings.warn(
        f"moe_comm runs the micro-batches one after the other, with no overlap, because {obstacle}", stacklevel=2
    )
