"""Finding the weights of a model, on this rank and on those of other pipeline stages."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...comm.failures import raising_together
from ...comm.groups import world_group
from ...comm.topology import Topology
from ...experts.stores.lora import PROJECTIONS, peft_wrappers, require_stack
from ...experts.stores.packed import is_label
from ...layer.base import ExpertLayer
from ...parallel.discovery import frozen_correction_biases, layers
from .experts import ExpertBias, Stack
from .merging import Adapted, has_unmerged_adapters, named_tensors, refuse_merged_and_disabled
from .weights import Dense, Destination, Packer, Weight


def weights_of(modules: Sequence[nn.Module]) -> dict[str, Weight]:
    """Returns the weights of this rank's pipeline stages, in their order. It does not communicate."""
    weights: dict[str, Weight] = {}
    for stage in modules:
        refuse_merged_and_disabled(stage)
        owners = _layers_by_parameter(stage)
        biases = set(frozen_correction_biases(stage)) | set(stage.buffers())
        for name, tensor, adapted in named_tensors(stage):
            if is_label(name):
                continue
            if tensor in owners:
                weight = _of_experts(name, tensor, owners[tensor], stage)
            else:
                weight = _dense(name, tensor, adapted)
            is_precise = tensor in biases and tensor.dtype == torch.float32
            weight.keeps_dtype = is_precise or not weight.dtype.is_floating_point
            _add(weights, name, weight)
    return weights


def _layers_by_parameter(stage: nn.Module) -> dict[Tensor, ExpertLayer]:
    """Returns each parameter of stacked experts with its layer."""
    stacked = [layer for layer in layers(stage) if layer.store.gives_stacks]
    for layer in stacked:
        for wrapper in peft_wrappers(layer.experts):
            require_stack(wrapper.parameter_name)
    return {parameter: layer for layer in stacked for parameter in layer.experts.parameters()}


def _of_experts(name: str, parameter: Tensor, layer: ExpertLayer, stage: nn.Module) -> Weight:
    shape, dtype = torch.Size((layer.num_experts, *parameter.shape[1:])), parameter.dtype
    projection = PROJECTIONS.get(name.rpartition(".")[2])
    if projection is None and not name.endswith("_proj_bias"):  # Only a framework's experts have others, such as norms.
        return _dense(name, parameter, None)
    if projection is None:
        return ExpertBias(shape=shape, dtype=dtype, layer=layer, parameter=parameter)
    if layer.packings is not None:
        packing = getattr(layer.packings, projection)
        sides = (packing.columns, packing.rows) if layer.is_transposed else (packing.rows, packing.columns)
        shape = torch.Size((layer.num_experts, *sides))
        dtype = next(other.dtype for other in stage.parameters() if other.is_floating_point())
    return Stack(shape=shape, dtype=dtype, layer=layer, parameter=parameter, projection=projection)


def _dense(name: str, tensor: Tensor, adapted: tuple[nn.Module, str] | None) -> Weight:
    is_stack = tensor.dim() == 3 and name.rpartition(".")[2] in PROJECTIONS
    base = Dense(shape=tensor.shape, dtype=tensor.dtype, identity=id(tensor), is_stack=is_stack, tensor=tensor)
    if adapted is None or not has_unmerged_adapters(adapted[0]):
        return base
    layer, prefix = adapted
    identity = frozenset(map(id, (tensor, *layer.parameters())))
    return Adapted(
        shape=base.shape, dtype=base.dtype, identity=identity, layer=layer, prefix=prefix, name=name, base=base
    )


def _add(weights: dict[str, Weight], name: str, weight: Weight) -> None:
    if name in weights:
        raise ValueError(
            f"two pipeline stages both hold {name}, and one would be lost: keep the whole model's names in each "
            "stage, for instance with an nn.ModuleDict of layers"
        )
    weights[name] = weight


@dataclass(kw_only=True, eq=False)
class _Staged(Weight):
    """A weight of one pipeline stage, whose first rank passes it on to the others."""

    first_rank: int
    has_adapters: bool
    device: torch.device
    own: Weight | None  # It is there on the ranks of that stage.

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        return self._pass_on(lambda own, first: own.read(dtype, first), self.shape, dtype, to)

    def read_packed(self, packer: Packer, to: Destination) -> Tensor | None:
        shape = (self.shape[0], packer.packing.nbytes)
        return self._pass_on(lambda own, first: own.read_packed(packer, first), shape, torch.uint8, to)

    def unmerged(self) -> Weight | None:
        if not self.has_adapters:
            return None
        return dataclasses.replace(self, has_adapters=False, own=self.own and self.own.unmerged())

    def _pass_on(
        self,
        read: Callable[[Weight, Destination], Tensor | None],
        shape: Sequence[int],
        dtype: torch.dtype,
        to: Destination,
    ) -> Tensor | None:
        whole = None
        with raising_together(world_group(), ValueError, OSError):
            if self.own is not None:
                whole = read(self.own, to if to.rank == self.first_rank else Destination(self.device, self.first_rank))
        if to.rank == self.first_rank:
            return whole
        whole = torch.empty(shape, dtype=dtype, device=self.device) if whole is None else whole.contiguous()
        dist.broadcast(whole, src=self.first_rank)
        return to.deliver(whole)


def of_all_stages(weights: dict[str, Weight], topology: Topology, device: torch.device) -> dict[str, Weight]:
    """Returns the weights of all pipeline stages, given this rank's. Every rank calls it."""
    identities = {weight.identity: name for name, weight in weights.items()}
    described = {}
    for name, weight in weights.items():
        facts = {fact.name: getattr(weight, fact.name) for fact in dataclasses.fields(Weight)}
        facts["identity"] = identities[weight.identity]
        facts["first_rank"] = topology.stage.flat.ranks[0]
        facts["has_adapters"] = weight.unmerged() is not None
        described[name] = facts
    joined: dict[str, Weight] = {}
    for of_stage in topology.gather_by_stage(described):
        for name, facts in of_stage.items():
            _add(joined, name, _Staged(**facts, device=device, own=weights.get(name)))
    return joined
