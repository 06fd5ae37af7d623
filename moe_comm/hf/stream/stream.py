"""The plan by which a model's weights become the tensors of its files, a part of a layer at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..._compat.fsdp import FsdpUnits
from ..._compat.published_files import keys_kept_in_fp32
from ..._compat.transformers import keys_not_saved
from ...checkpoint.errors import CheckpointError
from ...comm.failures import raising_together
from ...comm.groups import Group, world_group
from ...comm.roll_call import RollCall
from ...layer.moe import MoE
from ...parallel.discovery import Model, layers, named, stages, topology_of
from ..exporting import Rename, as_family, as_upcycled_family
from ..serving.head import needs_own_head
from .finding import of_all_stages, weights_of
from .layout import FileLayout
from .merging import base_model_of
from .weights import Destination, Weight

#: A dtype, or "model" for those that the model holds, or None for those of the files that it was loaded from.
Dtype = torch.dtype | Literal["model"] | None


class _Group(NamedTuple):
    """Weights that are converted together."""

    dtypes: dict[str, torch.dtype]  # by weight
    listed: dict[str, Tensor]  # what they become, on the meta device


class Part(NamedTuple):
    """Weights that are collected in one go: a stack of experts, a large dense tensor, or some small ones."""

    layer: str  # the prefix of the names, which is empty outside the layers
    groups: list[_Group]


class Stream:
    """Lists and reads a model's published tensors. Making one communicates only if some rank lacks a whole layer."""

    def __init__(self, model: Model, dtype: Dtype = None, config: Any = None, rename: Rename | None = None) -> None:
        if not (dtype in (None, "model") or (isinstance(dtype, torch.dtype) and _is_computed_in(dtype))):
            raise ValueError(
                f"dtype must be None, 'model' or a floating torch.dtype of 16 bits or more, not {dtype!r}: for fewer "
                "bits, use expert_format"
            )
        self._stages = stages(model)
        self._topology = topology_of(model)
        self._fsdp = FsdpUnits([unit for _, unit in named(model, FSDPModule)])
        self.device = self._device()
        with self._fsdp.showing_shards():
            weights = self._find_weights(config, rename)
        self._weights, self.is_untied = _with_ties_settled(self.model, weights)
        self._layout = FileLayout(self.model, {name: weight.shape for name, weight in weights.items()})
        self._wanted = dtype
        self.dtype = dtype if isinstance(dtype, torch.dtype) else _commonest_dtype(weights.values())
        self.parts = self._plan()

    def _device(self) -> torch.device:
        devices = (layer.store.device() for layer in layers(self._stages))
        fallback = self._topology.device if self._topology else next(self._stages[0].parameters()).device
        return next(filter(None, devices), fallback)

    def _find_weights(self, config: Any, rename: Rename | None) -> dict[str, Weight]:
        """Returns all stages' weights by transformers' names, and sets `model` to one that has their config."""
        topology, group = self._topology, Group()
        has_stages = topology is not None and topology.stage.flat.size < topology.world_size
        listed_layers = [layer for layer in layers(self._stages) if not layer.store.gives_stacks]
        if has_stages or not all(all(layer.layout.experts_by_rank) for layer in listed_layers):
            self.meet("the listing")
            group = world_group()
        with raising_together(group, ValueError, TypeError) as built_on_moe:
            modules = [base_model_of(stage) for stage in self._stages]
            self.origin: nn.Module = modules[0]
            weights = weights_of(modules)
            _check_kind(self.origin, config, rename)
            built_on_moe += [isinstance(layer, MoE) for layer in layers(modules)]
        self.model: Any = self.origin
        if config is not None:
            self.model, weights = as_family(modules, weights, config, rename or {}, group)
        elif any(built_on_moe):
            self.model, weights = as_upcycled_family(modules, weights, group)
        if topology is not None and has_stages:
            weights = of_all_stages(weights, topology, self.device)
        return weights

    def _plan(self) -> list[Part]:
        limit = max((weight.shape.numel() for weight in self._weights.values() if weight.is_stack), default=0) // 2
        parts: list[Part] = []
        size = 0
        for names in self._layout.groups(self._weights):
            match = re.match(r".*?\.\d+\.", names[0])
            layer = match[0] if match else ""
            added = sum(self._weights[name].shape.numel() for name in names)
            if not parts or parts[-1].layer != layer or size + added > limit:
                parts.append(Part(layer, []))
                size = 0
            parts[-1].groups.append(self._plan_group(names))
            size += added
        return parts

    def _plan_group(self, names: list[str]) -> _Group:
        dtypes = {name: self._dtype_of(name) for name in names}
        empty = {name: torch.empty(self._weights[name].shape, dtype=dtypes[name], device="meta") for name in names}
        return _Group(dtypes, self._layout.published(empty))

    def _dtype_of(self, name: str) -> torch.dtype:
        weight = self._weights[name]
        if weight.keeps_dtype or not isinstance(self._wanted, torch.dtype):
            return weight.dtype
        is_kept = any(re.search(key, name) for key in keys_kept_in_fp32(self.model, self._wanted))
        return weight.dtype if is_kept and weight.dtype == torch.float32 else self._wanted

    def listed(self) -> Iterator[tuple[str, Tensor]]:
        """Yields what reading all parts would, on the meta device."""
        for part in self.parts:
            for group in part.groups:
                for name, tensor in group.listed.items():
                    yield name, tensor.new_empty(tensor.shape)

    def require_values(self) -> None:
        if any(parameter.is_meta for stage in self._stages for parameter in stage.parameters()):
            raise CheckpointError("the model is on the meta device, and has no values to save: call materialize first")

    def meet(self, point: str) -> None:
        """Waits for the other ranks, and raises as soon as one is known not to come to this `point`."""
        if self._topology is None:
            return
        if problem := RollCall(f"{point} of named_weights", self._topology.world.ranks).wait():
            raise RuntimeError(
                f"every rank must iterate over named_weights, and equally far, since each holds its own experts, but "
                f"{problem}: to receive the tensors on one rank only, pass first_rank_only=True on all"
            )

    def read(self, part: Part, to: Destination) -> Iterator[tuple[str, Tensor]]:
        """Yields a part's tensors, each in contiguous memory of its own. All collectives come before the first."""
        tensors: dict[str, Tensor] = {}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), self._fsdp.showing_shards():
            for group in part.groups:
                tensors |= self._read_group(group, to)
        for name in list(tensors):
            yield name, _alone_in_memory(tensors.pop(name))

    def _read_group(self, group: _Group, to: Destination) -> dict[str, Tensor]:
        wholes = {name: self._weights[name].read(dtype, to) for name, dtype in group.dtypes.items()}
        return self._layout.published(wholes) if to.is_here else {}


def _is_computed_in(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize >= 2


def _check_kind(model: nn.Module, config: Any, rename: Rename | None) -> None:
    if config is None and rename is not None:
        raise ValueError("rename is for a model that was built on MoE, and needs its config")
    if config is None and not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"expected a transformers or PEFT model, not a {type(model).__name__}: for a model of your own, give a "
            "config to moe_comm.hf.export or moe_comm.hf.named_weights"
        )


def _with_ties_settled(model: PreTrainedModel, weights: dict[str, Weight]) -> tuple[dict[str, Weight], bool]:
    """Returns the weights that the files hold, and whether the config must stop tying some of them.

    A tied weight is left out only if it still equals its source, which an adapter may end, and servers tie it too.
    """
    declared = {tied: source for tied, source in model.all_tied_weights_keys.items() if source in weights}
    weights = weights | {tied: weights[source] for tied, source in declared.items() if tied not in weights}
    are_equal = all(weights[tied].identity == weights[source].identity for tied, source in declared.items())
    left_out = keys_not_saved(model)
    if are_equal and not needs_own_head(model.config):
        left_out |= set(declared)
    return {name: weight for name, weight in weights.items() if name not in left_out}, not are_equal


def _commonest_dtype(weights: Iterable[Weight]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.shape.numel()
    return max(sizes, key=sizes.__getitem__)


def _alone_in_memory(tensor: Tensor) -> Tensor:
    """A view would keep its whole stack alive, and pickling or sharing it would send all of that."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
