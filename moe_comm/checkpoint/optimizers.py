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
from ..parallel.discovery import Model, layers, plain_name, stages
from ..parallel.optimizers import watch_optimizer
from ..parallel.shards import ExpertShards, shards_of
from .errors import CheckpointError, agree, refusing
from .pickling import pickled, unpickled
from .reading import Checkpoint

Optimizers = Optimizer | Sequence[Optimizer] | None

# These say how this process computes a step, not what the step is, so the loading optimizer keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class _Optimized(NamedTuple):
    name: str
    parameter: nn.Parameter
    shards: ExpertShards | None  # how it is sharded, if that is not in its type
    owner: Optimizer
    group: dict[str, Any]


def optimizer_entries(model: Model, optimizer: Optimizers, world: Group) -> dict[str, Any]:
    """Raises on every rank if some state could not be loaded again."""
    entries: dict[str, Any] = {}
    optimized = agree(world, lambda: _optimized(model, optimizer))
    agree(world, lambda: _check_states(optimized))
    shared = {own: {k: v for k, v in own.state.items() if isinstance(k, str)} for own in _as_list(optimizer)}
    for name, parameter, shards, owner, group in optimized:
        entries[f"optimizer.{name}/settings"] = {k: v for k, v in group.items() if k not in _LOCAL_SETTINGS}
        if shared[owner]:
            entries[f"optimizer.{name}/shared"] = shared[owner]
        for key, value in sorted(owner.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
            if shards is not None and shards.covers(value, parameter):
                value = shards.whole(value)
            entries[f"optimizer.{name}/state/{key}"] = value

    def stored(key: str, value: Any) -> Any:
        with refusing(f"{key} cannot be saved"):
            return value if isinstance(value, Tensor) else pickled(value)

    return agree(world, lambda: {key: stored(key, value) for key, value in entries.items()})


def _check_states(optimized: list[_Optimized]) -> None:
    for name, parameter, shards, owner, _ in optimized:
        if shards is not None:
            shards.check_state(owner, parameter)
        for key, value in owner.state.get(parameter, {}).items() if isinstance(parameter, DTensor) else ():
            is_like_parameter = isinstance(value, DTensor) and value.shape == parameter.shape
            if not is_like_parameter and any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves(value)):
                raise CheckpointError(
                    f"{type(owner).__name__}'s {key} of {name} is not sharded as FSDP shards the parameter, so it "
                    "could not be loaded: use an optimizer such as AdamW"
                )


class SavedOptimizers:
    """Reads and checks their state without changing anything, until `restoring`. Every rank takes each step."""

    def __init__(self, checkpoint: Checkpoint, model: Model, optimizer: Optimizers, world: Group) -> None:
        self._checkpoint, self._owners, self._world = checkpoint, _as_list(optimizer), world
        self._optimized = agree(world, lambda: _optimized(model, optimizer))
        places = agree(world, self._places)
        checkpoint.read(places)
        self._values = agree(world, lambda: {key: self._value(place) for key, place in places.items()})

    def _places(self) -> dict[str, Any]:
        """One for each saved value. A new optimizer has no state of its own to load into."""
        path, entries = self._checkpoint.path, self._checkpoint.entries
        saved = _state_by_parameter(entries)
        places: dict[str, Any] = {}
        for name, parameter, shards, owner, _ in self._optimized:
            if f"optimizer.{name}/settings" not in entries:
                raise CheckpointError(f"{path} has no optimizer state for {name}: load it without the optimizer")
            places |= {key: b"" for key in (f"optimizer.{name}/settings", f"optimizer.{name}/shared") if key in entries}
            for key, entry in saved.get(name, {}).items():
                empty = _empty(entry, parameter, shards) if isinstance(entry, TensorStorageMetadata) else b""
                if empty is None:
                    raise CheckpointError(f"{type(owner).__name__}'s {key} of {name} cannot be sharded as FSDP needs")
                places[f"optimizer.{name}/state/{key}"] = empty
        return places

    def _value(self, place: Any) -> Any:
        with refusing(f"the optimizer's state in {self._checkpoint.path} cannot be loaded"):
            return unpickled(place) if isinstance(place, bytes) else place

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Loads them. If one refuses, or the body does, all get their own state back."""
        before = [(owner.state, owner.param_groups) for owner in self._owners]
        try:
            state_dicts = [self._state_dict(owner) for owner in self._owners]
            agree(self._world, lambda: self._load(state_dicts))
            yield
        except CheckpointError:
            for owner, own in zip(self._owners, before, strict=True):
                owner.state, owner.param_groups = own  # Loading has replaced these, and left them as they were.
            raise

    def _load(self, state_dicts: list[dict[str, Any]]) -> None:
        for owner, state_dict in zip(self._owners, state_dicts, strict=True):
            with refusing(f"{type(owner).__name__} cannot load the optimizer's state in {self._checkpoint.path}"):
                owner.load_state_dict(state_dict)

    def _state_dict(self, owner: Optimizer) -> dict[str, Any]:
        loaded, restored = _state_by_parameter(self._values), owner.state_dict()
        restored["state"] = {}
        places = [(group, index) for group in restored["param_groups"] for index in group["params"]]
        optimized = (own for own in self._optimized if own.owner is owner)
        for (name, _, shards, _, _), (group, index) in zip(optimized, places, strict=True):
            group.update(self._values[f"optimizer.{name}/settings"])
            restored["state"] |= self._values.get(f"optimizer.{name}/shared", {})
            for key, value in sorted(loaded.get(name, {}).items()):
                if shards and (isinstance(value, DTensor) or (shards.interleaved and getattr(value, "ndim", 0) == 3)):
                    value = shards.local(value)
                restored["state"].setdefault(index, {})[key] = value
        return restored


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def _optimized(model: Model, optimizer: Optimizers) -> list[_Optimized]:
    names = {p: plain_name(name) for stage in stages(model) for name, p in stage.named_parameters()}
    shards = {p: own for layer in layers(model) for p, own in shards_of(layer).items()}
    found = []
    for owner in _as_list(optimizer):
        watch_optimizer(owner)
        for group in owner.param_groups:
            for parameter in group["params"]:
                if parameter not in names:
                    raise CheckpointError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that the model lacks: "
                        "build the optimizer after parallelize"
                    )
                found.append(_Optimized(names[parameter], parameter, shards.get(parameter), owner, group))
    return found


def _state_by_parameter(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry, value in entries.items():
        if entry.startswith("optimizer.") and "/state/" in entry:
            name, key = entry.removeprefix("optimizer.").split("/state/", 1)
            found.setdefault(name, {})[key] = value
    return found


def _empty(entry: TensorStorageMetadata, parameter: Tensor, shards: ExpertShards | None) -> Tensor | None:
    size, dtype = entry.size, entry.properties.dtype
    if not size:
        return torch.empty((), dtype=dtype)
    if isinstance(parameter, DTensor):
        return torch.empty_like(parameter, dtype=dtype) if size == parameter.shape else None
    whole = None if shards is None else shards.empty_whole(parameter, size, dtype)
    return parameter.new_empty(size, dtype=dtype) if whole is None else whole
