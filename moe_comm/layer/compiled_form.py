"""What a compiled operation knows of the experts and the router. It takes only tensors, numbers, strings and lists."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..experts.weights import ExpertWeights
from ..kernels import Activation, Clamp
from ..kernels.packing import Packing, Packings
from ..routing.notes import RouterNotes

T = TypeVar("T")


class Form(NamedTuple):
    activation: Activation
    present: int  # from `present_weights`
    packings: Packings | None

    def in_their_places(self, values: Sequence[T], filler: T) -> list[T]:
        """Returns `values`, which has one for each weight that is there, in the order of `ExpertWeights`."""
        if not self.present:
            return list(values)
        given = iter(values)
        return [next(given) if self.present >> place & 1 else filler for place in range(len(ExpertWeights._fields))]


def clamp_as_floats(activation: Activation) -> list[float] | None:
    return None if activation.clamp is None else [float(field) for field in activation.clamp]


def present_weights(weights: ExpertWeights) -> int:
    """Returns a bit for each weight that is there, or 0 without factors, since only the last ones can then lack."""
    if weights.up_a is None and weights.down_a is None:
        return 0
    return sum([1 << place for place, weight in enumerate(weights) if weight is not None])


@torch.compiler.assume_constant_result
def packings_as_text(packings: Packings) -> str:
    return json.dumps([packing._asdict() for packing in packings], default=str)


def form_from(function: str, gated: bool, clamp: list[float] | None, present: int, packings: str) -> Form:
    """Undoes the three functions above."""
    activation = Activation(function, gated)
    if clamp is not None:
        limit, alpha, offset, interleaved = clamp
        activation = Activation(function, gated, Clamp(limit, alpha, offset, bool(interleaved)))
    return Form(activation, present, _packings_from(packings) if packings else None)


@functools.lru_cache(64)
def _packings_from(text: str) -> Packings:
    packings = []
    for fields in json.loads(text):
        scale_dtype = getattr(torch, fields["scale_dtype"].removeprefix("torch."))
        packings.append(Packing(**fields | {"block": tuple(fields["block"]), "scale_dtype": scale_dtype}))
    return Packings(*packings)


def notes_as_arguments(notes: RouterNotes | None) -> tuple[str, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the names of the score and the losses as one text, and then the losses, the logits and the mask."""
    if notes is None:
        return "", None, None, None
    losses = torch.stack([loss.sum() for loss in notes.losses.values()]) if notes.losses else None
    return " ".join([notes.score, *notes.losses]), losses, notes.logits, notes.counted


def notes_from(names: str, losses: Tensor | None, logits: Tensor | None, counted: Tensor | None) -> RouterNotes:
    """Undoes `notes_as_arguments`."""
    score, *of_losses = names.split()
    return RouterNotes({} if losses is None else dict(zip(of_losses, losses, strict=True)), logits, score, counted)
