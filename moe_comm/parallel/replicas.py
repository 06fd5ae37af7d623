"""Averages the experts' gradients over their replicas, as DDP does for the dense parameters."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.futures import Future
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.autograd import after_backward
from .._compat.ddp import active_ddp, parameters_in_ddp
from .._compat.fsdp import is_managed_by_fsdp
from ..collectives import BucketAverager
from ..comm.lockstep import check_in_step
from ..layer.base import ExpertLayer

DEFAULT_BUCKET_MB = 25


class _Reduction(NamedTuple):
    """A bucket that is on its way."""

    future: Future[Tensor]
    flat: Tensor
    copied_grads: list[Tensor]  # This is empty if `flat` is a gradient itself.


class ReplicaAverager:
    """Averages expert gradients over their replicas, in buckets, while the backward pass goes on.

    `to_empty`, `deepcopy` and the like make new parameters, which lack the hooks. So the averager looks for those
    before each layer's forward pass. A compiled layer skips that, so it also looks whenever a layer announces some.
    """

    def __init__(self, layers: Sequence[ExpertLayer], replicas: BucketAverager, bucket_mb: float | None) -> None:
        self._layers = layers
        self._replicas = replicas
        self._bucket_bytes = int((bucket_mb or DEFAULT_BUCKET_MB) * 2**20)
        self._is_retired = False
        self._is_beside_fsdp = any(isinstance(layer.store.fsdp_unit, FSDPModule) for layer in layers)
        self._start_afresh()
        for layer in layers:
            layer.register_forward_pre_hook(self)
            layer.on_new_parameters = self.watch
            self.watch(layer)
            # FSDP marks a module with buffers even if it ignores its parameters, so only now are those known as safe.
            if layer.layout.ranks > 1 and next(layer.experts.buffers(), None) is not None:
                self._note_safe_parameters(layer)

    def retire(self) -> None:
        """Makes the hooks do nothing, so that another averager, or FSDP, can take over."""
        self._is_retired = True

    def _start_afresh(self) -> None:
        self._watched = WeakIdKeyDictionary()  # the parameters that have the gradient hook
        self._safe_from_fsdp: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
        # These have gradients that were held back. The pass that reduces may not reach them, as with another adapter.
        self._unreduced: set[Tensor] = set()
        self._has_met_ddp = False
        self._is_held_back = False
        self._wrapper_state: dict[str, Any] | None = None
        self._synced_in_forward = True
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._queue: list[Tensor] = []  # the parameters that this pass has yet to reduce, with the next one last
        self._ready: set[Tensor] = set()  # the parameters whose gradients have arrived
        self._layer_names: dict[Tensor, str] = {}  # by parameter
        self._bucket: list[Tensor] = []  # the parameters of the next reduction
        self._in_flight: list[_Reduction] = []

    def __getstate__(self) -> dict[str, Any]:
        settings = ("_layers", "_replicas", "_bucket_bytes", "_is_retired", "_is_beside_fsdp")
        return {name: vars(self)[name] for name in settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def follow(self, wrapper: nn.Module) -> None:
        """Holds the experts' gradients back under `wrapper.no_sync()`, as the wrapper does with the dense ones."""
        self._wrapper_state = vars(wrapper)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Holds the gradients back, whether or not there is a wrapper."""
        before = self._is_held_back
        self._is_held_back = True
        try:
            yield
        finally:
            self._is_held_back = before

    @property
    def has_unreduced_gradients(self) -> bool:
        """Whether gradients have been held back for a later backward pass."""
        return any(parameter.grad is not None for parameter in self._unreduced)

    def __call__(self, layer: ExpertLayer, inputs: object) -> None:
        """Runs before each forward pass of a layer."""
        if torch.compiler.is_compiling() or self._is_retired:
            return
        self._meet_ddp(layer)
        self._refuse_foreign_fsdp(layer)
        self._synced_in_forward = self._wrapper_syncs()
        self.watch(layer)

    def _wrapper_syncs(self) -> bool:
        return self._wrapper_state is None or self._wrapper_state["require_backward_grad_sync"]

    def watch(self, layer: ExpertLayer) -> None:
        """Gives the gradient hook to those of the layer's parameters that lack it."""
        if self._replicas.hierarchy.flat.size == 1:
            return
        for parameter in self._averaged(layer):
            if parameter.is_floating_point() and not parameter.is_meta and parameter not in self._watched:
                self._watched[parameter] = True
                # A frozen parameter takes no hook, but needs one in case it is unfrozen later.
                trains = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
                parameter.requires_grad_(trains)

    def _averaged(self, layer: ExpertLayer) -> Iterable[nn.Parameter]:
        return layer.store.fsdp_cannot_shard() if self._is_beside_fsdp else layer.experts.parameters()

    def _meet_ddp(self, layer: ExpertLayer) -> None:
        """Checks and follows a DDP wrapper that the caller has made."""
        ddp = active_ddp()
        if ddp is None or self._has_met_ddp:
            return
        self.follow(ddp)
        if layer.layout.ranks > 1 and not set(parameters_in_ddp(ddp)).isdisjoint(layer.experts.parameters()):
            raise RuntimeError(
                f"{layer.layout.name}: DistributedDataParallel has copied rank 0's experts over this rank's. "
                "Call moe_comm.parallelize on the very module that DDP wraps, after any other wrapping"
            )
        self._has_met_ddp = True

    def _refuse_foreign_fsdp(self, layer: ExpertLayer) -> None:
        """Raises if the caller's own `fully_shard` has taken over the experts.

        FSDP marks the modules that it manages. It may have been told to ignore their parameters, and those stay the
        ones that were there before. So the sign is a new parameter in a marked module.
        """
        if layer.layout.ranks == 1 or self._is_beside_fsdp:
            return
        experts = layer.experts
        if isinstance(experts, FSDPModule):
            _refuse_fsdp(layer)
        for parameter in experts.parameters():
            if id(parameter) not in self._safe_from_fsdp and not parameter.is_meta:
                self._note_safe_parameters(layer)
                if id(parameter) not in self._safe_from_fsdp:
                    _refuse_fsdp(layer)

    def _note_safe_parameters(self, layer: ExpertLayer) -> None:
        plain = set(layer.store.plain_tensors())
        for module in layer.experts.modules():
            for parameter in module.parameters(recurse=False):
                if parameter.is_meta:  # `materialize` cannot swap a tensor that has a weak reference.
                    continue
                if parameter not in plain or not is_managed_by_fsdp(module):
                    self._safe_from_fsdp[id(parameter)] = parameter

    def _on_gradient(self, parameter: Tensor) -> None:
        # DDP decides in the forward pass, and pipeline schedules in the backward pass. One average too many is safe.
        syncs = not self._is_held_back and (self._synced_in_forward or self._wrapper_syncs())
        if self._is_retired or parameter.grad is None:
            return
        if not syncs:
            self._unreduced.add(parameter)
            return
        # Autograd delivers one layer's gradients in an order that can differ between ranks, so the queue imposes one.
        if not self._queue:
            self._layer_names = {}
            for layer in self._layers:
                self._layer_names |= dict.fromkeys(self._averaged(layer), _name_with_adapters(layer))
            self._unreduced = {p for p in self._unreduced if p.grad is not None}
            self._queue = [p for p in self._layer_names if p.requires_grad or p in self._unreduced]
        self._ready.add(parameter)
        while self._queue and self._queue[-1] in self._ready:
            self._add_to_bucket(self._queue.pop())
        after_backward(finished=self._finish, failed=self._abandon)

    def _add_to_bucket(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        # A bucket has one dtype. A large gradient travels alone, which spares it a copy.
        if self._bucket and (_grad(self._bucket[0]).dtype != parameter.grad.dtype or self._is_large([parameter])):
            self._launch()
        self._bucket.append(parameter)
        if self._is_large(self._bucket):
            self._launch()

    def _is_large(self, parameters: list[Tensor]) -> bool:
        return sum(_grad(parameter).nbytes for parameter in parameters) >= self._bucket_bytes

    @property
    def _replicas_may_skip_layers(self) -> bool:
        """Whether DDP was told to expect that. Every replica then averages every layer, though each in its own time."""
        return self._wrapper_state is not None and bool(self._wrapper_state.get("find_unused_parameters"))

    def _check(self, doing: str, device: torch.device) -> None:
        check_in_step(self._replicas.hierarchy.flat, doing, device)

    def _launch(self) -> None:
        parameters = self._bucket
        self._bucket = []
        grads = list(map(_grad, parameters))
        if not self._replicas_may_skip_layers:
            names = ", ".join(dict.fromkeys(map(self._layer_names.__getitem__, parameters)))
            size = sum(map(Tensor.numel, grads))
            self._check(f"the averaging of {size} gradients of the experts of {names}", grads[0].device)
        if len(grads) == 1 and grads[0].is_contiguous():
            flat, copied_grads = grads[0], []
        else:
            flat, copied_grads = torch.cat([grad.flatten() for grad in grads]), grads
        self._in_flight.append(_Reduction(self._replicas.start(flat), flat, copied_grads))

    def _finish(self) -> None:
        """Reduces what is left at the end of a backward pass, and waits for all the buckets."""
        if not self._ready:
            return
        while self._queue:
            parameter = self._queue.pop()
            if parameter in self._ready or parameter in self._unreduced or self._replicas_may_skip_layers:
                self._add_to_bucket(parameter)
        self._unreduced = set()
        if self._bucket:
            self._launch()
        # A replica that has run one layer more than this one would be waiting with another bucket.
        model = f"the model that begins with {self._layers[0].order.name}"
        self._check(f"the end of a backward pass through {model}", next(iter(self._ready)).device)
        while self._in_flight:
            future, flat, grads = self._in_flight.pop(0)
            future.wait()
            if grads:
                for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                    grad.copy_(mean.view(grad.shape))
        self._forget_pass()

    def _abandon(self) -> None:
        """Waits for the buckets of a backward pass that has failed, so that none lands on the next step's gradients."""
        for reduction in self._in_flight:
            with suppress(RuntimeError):
                reduction.future.wait()
        self._forget_pass()


def _name_with_adapters(layer: ExpertLayer) -> str:
    """Replicas that train different adapters of one size would otherwise average those with each other."""
    adapters = layer.store.adapters_in_use()
    return f"{layer.order.name} with the adapters {adapters}" if adapters else layer.order.name


def _refuse_fsdp(layer: ExpertLayer) -> NoReturn:
    raise RuntimeError(
        f"{layer.layout.name}: fully_shard has mixed this rank's experts with other ranks'. Load the model again, and "
        "call moe_comm.parallelize(model, topology, data_parallel='fsdp') in its place"
    )


def _grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
