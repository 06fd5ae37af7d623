"""Separates the tensors that a pass saves from the rest, since autograd saves only tensors."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

_TENSOR = object()  # It stands in a skeleton where a tensor was.
_CONTAINERS = (tuple, list, dict)


class Skeleton(list):
    """The parts of a tuple, a list or a dict, without its tensors. Parts that held no tensor are kept as they are."""

    rebuild: Callable[[list[Any]], Any]

    def filled(self, tensors: Iterable[Tensor]) -> Any:
        remaining, parts = iter(tensors), []
        for part in self:
            if part is _TENSOR:
                parts.append(next(remaining))
            elif type(part) is Skeleton:
                parts.append(part.filled(remaining))
            else:
                parts.append(part)
        return self.rebuild(parts)


def split_tensors(tree: tuple | list) -> tuple[list[Tensor], Skeleton]:
    """Returns the tensors of `tree`, and the rest. Torch's pytrees would need 300 Python calls for one chunk."""
    tensors: list[Tensor] = []
    return tensors, _skeleton_of(tree, tensors)


def _skeleton_of(tree: tuple | list | dict, tensors: list[Tensor]) -> Skeleton:
    """Appends the tensors of `tree` to `tensors`."""
    skeleton = Skeleton()
    if isinstance(tree, dict):
        skeleton.rebuild, parts = _dict_builder(tree), list(tree.values())
    else:
        skeleton.rebuild, parts = getattr(type(tree), "_make", type(tree)), list(tree)
    for part in parts:
        if isinstance(part, _CONTAINERS):
            count = len(tensors)
            inner = _skeleton_of(part, tensors)
            skeleton.append(inner if len(tensors) > count else part)
        elif isinstance(part, Tensor):
            tensors.append(part)
            skeleton.append(_TENSOR)
        else:
            skeleton.append(part)
    return skeleton


def _dict_builder(like: dict) -> Callable[[list[Any]], dict]:
    keys, empty = list(like), copy.copy(like)  # A copy has the dict's class, and any default of its own.
    empty.clear()

    def build(values: list[Any]) -> dict:
        built = copy.copy(empty)
        built.update(zip(keys, values, strict=True))
        return built

    return build


class LatestSkeleton:
    """Finds the skeleton that goes with some saved tensors, which may be those of a recomputation.

    A user's transport may deliver rows in another order each time, and keep that order in an object of its own. Only
    tensors pass from a recomputation to the backward pass, so a skeleton is found by the memory of one more tensor.
    """

    _by_marker: ClassVar[weakref.WeakKeyDictionary[torch.UntypedStorage, Skeleton]] = weakref.WeakKeyDictionary()

    def __init__(self, skeleton: Skeleton, tensors: list[Tensor]) -> None:
        """Appends the marker to `tensors`."""
        self._first = skeleton
        tensors.append(torch.empty(1, device="cpu"))
        self._by_marker[tensors[-1].untyped_storage()] = skeleton

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        # Offloading may copy the marker, but then the tensors are those of the first pass.
        return self._by_marker.get(tensors[-1].untyped_storage(), self._first).filled(tensors)
