"""Filling an empty model with its dense weights and this rank's experts, whatever format the files have."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device

from .._compat.transformers import mark_as_loaded
from ..comm.topology import Topology
from ..dispatch.placement.placement import Placement
from ..experts.stores.packed import mark_packed
from ..kernels.packing import Packing, Packings
from .adapter import ExpertsAdapter, weight_names
from .formats.encoding import Encoding
from .formats.files import Files
from .formats.inventory import Inventory
from .formats.stacks import StackReader


def stack_names(layer: ExpertsAdapter) -> list[str]:
    """Returns the names that the layer's two stacks of matrices have in the model, without any wrapper's."""
    return [f"{layer.label}.{name}" for name in weight_names(layer.unwrapped)[:2]]


class Filler:
    """Has transformers load all that it can, and reads the stacks that are quantised or are to be packed."""

    def __init__(
        self,
        layers: list[ExpertsAdapter],
        files: Files,
        inventory: Inventory,
        expert_format: str | None,
        device_map: Any,
    ) -> None:
        self._layers = layers
        self._files = files
        self._inventory = inventory
        self._device_map = device_map or {"": "cpu"}
        names = [name for layer in layers for name in stack_names(layer)]
        #: The stacks that are read here.
        self._read_here = [name for name in names if expert_format is not None or self._is_beyond_transformers(name)]
        for name in self._read_here:
            inventory.check_stack(name)
        self._packings: dict[str, Packing] = {}
        #: The format that the experts are rounded to, if they do not keep the files' bytes.
        self.packed_as: str | None = None
        if expert_format == "stored":
            self._packings = self._stored_packings()
        elif expert_format is not None:
            stored = {name: inventory.stacks[name].stored_packing(inventory.encodings) for name in names}
            self._packings = {name: each for name, each in stored.items() if each and each.format == expert_format}
            if len(self._packings) < len(names):
                self._packings = {name: inventory.stacks[name].new_packing(expert_format) for name in names}
                self.packed_as = expert_format

    def _is_beyond_transformers(self, name: str) -> bool:
        stack = self._inventory.stacks.get(name)
        if stack is None:
            return False
        return not stack.has_rule or any(weight in self._inventory.encodings for weight in stack.names)

    def _stored_packings(self) -> dict[str, Packing]:
        stacks, encodings = self._inventory.stacks, self._inventory.encodings
        packings: dict[str, Packing] = {}
        mixed = []
        for layer in self._layers:
            names = stack_names(layer)
            quantised = [encodings[weight] for name in names for weight in stacks[name].names if weight in encodings]
            if obstacle := next(filter(None, (encoding.obstacle for encoding in quantised)), None):
                raise ValueError(
                    f"expert_format='stored' cannot keep {obstacle}: leave expert_format out to decode the experts, "
                    "or pack them anew with expert_format='int4'"
                )
            up, down = (stacks[name].stored_packing(encodings) for name in names)
            if up is not None and down is not None:
                packings |= {names[0]: up, names[1]: down}
            elif quantised:
                mixed.append(layer.label)
        if not packings:
            state = "no layer's experts are all packed alike" if mixed else "the experts are not packed"
            raise ValueError(
                f"expert_format='stored' keeps experts packed, but {state} in this checkpoint: pack them with "
                "expert_format='fp8', 'mxfp4', 'int4' or 'nvfp4', or leave it out"
            )
        if mixed:
            warnings.warn(f"the experts of {', '.join(map(str, mixed))} mix formats, so they are decoded", stacklevel=2)
        return packings

    def fill(self, topology: Topology, placement: Placement, load: Callable[[dict[str, Any]], set[str]]) -> None:
        """`load` is transformers' loading of a state dict. It gives its own set of the names that it has missed."""
        state = self._float_checkpoint()
        for layer in self._layers:
            expert_map = placement.expert_map(layer.label or "", layer.num_experts, topology.experts.flat.size)
            layer.set_layout(replace(layer.layout, hierarchy=topology.experts, expert_map=expert_map))
            self._keep_local(layer, state)
        missing = load(state)
        for layer in self._layers:
            for name in stack_names(layer):
                if name in self._read_here:
                    self._read(layer, name)
                    missing.discard(name)
            up, down = stack_names(layer)
            if up in self._packings:
                mark_packed(layer, Packings(self._packings[up], self._packings[down]))

    def _device_of(self, name: str) -> torch.device:
        return torch.device(get_device(self._device_map, name, valid_torch_device=True))

    def _float_checkpoint(self) -> dict[str, Any]:
        """Returns unread tensors that look like a checkpoint of floats, without the stacks that are read here."""
        inventory = self._inventory
        state = {name: self._files.handles[name] for name in inventory.unbuilt}
        for target, parts in inventory.parts.items():
            if target in self._read_here:
                continue
            for name in (name for part in parts for name in part):
                if name in inventory.encodings:
                    state[name] = _Decoded(self._files, inventory.encodings[name], self._device_of(target))
                else:
                    state[name] = self._files.handles[name]
        return state

    def _keep_local(self, layer: ExpertsAdapter, state: dict[str, Any]) -> None:
        """Shrinks the empty `layer` to this rank's experts, and makes `state` seem to have no others."""
        held, local = layer.layout.held_experts, layer.layout.local_experts
        for attribute, parameter in list(layer.unwrapped.named_parameters()):
            target = f"{layer.label}.{attribute}"
            empty = parameter.detach()[:held]
            if target in self._packings:  # transformers reserves as much device memory as the empty model shows.
                empty = empty.new_empty(held, self._packings[target].nbytes, dtype=torch.uint8)
            setattr(layer.unwrapped, attribute, nn.Parameter(empty, requires_grad=empty.is_floating_point()))
            if target in self._read_here or target not in self._inventory.parts:
                continue
            for names in self._inventory.parts[target]:
                if self._inventory.is_stacked(target):
                    state[names[0]] = _Rows(state[names[0]], local)
                    continue
                for name in set(names) - {names[expert] for expert in local}:
                    del state[name]
                if not held:  # transformers would report a stack without any tensor as missing.
                    state[target] = torch.empty(empty.shape, dtype=empty.dtype)

    def _read(self, layer: ExpertsAdapter, name: str) -> None:
        module, attribute, experts = layer.unwrapped, name.rpartition(".")[2], layer.layout.local_experts
        reader = StackReader(
            self._files, self._inventory.encodings, self._inventory.stacks[name], self._device_of(name)
        )
        if name not in self._packings:
            stack = reader.values(experts, getattr(module, attribute).dtype, layer.is_transposed)
        elif self.packed_as is None:
            stack = reader.as_stored(experts, self._packings[name])
        else:
            stack = reader.newly_packed(experts, self._packings[name])
        parameter = nn.Parameter(stack, requires_grad=stack.is_floating_point())
        mark_as_loaded(parameter)
        setattr(module, attribute, parameter)


@dataclass
class _Rows:
    """Stands for some rows of an unread tensor."""

    tensor: Any
    rows: Sequence[int]

    def get_shape(self) -> list[int]:
        return [len(self.rows), *self.tensor.get_shape()[1:]]

    def get_dtype(self) -> str:
        return self.tensor.get_dtype()

    def __getitem__(self, index: Any) -> Tensor:
        values = self.tensor[0:0].new_empty(self.get_shape())
        for place, row in enumerate(self.rows):
            values[place : place + 1] = self.tensor[row : row + 1]
        return values[index]


@dataclass
class _Decoded:
    """Stands for the values of an unread quantised weight."""

    files: Files
    encoding: Encoding
    device: torch.device

    def get_shape(self) -> list[int]:
        return [*self.encoding.stacked, self.encoding.packing.rows, self.encoding.packing.columns]

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        return self.encoding.read_all_values(self.files, self.device)[index]
