"""Reads and suspends autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_AS_IT_IS = nullcontext()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that a GEMM with `x` would run in."""
    if x.dtype == torch.float64:  # Autocast leaves it alone.
        return x.dtype
    return autocast_dtype(x.device) or x.dtype


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else _AS_IT_IS
