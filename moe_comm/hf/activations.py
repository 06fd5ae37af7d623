"""Recognising an activation by what it computes. Its class says little: models subclass, clamp and rescale."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import Activation, torch_kernels
from ..kernels.interface import FUNCTIONS


def known_activation(function: Callable[[Tensor], Tensor], width: int, gated: bool) -> Activation | None:
    """The kernels' activation that equals `function` on rows of `width`, if there is one."""
    scales = torch.logspace(-2, 6, 64, dtype=torch.float64, device="cpu")[:, None]
    probe = scales * torch.randn(64, width, dtype=torch.float64, device="cpu", generator=torch.Generator())
    wanted = function(probe.clone())
    for name in FUNCTIONS:
        ours = torch_kernels.activate(Activation(name, gated), probe, probe.new_ones(len(probe)))
        if ours.shape == wanted.shape and torch.allclose(ours, wanted.double(), rtol=1e-6, atol=1e-7):
            return Activation(name, gated)
    return None
