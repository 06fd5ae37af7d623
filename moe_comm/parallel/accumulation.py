"""Gradient accumulation, in which one micro-batch's backward pass overlaps with the next one's forward pass."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .._compat.compiler import uses_cuda_graph_trees
from .._compat.ddp import arm_ddp, can_arm_ddp_late
from .._compat.fsdp import FsdpUnits
from .._compat.tensors import version_of
from ..comm.lockstep import check_in_step
from ..layer.interleaving import Interleaver
from ..layer.order import CallOrder, Circumstances, watch_calls
from ..routing.base import LinearRouter
from .discovery import Model, layers, parallelism_of, topology_of

B = TypeVar("B")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def accumulate_gradients(
    model: Model, micro_batches: Iterable[B], loss_fn: Callable[[B], Tensor], *, sync_each_batch: bool = False
) -> list[Tensor]:
    """Gives the gradients of `for b in micro_batches: loss_fn(b).backward()`, and reduces them over replicas once.

    Each backward pass takes turns with the next forward pass, so that one computes while the other's tokens travel.
    Where that would not be safe, they run one after the other, and a warning says why. Every rank calls it, with
    equally many micro-batches.

    Args:
        model: Everything that `loss_fn` trains, as `parallelize` returned it or in your own DDP wrapper.
        micro_batches: Any iterable. It is read one item at a time.
        loss_fn: A function that calls the model on one micro-batch and returns the scalar loss, including any scaling
            and router losses.
        sync_each_batch: Makes FSDP reduce after every micro-batch. That sends more bytes, but keeps no unsharded
            gradients.

    Returns:
        What `loss_fn` returned for each micro-batch, detached.

    Raises:
        TypeError: If `loss_fn` returns anything but a tensor. An exception from either pass is passed on unchanged.
    """
    with closing(Accumulation(model, sync_each_batch=sync_each_batch)) as accumulation:

        def forward(batch: B) -> Tensor:
            if not isinstance(loss := loss_fn(batch), Tensor):
                raise TypeError(f"loss_fn must return the loss as a tensor, not {type(loss).__name__}")
            accumulation.defer(loss, loss.backward)
            return loss.detach()

        losses = [accumulation.run(functools.partial(forward, batch)) for batch in micro_batches]
        accumulation.finish()
    return losses


class Accumulation:
    """One optimizer step's micro-batches. `run` each forward pass, which `defer`s its backward pass, and `finish`."""

    def __init__(self, model: Model, *, sync_each_batch: bool = False) -> None:
        roots = [model] if isinstance(model, nn.Module) else model
        self._modules = [module for root in roots for module in root.modules()]
        self._layers = {layer.order: layer for layer in layers(model)}
        self._ddp = [module for module in self._modules if isinstance(module, DistributedDataParallel)]
        self._fsdp = FsdpUnits([module for module in self._modules if isinstance(module, FSDPModule)])
        marks = [mark for module in self._modules if (mark := parallelism_of(module))]
        self._averagers = {mark.averager for mark in marks if mark.averager is not None}
        self._holds_fsdp, self._holds_ddp = not sync_each_batch, all(map(can_arm_ddp_late, self._ddp))

        spread = [layer for layer in self._layers.values() if layer.layout.ranks > 1]
        self._device = spread[0].device_or(None) if spread else None
        keepers = [self._fsdp.keep_state, self._keep_trainable]
        self._interleaver = None if self._device is None else Interleaver(self._device, keepers)
        self._trained = [p for root in roots for p in root.parameters() if p.requires_grad]
        # The ranks whose collectives must come in one order.
        topology, has_fsdp = topology_of(model), any(isinstance(module, FSDPModule) for module in self._modules)
        self._group = None if topology is None else (topology.stage if has_fsdp else topology.experts).flat
        self._deferred: list[tuple[Tensor, Callable[[], object]]] = []
        self._obstacle: str | None = None  # to overlapping the backward pass that is waiting

    def defer(self, loss: Tensor, backward: Callable[[], object]) -> None:
        self._deferred.append((loss, backward))

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Runs `forward` beside the backward pass that is waiting."""
        waiting, self._deferred = self._deferred, []
        calls: dict[CallOrder, Circumstances] = {}

        def backward() -> None:
            while waiting:
                waiting.pop(0)[1]()

        def watched_forward() -> Tensor:
            with watch_calls(calls):
                return forward()

        if waiting and self._obstacle:
            warn_of_plain_loop(self._obstacle)
        with self._cleaning_up(), self._holding_back():
            if waiting and not self._obstacle and self._interleaver is not None:
                buffers, result = self._buffer_versions(), self._interleaver.run(watched_forward, backward)
            else:
                backward()
                buffers, result = self._buffer_versions(), watched_forward()
        if self._device is not None and self._group is not None:
            own = self._find_obstacle(calls, buffers)  # A cache may grow on one rank alone.
            anywhere = check_in_step(self._group, "the end of a micro-batch", self._device, flag=bool(own)).any_flag
            self._obstacle = own or ("another rank must" if anywhere else None)
        return result

    def finish(self) -> None:
        """Runs the last backward pass, which reduces the gradients of all."""
        with self._cleaning_up():
            while self._deferred:
                loss, backward = self._deferred.pop(0)
                for ddp in self._ddp if self._holds_ddp else ():
                    arm_ddp(ddp, loss)
                backward()

    def close(self) -> None:
        if self._deferred:  # The step was given up between two micro-batches.
            self._deferred = []
            self._fsdp.forget_step()
        if self._interleaver is not None:
            self._interleaver.close()

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        """Also round the last forward pass: DDP would else reduce the backward pass that runs beside it."""
        with ExitStack() as contexts:
            wrappers: list[Any] = [*self._ddp, *self._averagers]
            for wrapper in wrappers if self._holds_ddp else ():
                contexts.enter_context(wrapper.no_sync())
            contexts.enter_context(self._fsdp.more_to_come(reduces=not self._holds_fsdp))
            yield

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._deferred = []
            self._fsdp.forget_step()
            raise

    def _keep_trainable(self) -> Callable[[], None]:
        """Backward skips a parameter that is frozen at that moment, and a forward pass may freeze some for a while."""
        flags = list(map(_REQUIRES_GRAD, self._trained))

        def put_back() -> None:
            if flags != list(map(_REQUIRES_GRAD, self._trained)):
                for parameter, flag in zip(self._trained, flags, strict=True):
                    parameter.requires_grad_(flag)

        return put_back

    def _buffer_versions(self) -> dict[tuple[nn.Module, str], tuple[int, int]]:
        """A router's load is left out: only the loss over the global batch reads it."""
        return {
            (module, name): (id(buffer), version_of(buffer))
            for module in (self._modules if self._interleaver else ())
            for name, buffer in module.named_buffers(recurse=False)
            if not (name == "load" and isinstance(module, LinearRouter))
        }

    def _find_obstacle(self, calls: dict[CallOrder, Circumstances], buffers: dict[Any, Any]) -> str | None:
        """Why the backward pass of the forward pass that has just run must not overlap with the next."""
        device = self._device
        if (
            device
            and device.type == "cuda"
            and (torch.cuda.is_current_stream_capturing() or uses_cuda_graph_trees(device))
        ):
            return "CUDA graphs are in use"
        if not self._holds_ddp:
            return "DDP has static_graph or delayed reduction, with which it cannot hold gradients back"
        for (module, name), version in self._buffer_versions().items():
            if buffers.get((module, name)) != version:
                return f"each forward pass changes the buffer {name!r} of {type(module).__name__}"
        for order, call in calls.items():
            if (layer := self._layers.get(order)) is None or call.ddp not in (None, *self._ddp):
                return "loss_fn trains more than the model that was given: pass all of it, in its DDP wrapper"
            if call.is_checkpointed and (shared := layer.shared_with_recomputation()):
                return f"a recomputation would share {shared} with the next forward pass"
        return None


@functools.cache
def warn_of_plain_loop(obstacle: str) -> None:
    warnings.warn(
        f"moe_comm runs the micro-batches one after the other, with no overlap, because {obstacle}", stacklevel=2
    )
