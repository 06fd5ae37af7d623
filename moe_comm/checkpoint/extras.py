"""The caller's own values in a checkpoint.

Each is pickled: once, or for each rank if they differ. Tensors that are spread over ranks are entries of their own, so
that they load under any layout, and the pickle only names them.
"""

import itertools
import warnings
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat.pytree import keystr, tree_flatten_with_path, tree_map_with_path
from .._util.dtensors import shard_like
from ..comm.groups import Group
from ..parallel.discovery import Model, layers, plain_state_names, topology_of
from .errors import CheckpointError, agree, refusing
from .pickling import pickled, unpickled
from .reading import Checkpoint


@dataclass(frozen=True)
class Entry:
    """Stands in a pickle for the entry of this name."""

    name: str


@dataclass(frozen=True)
class ModuleState:
    """Stands for a module's state dict, of which each rank may hold a part: all entries that begin so."""

    prefix: str


def extra_entries(extra: dict[str, Any], model: Model, world: Group) -> dict[str, Any]:
    """Raises on every rank if some value could not be loaded again."""
    entries: dict[str, Any] = {}
    states = {key: _state_of(value) for key, value in extra.items()}

    def pickle_one(key: str) -> bytes:
        with refusing(f"extra[{key!r}] cannot be saved"):
            unpickled(content := pickled(_taken_apart(f"extra.{key!r}", extra[key], states[key], entries)))
        return content

    values = agree(world, lambda: {key: pickle_one(key) for key in extra})
    _check_stages_differ(model, [name for name, value in entries.items() if isinstance(value, DTensor)])
    sums = world.gather_objects({key: xxhash.xxh3_64_digest(content) for key, content in values.items()})
    by_rank = world.gather_objects(values) if any(theirs != sums[0] for theirs in sums) else [values]
    return entries | {"extra": pickled(by_rank), "layout": pickled(_layout(model, world))}


def _check_stages_differ(model: Model, names: list[str]) -> None:
    topology = topology_of(model)
    by_stage = [] if topology is None else topology.gather_by_stage(names)
    if repeated := [name for name, count in Counter(itertools.chain(*by_stage)).items() if count > 1]:
        raise CheckpointError(
            f"two pipeline stages both have a sharded tensor at {repeated[0]}, and one would be lost: keep such "
            "tensors in a dict, under the whole model's names"
        )


def _taken_apart(prefix: str, value: Any, state: Any, entries: dict[str, Any]) -> Any:
    is_sharded = any(isinstance(leaf, DTensor) for leaf in _leaves(state).values())
    if isinstance(value, Optimizer) and any(isinstance(p, DTensor) for g in value.param_groups for p in g["params"]):
        raise ValueError("an optimizer under FSDP belongs in the list of optimizers")
    if isinstance(value, nn.Module) and (is_sharded or layers(value)):
        for key, name in plain_state_names(value, state).items():
            entries[f"{prefix}.{name}"] = state[key] if isinstance(state[key], Tensor) else pickled(state[key])
        return ModuleState(f"{prefix}.")

    def named(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, DTensor):
            return leaf
        if any(placement.is_partial() for placement in leaf.placements):
            raise ValueError(f"{keystr(path)} is a DTensor of partial sums: redistribute it first")
        entries[prefix + keystr(path)] = leaf
        return Entry(prefix + keystr(path))

    return tree_map_with_path(named, state, is_leaf=_is_leaf) if is_sharded else state


def _layout(model: Model, world: Group) -> list[Any]:
    """What decides which experts and layers a rank holds."""
    topology = topology_of(model)
    own = (
        [(layer.layout.name, layer.layout.local_experts) for layer in layers(model)],
        topology and topology.stage.flat.size,
    )
    return world.gather_objects(xxhash.xxh3_64_digest(repr(own).encode()))


class SavedExtras:
    """Reads and checks them without changing anything, until `load_objects`. Every rank takes each step."""

    def __init__(self, checkpoint: Checkpoint, given: dict[str, Any], model: Model, world: Group) -> None:
        self._checkpoint, self._given = checkpoint, given
        self._values = self._own_values(model, world)
        self._targets = {key: _state_of(given.get(key)) for key, v in self._values.items() if _may_be_sharded(v)}
        self._new: dict[str, Any] = {}  # places to read into
        self._in_place: dict[str, Any] = {}  # the given modules' own tensors
        held = agree(world, lambda: [name for key in self._targets for name in self._prepare(key)])
        everywhere = {name for names in world.gather_objects(held) for name in names}
        prefixes = tuple(value.prefix for value in self._values.values() if isinstance(value, ModuleState))
        if lacking := [name for name in checkpoint.entries if name.startswith(prefixes) and name not in everywhere]:
            raise CheckpointError(f"{checkpoint.path} has {lacking[0]}, which the module in extra lacks")
        checkpoint.read(self._new)

    def _own_values(self, model: Model, world: Group) -> dict[str, Any]:
        """This rank's pickles, with a warning for those that were another rank's, or suited other experts."""
        header: dict[str, Any] = {name: b"" for name in ("extra", "layout") if name in self._checkpoint.entries}
        self._checkpoint.read(header)
        by_rank = unpickled(header["extra"])
        own = by_rank[world.rank if len(by_rank) == world.size else 0]
        values = agree(world, lambda: {key: self._unpickle(key, content) for key, content in own.items()})
        is_moved = "layout" in header and unpickled(header["layout"]) != _layout(model, world)
        keys = dict.fromkeys(itertools.chain(*by_rank))
        differing = [key for key in keys if any(theirs.get(key) != own.get(key) for theirs in by_rank)]
        if len(by_rank) not in (1, world.size):
            warnings.warn(
                f"extra {differing} differed among the {len(by_rank)} ranks that saved, and there are now "
                f"{world.size}: every rank gets rank 0's",
                stacklevel=4,
            )
        elif is_moved and (of_weights := [key for key in differing if _has_weights(values.get(key))]):
            warnings.warn(
                f"each rank gets its own tensors of extra {of_weights} back, but holds other experts now: keep a copy "
                "of weights as a module",
                stacklevel=4,
            )
        return values

    def _unpickle(self, key: str, content: bytes) -> Any:
        with refusing(f"extra[{key!r}] of {self._checkpoint.path} cannot be loaded"):
            return unpickled(content)

    def _prepare(self, key: str) -> list[str]:
        """Returns the entries of a module that this rank reads."""
        value, target, entries = self._values[key], self._targets[key], self._checkpoint.entries
        if not isinstance(value, ModuleState):
            likes = _leaves(target)
            for path, leaf in _leaves(value).items():
                if isinstance(leaf, Entry):
                    self._new[leaf.name] = self._checkpoint.empty(leaf.name, likes.get(path))
            if isinstance(self._given.get(key), nn.Module) and isinstance(value, dict):
                self._require_fit(key, {k: getattr(v, "shape", None) for k, v in value.items()}, target)
            return []
        if not isinstance(module := self._given.get(key), nn.Module):
            names = [name for name in entries if name.startswith(value.prefix)]
            self._new |= {name: self._checkpoint.empty(name) for name in names}
            return names
        own = {value.prefix + name: target[k] for k, name in plain_state_names(module, target).items()}
        self._require_fit(key, {name: getattr(entry, "size", None) for name, entry in entries.items()}, own)
        self._in_place |= {name: tensor if isinstance(tensor, Tensor) else b"" for name, tensor in own.items()}
        return list(own)

    def _require_fit(self, key: str, shapes: dict[str, Any], wanted: Any) -> None:
        for name, tensor in wanted.items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and shapes.get(name) != tensor.shape:
                raise CheckpointError(
                    f"{self._checkpoint.path} does not fit extra[{key!r}]: it has no {name} of {list(tensor.shape)}"
                )

    def load_objects(self) -> None:
        """All but the modules that are read in place. Their `load_state_dict` may yet refuse, so they come first."""
        read = _unpickled_values(self._new)
        for key, value in self._values.items():
            given = self._given.get(key)
            if not isinstance(value, ModuleState):
                value = _put_together(value, read, _leaves(self._targets.get(key)))
            elif not isinstance(given, nn.Module):
                value = {n.removeprefix(value.prefix): v for n, v in read.items() if n.startswith(value.prefix)}
            if _is_stateful(given) and not isinstance(value, ModuleState):
                with refusing(f"{self._checkpoint.path} does not fit extra[{key!r}]"):
                    given.load_state_dict(value)  # type: ignore[union-attr]
            self._values[key] = value

    def load_modules(self) -> dict[str, Any]:
        """Returns the given dict, with all values in it."""
        self._checkpoint.read(self._in_place)
        read = _unpickled_values(self._in_place)
        for key, value in self._values.items():
            if isinstance(value, ModuleState):
                names = plain_state_names(self._given[key], self._targets[key])
                self._given[key].load_state_dict({own: read[value.prefix + name] for own, name in names.items()})
            elif not _is_stateful(self._given.get(key)):
                self._given[key] = value
        return self._given


def _unpickled_values(read: dict[str, Any]) -> dict[str, Any]:
    return {name: unpickled(value) if isinstance(value, bytes) else value for name, value in read.items()}


def _may_be_sharded(value: Any) -> bool:
    """Only then is the given value asked for its state dict: a data loader would start its workers to answer."""
    leaves = _leaves(value).values()
    return any(isinstance(x, Entry | ModuleState) or (isinstance(x, Tensor) and x.is_floating_point()) for x in leaves)


def _put_together(value: Any, read: dict[str, Any], likes: dict[str, Any]) -> Any:
    def leaf_for(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Entry):
            return read[leaf.name]
        if isinstance(like := likes.get(keystr(path)), DTensor) and getattr(leaf, "shape", None) == like.shape:
            leaf, whole = torch.empty_like(like, dtype=leaf.dtype), leaf  # It was saved by a run that held it whole.
            leaf.to_local().copy_(shard_like(whole, like))
        return leaf

    is_sharded = any(isinstance(leaf, Entry | DTensor) for leaf in (*_leaves(value).values(), *likes.values()))
    return tree_map_with_path(leaf_for, value, is_leaf=_is_leaf) if is_sharded else value


def _leaves(value: Any) -> dict[str, Any]:
    """Through dicts, lists and tuples, by their paths."""
    found = tree_flatten_with_path(value, _is_leaf)[0]
    return {keystr(path): leaf for path, leaf in found}


def _is_leaf(node: Any) -> bool:
    return type(node) not in (dict, OrderedDict, list, tuple)


def _has_weights(value: Any) -> bool:
    return any(isinstance(own, Tensor) and own.is_floating_point() and own.dim() > 1 for own in _leaves(value).values())


def _state_of(value: Any) -> Any:
    return value.state_dict() if _is_stateful(value) else value


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
