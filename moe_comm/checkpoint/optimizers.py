"""Optimizers' entries in a checkpoint. They go by each parameter's name, so that they load under any layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compat.pytree import tree_leaves
from ..comm.groups import Group
from ..experts.stores.base import ExpertStore
from ..parallel.discovery import Model, plain_name, stages, stores_by_parameter
from ..parallel.optimizers import as_list, is_zero, parameters_of, watch_optimizer
from .comparing import same
from .errors import CheckpointError, agree, agreeing, refusing
from .pickling import check_loadable, pickled
from .reading import Checkpoint

Optimizers = Optimizer | Sequence[Optimizer] | None

# These settings say how this process computes a step, not what the step is, so the loading optimizer keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Torch's schedulers add these to a group, so they tell nothing of the kind of optimizer.
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
#: The entry `shared` has the further keys of an optimizer's own `state_dict` under this key.
_FURTHER = "moe_comm: further keys"


class _Optimized(NamedTuple):
    """A parameter that an optimizer updates."""

    name: str
    parameter: nn.Parameter
    store: ExpertStore | None  # It is None for a dense parameter.
    optimizer: Optimizer
    group: dict[str, Any]

    @property
    def state(self) -> dict[str, Any]:
        return _holder(self.optimizer).state.get(self.parameter, {})


def _holder(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer that holds this rank's state. That of ZeRO has the same groups, with fewer parameters."""
    if not is_zero(optimizer):
        return optimizer
    inner = getattr(optimizer, "optim", None)
    if not isinstance(inner, Optimizer):
        raise CheckpointError("the state of ZeroRedundancyOptimizer is out of reach with overlap_with_ddp: turn it off")
    return inner


def parameters_with_state(optimizer: Optimizers) -> list[Tensor]:
    return [
        key for each in as_list(optimizer) for key, state in each.state.items() if isinstance(key, Tensor) and state
    ]


def optimizer_entries(model: Model, optimizer: Optimizers, world: Group) -> dict[str, Any]:
    """Returns the entries to save. It raises on every rank if some state could not be loaded again."""
    with agreeing(world) as hashes:
        optimized = _optimized(model, optimizer)
        hashes.append(_check_states(optimized))
        shared = {each: _shared_state(each) for each in as_list(optimizer)}
    _require_replicas(hashes)
    values: dict[str, Any] = {}
    settings = {id(group): _settings(group) for each in as_list(optimizer) for group in each.param_groups}
    for item in optimized:
        prefix = f"optimizer.{item.name}"
        values[f"{prefix}/settings"] = settings[id(item.group)]
        if shared[item.optimizer]:
            values[f"{prefix}/shared"] = shared[item.optimizer]
        state = item.state
        if item.store is not None:
            state = state | item.store.whole_state(state, item.parameter)
        for key in sorted(state, key=str):
            values[f"{prefix}/state/{key}"] = state[key]
    pickles: dict[int, bytes] = {}  # Many entries are one and the same object.

    def stored(key: str, value: object) -> Tensor | bytes:
        if isinstance(value, Tensor):
            return value
        if id(value) not in pickles:
            with refusing(f"{key} cannot be saved"):
                pickles[id(value)] = pickled(value)
                if not isinstance(value, int | float | None):
                    check_loadable(key, pickles[id(value)])
        return pickles[id(value)]

    return agree(world, lambda: {key: stored(key, value) for key, value in values.items()})


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _LOCAL_SETTINGS}


def _shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Returns the state that belongs to no parameter. It raises if the optimizer keeps some out of reach."""
    holder = _holder(optimizer)
    shared = {key: value for key, value in holder.state.items() if isinstance(key, str)}
    if type(holder).state_dict is Optimizer.state_dict:
        return shared
    name = type(holder).__name__
    with refusing(f"{name}'s state cannot be saved"):
        shown = holder.state_dict()
    further = {key: value for key, value in shown.items() if key not in ("state", "param_groups")}
    if _has_arrays(further) or (shown.get("state") and not holder.state):
        raise CheckpointError(
            f"{name} keeps tensors outside its `state`, where they would be lost: pass the optimizer that it wraps, "
            "and put the rest into extra"
        )
    return shared | {_FURTHER: further} if further else shared


def _check_states(optimized: list[_Optimized]) -> dict[str, bytes]:
    """Raises if some state could not be loaded. Returns a hash of each that may be a part of a dense parameter's."""
    hashes = {}
    for item in optimized:
        if item.store is not None:
            item.store.check_state(item.optimizer, item.parameter)
        for key, value in item.state.items():
            what = f"{type(item.optimizer).__name__}'s {key} of {item.name}"
            if not _is_sharded_like(value, item.parameter):
                raise CheckpointError(
                    f"{what} is not sharded as FSDP shards the parameter, so it could not be loaded: use an optimizer "
                    "such as AdamW"
                )
            if item.store is None and _may_be_a_part(value, item.parameter):
                content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                hashes[what] = xxhash.xxh3_64_digest(content)
    return hashes


def _may_be_a_part(value: object, parameter: Tensor) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided
    return is_plain and isinstance(value, Tensor) and value.dim() > 0 and value.shape != parameter.shape


def _require_replicas(hashes_by_rank: list[dict[str, bytes]]) -> None:
    """Raises if ranks hold different parts of a dense parameter's state, since a save keeps only one rank's."""
    first: dict[str, bytes] = {}
    for hashes in hashes_by_rank:
        for what, digest in hashes.items():
            if first.setdefault(what, digest) != digest:
                raise CheckpointError(
                    f"{what} differs between ranks, and all but one's would be lost: shard the state of dense weights "
                    "with ZeroRedundancyOptimizer or FSDP, or put this optimizer into extra, which keeps each rank's"
                )


def _has_arrays(value: object) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.dim() > 0 for leaf in tree_leaves(value))


def _is_sharded_like(value: object, parameter: Tensor) -> bool:
    """Returns whether `value` holds only scalars, or is a DTensor of `parameter`'s shape, if that is a DTensor."""
    if not isinstance(parameter, DTensor) or (isinstance(value, DTensor) and value.shape == parameter.shape):
        return True
    return not _has_arrays(value)


class SavedOptimizers:
    """Reads and checks the optimizers' state, but changes nothing until `restoring`. Every rank makes each call."""

    def __init__(self, checkpoint: Checkpoint, model: Model, optimizer: Optimizers, world: Group) -> None:
        self._checkpoint = checkpoint
        self._optimizers = as_list(optimizer)
        self._world = world
        self._optimized = agree(world, lambda: _optimized(model, optimizer))
        self._require_all_trainable(model)
        self._read = agree(world, self._places)
        checkpoint.read(self._read)
        self._settings = agree(world, self._settings_by_group)
        self._states = agree(world, self._unpickled_states)
        self._shared = agree(world, self._shared_by_optimizer)

    def _require_all_trainable(self, model: Model) -> None:
        """Raises if optimizers are given, but none on any rank takes the saved state of a parameter that trains."""
        trainable = [name for parameter, name in _names(model).items() if parameter.requires_grad]
        saved = [name for name in trainable if f"optimizer.{name}/settings" in self._checkpoint.entries]
        held = {item.name for item in self._optimized}
        lacking = [name for name in saved if name not in held] if self._optimizers else []
        if not any(self._world.gather_objects(bool(lacking))):
            return
        by_rank = self._world.gather_objects((lacking, held))
        held_anywhere = set().union(*(names for _, names in by_rank))
        if lost := [name for names, _ in by_rank for name in names if name not in held_anywhere]:
            raise CheckpointError(
                f"{self._checkpoint.path} has optimizer state for {lost[0]}, which none of the optimizers has: pass "
                "all that were saved, or freeze that parameter"
            )

    def _places(self) -> dict[str, Tensor | bytes]:
        """Returns a place to read each saved value into, since a new optimizer has no state of its own yet."""
        path, entries = self._checkpoint.path, self._checkpoint.entries
        saved = _state_by_parameter(entries)
        held = {parameter for each in self._optimizers for parameter in parameters_of(_holder(each))}
        places: dict[str, Tensor | bytes] = {}
        for item in self._optimized:
            prefix = f"optimizer.{item.name}"
            if f"{prefix}/settings" not in entries:
                raise CheckpointError(f"{path} has no optimizer state for {item.name}: load it without the optimizer")
            places |= {key: b"" for key in (f"{prefix}/settings", f"{prefix}/shared") if key in entries}
            if item.parameter in held:
                for key, entry in saved.get(item.name, {}).items():
                    is_tensor = isinstance(entry, TensorStorageMetadata)
                    places[f"{prefix}/state/{key}"] = _empty(item, key, entry) if is_tensor else b""
        return places

    def _value(self, place: Tensor | bytes) -> Any:
        with refusing(f"the optimizer's state in {self._checkpoint.path} cannot be loaded"):
            return self._checkpoint.unpickled(place) if isinstance(place, bytes) else place

    def _unpickled_states(self) -> dict[str, dict[str, Any]]:
        saved = _state_by_parameter(self._read)
        return {name: {key: self._value(state[key]) for key in sorted(state)} for name, state in saved.items()}

    def _common(self, items: list[_Optimized], entry: str) -> dict[str, Any]:
        """Returns the `settings` or the `shared` state of `items`. It raises unless all were saved with the same."""
        names = {self._read.get(f"optimizer.{item.name}/{entry}"): item.name for item in reversed(items)}
        values = {name: self._value(content) for content, name in names.items() if content is not None}
        if None in names:
            values[names[None]] = {}
        first = values[items[0].name]
        for name, other in values.items():
            if keys := [key for key in first | other if not same(first.get(key), other.get(key))]:
                raise CheckpointError(
                    f"{self._checkpoint.path} gives {items[0].name} and {name} a different {keys[0]}, which they now "
                    "share: group the parameters as they were saved, or load it without the optimizer"
                )
        return first

    def _settings_by_group(self) -> dict[int, dict[str, Any]]:
        """Returns the saved settings by the `id` of each group that has parameters."""
        groups: dict[int, list[_Optimized]] = {}
        for item in self._optimized:
            groups.setdefault(id(item.group), []).append(item)
        settings = {key: self._common(items, "settings") for key, items in groups.items()}
        for key, (item, *_) in groups.items():
            # A new release of an optimizer may add a setting or drop one, but another kind differs in both ways.
            foreign = settings[key].keys() - item.group.keys() - _OF_SCHEDULERS
            if foreign and _settings(item.optimizer.defaults).keys() - settings[key].keys():
                raise CheckpointError(
                    f"{self._checkpoint.path} has {item.name} in an optimizer with {min(foreign)}, which "
                    f"{type(item.optimizer).__name__} lacks: use the saved kind, or load it without the optimizer"
                )
        return settings

    def _shared_by_optimizer(self) -> dict[Optimizer, dict[str, Any]]:
        items = {each: [item for item in self._optimized if item.optimizer is each] for each in self._optimizers}
        return {each: self._common(items[each], "shared") if items[each] else {} for each in self._optimizers}

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Loads the optimizers. If one of them refuses, or the body does, they all get their earlier state back."""
        # Loading replaces an optimizer's attributes, and leaves the old objects as they were.
        optimizers = {*self._optimizers, *map(_holder, self._optimizers)}
        before = {each: (dict(vars(each)), each.state, each.param_groups) for each in optimizers}
        try:
            state_dicts = [self._state_dict(optimizer) for optimizer in self._optimizers]
            agree(self._world, lambda: self._load(state_dicts))
            yield
        except CheckpointError:
            for optimizer, (attributes, state, param_groups) in before.items():
                vars(optimizer).update(attributes)
                optimizer.state = state  # A wrapper has these two as properties.
                optimizer.param_groups = param_groups
            raise

    def _load(self, state_dicts: list[dict[str, Any]]) -> None:
        for optimizer, state_dict in zip(self._optimizers, state_dicts, strict=True):
            with refusing(f"{type(optimizer).__name__} cannot load the optimizer's state in {self._checkpoint.path}"):
                _holder(optimizer).load_state_dict(state_dict)
            if is_zero(optimizer):  # Each of its steps copies these settings to the inner optimizer.
                optimizer.param_groups = [group | self._settings.get(id(group), {}) for group in optimizer.param_groups]

    def _state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the saved state as its holder would show it, but with only this rank's experts."""
        holder, shared = _holder(optimizer), dict(self._shared[optimizer])
        restored: dict[str, Any] = holder.state_dict() | shared.pop(_FURTHER, {}) | {"state": shared}
        for group, shown in zip(optimizer.param_groups, restored["param_groups"], strict=True):
            shown.update(self._settings.get(id(group), {}))
        items: dict[Tensor, _Optimized] = {item.parameter: item for item in self._optimized}
        indices = [index for group in restored["param_groups"] for index in group["params"]]
        for parameter, index in zip(parameters_of(holder), indices, strict=True):
            item = items[parameter]
            if (state := self._states.get(item.name)) is not None:
                restored["state"][index] = state if item.store is None else item.store.local_state(state, parameter)
        return restored


def _names(model: Model) -> dict[nn.Parameter, str]:
    return {parameter: plain_name(name) for stage in stages(model) for name, parameter in stage.named_parameters()}


def _optimized(model: Model, optimizer: Optimizers) -> list[_Optimized]:
    names, stores = _names(model), stores_by_parameter(model)
    found: list[_Optimized] = []
    owners: dict[Tensor, Optimizer] = {}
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
                if owners.setdefault(parameter, each) is not each:
                    raise CheckpointError(
                        f"{name} is in two optimizers, and the state of one would be lost: put that one into extra"
                    )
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
    whole = None if item.store is None else item.store.empty_state(parameter, size, dtype)
    if whole is not None:
        return whole
    if not isinstance(parameter, DTensor):
        return parameter.new_empty(size, dtype=dtype)
    if size != parameter.shape:
        name = type(item.optimizer).__name__
        raise CheckpointError(f"{name}'s {key} of {item.name} cannot be sharded as FSDP needs")
    return torch.empty_like(parameter, dtype=dtype)
