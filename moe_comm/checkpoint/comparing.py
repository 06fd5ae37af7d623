"""Comparing loaded values. Their pickles will not do: those of equal values differ, by device and by order in a set."""

from argparse import Namespace
from dataclasses import is_dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .pickling import pickled


def same(first: object, second: object) -> bool:
    """Returns whether two values are known to be equal."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, str | int | set | frozenset):
        return first == second
    if isinstance(first, Namespace | SimpleNamespace) or (is_dataclass(first) and hasattr(first, "__dict__")):
        return same(vars(first), vars(second))
    return pickled(first) == pickled(second)
