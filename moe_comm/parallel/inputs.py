"""Copies of a micro-batch's inputs, whose memory may be refilled while its backward pass still needs them."""

import copy
from collections import UserDict
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._compat.pytree import tree_map_only

#: Whether the backward pass of the forward pass that is under way will wait for the next micro-batch.
is_deferring = ContextVar("moe_comm_is_deferring", default=False)


def own_copy(batch: Any) -> Any:
    """Returns `batch` with copies of its tensors and arrays. Gradients still reach the original tensors."""
    return tree_map_only(object, _copy_of_leaf, batch)


def _copy_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, nn.Parameter | nn.Module | type):
        return leaf
    if isinstance(leaf, Tensor):
        twin: Any = torch.empty_like(leaf, pin_memory=True).copy_(leaf) if _is_pinned(leaf) else leaf.clone()
        vars(twin).update(vars(leaf) if type(leaf) is Tensor else {})  # Such marks as `mark_dynamic` must stay.
        return twin
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if isinstance(leaf, dict | UserDict):  # Torch looks only into the standard kinds of dict.
        twin = copy.copy(leaf)
        for key, value in leaf.items():
            twin[key] = own_copy(value)
        return twin
    if is_dataclass(leaf):
        held = {field.name: getattr(leaf, field.name, None) for field in fields(leaf)}
    elif isinstance(leaf, SimpleNamespace):
        held = vars(leaf)
    else:  # Any other object may lead to the whole data set, so only its own tensors are copied.
        attributes = getattr(leaf, "__dict__", {})
        held = {name: value for name, value in attributes.items() if isinstance(value, Tensor | np.ndarray)}
    if not held:
        return leaf
    twin = copy.copy(leaf)
    for name, value in held.items():
        object.__setattr__(twin, name, own_copy(value))  # A dataclass may be frozen.
    return twin


def _is_pinned(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_pinned()


def copy_foreign_inputs(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A hook that copies the inputs which share memory with an array, since autograd cannot see those change."""
    if torch.compiler.is_compiling() or not is_deferring.get():
        return None

    def copied(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        return tensor.clone() if is_plain and not tensor.untyped_storage().resizable() else tensor

    return (
        tuple(copied(value) if isinstance(value, Tensor) else value for value in args),
        {name: copied(value) if isinstance(value, Tensor) else value for name, value in kwargs.items()},
    )
