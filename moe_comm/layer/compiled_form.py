"""What a compiled operation knows of the experts beside their tensors. It takes only numbers, strings and lists."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

from ..experts.weights import ExpertWeights
from ..kernels import Activation, Clamp
from ..kernels.packing import Packing, Packings

T = TypeVar("T")


class Form(NamedTuple):
    activation: Activation
    absent: Sequence[int]  # the positions in `ExpertWeights` that the operation's list of weights skips
    packings: Packings | None

    def in_their_places(self, values: Sequence[T], filler: T) -> list[T]:
        """Returns `values`, which has one for each weight that is there, in the order of `ExpertWeights`."""
        placed = list(values)
        for position in self.absent:
            placed.insert(position, filler)
        return placed


def clamp_as_floats(activation: Activation) -> list[float] | None:
    return None if activation.clamp is None else [float(field) for field in activation.clamp]


def absent_weights(weights: ExpertWeights) -> list[int] | None:
    """Returns the positions that have no weight, or None without factors, since only the last ones can then lack."""
    if weights.up_a is None and weights.down_a is None:
        return None
    return [position for position, weight in enumerate(weights) if weight is None]


@torch.compiler.assume_constant_result
def packings_as_text(packings: Packings) -> str:
    return json.dumps([packing._asdict() for packing in packings], default=str)


def form_from(function: str, gated: bool, clamp: list[float] | None, absent: list[int] | None, packings: str) -> Form:
    """Undoes the three functions above."""
    activation = Activation(function, gated)
    if clamp is not None:
        limit, alpha, offset, interleaved = clamp
        activation = Activation(function, gated, Clamp(limit, alpha, offset, bool(interleaved)))
    return Form(activation, absent or (), _packings_from(packings) if packings else None)


@functools.lru_cache(64)
def _packings_from(text: str) -> Packings:
    packings = []
    for fields in json.loads(text):
        scale_dtype = getattr(torch, fields["scale_dtype"].removeprefix("torch."))
        packings.append(Packing(**fields | {"block": tuple(fields["block"]), "scale_dtype": scale_dtype}))
    return Packings(*packings)
