"""Data parallelism by replication: DDP for the dense parameters, and averaging for the experts' replicas."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.autograd import after_backward
from .._compat.ddp import active_ddp, ignore_in_ddp, ignored_in_ddp, parameters_in_ddp
from .._compat.fsdp_marks import is_managed_by_fsdp
from ..collectives import BucketAverager, ReductionConfig, ddp_hook
from ..comm.lockstep import check_in_step
from ..comm.topology import Topology
from ..layer.base import ExpertLayer

DEFAULT_BUCKET_MB = 25


class Unreplicated(nn.Module):
    """Stands in for DDP where it has nothing to do, so that one script serves any number of ranks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


class CopyableDDP(DistributedDataParallel):
    """A deep copy of torch's own would lose its hook, and fail on any group but the default one."""

    def __init__(
        self, module: nn.Module, topology: Topology, reduction: ReductionConfig | None, options: dict[str, Any]
    ) -> None:
        super().__init__(module, **{"process_group": topology.stage.flat.process_group, **options})
        self._arguments = topology, reduction, options
        # DDP takes one hook only, so its place stays free for the caller's unless ours has something to add.
        if "process_group" not in options and (reduction is not None or topology.links is not None):
            self.register_comm_hook(BucketAverager(topology.stage, reduction), ddp_hook)

    def __deepcopy__(self, memo: dict) -> nn.Module:
        topology, reduction, options = self._arguments
        twin = CopyableDDP(copy.deepcopy(self.module, memo), topology, reduction, options | {"init_sync": False})
        twin.training = self.training
        ignore_in_ddp(twin, ignored_in_ddp(self))
        return twin


def hide_from_ddp(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """DDP would otherwise copy rank 0's `tensors` over everyone's, and average their gradients."""
    hidden = set(tensors)
    names: set[str] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = [*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)]
        names.update(name for name, tensor in own if tensor in hidden)
    # A checkpoint wrapper at the root leaves its own name out.
    names.update(name for name, tensor in model.named_parameters() if tensor in hidden)
    ignore_in_ddp(model, names)


class ReplicaAverager:
    """Averages expert gradients over their replicas, in buckets, while backward goes on.

    `to_empty`, `deepcopy` and the like make new parameters, which have lost their hooks. So it looks for those
    before each layer's forward and, since a compiled layer skips that, whenever a layer says that it may have some.
    """

    def __init__(self, layers: Sequence[ExpertLayer], replicas: BucketAverager, bucket_mb: float | None) -> None:
        self._layers, self._replicas = layers, replicas
        self._bucket_bytes = int((bucket_mb or DEFAULT_BUCKET_MB) * 2**20)
        self._is_retired = False
        self._is_beside_fsdp = any(isinstance(layer.store.fsdp_unit, FSDPModule) for layer in layers)
        self._start_afresh()
        for layer in layers:
            layer.register_forward_pre_hook(self)
            layer.on_new_parameters = self.watch
            self.watch(layer)
            self._clear_unmanaged(layer)

    def retire(self) -> None:
        """Makes its hooks do nothing, for another averager, or FSDP, to take over."""
        self._is_retired = True

    def _start_afresh(self) -> None:
        self._watched, self._cleared = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._checked_ddp = self._is_held_back = False
        self._wrapper: Any = None
        self._synced_in_forward = True
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._queue: list[Tensor] = []  # the parameters that this pass has yet to reduce, with the next one last
        self._ready: set[Tensor] = set()
        self._owners: dict[Tensor, str] = {}  # the name of each parameter's layer
        self._bucket: list[Tensor] = []  # parameters
        self._in_flight: list[tuple[Any, Tensor, list[Tensor]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: vars(self)[name]
            for name in ("_layers", "_replicas", "_bucket_bytes", "_is_retired", "_is_beside_fsdp")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def follow(self, wrapper: nn.Module) -> None:
        """Holds back under `wrapper.no_sync()`, as the dense gradients do."""
        self._wrapper = vars(wrapper)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Holds back with or without a wrapper."""
        before, self._is_held_back = self._is_held_back, True
        try:
            yield
        finally:
            self._is_held_back = before

    def __call__(self, layer: ExpertLayer, inputs: object) -> None:
        if not (torch.compiler.is_compiling() or self._is_retired):
            self._meet_ddp(layer)
            self._refuse_foreign_fsdp(layer)
            self._synced_in_forward = self._wrapper_syncs()
            self.watch(layer)

    def _wrapper_syncs(self) -> bool:
        return self._wrapper is None or self._wrapper["require_backward_grad_sync"]

    def watch(self, layer: ExpertLayer) -> None:
        for parameter in self._averaged(layer) if self._replicas.hierarchy.flat.size > 1 else ():
            if parameter.is_floating_point() and not parameter.is_meta and parameter not in self._watched:
                self._watched[parameter], trains = True, parameter.requires_grad  # It may be unfrozen later.
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
                parameter.requires_grad_(trains)

    def _averaged(self, layer: ExpertLayer) -> Iterable[nn.Parameter]:
        return layer.store.fsdp_cannot_shard() if self._is_beside_fsdp else layer.experts.parameters()

    def _meet_ddp(self, layer: ExpertLayer) -> None:
        """Checks and follows a DDP wrapper of the caller's own."""
        ddp: Any = active_ddp()
        if ddp is None or self._checked_ddp:
            return
        self.follow(ddp)
        if layer.layout.ranks > 1 and not set(parameters_in_ddp(ddp)).isdisjoint(layer.experts.parameters()):
            raise RuntimeError(
                f"{layer.layout.name}: DistributedDataParallel has copied rank 0's experts over this rank's. "
                "Call moe_comm.parallelize on the very module that DDP wraps, after any other wrapping"
            )
        self._checked_ddp = True

    def _refuse_foreign_fsdp(self, layer: ExpertLayer) -> None:
        """Raises if the caller's own `fully_shard` has taken over the experts.

        FSDP marks the modules that it manages. It may have been told to ignore their parameters, and those stay the
        ones that were there before.
        """
        if layer.layout.ranks == 1 or self._is_beside_fsdp:
            return
        if isinstance(layer.experts, FSDPModule):
            _refuse_fsdp(layer)
        for parameter in layer.experts.parameters():
            if parameter not in self._cleared:
                self._check_new_parameters(layer)
                break

    def _check_new_parameters(self, layer: ExpertLayer) -> None:
        self._clear_unmanaged(layer)
        plain = set(layer.store.plain_tensors())
        if any(parameter in plain and parameter not in self._cleared for parameter in layer.experts.parameters()):
            _refuse_fsdp(layer)

    def _clear_unmanaged(self, layer: ExpertLayer) -> None:
        for module in layer.experts.modules():
            if not is_managed_by_fsdp(module):
                for parameter in module.parameters(recurse=False):
                    self._cleared[parameter] = True

    def _on_gradient(self, parameter: Tensor) -> None:
        # DDP decides in forward, and pipeline schedules in backward. Averaging once too often does no harm.
        syncs = not self._is_held_back and (self._synced_in_forward or self._wrapper_syncs())
        if self._is_retired or parameter.grad is None or not syncs:
            return
        # Autograd delivers one layer's gradients in an order that can differ between ranks, so impose one.
        if not self._queue:
            self._owners = {p: layer.order.name for layer in self._layers for p in self._averaged(layer)}
            self._queue = [parameter for parameter in self._owners if parameter.requires_grad]
        self._ready.add(parameter)
        while self._queue and self._queue[-1] in self._ready:
            self._add_to_bucket(self._queue.pop())
        after_backward(finished=self._finish, failed=self._abandon)

    def _add_to_bucket(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if self._bucket and (_grad(self._bucket[0]).dtype != parameter.grad.dtype or self._is_large([parameter])):
            self._launch()
        self._bucket.append(parameter)
        if self._is_large(self._bucket):
            self._launch()

    def _is_large(self, parameters: list[Tensor]) -> bool:
        return sum(_grad(parameter).nbytes for parameter in parameters) >= self._bucket_bytes

    @property
    def _replicas_may_skip_layers(self) -> bool:
        """If DDP was told to expect that. Every replica then averages every layer, though each in its own time."""
        return self._wrapper is not None and bool(self._wrapper.get("find_unused_parameters"))

    def _check(self, doing: str, device: torch.device) -> None:
        check_in_step(self._replicas.hierarchy.flat, doing, device)

    def _launch(self) -> None:
        parameters, self._bucket = self._bucket, []
        grads = list(map(_grad, parameters))
        if not self._replicas_may_skip_layers:
            layers, size = (
                ", ".join(dict.fromkeys(map(self._owners.__getitem__, parameters))),
                sum(map(Tensor.numel, grads)),
            )
            self._check(f"the averaging of {size} gradients of the experts of {layers}", grads[0].device)
        if len(grads) == 1 and grads[0].is_contiguous():
            flat, grads = grads[0], []
        else:
            flat = torch.cat([grad.flatten() for grad in grads])
        self._in_flight.append((self._replicas.start(flat), flat, grads))

    def _finish(self) -> None:
        if not self._ready:
            return
        while self._queue:
            parameter = self._queue.pop()
            if parameter in self._ready or self._replicas_may_skip_layers:
                self._add_to_bucket(parameter)
        if self._bucket:
            self._launch()
        # A replica that has run one layer more than this one is waiting with another bucket.
        self._check(f"the end of a backward pass through {self._name}", next(iter(self._ready)).device)
        while self._in_flight:
            work, flat, grads = self._in_flight.pop(0)
            work.wait()
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]) if grads else (), strict=True):
                grad.copy_(mean.view(grad.shape))
        self._forget_pass()

    @property
    def _name(self) -> str:
        return f"the model that begins with {self._layers[0].order.name}"

    def _abandon(self) -> None:
        """An exception has ended the backward pass. Buckets on their way must not land on the next step's gradients."""
        for work, _, _ in self._in_flight:
            with suppress(RuntimeError):
                work.wait()
        self._forget_pass()


def _refuse_fsdp(layer: ExpertLayer) -> None:
    raise RuntimeError(
        f"{layer.layout.name}: fully_shard has mixed this rank's experts with other ranks'. Load the model again, and "
        "call moe_comm.parallelize(model, topology, data_parallel='fsdp') in its place"
    )


def _grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
