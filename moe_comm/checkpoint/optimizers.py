"""Optimizers' entries in a checkpoint. They go by each parameter's name, so that they load under any layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat.pytree import tree_leaves
from ..comm.groups import Group
from ..experts.stores.base import ExpertStore
from ..parallel.discovery import Model, plain_name, stages, stores_by_parameter
from ..parallel.optimizers import as_list, watch_optimizer
from .errors import CheckpointError, agree, refusing
from .pickling import pickled
from .reading import Checkpoint

Optimizers = Optimizer | Sequence[Optimizer] | None

# These settings say how this process computes a step, not what the step is, so the loading optimizer keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class _Optimized(NamedTuple):
    """A parameter that an optimizer updates."""

    name: str
    parameter: nn.Parameter
    store: ExpertStore | None  # It is None for a dense parameter.
    optimizer: Optimizer
    group: dict[str, Any]

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.parameter, {})


def optimizer_entries(model: Model, optimizer: Optimizers, world: Group) -> dict[str, Any]:
    """Returns the entries to save. It raises on every rank if some state could not be loaded again."""
    optimized = agree(world, lambda: _optimized(model, optimizer))
    agree(world, lambda: _check_states(optimized))
    shared = {each: _shared_state(each) for each in as_list(optimizer)}
    entries: dict[str, Any] = {}
    for item in optimized:
        prefix = f"optimizer.{item.name}"
        entries[f"{prefix}/settings"] = {key: value for key, value in item.group.items() if key not in _LOCAL_SETTINGS}
        if shared[item.optimizer]:
            entries[f"{prefix}/shared"] = shared[item.optimizer]
        state = item.state
        if item.store is not None:
            state = state | item.store.whole_state(state, item.parameter)
        for key in sorted(state, key=str):
            entries[f"{prefix}/state/{key}"] = state[key]

    def stored(key: str, value: object) -> Tensor | bytes:
        with refusing(f"{key} cannot be saved"):
            return value if isinstance(value, Tensor) else pickled(value)

    return agree(world, lambda: {key: stored(key, value) for key, value in entries.items()})


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Returns the state that belongs to no parameter."""
    return {key: value for key, value in optimizer.state.items() if isinstance(key, str)}


def _check_states(optimized: list[_Optimized]) -> None:
    for item in optimized:
        if item.store is not None:
            item.store.check_state(item.optimizer, item.parameter)
        for key, value in item.state.items():
            if not _is_sharded_like(value, item.parameter):
                raise CheckpointError(
                    f"{type(item.optimizer).__name__}'s {key} of {item.name} is not sharded as FSDP shards the "
                    "parameter, so it could not be loaded: use an optimizer such as AdamW"
                )


def _is_sharded_like(value: object, parameter: Tensor) -> bool:
    """Returns whether `value` holds only scalars, or is a DTensor of `parameter`'s shape, if that is a DTensor."""
    if not isinstance(parameter, DTensor) or (isinstance(value, DTensor) and value.shape == parameter.shape):
        return True
    return not any(isinstance(leaf, Tensor) and leaf.dim() > 0 for leaf in tree_leaves(value))


class SavedOptimizers:
    """Reads and checks the optimizers' state, but changes nothing until `restoring`. Every rank makes each call."""

    def __init__(self, checkpoint: Checkpoint, model: Model, optimizer: Optimizers, world: Group) -> None:
        self._checkpoint = checkpoint
        self._optimizers = as_list(optimizer)
        self._world = world
        self._optimized = agree(world, lambda: _optimized(model, optimizer))
        places = agree(world, self._places)
        checkpoint.read(places)
        self._values = agree(world, lambda: {key: self._value(place) for key, place in places.items()})

    def _places(self) -> dict[str, Tensor | bytes]:
        """Returns a place to read each saved value into, since a new optimizer has no state of its own yet."""
        path, entries = self._checkpoint.path, self._checkpoint.entries
        saved = _state_by_parameter(entries)
        places: dict[str, Tensor | bytes] = {}
        for item in self._optimized:
            prefix = f"optimizer.{item.name}"
            if f"{prefix}/settings" not in entries:
                raise CheckpointError(f"{path} has no optimizer state for {item.name}: load it without the optimizer")
            places |= {key: b"" for key in (f"{prefix}/settings", f"{prefix}/shared") if key in entries}
            for key, entry in saved.get(item.name, {}).items():
                is_tensor = isinstance(entry, TensorStorageMetadata)
                places[f"{prefix}/state/{key}"] = _empty(item, key, entry) if is_tensor else b""
        return places

    def _value(self, place: Tensor | bytes) -> Any:
        with refusing(f"the optimizer's state in {self._checkpoint.path} cannot be loaded"):
            return self._checkpoint.unpickled(place) if isinstance(place, bytes) else place

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Loads the optimizers. If one of them refuses, or the body does, they all get their earlier state back."""
        # Loading replaces these two objects, and leaves the old ones as they were.
        before = {optimizer: (optimizer.state, optimizer.param_groups) for optimizer in self._optimizers}
        try:
            state_dicts = [self._state_dict(optimizer) for optimizer in self._optimizers]
            agree(self._world, lambda: self._load(state_dicts))
            yield
        except CheckpointError:
            for optimizer, (state, param_groups) in before.items():
                optimizer.state = state
                optimizer.param_groups = param_groups
            raise

    def _load(self, state_dicts: list[dict[str, Any]]) -> None:
        for optimizer, state_dict in zip(self._optimizers, state_dicts, strict=True):
            with refusing(f"{type(optimizer).__name__} cannot load the optimizer's state in {self._checkpoint.path}"):
                optimizer.load_state_dict(state_dict)

    def _state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the saved state as `optimizer` would show it, but with only this rank's experts."""
        saved = _state_by_parameter(self._values)
        restored: dict[str, Any] = optimizer.state_dict() | {"state": {}}
        places = [(group, index) for group in restored["param_groups"] for index in group["params"]]
        items = [item for item in self._optimized if item.optimizer is optimizer]
        for item, (group, index) in zip(items, places, strict=True):
            group.update(self._values[f"optimizer.{item.name}/settings"])
            restored["state"] |= self._values.get(f"optimizer.{item.name}/shared", {})
            if item.name in saved:
                state = dict(sorted(saved[item.name].items()))
                restored["state"][index] = (
                    state if item.store is None else item.store.local_state(state, item.parameter)
                )
        return restored


def _optimized(model: Model, optimizer: Optimizers) -> list[_Optimized]:
    names = {parameter: plain_name(name) for stage in stages(model) for name, parameter in stage.named_parameters()}
    stores = stores_by_parameter(model)
    found = []
    for each in as_list(optimizer):
        watch_optimizer(each)
        for group in each.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    raise CheckpointError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that the model lacks: "
                        "build the optimizer after parallelize"
                    )
                name, store = names[parameter], stores.get(parameter)
                found.append(_Optimized(name=name, parameter=parameter, store=store, optimizer=each, group=group))
    return found


def _state_by_parameter(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the values of the entries `optimizer.NAME/state/KEY`, by NAME and then by KEY."""
    found: dict[str, dict[str, Any]] = {}
    for entry, value in entries.items():
        if entry.startswith("optimizer.") and "/state/" in entry:
            name, key = entry.removeprefix("optimizer.").split("/state/", 1)
            found.setdefault(name, {})[key] = value
    return found


def _empty(item: _Optimized, key: str, entry: TensorStorageMetadata) -> Tensor:
    """Returns a tensor to read `entry` into, which is sharded as the parameter is."""
    parameter, size, dtype = item.parameter, entry.size, entry.properties.dtype
    if not size:
        return torch.empty((), dtype=dtype)
    if isinstance(parameter, DTensor):
        if size != parameter.shape:
            name = type(item.optimizer).__name__
            raise CheckpointError(f"{name}'s {key} of {item.name} cannot be sharded as FSDP needs")
        return torch.empty_like(parameter, dtype=dtype)
    whole = None if item.store is None else item.store.empty_state(parameter, size, dtype)
    return parameter.new_empty(size, dtype=dtype) if whole is None else whole
