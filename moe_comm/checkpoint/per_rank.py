"""Values of `extra` that belong to one rank, or to the experts that it holds, and so do not fit every layout."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import xxhash
from torch import Tensor, nn

from .._util.contents import Contents
from .._util.dtensors import local_shard, split_by_sharding
from ..comm.groups import Group
from ..parallel.discovery import Model, layers, topology_of
from ..parallel.state_dicts import stores_by_shard
from .errors import CheckpointError


def layout_of(model: Model, world: Group) -> list[bytes]:
    """Returns a hash, for each rank, of what decides which experts and layers it holds."""
    topology = topology_of(model)
    experts = [(layer.layout.name, layer.layout.local_experts) for layer in layers(model)]
    stage_size = None if topology is None else topology.stage.flat.size
    return world.gather_objects(xxhash.xxh3_64_digest(repr((experts, stage_size)).encode()))


def _expert_matrices(model: Model, *, only_spread: bool = False) -> list[nn.Parameter]:
    """Returns this rank's matrices of experts, alone or in stacks."""
    chosen = [layer for layer in layers(model) if layer.layout.ranks > 1 or not only_spread]
    return [parameter for layer in chosen for parameter in layer.store.by_parameter() if parameter.dim() > 1]


def may_hold_experts(value: object, model: Model) -> bool:
    """Returns whether `value` has floats that could be weights of experts, in their own shape or flattened."""
    shapes = {parameter.shape[-2:] for parameter in _expert_matrices(model)}
    if not shapes:
        return False
    contents, smallest = Contents(value), min(shape.numel() for shape in shapes)
    sizes = [tensor.numel() for tensor in contents.tensors if tensor.is_floating_point()]
    sizes += [array.size for array in contents.arrays if np.issubdtype(array.dtype, np.floating)]
    return max(sizes, default=0) >= smallest


def lists_experts(value: object, model: Model) -> bool:
    """Returns whether `value` lists plain copies of experts by position, as they would be in `model.parameters()`."""
    kinds = {(parameter.dim(), parameter.shape[-2:]) for parameter in _expert_matrices(model, only_spread=True)}
    return any((tensor.dim(), tensor.shape[-2:]) in kinds for tensor in _listed_tensors(value))


def _listed_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        yield from (item for item in value if isinstance(item, Tensor))
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _listed_tensors(item)


def in_slot_order(values: Iterable[object], model: Model) -> set[Tensor]:
    """Returns the `values` that may be copies of stacks that FSDP has sharded under a placement."""
    sharded = split_by_sharding([value for value in values if isinstance(value, Tensor)])[0]
    stores = stores_by_shard(layers(model)).values()
    return {value for value in sharded if any(store.may_be_in_slot_order(value) for store in stores)}


def refuse_copies_of_experts(what: str, value: object, model: Model, world: Group) -> None:
    """Raises on all ranks if `value`, of which a trainer keeps only rank 0's, has copies of each rank's own experts."""
    shapes = {local_shard(parameter).shape for parameter in _expert_matrices(model, only_spread=True)}
    copies = [tensor for tensor in Contents(value).tensors if tensor.shape in shapes and tensor.is_floating_point()]
    sums = world.gather_objects(repr([local_shard(tensor.detach()).float().sum().item() for tensor in copies]))
    if len(set(sums)) > 1:
        raise CheckpointError(
            f"{what} has copies of each rank's own experts, and only rank 0's would be saved: keep averaged weights "
            "in a deep copy of the model, and save that as a module"
        )


def why_moved(key: str) -> str:
    return (
        f"extra[{key!r}] is not loaded, since it has plain copies of each rank's experts, and the ranks hold other "
        "experts now: load it under the layout that saved it, and keep a copy of weights as a module"
    )


def why_resized(key: str, saved_by: int, world: Group) -> str:
    return (
        f"extra[{key!r}] is not loaded, since it differed among the {saved_by} ranks that saved it, and there are now "
        f"{world.size}: load it on {saved_by} ranks, or give extra only the other keys and start that value afresh"
    )


def withheld_from_all(reasons: dict[str, str], wanted: dict[str, Any] | None, world: Group) -> dict[str, str]:
    """Returns the keys that any rank cannot load, with its reasons. It raises if a caller has asked for one of them.

    An empty dict of `wanted` values asks for all.
    """
    withheld: dict[str, str] = {}
    keys_wanted = []
    for of_rank, keys in world.gather_objects((reasons, None if wanted is None else list(wanted))):
        withheld = of_rank | withheld
        keys_wanted.append(keys)
    for key, reason in withheld.items():
        if any(keys is not None and (key in keys or not keys) for keys in keys_wanted):
            raise CheckpointError(reason)
    for reason in withheld.values():
        warnings.warn(reason, stacklevel=5)
    return withheld


class Incomplete(dict[str, Any]):
    """The loaded values, which explain why a withheld one is missing when it is asked for."""

    def __init__(self, values: dict[str, Any], withheld: dict[str, str]) -> None:
        super().__init__(values)
        self._withheld = withheld

    def __missing__(self, key: str) -> NoReturn:
        raise CheckpointError(self._withheld[key]) if key in self._withheld else KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._withheld else super().get(key, default)
