"""The caller's own values in a checkpoint.

Each is pickled once, or once for each rank if they differ. Tensors that are spread over ranks are entries of their own,
so that they load under any layout, and the pickle only names them.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._compat.pytree import keystr, tree_flatten_with_path, tree_map_with_path
from .._util.dtensors import local_shard, shard_like
from ..comm.groups import Group
from ..parallel.discovery import Model, layers, names_in_several_stages, plain_state_names
from ..parallel.optimizers import parameters_of
from .comparing import same
from .errors import CheckpointError, agree, agreeing, refusing
from .per_rank import (
    Incomplete,
    in_slot_order,
    layout_of,
    lists_experts,
    may_hold_experts,
    why_moved,
    why_resized,
    withheld_from_all,
)
from .pickling import check_loadable, pickled
from .placeholders import Entry, ModuleState
from .reading import Checkpoint
from .schedulers import fitted_to_groups


def extra_entries(extra: dict[str, Any], model: Model, world: Group) -> dict[str, Any]:
    """Returns the entries to save. It raises on every rank if some value could not be loaded again."""
    entries: dict[str, Any] = {}
    states = {key: _state_of(value) for key, value in extra.items()}

    def pickle_one(key: str) -> bytes:
        with refusing(f"extra[{key!r}] cannot be saved"):
            content = pickled(_taken_apart(f"extra.{key!r}", extra[key], states[key], entries, model))
            check_loadable(f"extra[{key!r}]", content)
        return content

    with agreeing(world) as digests:
        values = {key: pickle_one(key) for key in extra}
        digests.append({key: xxhash.xxh3_64_digest(content) for key, content in values.items()})
    _check_stages_differ(model, entries)
    ranks_differ = any(of_rank != digests[0] for of_rank in digests)
    by_rank = world.gather_objects(values) if ranks_differ else [values]
    return entries | {"extra": pickled(by_rank), "layout": pickled(layout_of(model, world))}


def _check_stages_differ(model: Model, entries: dict[str, Any]) -> None:
    sharded = [name for name, value in entries.items() if isinstance(value, DTensor)]
    if repeated := names_in_several_stages(model, sharded):
        raise CheckpointError(
            f"two pipeline stages both have a sharded tensor at {repeated[0]}, and one would be lost: keep such "
            "tensors in a dict, under the whole model's names"
        )


def _taken_apart(prefix: str, value: object, state: Any, entries: dict[str, Any], model: Model) -> object:
    """Returns what to pickle for `value`, whose state is `state`, and adds its sharded tensors to `entries`."""
    is_sharded = any(isinstance(leaf, DTensor) for leaf in _leaves(state).values())
    if isinstance(value, Optimizer) and any(isinstance(parameter, DTensor) for parameter in parameters_of(value)):
        raise ValueError("an optimizer under FSDP belongs in the list of optimizers")
    if isinstance(value, nn.Module) and (is_sharded or layers(value)):
        for key, name in plain_state_names(value, state).items():
            entries[f"{prefix}.{name}"] = entry = state[key] if isinstance(state[key], Tensor) else pickled(state[key])
            if isinstance(entry, bytes):
                check_loadable(f"{prefix}.{name}", entry)
        return ModuleState(f"{prefix}.")

    placed = in_slot_order(_leaves(state).values(), model)

    def as_entry(path: Any, leaf: object) -> object:
        if not isinstance(leaf, DTensor):
            return leaf
        if any(placement.is_partial() for placement in leaf.placements):
            raise ValueError(f"{keystr(path)} is a DTensor of partial sums: redistribute it first")
        entries[prefix + keystr(path)] = leaf
        return Entry(prefix + keystr(path), is_in_slot_order=leaf in placed)

    return tree_map_with_path(as_entry, state, is_leaf=_is_leaf) if is_sharded else state


class SavedExtras:
    """Reads and checks the saved `extra`, but changes nothing until `load_objects`. Every rank makes each call."""

    def __init__(self, checkpoint: Checkpoint, given: dict[str, Any] | None, model: Model, world: Group) -> None:
        self._checkpoint = checkpoint
        self._world = world
        self._given = {} if given is None else given
        values, reasons = self._values_of_this_rank(model)
        self._withheld = withheld_from_all(reasons, given, world)
        self._values = {key: value for key, value in values.items() if key not in self._withheld}
        agree(world, self._require_given)
        # These are the states of the given values. They show how the saved tensors are to be sharded.
        self._targets = {
            key: _state_of(self._given.get(key))
            for key, value in self._values.items()
            if _may_be_sharded(value) or isinstance(self._given.get(key), nn.Module)
        }
        self._new: dict[str, Any] = {}  # new places to read entries into
        self._in_place: dict[str, Tensor] = {}  # the given modules' tensors, which are read into last
        held = agree(world, lambda: [name for key in self._targets for name in self._prepare(key)])
        on_any_rank = {name for names in world.gather_objects(held) for name in names}
        prefixes = tuple(value.prefix for value in self._values.values() if isinstance(value, ModuleState))
        if lacking := [name for name in checkpoint.entries if name.startswith(prefixes) and name not in on_any_rank]:
            raise CheckpointError(f"{checkpoint.path} has {lacking[0]}, which the module in extra lacks")
        checkpoint.read(self._new)
        pickles = {name: value for name, value in self._new.items() if isinstance(value, bytes)}
        self._new |= agree(world, lambda: {name: self._unpickle(name, value) for name, value in pickles.items()})

    def _values_of_this_rank(self, model: Model) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns this rank's values, and for each key that does not fit the ranks as they are now, the reason."""
        world = self._world
        header: dict[str, Any] = {name: b"" for name in ("extra", "layout") if name in self._checkpoint.entries}
        self._checkpoint.read(header)
        by_rank = self._unpickle("extra", header["extra"])
        pickles = by_rank[world.rank if len(by_rank) == world.size else 0]
        values = agree(world, lambda: {key: self._unpickle(f"extra[{key!r}]", pickles[key]) for key in pickles})
        has_moved = "layout" in header and self._unpickle("layout", header["layout"]) != layout_of(model, world)
        is_resized = len(by_rank) not in (1, world.size)

        def differs(key: str) -> bool:
            others = {of_rank.get(key) for of_rank in by_rank} - {pickles.get(key)}
            if others and (None in others or key not in pickles):
                return True
            return not all(same(values[key], self._unpickle(f"extra[{key!r}]", other)) for other in others)

        def find_reasons() -> dict[str, str]:
            reasons = {}
            for key in dict.fromkeys(itertools.chain(*by_rank)):
                if has_moved and self._follows_a_placement(key, values.get(key), model):
                    reasons[key] = why_moved(key)
                elif not differs(key):
                    if has_moved and lists_experts(values[key], model) and not self._is_given_sharded(key):
                        reasons[key] = why_moved(key)
                elif may_hold_experts(values.get(key), model):
                    reasons[key] = why_moved(key)
                elif is_resized:
                    reasons[key] = why_resized(key, len(by_rank), world)
            return reasons

        return values, agree(world, find_reasons) if has_moved or is_resized else {}

    def _follows_a_placement(self, key: str, saved: object, model: Model) -> bool:
        """Returns whether the saved or the given value has copies of parameters with placed experts under FSDP."""
        if isinstance(saved, ModuleState) or not _may_be_sharded(saved):
            return False
        if any(isinstance(leaf, Entry) and leaf.is_in_slot_order for leaf in _leaves(saved).values()):
            return True
        return bool(in_slot_order(_leaves(_state_of(self._given.get(key))).values(), model))

    def _is_given_sharded(self, key: str) -> bool:
        return any(isinstance(leaf, DTensor) for leaf in _leaves(_state_of(self._given.get(key))).values())

    def _unpickle(self, what: str, content: bytes) -> Any:
        with refusing(f"{what} of {self._checkpoint.path} cannot be loaded"):
            return self._checkpoint.unpickled(content)

    def _require_given(self) -> None:
        """Raises if the load would leave a given object or tensor as it is. Numbers and texts may stay, as defaults."""
        for key, value in self._given.items():
            has_state = not all(isinstance(leaf, Number | str | bytes | None) for leaf in _leaves(value).values())
            if has_state and key not in self._values:
                raise CheckpointError(
                    f"{self._checkpoint.path} has no extra[{key!r}] for rank {self._world.rank}, but only "
                    f"{list(self._values)}: give it the key that it was saved under, or leave it out to start it afresh"
                )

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
        if lacking := [name for name in wanted if name not in shapes]:
            raise CheckpointError(f"{self._checkpoint.path} does not fit extra[{key!r}]: it has no {lacking[0]}")
        self._in_place |= {name: value for name, value in wanted.items() if isinstance(value, Tensor)}
        self._new |= {name: b"" for name, value in wanted.items() if not isinstance(value, Tensor)}
        return list(wanted)

    def _require_fit(self, key: str, shapes: dict[str, torch.Size | None], wanted: dict[str, Any]) -> None:
        for name, tensor in wanted.items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and shapes.get(name) != tensor.shape:
                raise CheckpointError(
                    f"{self._checkpoint.path} does not fit extra[{key!r}]: it has no {name} of {list(tensor.shape)}"
                )

    def load_objects(self) -> None:
        """Loads all but the modules that are read in place. If one refuses, all get their earlier state back."""
        with _undoing() as undo:
            agree(self._world, lambda: self._load_objects(undo))

    def _load_objects(self, undo: list[Callable[[], object]]) -> None:
        read = self._new
        for key, value in self._values.items():
            given: Any = self._given.get(key)
            if isinstance(value, ModuleState):
                if isinstance(given, nn.Module):
                    continue
                value = {name.removeprefix(value.prefix): read[name] for name in read if name.startswith(value.prefix)}
            else:
                value = _put_together(value, read, _leaves(self._targets.get(key)))
            with refusing(f"{self._checkpoint.path} does not fit extra[{key!r}]"):
                self._values[key] = _loaded_into(given, value, undo, self._targets.get(key))

    def load_modules(self) -> dict[str, Any]:
        """Loads the modules that are read in place, and returns the given dict with all values in it."""
        self._checkpoint.read(self._in_place)
        read = self._new | self._in_place
        for key, value in self._values.items():
            if isinstance(value, ModuleState):
                module = self._given[key]
                names = plain_state_names(module, self._targets[key])
                module.load_state_dict({state_key: read[value.prefix + name] for state_key, name in names.items()})
            elif not _is_stateful(self._given.get(key)):
                self._given[key] = value
        return Incomplete(self._given, self._withheld) if self._withheld else self._given


def _loaded_into(given: Any, saved: Any, undo: list[Callable[[], object]], state: Any = None) -> Any:
    """Loads each object in `given` that has a state dict, and returns `saved` with those objects in their places."""
    if _is_stateful(given):
        undo.append(_way_back(given, state))
        given.load_state_dict(fitted_to_groups(given, _state_of(saved)))
        return given
    if not any(map(_is_stateful, _leaves(given).values())):
        return saved
    if isinstance(given, dict):
        return saved | {key: _loaded_into(value, saved[key], undo) for key, value in given.items()}
    return type(given)(_loaded_into(value, part, undo) for value, part in zip(given, saved, strict=True))


@contextmanager
def _undoing() -> Iterator[list[Callable[[], object]]]:
    """Gives a list of functions, which are called from last to first if the block is refused."""
    undo: list[Callable[[], object]] = []
    try:
        yield undo
    except CheckpointError:
        for function in reversed(undo):
            with suppress(Exception):  # The refusal is the error to report, and the other values can still go back.
                function()
        raise


def _way_back(value: Any, state: Any) -> Callable[[], object]:
    """Returns a function that gives `value` its present state back. `state` is that state dict, if it is known."""

    def on_host(path: Any, leaf: Any) -> Any:
        is_weight = isinstance(value, nn.Module) and isinstance(leaf, Tensor)
        return leaf.to("cpu", copy=True) if is_weight else copy.deepcopy(leaf)

    attributes = dict(getattr(value, "__dict__", {}))
    copied = None
    if state is not None or not isinstance(value, Iterable):  # A data loader would start workers to answer.
        with suppress(Exception):  # An object may have no state to show before it has been loaded.
            state = value.state_dict() if state is None else state
            copied = tree_map_with_path(on_host, state, is_leaf=_is_leaf)

    def go_back() -> None:
        if attributes:
            vars(value).clear()
            vars(value).update(attributes)
        if copied is not None:
            value.load_state_dict(copied)

    return go_back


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


def _state_of(value: Any) -> Any:
    """Returns what is saved of `value`. A listed scheduler or optimizer would be of no use as a pickled copy."""
    if _is_stateful(value):
        return value.state_dict()
    if not any(isinstance(leaf, LRScheduler | Optimizer) for leaf in _leaves(value).values()):
        return value
    return tree_map_with_path(lambda _, leaf: _state_of(leaf), value, is_leaf=_is_leaf)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
