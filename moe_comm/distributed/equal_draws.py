"""Notices random values that were drawn after sharding, where an equal seed gives every rank the same experts."""

import hashlib
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..layer.base import ExpertLayer
from .shards import shards_of

_SAMPLE = 256  # values of each expert


def warn_of_equal_draws(layers: Sequence[ExpertLayer]) -> None:
    """Every rank calls it, with layers that are sharded already."""
    spread = [layer for layer in layers if layer.layout.ranks > 1]
    if not spread:
        return
    own = {
        (layer.layout.name, name): [_fingerprint(expert) for expert in experts]
        for layer in spread
        for name, experts in _by_expert(layer).items()
    }
    everyones = spread[0].layout.hierarchy.flat.gather_objects(own)
    for (title, name), fingerprints in own.items():
        # A rank's experts that equal each other too, as upcycled ones or zeros do, are equal by design.
        differ = None not in fingerprints and len(set(fingerprints)) == len(fingerprints) > 1
        if differ and all(theirs.get((title, name)) == fingerprints for theirs in everyones):
            warnings.warn(
                f"{title}: every rank has drawn the same values for its experts' {name}, so experts come in equal "
                "sets. Add and initialise parameters before the first parallelize, or seed each expert by its number",
                stacklevel=3,
            )
            return


def _by_expert(layer: ExpertLayer) -> dict[str, Sequence[Tensor]]:
    if not isinstance(layer.experts, nn.ModuleList):
        shards, count = shards_of(layer), layer.layout.experts_per_rank
        named = layer.experts.named_parameters()
        return {name: shards[own].by_expert(own.detach(), count).unbind() for name, own in named if own in shards}
    found: dict[str, list[Tensor]] = {}
    for expert in layer.experts.children():
        for name, parameter in expert.named_parameters():
            found.setdefault(name, []).append(parameter.detach())
    return dict(found)


def _fingerprint(values: Tensor) -> bytes | None:
    if values.is_meta or isinstance(values, DTensor) or not values.numel():
        return None
    return hashlib.sha256(values.flatten()[:_SAMPLE].to("cpu", torch.float64).numpy().tobytes()).digest()
