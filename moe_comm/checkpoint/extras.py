"""The caller's own values in a checkpoint.

Each is pickled once, or once for each rank if they differ. Tensors that are spread over ranks are entries of their own,
so that they load under any layout, and the pickle only names them.
"""

import itertools
import warnings
from collections import OrderedDict
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat.pytree import keystr, tree_flatten_with_path, tree_map_with_path
from .._util.dtensors import local_shard, shard_like
from ..comm.groups import Group
from ..parallel.discovery import Model, layers, names_in_several_stages, plain_state_names, topology_of
from ..parallel.optimizers import parameters_of
from .errors import CheckpointError, agree, refusing
from .pickling import pickled, unpickled
from .placeholders import Entry, ModuleState
from .reading import Checkpoint


def extra_entries(extra: dict[str, Any], model: Model, world: Group) -> dict[str, Any]:
    """Returns the entries to save. It raises on every rank if some value could not be loaded again."""
    entries: dict[str, Any] = {}
    states = {key: _state_of(value) for key, value in extra.items()}

    def pickle_one(key: str) -> bytes:
        with refusing(f"extra[{key!r}] cannot be saved"):
            content = pickled(_taken_apart(f"extra.{key!r}", extra[key], states[key], entries))
            unpickled(content, weights_only=False)  # A value that would fail to load must fail now.
        return content

    values = agree(world, lambda: {key: pickle_one(key) for key in extra})
    _check_stages_differ(model, entries)
    digests = world.gather_objects({key: xxhash.xxh3_64_digest(content) for key, content in values.items()})
    ranks_differ = any(of_rank != digests[0] for of_rank in digests)
    by_rank = world.gather_objects(values) if ranks_differ else [values]
    return entries | {"extra": pickled(by_rank), "layout": pickled(_layout(model, world))}


def _check_stages_differ(model: Model, entries: dict[str, Any]) -> None:
    sharded = [name for name, value in entries.items() if isinstance(value, DTensor)]
    if repeated := names_in_several_stages(model, sharded):
        raise CheckpointError(
            f"two pipeline stages both have a sharded tensor at {repeated[0]}, and one would be lost: keep such "
            "tensors in a dict, under the whole model's names"
        )


def _taken_apart(prefix: str, value: object, state: Any, entries: dict[str, Any]) -> object:
    """Returns what to pickle for `value`, whose state is `state`, and adds its sharded tensors to `entries`."""
    is_sharded = any(isinstance(leaf, DTensor) for leaf in _leaves(state).values())
    if isinstance(value, Optimizer) and any(isinstance(parameter, DTensor) for parameter in parameters_of(value)):
        raise ValueError("an optimizer under FSDP belongs in the list of optimizers")
    if isinstance(value, nn.Module) and (is_sharded or layers(value)):
        for key, name in plain_state_names(value, state).items():
            entries[f"{prefix}.{name}"] = state[key] if isinstance(state[key], Tensor) else pickled(state[key])
        return ModuleState(f"{prefix}.")

    def as_entry(path: Any, leaf: object) -> object:
        if not isinstance(leaf, DTensor):
            return leaf
        if any(placement.is_partial() for placement in leaf.placements):
            raise ValueError(f"{keystr(path)} is a DTensor of partial sums: redistribute it first")
        entries[prefix + keystr(path)] = leaf
        return Entry(prefix + keystr(path))

    return tree_map_with_path(as_entry, state, is_leaf=_is_leaf) if is_sharded else state


def _layout(model: Model, world: Group) -> list[bytes]:
    """Returns a hash, for each rank, of what decides which experts and layers it holds."""
    topology = topology_of(model)
    experts = [(layer.layout.name, layer.layout.local_experts) for layer in layers(model)]
    stage_size = None if topology is None else topology.stage.flat.size
    return world.gather_objects(xxhash.xxh3_64_digest(repr((experts, stage_size)).encode()))


class SavedExtras:
    """Reads and checks the saved `extra`, but changes nothing until `load_objects`. Every rank makes each call."""

    def __init__(self, checkpoint: Checkpoint, given: dict[str, Any], model: Model, world: Group) -> None:
        self._checkpoint = checkpoint
        self._given = given
        self._withheld: list[str] = []
        self._values = self._values_of_this_rank(model, world)
        # These are the states of the given values. They show how the saved tensors are to be sharded.
        self._targets = {
            key: _state_of(given.get(key)) for key, value in self._values.items() if _may_be_sharded(value)
        }
        self._new: dict[str, Any] = {}  # new tensors to read entries into
        self._in_place: dict[str, Any] = {}  # the given modules' tensors, which are read into last
        held = agree(world, lambda: [name for key in self._targets for name in self._prepare(key)])
        on_any_rank = {name for names in world.gather_objects(held) for name in names}
        prefixes = tuple(value.prefix for value in self._values.values() if isinstance(value, ModuleState))
        if lacking := [name for name in checkpoint.entries if name.startswith(prefixes) and name not in on_any_rank]:
            raise CheckpointError(f"{checkpoint.path} has {lacking[0]}, which the module in extra lacks")
        checkpoint.read(self._new)

    def _values_of_this_rank(self, model: Model, world: Group) -> dict[str, Any]:
        """Unpickles this rank's values. It withholds copies of experts that the rank no longer holds."""
        header: dict[str, Any] = {name: b"" for name in ("extra", "layout") if name in self._checkpoint.entries}
        self._checkpoint.read(header)
        by_rank = self._checkpoint.unpickled(header["extra"])
        pickles = by_rank[world.rank if len(by_rank) == world.size else 0]
        values = agree(world, lambda: {key: self._unpickle(key, content) for key, content in pickles.items()})
        has_moved = "layout" in header and self._checkpoint.unpickled(header["layout"]) != _layout(model, world)
        keys = dict.fromkeys(itertools.chain(*by_rank))
        differing = [key for key in keys if any(of_rank.get(key) != pickles.get(key) for of_rank in by_rank)]
        is_resized = len(by_rank) not in (1, world.size)
        if has_moved or is_resized:
            self._withhold([key for key in differing if _has_experts(values.get(key), model)], world)
            values = {key: value for key, value in values.items() if key not in self._withheld}
        if is_resized and (differing := [key for key in differing if key not in self._withheld]):
            warnings.warn(
                f"extra {differing} differed among the {len(by_rank)} ranks that saved, and there are now "
                f"{world.size}: every rank gets rank 0's",
                stacklevel=4,
            )
        return values

    def _withhold(self, keys: list[str], world: Group) -> None:
        """Raises on all ranks if the caller has asked for one of any rank's `keys`. The rest can load without them."""
        self._withheld = sorted({key for of_rank in world.gather_objects(keys) for key in of_rank})
        for key in self._withheld:
            if key in self._given:
                raise CheckpointError(_why_withheld(key))
            warnings.warn(_why_withheld(key), stacklevel=5)

    def _unpickle(self, key: str, content: bytes) -> Any:
        with refusing(f"extra[{key!r}] of {self._checkpoint.path} cannot be loaded"):
            return self._checkpoint.unpickled(content)

    def _prepare(self, key: str) -> list[str]:
        """Makes places for the entries of `extra[key]`. Returns the names of those that belong to a module."""
        value, given = self._values[key], self._given.get(key)
        if not isinstance(value, ModuleState):
            self._prepare_object(key)
            return []
        if isinstance(given, nn.Module):
            return self._prepare_module(key, value.prefix)
        names = [name for name in self._checkpoint.entries if name.startswith(value.prefix)]
        self._new |= {name: self._checkpoint.empty(name) for name in names}
        return names

    def _prepare_object(self, key: str) -> None:
        value, target = self._values[key], self._targets[key]
        likes = _leaves(target)
        for path, leaf in _leaves(value).items():
            if isinstance(leaf, Entry):
                self._new[leaf.name] = self._checkpoint.empty(leaf.name, likes.get(path))
        if isinstance(self._given.get(key), nn.Module) and isinstance(value, dict):
            self._require_fit(key, {name: getattr(saved, "shape", None) for name, saved in value.items()}, target)

    def _prepare_module(self, key: str, prefix: str) -> list[str]:
        state = self._targets[key]
        names = plain_state_names(self._given[key], state)
        wanted = {prefix + name: state[state_key] for state_key, name in names.items()}
        shapes = {name: getattr(entry, "size", None) for name, entry in self._checkpoint.entries.items()}
        self._require_fit(key, shapes, wanted)
        self._in_place |= {name: value if isinstance(value, Tensor) else b"" for name, value in wanted.items()}
        return list(wanted)

    def _require_fit(self, key: str, shapes: dict[str, torch.Size | None], wanted: dict[str, Any]) -> None:
        for name, tensor in wanted.items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and shapes.get(name) != tensor.shape:
                raise CheckpointError(
                    f"{self._checkpoint.path} does not fit extra[{key!r}]: it has no {name} of {list(tensor.shape)}"
                )

    def load_objects(self) -> None:
        """Loads all but the modules that are read in place. A `load_state_dict` may yet refuse, so this comes first."""
        read = _unpickled_values(self._checkpoint, self._new)
        for key, value in self._values.items():
            given: Any = self._given.get(key)
            if isinstance(value, ModuleState):
                if isinstance(given, nn.Module):
                    continue
                value = {name.removeprefix(value.prefix): read[name] for name in read if name.startswith(value.prefix)}
            else:
                value = _put_together(value, read, _leaves(self._targets.get(key)))
            if _is_stateful(given):
                with refusing(f"{self._checkpoint.path} does not fit extra[{key!r}]"):
                    given.load_state_dict(value)
            self._values[key] = value

    def load_modules(self) -> dict[str, Any]:
        """Loads the modules that are read in place, and returns the given dict with all values in it."""
        self._checkpoint.read(self._in_place)
        read = _unpickled_values(self._checkpoint, self._in_place)
        for key, value in self._values.items():
            if isinstance(value, ModuleState):
                module = self._given[key]
                names = plain_state_names(module, self._targets[key])
                module.load_state_dict({state_key: read[value.prefix + name] for state_key, name in names.items()})
            elif not _is_stateful(self._given.get(key)):
                self._given[key] = value
        return _Incomplete(self._given, self._withheld) if self._withheld else self._given


class _Incomplete(dict[str, Any]):
    """The loaded values, which explain why a withheld one is missing when it is asked for."""

    def __init__(self, values: dict[str, Any], withheld: list[str]) -> None:
        super().__init__(values)
        self._withheld = withheld

    def __missing__(self, key: str) -> NoReturn:
        raise CheckpointError(_why_withheld(key)) if key in self._withheld else KeyError(key)


def _why_withheld(key: str) -> str:
    return (
        f"extra[{key!r}] is not loaded, since it has plain copies of each rank's experts, and the ranks hold other "
        "experts now: load it under the layout that saved it, and keep a copy of weights as a module"
    )


def _unpickled_values(checkpoint: Checkpoint, read: dict[str, Any]) -> dict[str, Any]:
    return {name: checkpoint.unpickled(value) if isinstance(value, bytes) else value for name, value in read.items()}


def _may_be_sharded(value: object) -> bool:
    """Returns whether the given value must be asked for its state dict. A data loader would start workers to answer."""
    return any(isinstance(leaf, Entry | ModuleState) or _is_floats(leaf) for leaf in _leaves(value).values())


def _put_together(value: object, read: dict[str, Any], likes: dict[str, Any]) -> Any:
    """Returns `value` with the tensors that were `read` in place of its entries, and sharded as `likes` are."""

    def leaf_for(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Entry):
            return read[leaf.name]
        like = likes.get(keystr(path))
        if not isinstance(like, DTensor) or getattr(leaf, "shape", None) != like.shape:
            return leaf
        sharded = torch.empty_like(like, dtype=leaf.dtype)  # The run that saved the tensor held it whole.
        local_shard(sharded).copy_(shard_like(leaf, like))
        return sharded

    is_sharded = any(isinstance(leaf, Entry | DTensor) for leaf in (*_leaves(value).values(), *likes.values()))
    return tree_map_with_path(leaf_for, value, is_leaf=_is_leaf) if is_sharded else value


def _leaves(value: object) -> dict[str, Any]:
    """Returns all that `value` holds in nested dicts, lists and tuples, by its path."""
    found, _ = tree_flatten_with_path(value, _is_leaf)
    return {keystr(path): leaf for path, leaf in found}


def _is_leaf(node: object) -> bool:
    return type(node) not in (dict, OrderedDict, list, tuple)


def _is_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _has_experts(value: object, model: Model) -> bool:
    """Returns whether `value` holds matrices of the experts' shape, alone or in a stack."""
    weights = [weight for layer in layers(model) for weight in layer.experts.parameters()]
    shapes = {weight.shape[-2:] for weight in weights if weight.dim() > 1}
    return any(_is_floats(leaf) and leaf.shape[-2:] in shapes for leaf in _leaves(value).values())


def _state_of(value: Any) -> Any:
    return value.state_dict() if _is_stateful(value) else value


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
