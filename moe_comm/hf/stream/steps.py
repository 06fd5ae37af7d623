"""The ways in which a few weights become tensors of the files: as floats, or packed."""

from typing import Protocol

import torch
from torch import Tensor

from ...experts.stores.packed import decoded
from ...kernels.quantising import quantise
from ..file_format import FileFormat
from ..formats.encoding import Encoding
from .dtypes import Dtypes
from .layout import FileLayout
from .survival import Tally
from .weights import Destination, Packer, Weight


class Step(Protocol):
    #: The tensors that `finish` gives, in their order, on the meta device.
    listed: dict[str, Tensor]

    def collect(self, to: Destination) -> list[dict[str, Tensor]]:
        """Does all that needs other ranks. Every rank calls it."""

    def finish(self, collected: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Returns the files' tensors. Only the ranks that receive them call it."""


class Floats:
    """Weights that the files have as floats, under transformers' rules."""

    def __init__(self, weights: dict[str, Weight], layout: FileLayout, dtypes: Dtypes) -> None:
        self.weights, self.layout = weights, layout
        self.dtypes = {name: weight.dtype for name, weight in weights.items()}
        self.listed = self._list()
        chosen = {name: dtypes.of(name, weight, next(iter(self.listed))) for name, weight in weights.items()}
        if chosen != self.dtypes:
            self.dtypes = chosen
            self.listed = self._list()

    def _list(self) -> dict[str, Tensor]:
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        empty = {name: torch.empty(shapes[name], dtype=dtype, device="meta") for name, dtype in self.dtypes.items()}
        return self.layout.published(empty)

    def collect(self, to: Destination) -> list[dict[str, Tensor]]:
        return [_read(self.weights, self.dtypes, to)]

    def finish(self, collected: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return self.layout.published(collected.pop())


class Repacked:
    """Weights that the model holds as floats and the source has packed, such as attention's in FP8."""

    def __init__(self, floats: Floats, format: FileFormat, tally: Tally | None) -> None:
        self._floats, self._format, self._encodings, self._tally = floats, format, format.encodings, tally
        self.listed = self._packed(floats.listed)

    def collect(self, to: Destination) -> list[dict[str, Tensor]]:
        weights = self._floats.weights
        bases = {name: weight.unmerged() or weight for name, weight in weights.items()}
        if bases == weights:
            return [_read(weights, {name: weight.dtype for name, weight in weights.items()}, to)]
        precise = dict.fromkeys(weights, torch.float32)  # In 16 bits, the sum would lose a small change already.
        if self._tally is None:
            return [_read(weights, precise, to)]
        return [_read(weights, precise, to), _read(bases, precise, to)]

    def finish(self, collected: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        merged, *bases = map(self._floats.layout.published, collected)
        for base in bases:
            for name in base.keys() & self._encodings.keys():
                self._measure(base[name], merged[name], self._encodings[name])
        return self._packed(merged)

    def _packed(self, published: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, values in published.items():
            if name in self._encodings:
                tensors |= self._format.dense_tensors(name, values)
            else:
                tensors[name] = values.to(self._floats.listed[name].dtype)
        return tensors

    def _measure(self, base: Tensor, merged: Tensor, encoding: Encoding) -> None:
        if self._tally is None or torch.equal(base, merged):
            return
        packing = encoding.packing
        if merged.shape[-2:] != (packing.rows, packing.columns):
            base, merged = base.mT, merged.mT
        packed = quantise(merged.reshape(-1, packing.rows, packing.columns), packing)
        self._tally.add(base, merged, decoded(packed, packing, torch.float32).view(merged.shape))


class PackedStack:
    """A stack whose experts are packed on the ranks that hold them, and travel as bytes."""

    def __init__(self, weight: Weight, packer: Packer, format: FileFormat) -> None:
        self._weight, self._packer, self._format = weight, packer, format
        empty = torch.empty(weight.shape[0], packer.packing.nbytes, dtype=torch.uint8, device="meta")
        self.listed = format.stack_tensors(packer.name, empty)

    def collect(self, to: Destination) -> list[dict[str, Tensor]]:
        packed = self._weight.read_packed(self._packer, to)
        return [] if packed is None else [{self._packer.name: packed}]

    def finish(self, collected: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return self._format.stack_tensors(*collected.pop().popitem())


class ActivationScales:
    """The source's scales for activations and for the KV cache, which the model does not hold."""

    def __init__(self, format: FileFormat) -> None:
        self._format = format
        self.listed = dict(format.extra_tensors(on_meta=True))

    def collect(self, to: Destination) -> list[dict[str, Tensor]]:
        return []

    def finish(self, collected: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return dict(self._format.extra_tensors())


def _read(weights: dict[str, Weight], dtypes: dict[str, torch.dtype], to: Destination) -> dict[str, Tensor]:
    wholes = {name: weight.read(dtypes[name], to) for name, weight in weights.items()}
    return {name: whole for name, whole in wholes.items() if whole is not None}
