"""What one rank sees of its model for the audit: fingerprints of its weights, and what has failed to happen to them."""

import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from .._compat.ddp import ignored_in_ddp
from .._util.dtensors import local_shard
from ..comm.topology import Topology
from ..layer.base import ExpertLayer
from ..layer.moe import MoE
from ..routing.base import LinearRouter
from .discovery import expert_parameters, layers, named, plain_name
from .optimizers import parameters_of

K = TypeVar("K")

#: The number of steps for which something may fail to happen, as where one optimizer steps less often than another.
PATIENCE = 8
_SAMPLE = 64  # values of an expert
_SMALL = 1024  # A tensor with no more values than this is read whole, and a larger one is summed on its device.


class Dense(NamedTuple):
    """The fingerprints of a tensor that all ranks hold."""

    first: int  # when training began
    now: int
    must_be_equal: bool  # If not, it may be the caller's own shard, and must stay equal only if it began so.


class Stack(NamedTuple):
    """One parameter of a rank's first two experts."""

    experts: tuple[int, ...]  # all that the rank holds
    fingerprints: list[int | None]  # None stands for values that are too plain to have been drawn, such as zeros.
    origins: list[int]  # from `origins_of`, if the values that the user chose are known


@dataclass
class Report:
    """What one rank tells the others."""

    rank: int
    group: int  # the first rank of its expert-parallel group
    updates: int | None  # the optimizers' steps so far, or None where all ranks are known to be at the same point
    dense: dict[str, Dense] = field(default_factory=dict)
    experts: dict[str, Stack] = field(default_factory=dict)
    gradients: dict[str, int | None] = field(default_factory=dict)  # of the first expert, by the keys of `experts`
    untrained: str | None = None  # a parameter that no optimizer moves
    uncollected: str | None = None  # a layer whose router loss gets no gradient
    not_updated: str | None = None  # a router that waits for `update_routers`


class _Unheld(NamedTuple):
    """A parameter that has a gradient, but was in no optimizer."""

    identity: int
    fingerprint: int
    since: int  # the step from which it has had that fingerprint
    until: int


class Observer:
    """Remembers as much of a model's training as one rank's reports need."""

    def __init__(self, topology: Topology, data_parallel: str | None) -> None:
        self._topology = topology
        self._data_parallel = data_parallel
        self.steps = 0  # Several optimizers that step between two calls of the model make one step.
        self._updates = 0
        self._holds_parameters: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._first: dict[str, int] = {}  # the dense tensors' fingerprints
        self._routers: dict[str, tuple[list[float], int]] = {}  # the first bias, and the latest total load
        self._unheld: dict[str, _Unheld] = {}
        self._gradients: dict[str, int | None] = {}

    def note_step(self, model: nn.Module, optimizer: Optimizer, has_stepped: bool) -> bool:
        """Counts a step, and returns true, if `optimizer` is meant for `model`."""
        if optimizer not in self._holds_parameters:
            self._holds_parameters[optimizer] = not set(model.parameters()).isdisjoint(parameters_of(optimizer))
        if not (self._holds_parameters[optimizer] or _may_be_stale(optimizer, model)):
            return False
        self.steps += not has_stepped
        self._updates += 1
        return True

    def note_gradients(self, model: nn.Module) -> None:
        """Looks at the gradients that a step is about to use. Under FSDP, all parameters are sharded at that time."""
        own, held = set(model.parameters()), self._held()
        # An optimizer may step fp32 copies of the weights, whose small steps leave those in bf16 as they are.
        copied = {tensor.shape for tensor in held.values() if tensor not in own and tensor.grad is not None}
        unheld = {
            plain_name(name): parameter
            for name, parameter in model.named_parameters()
            if id(parameter) not in held and parameter.shape not in copied and _is_pushed(parameter)
        }
        before, self._unheld = self._unheld, {}
        for name, fingerprint in _fingerprints({name: local_shard(p) for name, p in unheld.items()}).items():
            is_same = name in before and before[name].fingerprint == fingerprint
            since = before[name].since if is_same else self.steps
            self._unheld[name] = _Unheld(id(unheld[name]), fingerprint, since, self.steps)
        gradients = {}
        for layer in self._spread_layers(model):
            for name, experts in _first_experts(layer, of_gradients=True).items():
                gradients[_title(layer, name)] = experts[0]
        self._gradients = {title: _if_varied(sample) for title, sample in _samples(gradients).items()}

    def report(self, model: nn.Module, *, in_training: bool) -> Report:
        topology = self._topology
        report = Report(topology.rank, topology.experts.flat.ranks[0], self._updates if in_training else None)
        if topology.stage.flat.size > 1:
            report.dense = self._dense(model, in_training)
        report.experts = _stacks(self._spread_layers(model))
        report.gradients = self._gradients
        report.untrained = self._untrained()
        if self.steps >= PATIENCE:
            report.uncollected = next((layer.layout.name for layer in layers(model) if _loses_its_loss(layer)), None)
        for name, router in named(model, LinearRouter):
            if self._waits_in_vain(name, router):
                report.not_updated = name
        return report

    def _waits_in_vain(self, name: str, router: LinearRouter) -> bool:
        """Returns whether a router has counted tokens for a balancing that nothing carries out, not even by hand."""
        has_bias = bool(getattr(router, "bias_update_rate", 0)) or router.margins is not None
        if router.has_ended_a_step or not (has_bias or router.load_is_global) or not router.weight.requires_grad:
            return False
        if not _is_readable(router.load):
            return False
        bias = router.get_buffer("bias").tolist() if has_bias else []
        first_bias, load_before = self._routers.get(name, (bias, 0))
        load = int(router.load.sum())
        self._routers[name] = first_bias, load
        return self.steps >= PATIENCE and bias == first_bias and load >= max(load_before, 1)

    def _spread_layers(self, model: nn.Module) -> list[ExpertLayer]:
        """The first replica speaks for all, since its shards under FSDP begin where the gathered experts do."""
        if self._topology.replicas.flat.rank > 0:
            return []
        return [layer for layer in layers(model) if layer.layout.ranks > 1]

    def _dense(self, model: nn.Module, in_training: bool) -> dict[str, Dense]:
        in_layers = {tensor for layer in layers(model) for tensor in (*layer.parameters(), *layer.buffers())}
        is_ddp = self._data_parallel == "ddp"
        # A caller's own tensor parallelism may keep its shards in plain tensors, which begin equal if they are zeros.
        may_be_shards = not is_ddp and self._topology.tensor_parallel > 1
        tensors = {name: tensor for name, tensor in _replicated(model) if tensor in in_layers or not may_be_shards}
        dense = {}
        for name, now in _fingerprints(tensors).items():
            first = self._first.setdefault(name, now) if in_training else self._first.get(name, now)
            has_moved = self.steps > 0 or now != first
            dense[name] = Dense(first, now, has_moved and (is_ddp or tensors[name] in in_layers))
        return dense

    def _held(self) -> dict[int, Tensor]:
        """Returns the parameters of all optimizers that have stepped, by their identities."""
        return {id(tensor): tensor for optimizer in self._holds_parameters for tensor in parameters_of(optimizer)}

    def _untrained(self) -> str | None:
        if not self._unheld:
            return None
        held = self._held()
        patience = PATIENCE if any(self._holds_parameters.values()) else 2
        for name, unheld in self._unheld.items():
            if unheld.identity not in held and unheld.until - unheld.since + 1 >= patience:
                return name
        return None


def origins_of(layer: ExpertLayer) -> dict[str, list[int]]:
    """Returns a sketch of each parameter of a rank's first experts. Casts and a little training change few of its bits.

    Each bit says whether one value is greater than the next.
    """
    with torch.no_grad():
        experts = {(name, n): of for name, held in _first_experts(layer).items() for n, of in enumerate(held)}
        origins: dict[str, list[int]] = {}
        for (name, _), sample in _samples(experts).items():
            origins.setdefault(name, []).append(int.from_bytes(np.packbits(sample[:-1] > sample[1:]).tobytes()))
    return origins


def _stacks(spread: Sequence[ExpertLayer]) -> dict[str, Stack]:
    experts: dict[tuple[str, int], Tensor] = {}
    stacks: dict[str, Stack] = {}
    for layer in spread:
        for name, held in _first_experts(layer).items():
            title = _title(layer, name)
            stacks[title] = Stack(tuple(layer.layout.local_experts), [], layer.origins.get(name, []))
            experts |= {(title, number): values for number, values in enumerate(held)}
    for (title, _), sample in _samples(experts).items():
        stacks[title].fingerprints.append(_if_varied(sample))
    return stacks


def _first_experts(layer: ExpertLayer, *, of_gradients: bool = False) -> dict[str, Sequence[Tensor]]:
    by_name = layer.store.values_by_name(of_gradients=of_gradients)
    return {name: held[:2] for name, held in by_name.items() if held and _is_readable(held[0])}


def _title(layer: ExpertLayer, name: str) -> str:
    return f"{name} in {layer.layout.name}"


def _replicated(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the dense parameters and the routers' biases. Other buffers, such as running means, may differ by rank."""
    left_out, ignored = set(expert_parameters(model)), set(ignored_in_ddp(model))
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):  # Its shards are plain tensors.
            left_out.update(module.parameters())
    for name, parameter in model.named_parameters():
        if parameter not in left_out and name not in ignored and _is_readable(parameter):
            yield plain_name(name), parameter
    for name, router in named(model, LinearRouter):
        bias = getattr(router, "bias", None)
        if bias is not None and _is_readable(bias):
            yield f"{name}.bias", bias
    for layer in layers(model):
        _, bias = layer.framework_router(model) or (None, None)
        if bias is not None and _is_readable(bias):
            yield f"the correction bias of {layer.layout.name}", bias


def _loses_its_loss(layer: ExpertLayer) -> bool:
    """Returns whether a router that trains has a loss which no backward pass has ever reached."""
    if not (isinstance(layer, MoE) and layer.router_loss.is_uncollected):
        return False
    return any(parameter.requires_grad for parameter in layer.router.parameters())


def _may_be_stale(optimizer: Optimizer, model: nn.Module) -> bool:
    """Returns whether the model has gradients and `optimizer` has none, as when its parameters have been replaced."""
    if any(parameter.grad is not None for parameter in parameters_of(optimizer)):
        return False
    return any(parameter.grad is not None for parameter in model.parameters())


def _is_pushed(parameter: Tensor) -> bool:
    """Returns whether this rank's part of `parameter` has a gradient that is not all zeros."""
    if not parameter.requires_grad or parameter.grad is None:
        return False
    gradient = local_shard(parameter.grad)
    return _is_readable(gradient) and _is_readable(local_shard(parameter)) and bool(gradient.any())


def _is_readable(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0


def _fingerprints(tensors: Mapping[K, Tensor]) -> dict[K, int]:
    """Returns a checksum of all the bits of each tensor. Sums of integers do not depend on the order of their terms."""
    parts = {}
    for key, tensor in tensors.items():
        flat = tensor.detach().reshape(-1)
        if len(flat) > _SMALL:
            word = {1: torch.int8, 2: torch.int16}.get(flat.itemsize, torch.int32)
            flat = flat.contiguous().view(word).sum(0, keepdim=True, dtype=word)
        parts[key] = flat.contiguous().view(torch.uint8)
    return {key: zlib.crc32(part.tobytes()) for key, part in _on_host(parts).items()}


def _samples(tensors: Mapping[K, Tensor]) -> dict[K, np.ndarray]:
    """Returns the first values of each tensor."""
    return _on_host({key: tensor.reshape(-1)[:_SAMPLE].float() for key, tensor in tensors.items()})


def _if_varied(sample: np.ndarray) -> int | None:
    """Returns a checksum, if `sample` has so many different values that no other equals it by chance."""
    values = sample[np.isfinite(sample)]
    return zlib.crc32(sample.tobytes()) if len(set(values.tolist())) >= 8 else None


def _on_host(parts: Mapping[K, Tensor]) -> dict[K, np.ndarray]:
    """Reads vectors of one dtype, with one wait for each device."""
    read: dict[K, np.ndarray] = {}
    for device in {part.device for part in parts.values()}:
        here = {key: part for key, part in parts.items() if part.device == device}
        joined = torch.cat(list(here.values())).cpu().numpy()
        ends = np.cumsum([len(part) for part in here.values()])
        read.update(zip(here, np.split(joined, ends[:-1]), strict=True))
    return {key: read[key] for key in parts}
