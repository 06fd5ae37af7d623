"""Notices random values that were drawn after sharding, where an equal seed gives every rank the same experts.

The ranks compare them round a layer's first training call, through the process group's store. A collective would hang
if the ranks were out of step, while the call itself makes sure that the others have had their say.
"""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..comm.topology import Topology
from ..layer.base import ExpertLayer, FirstStep

_SAMPLE = 256  # values of each expert


class EqualDraws(FirstStep):
    def __init__(self, layer: ExpertLayer) -> None:
        self._layer = layer
        self._keys: dict[str, str] = {}
        self.accept()

    def accept(self) -> None:
        self._accepted = {name: _fingerprint(experts[0]) for name, experts in _by_expert(self._layer).items()}

    def before(self) -> None:
        layer = self._layer
        for name, experts in _by_expert(layer).items():
            first = _fingerprint(experts[0])
            # Experts that equal their neighbours too, as upcycled ones do, are equal by design.
            if first not in (None, self._accepted.get(name)) and (not experts[1:] or first != _fingerprint(experts[1])):
                self._keys[name] = f"moe_comm draws {layer.order.name} {name} {first}"
                self._store.append(self._keys[name], f"{layer.layout.local_experts[0]} ")

    def after(self) -> None:
        for name, key in self._keys.items():
            if len(experts := sorted(set(map(int, self._store.get(key).split())))) > 1:
                warnings.warn(
                    f"{self._layer.layout.name}: ranks have drawn the same values for their experts' {name}, so that "
                    f"experts {experts[0]} and {experts[1]}, for example, are equal. Give your init function to "
                    "moe_comm.materialize or to Experts, or initialise before the first parallelize",
                    stacklevel=2,
                )
                return

    @property
    def _store(self) -> Any:
        group: Any = self._layer.layout.hierarchy.flat.process_group
        return group.get_group_store()


def watch_draws(layer: ExpertLayer, topology: Topology) -> None:
    """For a layer that has just been sharded. One replica speaks for all."""
    if layer.layout.ranks > 1 and topology.replicas.flat.rank == 0:
        layer.first_step = EqualDraws(layer)


def _by_expert(layer: ExpertLayer) -> dict[str, Sequence[Tensor]]:
    found: dict[str, Any] = {}
    if isinstance(layer.experts, nn.ModuleList):
        for expert in layer.experts.children():
            for name, parameter in expert.named_parameters():
                found.setdefault(name, []).append(_plain(parameter))
    elif held := layer.layout.held_experts:
        for name, parameter in layer.experts.named_parameters():
            values = _plain(parameter)
            if layer.interleaves_experts(parameter):
                found[name] = values.unflatten(1, (-1, held)).unbind(2)
            else:
                found[name] = values.chunk(held)
    return found


def _plain(parameter: Tensor) -> Tensor:
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()


def _fingerprint(values: Tensor) -> str | None:
    """None for values that cannot have been drawn."""
    if values.is_meta or type(values) is not Tensor:
        return None
    sample = values.flatten()[:_SAMPLE].bfloat16().to("cpu", torch.float32)  # The same after `model.bfloat16()`.
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16] if len(sample.unique()) > 1 else None
