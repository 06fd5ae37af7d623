"""Separates the tensors that a pass saves from the rest, since autograd saves only tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
