"""Which column of a server's array belongs to which of a model's MoE layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from ..._util.served_routes import expert_ids, read_array, unflattened
from ...layer.base import ExpertLayer
from ..discovery import Model, named_layers, stages, unconverted_experts


class Numbering(NamedTuple):
    """The MoE layers' places among all decoder layers."""

    numbers: list[int]
    decoder_layers: int
    is_whole: bool  # If not, other pipeline stages may hold later layers.

    def fits(self, layers: int) -> bool:
        return layers == self.decoder_layers or (layers > self.decoder_layers and not self.is_whole)


def numbering_of(model: Model, layers: Mapping[str, nn.Module]) -> Numbering:
    """Reads the numbers from the layers' paths, such as `model.layers.3.mlp`. Without any, all layers count as MoE."""
    places: dict[nn.Module, tuple[int, nn.Module]] = {}
    wanted = set(layers.values())
    for stage in stages(model):
        for path, module in stage.named_modules():
            parts = path.split(".")
            depth = next((depth for depth, part in enumerate(parts) if part.isdecimal()), None)
            if module in wanted and depth is not None:
                places[module] = int(parts[depth]), stage.get_submodule(".".join(parts[:depth]))
    numbers = [places[layer][0] for layer in layers.values() if layer in places]
    if not numbers or len(set(numbers)) < len(layers):
        return Numbering(list(range(len(layers))), len(layers), is_whole=True)
    names = [name for _, holder in places.values() for name, _ in holder.named_children() if name.isdecimal()]
    is_whole = not any(isinstance(holder, nn.ModuleDict) for _, holder in places.values())
    return Numbering(numbers, max(map(int, names)) + 1, is_whole)


def converted_layers(model: Model) -> dict[str, ExpertLayer]:
    if problem := unconverted_experts(model):
        raise ValueError(problem)
    return named_layers(model)


@dataclass
class Columns:
    """All that reading a server's arrays needs to know of a model. A loader's workers can hold it."""

    names: list[str]
    numbering: Numbering
    choices: list[int]  # how many experts each router chooses from
    top_k: int | None

    @classmethod
    def of(cls, model: Model) -> Self:
        layers = converted_layers(model)
        if not layers:
            raise ValueError("the model has no MoE layers, and so no routes")
        holder = nn.ModuleList(stages(model))
        choices, top_ks = zip(*(layer.router_sizes(holder) for layer in layers.values()), strict=True)
        return cls(list(layers), numbering_of(model, layers), list(choices), top_ks[0])

    def read(self, value: object, subject: str) -> np.ndarray | None:
        """Returns `[..., tokens, MoE layers, k]` with -1 where a route is missing, or None if `value` has none."""
        array = read_array(value.detach().cpu() if isinstance(value, Tensor) else value, subject)
        if array is None:
            return None
        if array.ndim == 1:
            if self.top_k is None:
                raise ValueError(f"{subject} is flat, and the router has no top_k: reshape it to [tokens, layers, k]")
            array = unflattened(array, self.numbering.decoder_layers, self.top_k, subject)
        layers = array.shape[-2] if array.ndim > 2 and array.shape[-1] else 0
        if layers != len(self.names):
            if not self.numbering.fits(layers):
                raise ValueError(
                    f"{subject} must be [tokens, layers, k], for the model's {len(self.names)} MoE layers or for all "
                    f"of its {self.numbering.decoder_layers} layers, not {list(array.shape)}"
                )
            array = array[..., self.numbering.numbers, :]
        return self.checked(expert_ids(array, subject), subject)

    def checked(self, ids: np.ndarray, subject: str) -> np.ndarray:
        """Returns the MoE layers' `ids` in the type in which they are kept, or raises if one names no expert."""
        if ids.max(initial=0) >= min(self.choices):
            for column, (name, choices) in enumerate(zip(self.names, self.choices, strict=True)):
                if (highest := ids[..., column, :].max()) >= choices:
                    raise ValueError(f"{subject} names expert {highest} for layer {name!r}, which has {choices}")
        return ids.astype(self.dtype)

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int16 if max(self.choices) <= 2**15 else np.int32
