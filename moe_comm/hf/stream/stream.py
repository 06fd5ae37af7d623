"""The plan by which a model's weights become the tensors of its files, a part of a layer at a time."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel

from ..._compat.fsdp import FsdpUnits
from ..._compat.transformers import keys_not_saved
from ...checkpoint.errors import CheckpointError, decided_by_first_rank
from ...comm.failures import raising_together
from ...comm.groups import Group, world_group
from ...comm.roll_call import RollCall
from ...layer.moe import MoE
from ...parallel.discovery import Model, layers, named, stages, topology_of
from ..exporting import Rename, as_family, as_upcycled_family
from ..file_format import FileFormat
from ..formats.files import StoredTensor
from ..serving.head import needs_own_head
from .dtypes import Dtype, Dtypes, check_dtype, stored_tensors
from .finding import of_all_stages, weights_of
from .layout import FileLayout
from .merging import base_model_of
from .steps import ActivationScales, Floats, PackedStack, Repacked, Step
from .survival import Tally
from .weights import Destination, Packer, Weight


class Part(NamedTuple):
    """Weights that are collected in one go: a stack of experts, a large dense tensor, or some small ones."""

    layer: str  # the prefix of the names, which is empty outside the layers
    steps: list[Step]


class Stream:
    """Lists and reads a model's published tensors. Making one communicates only if some rank lacks a whole layer.

    The arguments are those of `named_weights`. A `tally` gets what packing does to the adapters' change.
    """

    def __init__(
        self,
        model: Model,
        *,
        dtype: Dtype = None,
        expert_format: str | None = None,
        config: PreTrainedConfig | None = None,
        rename: Rename | None = None,
        tally: Tally | None = None,
    ) -> None:
        check_dtype(dtype)
        self._stages = stages(model)
        self._topology = topology_of(model)
        self.model: Any  # It has the config that goes with the tensors.
        self.origin: nn.Module  # It is the user's model, without wrappers.
        self._fsdp = FsdpUnits([unit for _, unit in named(model, nn.Module) if isinstance(unit, FSDPModule)])
        self.device = self._device()
        with self._fsdp.showing_shards():
            weights = self._find_weights(config, rename)
        self._weights, self.is_untied = _with_ties_settled(self.model, weights)
        self._wanted_dtype, self._tally = dtype, tally
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        self._format = None if expert_format is None else FileFormat(self.origin, expert_format)
        self.quantization_config = None if self._format is None else self._format.quantization_config
        self.is_misread_by_transformers = self._format is not None and self._format.is_misread_by_transformers
        self._follow_source(stored_tensors(self.origin))

    def _follow_source(self, stored: dict[str, StoredTensor]) -> None:
        """Plans the parts with the layout and the dtypes of the source's tensors."""
        self._stored = stored
        # Some rules transpose a tensor only if its shape is not the expected one, which is here the source's.
        self._layout = FileLayout(self.model, self._shapes | {name: tensor.shape for name, tensor in stored.items()})
        self._dtypes = Dtypes(self._wanted_dtype, self.model, self._weights, stored)
        self.dtype = self._dtypes.usual
        self.parts = self._plan()

    def agree_on_source(self) -> None:
        """Has all ranks follow rank 0's source, since it alone may have loaded the model. Every rank calls it."""
        if self._topology is None:
            return
        world = self._topology.world
        if len(set(world.gather_objects((len(self._stored), self.dtype)))) > 1:
            self._follow_source(decided_by_first_rank(world, lambda: self._stored))

    def _device(self) -> torch.device:
        devices = (layer.store.device() for layer in layers(self._stages))
        fallback = self._topology.device if self._topology else next(self._stages[0].parameters()).device
        return next(filter(None, devices), fallback)

    def _find_weights(self, config: PreTrainedConfig | None, rename: Rename | None) -> dict[str, Weight]:
        """Returns all stages' weights by transformers' names, and sets `model` to one that has their config."""
        topology, group = self._topology, Group()
        has_stages = topology is not None and topology.stage.flat.size < topology.world_size
        listed_layers = [layer for layer in layers(self._stages) if not layer.store.gives_stacks]
        if has_stages or not all(all(layer.layout.experts_by_rank) for layer in listed_layers):
            self.meet("the start of named_weights")
            group = world_group()
        with raising_together(group, ValueError, TypeError) as built_on_moe:
            modules = [base_model_of(stage) for stage in self._stages]
            self.origin = modules[0]
            weights = weights_of(modules)
            _check_kind(self.origin, config, rename)
            built_on_moe += [isinstance(layer, MoE) for layer in layers(modules)]
        self.model = self.origin
        if config is not None:
            self.model, weights = as_family(modules, weights, config, rename or {}, group)
        elif any(built_on_moe):
            self.model, weights = as_upcycled_family(modules, weights, group)
        if topology is not None and has_stages:
            weights = of_all_stages(weights, topology, self.device)
        return weights

    def _plan(self) -> list[Part]:
        # A part is read at once, so small weights share one only while it stays well below a stack's size.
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
            parts[-1].steps.append(self._step(names))
            size += added
        if self._format is not None and (scales := ActivationScales(self._format)).listed:
            parts.append(Part("", [scales]))
        return parts

    def _step(self, names: list[str]) -> Step:
        format, name = self._format, names[0]
        if format is not None and len(names) == 1 and (packing := format.packing_of_stack(name)) is not None:
            packer = Packer(name, packing, functools.partial(format.packed, name), self._tally)
            return PackedStack(self._weights[name], packer, format)
        floats = Floats({name: self._weights[name] for name in names}, self._layout, self._dtypes)
        if format is None or format.encodings.keys().isdisjoint(floats.listed):
            return floats
        return Repacked(floats, format, self._tally)

    def listed(self) -> Iterator[tuple[str, Tensor]]:
        """Yields what reading all parts would, on the meta device."""
        for part in self.parts:
            for step in part.steps:
                for name, tensor in step.listed.items():
                    yield name, tensor.new_empty(tensor.shape)

    def require_values(self) -> None:
        if any(parameter.is_meta for stage in self._stages for parameter in stage.parameters()):
            raise CheckpointError("the model is on the meta device, and has no values to save: call materialize first")

    def meet(self, point: str) -> None:
        """Waits for the other ranks, and raises as soon as one is known not to come to this `point`."""
        if self._topology is None:
            return
        if problem := RollCall(point, self._topology.world.ranks).wait():
            raise RuntimeError(
                "every rank must iterate over named_weights with the same arguments, and equally far, since each holds "
                f"its own experts, but {problem}: to get the tensors on one rank only, pass first_rank_only=True on all"
            )

    def read(self, part: Part, to: Destination) -> Iterator[tuple[str, Tensor]]:
        """Yields a part's tensors, which may be views of one stack. All collectives come before the first."""
        tensors: dict[str, Tensor] = {}
        # Only packing can fail on the ranks that receive, and no other stream should pay for the exchange.
        group = Group() if self._format is None else world_group()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), self._fsdp.showing_shards():
            collected = [step.collect(to) for step in part.steps]
            with raising_together(group, ValueError, OSError):
                for step in part.steps:
                    if to.is_here:
                        tensors |= step.finish(collected.pop(0))
        for name in list(tensors):
            yield name, tensors.pop(name).to(to.device).contiguous()


def _check_kind(model: nn.Module, config: PreTrainedConfig | None, rename: Rename | None) -> None:
    if config is None and rename is not None:
        raise ValueError("rename is for a model that was built on MoE, and needs its config")
    if getattr(model, "hf_quantizer", None) is not None and any(p.itemsize == 1 for p in model.parameters()):
        raise ValueError("transformers holds this model's weights quantised: load it with moe_comm.hf.from_pretrained")
    sharding = getattr(getattr(model, "config", None), "distributed_config", None)
    if (getattr(sharding, "pp_size", None) or 1) > 1:
        raise ValueError("transformers has cut this model into pipeline stages: use its own save_pretrained")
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
