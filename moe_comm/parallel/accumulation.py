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

from .._compat.compiler import uses_cuda_graph_trees
from .._compat.ddp import arm_ddp, can_arm_ddp_late
from .._compat.fsdp import FsdpUnits
from .._compat.tensors import version_of
from ..comm.groups import Group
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
            loss = loss_fn(batch)
            if not isinstance(loss, Tensor):
                raise TypeError(f"loss_fn must return the loss as a tensor, not {type(loss).__name__}")
            accumulation.defer(loss, loss.backward)
            return loss.detach()

        losses = [accumulation.run(functools.partial(forward, batch)) for batch in micro_batches]
        accumulation.finish()
    return losses


class _Deferred(NamedTuple):
    loss: Tensor
    backward: Callable[[], object]


#: The identity and the version of each buffer, by its module and its name.
_BufferVersions = dict[tuple[nn.Module, str], tuple[int, int]]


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
        self._device = spread[0].device_or(None) if spread else None
        keepers = [self._fsdp.keep_state, self._keep_trainable]
        self._interleaver = None if self._device is None else Interleaver(self._device, keepers)
        self._trained = [p for root in roots for p in root.parameters() if p.requires_grad]
        self._group: Group | None = None  # the ranks whose collectives must come in one order
        if (topology := topology_of(model)) is not None:
            has_fsdp = any(isinstance(module, FSDPModule) for module in self._modules)
            self._group = topology.stage.flat if has_fsdp else topology.experts.flat
        self._deferred: list[_Deferred] = []
        self._obstacle: str | None = None  # why the backward pass that is waiting must run alone

    def defer(self, loss: Tensor, backward: Callable[[], object]) -> None:
        self._deferred.append(_Deferred(loss, backward))

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Runs `forward` beside the backward pass that is waiting."""
        waiting = self._deferred
        self._deferred = []
        calls: dict[CallOrder, Circumstances] = {}

        def backward() -> None:
            while waiting:
                waiting.pop(0).backward()

        def watched_forward() -> Tensor:
            with watch_calls(calls):
                return forward()

        if waiting and self._obstacle:
            warn_of_plain_loop(self._obstacle)
        with self._cleaning_up(), self._holding_back():
            if waiting and not self._obstacle and self._interleaver is not None:
                buffers = self._buffer_versions()
                result = self._interleaver.run(watched_forward, backward)
            else:
                backward()
                buffers = self._buffer_versions()
                result = watched_forward()
        if self._device is not None and self._group is not None:
            # The ranks must agree, though an obstacle, such as a cache that grows, may arise on one alone.
            obstacle = self._find_obstacle(calls, buffers)
            agreed = check_in_step(self._group, "the end of a micro-batch", self._device, flag=obstacle is not None)
            self._obstacle = "another rank must" if obstacle is None and agreed.any_flag else obstacle
        return result

    def finish(self) -> None:
        """Runs the last backward pass, which reduces the gradients of all."""
        with self._cleaning_up():
            while self._deferred:
                loss, backward = self._deferred.pop(0)
                if self._holds_ddp:
                    for ddp in self._ddp:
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
            self._fsdp.forget_step()
            raise

    def _keep_trainable(self) -> Callable[[], None]:
        """Notes which parameters train, and returns the function that puts that back.

        A backward pass skips a parameter that is frozen at that moment, and a forward pass may freeze some for a while.
        """
        flags = list(map(_REQUIRES_GRAD, self._trained))

        def put_back() -> None:
            if flags != list(map(_REQUIRES_GRAD, self._trained)):
                for parameter, flag in zip(self._trained, flags, strict=True):
                    parameter.requires_grad_(flag)

        return put_back

    def _buffer_versions(self) -> _BufferVersions:
        """Leaves out the routers' loads, which only the loss over the global batch reads."""
        if self._interleaver is None:
            return {}
        return {
            (module, name): (id(buffer), version_of(buffer))
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
            if not (name == "load" and isinstance(module, LinearRouter))
        }

    def _find_obstacle(self, calls: dict[CallOrder, Circumstances], buffers: _BufferVersions) -> str | None:
        """Says why the micro-batch that has just run must not overlap its backward pass with the next."""
        if self._device is not None and _uses_cuda_graphs(self._device):
            return "CUDA graphs are in use"
        if not self._holds_ddp:
            return "DDP has static_graph or delayed reduction, with which it cannot hold gradients back"
        for (module, name), version in self._buffer_versions().items():
            if buffers.get((module, name)) != version:
                return f"each forward pass changes the buffer {name!r} of {type(module).__name__}"
        for order, call in calls.items():
            layer = self._layers.get(order)
            if layer is None or call.ddp not in (None, *self._ddp):
                return "loss_fn trains more than the model that was given: pass all of it, in its DDP wrapper"
            shared = layer.shared_with_recomputation() if call.is_checkpointed else None
            if shared is not None:
                return f"a recomputation would share {shared} with the next forward pass"
        return None


def _uses_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and (torch.cuda.is_current_stream_capturing() or uses_cuda_graph_trees(device))


@functools.cache
def warn_of_plain_loop(obstacle: str) -> None:
    warnings.warn(
        f"moe_comm runs the micro-batches one after the other, with no overlap, because {obstacle}", stacklevel=2
    )
