"""Separates the tensors that a pass saves from the rest, since autograd saves only tensors."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._compat.pytree import tree_flatten, tree_unflatten

_TENSOR = object()  # It stands in a skeleton where a tensor was.


class Skeleton(NamedTuple):
    """A tree of tuples, lists and dicts, without its tensors."""

    structure: Any
    leaves: list[Any]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if leaf is _TENSOR else leaf for leaf in self.leaves], self.structure)


def split_tensors(tree: Any) -> tuple[list[Tensor], Skeleton]:
    leaves, structure = tree_flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return tensors, Skeleton(structure, [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves])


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
