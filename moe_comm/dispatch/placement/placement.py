"""Where each layer's experts live, and the file that says so."""

import itertools
import os
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from ..._util.edited_files import MAX_BYTES, read_edited_json
from ..._util.files import FilePath
from ..._util.json_files import JsonFormat
from .expert_map import ExpertMap, contiguous_map, sizes
from .layer_names import find_layer

_FORMAT = JsonFormat("placement", version=1, reader=read_edited_json, max_bytes=MAX_BYTES, keys=("layers",))


class Placement:
    """Which experts each rank of an expert-parallel group holds, for `parallelize`, `move_experts` and `hf`.

    An expert that several ranks hold is redundant: its instances share its tokens, and stay equal.

    Args:
        layers: By layer name, a list of expert ids for each rank, such as `{"moe": [[0, 2], [1, 3]]}`. Layers that
            are not named keep contiguous experts.

    Raises:
        ValueError: If a layer's lists leave an expert out, or have one twice on a rank. Also if they differ in length,
            unless they are as long as those of contiguous experts.
    """

    def __init__(self, layers: Mapping[str, Sequence[Sequence[int]]]) -> None:
        if not isinstance(layers, Mapping):
            raise ValueError(
                f"\"layers\" must map each layer's name to its ranks' experts, but is {reprlib.repr(layers)}"
            )
        self.layers: dict[str, ExpertMap] = {name: _checked(name, ranks) for name, ranks in layers.items()}

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Returns the placement in the JSON file `path`.

        Raises:
            ValueError: If the file is missing, is larger than 8 MiB, is no placement, or is from a newer release.
        """
        layers: Any = _FORMAT.read(path).get("layers")
        try:
            return cls(layers)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def save(self, path: FilePath) -> None:
        """Writes the JSON file `path`, whole or not at all. Raises `OSError` if it cannot."""
        _FORMAT.write(path, {"layers": self.layers})

    def for_layers(self, names: Collection[str]) -> Self:
        """Returns this placement under the `names` of a model's layers. Raises if one of its own fits none of those."""
        meant_by: dict[str, str] = {}
        for name in self.layers:
            layer = find_layer(name, names)
            if meant_by.setdefault(layer, name) != name:
                raise ValueError(f"the placement's {meant_by[layer]!r} and {name!r} both mean the layer {layer!r}")
        return type(self)({layer: self.layers[name] for layer, name in meant_by.items()})

    def expert_map(self, name: str, num_experts: int, ranks: int) -> ExpertMap | None:
        """Returns the named layer's experts for each rank, or None if it is not named. Raises if they do not fit."""
        expert_map = self.layers.get(name)
        if expert_map is None:
            return None
        placed = len(set().union(*expert_map))
        if (placed, len(expert_map)) != (num_experts, ranks):
            raise ValueError(
                f"the placement puts {placed} experts of layer {name!r} on {len(expert_map)} ranks, but there are "
                f"{num_experts} experts and {ranks} ranks in an expert-parallel group"
            )
        return expert_map

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self.layers == other.layers

    def __repr__(self) -> str:
        return f"Placement({self.layers})"


def as_placement(placement: Placement | FilePath | None) -> Placement:
    if placement is None:
        return Placement({})
    if isinstance(placement, Placement):
        return placement
    if not isinstance(placement, str | os.PathLike):
        raise TypeError(f"placement must be a moe_comm.Placement or a file's path, not {type(placement).__name__}")
    return Placement.load(placement)


def _checked(name: str, ranks: Any) -> ExpertMap:
    ranks = ranks.tolist() if hasattr(ranks, "tolist") else ranks
    if not (ranks and isinstance(ranks, list | tuple) and all(isinstance(r, list | tuple | range) for r in ranks)):
        raise ValueError(f"layer {name!r} needs a list of experts for each rank, such as [[0, 2], [1, 3]]")
    expert_map = tuple(tuple(sorted(_expert_number(name, expert) for expert in held)) for held in ranks)
    counts, experts = sizes(expert_map), len(set().union(*expert_map))
    if not experts or (len(set(counts)) > 1 and counts != sizes(contiguous_map(experts, len(counts)))):
        raise ValueError(
            f"layer {name!r} needs equally many experts on each rank, or as many as it would hold without a placement, "
            f"but has {counts}"
        )
    for rank, held in enumerate(expert_map):
        if repeated := [expert for expert, following in itertools.pairwise(held) if expert == following]:
            raise ValueError(f"layer {name!r} has expert {repeated[0]} twice on rank {rank}")
    for number, expert in enumerate(sorted(set().union(*expert_map))):
        if number != expert:
            raise ValueError(f"layer {name!r} has expert {number} on no rank")
    return expert_map


def _expert_number(name: str, value: object) -> int:
    text = str(value).strip().removesuffix(".0")
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"layer {name!r} names the expert {value!r}, but experts are numbered 0, 1, 2 and so on")
    return int(text)
