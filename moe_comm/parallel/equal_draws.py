"""Noticing random values that were drawn after sharding, where an equal seed gives every rank the same experts.

The ranks compare fingerprints around a layer's first training call, through the process group's key-value store. A
collective would hang if the ranks were out of step, while the call itself proves that the others have written theirs.
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..comm.topology import Topology
from ..layer.base import ExpertLayer, FirstCallCheck

_SAMPLE = 256  # values of each expert


def watch_draws(layer: ExpertLayer, topology: Topology) -> None:
    """Has a layer that has just been sharded check its draws. The first replica does so for all."""
    if layer.layout.ranks > 1 and topology.replicas.flat.rank == 0:
        layer.first_call_check = EqualDraws(layer)


class EqualDraws(FirstCallCheck):
    def __init__(self, layer: ExpertLayer) -> None:
        self._layer = layer
        self.accept()

    def accept(self) -> None:
        values = self._layer.store.values_by_name()
        self._accepted = {name: _fingerprint(experts[0]) for name, experts in values.items()}

    @contextmanager
    def around_call(self) -> Iterator[None]:
        layout = self._layer.layout
        keys = {name: f"moe_comm draws {self._layer.order.name} {name} {drawn}" for name, drawn in self._new_draws()}
        for key in keys.values():
            self._key_values().append(key, f"{layout.local_experts[0]} ")
        yield
        for name, key in keys.items():
            experts = sorted({int(expert) for expert in self._key_values().get(key).split()})
            if len(experts) > 1:
                warnings.warn(
                    f"{layout.name}: ranks have drawn the same values for their experts' {name}, so that "
                    f"experts {experts[0]} and {experts[1]}, for example, are equal. Give your init function to "
                    "moe_comm.materialize or to Experts, or initialise before the first parallelize",
                    stacklevel=2,
                )
                break

    def _new_draws(self) -> Iterator[tuple[str, str]]:
        """Yields the name and the first expert's fingerprint for each parameter that has been drawn since `accept`."""
        for name, experts in self._layer.store.values_by_name().items():
            first = _fingerprint(experts[0])
            if first is None or first == self._accepted.get(name):
                continue
            # Experts that equal their neighbours too, as upcycled ones do, are equal by design.
            if len(experts) == 1 or first != _fingerprint(experts[1]):
                yield name, first

    def _key_values(self) -> Any:
        """Returns the process group's `Store`, whose `append` torch's annotations lack."""
        process_group = self._layer.layout.hierarchy.flat.process_group
        assert process_group is not None
        return process_group.get_group_store()


def _fingerprint(values: Tensor) -> str | None:
    """Returns a hash of the first values, or None if they cannot have been drawn at random."""
    if values.is_meta or type(values) is not Tensor:
        return None
    # The rounding keeps the fingerprint the same after `model.bfloat16()`.
    sample = values.flatten()[:_SAMPLE].bfloat16().to("cpu", torch.float32)
    if len(sample.unique()) <= 1:
        return None
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]
