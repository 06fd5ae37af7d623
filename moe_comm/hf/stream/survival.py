"""Measuring how much of the adapters' change is left once the merged weights are packed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm.groups import Group


class Survival(NamedTuple):
    """What packing has left of the adapters' change, which is the merged weights minus the base weights.

    Both figures take all packed matrices that the adapters change as one vector.

    Attributes:
        kept: The projection of the written weights minus the base weights on the change, as a share of the change. It
            is 1 if the whole change is in the files, and 0 if it has all been rounded away.
        error: The distance from the written weights to the merged ones, over the length of the change. Above 1, the
            files are further from the merged weights than the base weights were.
    """

    kept: float
    error: float

    def __str__(self) -> str:
        return (
            f"packing has kept {self.kept:.0%} of the adapters' change, with a rounding error of {self.error:.2g} "
            "times its size"
        )


class Tally:
    """The sums behind a `Survival`, over the matrices that this rank has packed."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # They stay on the device until the end.

    def add(self, base: Tensor, merged: Tensor, written: Tensor) -> None:
        change = merged - base
        products = (change.square(), (written - base).mul_(change), (written - merged).square_())
        sums = torch.stack([product.sum() for product in products]).double()
        self._sums = sums if self._sums is None else self._sums + sums.to(self._sums.device)

    def survival(self, group: Group) -> Survival | None:
        """Returns the figures over all ranks, or None if no adapter changes a packed matrix. Every member calls it."""
        by_rank = group.gather_objects([0.0] * 3 if self._sums is None else self._sums.tolist())
        change, kept, error = map(sum, zip(*by_rank, strict=True))
        return Survival(kept=kept / change, error=math.sqrt(error / change)) if change else None
