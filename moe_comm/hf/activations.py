"""Recognises an activation by what it computes. Its class says little, since models subclass, clamp and rescale."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..kernels import Activation, Clamp, torch_kernels
from ..kernels.interface import FUNCTIONS


def known_activation(
    function: Callable[[Tensor], Tensor], width: int, gated: bool, owner: object = None
) -> Activation | None:
    """Returns the kernels' activation that equals `function` on rows of `width`, if there is one.

    A clamp's settings are looked for among the attributes of `owner`.
    """
    scales = torch.logspace(-2, 6, 64, dtype=torch.float64, device="cpu")[:, None]
    probe = scales * torch.randn(64, width, dtype=torch.float64, device="cpu", generator=torch.Generator())
    wanted = function(probe.clone())
    candidates = [Activation(name, gated) for name in FUNCTIONS]
    if gated:
        candidates += _clamped(owner)
    for activation in candidates:
        ours = torch_kernels.activate(activation, probe, probe.new_ones(len(probe)))
        if ours.shape == wanted.shape and torch.allclose(ours, wanted.double(), rtol=1e-6, atol=1e-7):
            return activation
    return None


def _clamped(owner: object) -> Iterator[Activation]:
    """Yields every form of clamped SwiGLU that the attributes of `owner` could stand for."""

    def settings(name: str) -> list[float]:
        values = getattr(owner, name, None), getattr(owner, f"swiglu_{name}", None)
        return [float(value) for value in values if isinstance(value, int | float) and value > 0]

    for fields in itertools.product(settings("limit"), (1.0, *settings("alpha")), (0.0, 1.0), (False, True)):
        yield Activation("silu", True, Clamp(*fields))
