"""Saving and loading a training run under any layout.

A checkpoint is a `torch.distributed.checkpoint` folder with these entries:

    format                          the version of this layout
    model.NAME                      the state dict, with experts whole
    optimizer.NAME/state/KEY        each parameter's optimizer state, with experts whole
    optimizer.NAME/settings         the settings of the parameter group that it is in
    extra                           the caller's values
"""

import os
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..distributed.discovery import (
    Model,
    frozen_correction_biases,
    layers,
    plain_name,
    refuse_hosted,
    stages,
    topology_of,
)
from ..distributed.groups import Group, world_group
from ..distributed.optimizers import watch_optimizer
from ..distributed.shards import ExpertShards, shards_of
from . import folder
from .folder import CheckpointError
from .pickling import pickled, unpickled

FORMAT_VERSION = 1
Optimizers = Optimizer | Sequence[Optimizer] | None

# These say how this process computes a step, not what the step is, so the loading optimizer keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def save_checkpoint(
    path: str | os.PathLike,
    model: Model,
    optimizer: Optimizers = None,
    *,
    extra: dict[str, Any] | None = None,
    frozen: bool = True,
) -> None:
    """Writes a run so that it loads under any layout. Every rank calls it.

    A checkpoint that is already there stays whole until the new one is.

    Args:
        path: A folder that all ranks share.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: Any values that can be pickled. One that has a `state_dict()`, such as a scheduler, is saved as that.
        frozen: If false, parameters that need no gradient are left out, as when only adapters train. Routers'
            correction biases are always kept.

    Raises:
        CheckpointError: If the folder cannot be written, an optimizer has a parameter that the model lacks, or two
            pipeline stages use one name.
        ValueError: If an optimizer's state cannot be split by expert.
    """
    refuse_hosted(model, "use the host's checkpoints")
    world = world_group()
    state = _model_state(model, frozen)
    _check_stages_differ(model, list(state))
    for name, parameter, shards, owner, group in _optimized(model, optimizer):
        state[f"optimizer.{name}/settings"] = pickled({k: v for k, v in group.items() if k not in _LOCAL_SETTINGS})
        if shards is not None:
            shards.check_state(owner, parameter)
        for key, value in sorted(owner.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
            if shards is not None and shards.covers(value, parameter):
                value = shards.whole(value)
            state[f"optimizer.{name}/state/{key}"] = value if isinstance(value, Tensor) else pickled(value)
    values = {key: pickled(v.state_dict() if _is_stateful(v) else v) for key, v in (extra or {}).items()}
    gathered = world.gather_objects(values)
    state["extra"] = pickled(gathered if any(theirs != values for theirs in gathered) else [values])
    state["format"] = torch.tensor(FORMAT_VERSION)
    folder.write(Path(path), state, world)


def load_checkpoint(
    path: str | os.PathLike,
    model: Model,
    optimizer: Optimizers = None,
    *,
    extra: dict[str, Any] | None = None,
    frozen: bool = True,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` wrote, in place. Every rank calls it. It holds pickles: load only trusted ones.

    Args:
        path: The checkpoint's folder.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: A dict to fill in. Those of its values that have a `load_state_dict` are loaded in place.
        frozen: If false, parameters that need no gradient stay as they are, but for routers' correction biases.

    Returns:
        The saved `extra`, in the given dict if there is one.

    Raises:
        CheckpointError: Before anything is changed, if the checkpoint is incomplete, newer, or does not fit.
    """
    refuse_hosted(model, "use the host's checkpoints")
    path, world = Path(path), world_group()
    entries = folder.agree(world, lambda: folder.read_entries(path))
    if "format" not in entries:
        raise CheckpointError(f"{path} was not written by save_checkpoint: use torch.distributed.checkpoint.load")
    header: dict[str, Any] = {"format": torch.tensor(0), "extra": b""}
    folder.read(path, header)
    if header["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {int(header['format'])}, but this moe_comm reads up to {FORMAT_VERSION}: upgrade it"
        )

    frozen_keys = _frozen_keys(model)
    # The first release left frozen correction biases out.
    state = {k: v for k, v in _model_state(model, frozen).items() if frozen or k in entries or k not in frozen_keys}
    held = {key for keys in world.gather_objects([*state, *frozen_keys]) for key in keys}
    folder.agree(world, lambda: _check_fit(path, state, held, entries))
    optimizer_state = folder.agree(world, lambda: _empty_optimizer_state(path, model, optimizer, entries))
    state.update(optimizer_state)
    folder.read(path, state)

    for stage in stages(model):
        keys = {key: f"model.{plain_name(key)}" for key in stage.state_dict()}
        stage.load_state_dict({key: state[stored] for key, stored in keys.items() if stored in state}, strict=frozen)
    for owner in _as_list(optimizer):
        _restore(owner, model, state)
    return _restore_extra(unpickled(header["extra"]), {} if extra is None else extra, world)


def _model_state(model: Model, frozen: bool = True) -> dict[str, Any]:
    state = {f"model.{plain_name(key)}": v for stage in stages(model) for key, v in stage.state_dict().items()}
    left_out = set() if frozen else _frozen_keys(model, but=set(frozen_correction_biases(model)))
    return {key: value for key, value in state.items() if key not in left_out}


def _frozen_keys(model: Model, but: Collection[Tensor] = frozenset()) -> set[str]:
    parameters = (item for stage in stages(model) for item in stage.named_parameters(remove_duplicate=False))
    return {f"model.{plain_name(name)}" for name, own in parameters if not own.requires_grad and own not in but}


def _check_stages_differ(model: Model, keys: list[str]) -> None:
    topology = topology_of(model)
    if len(stages(model)) > 1:
        keys = [key for stage in stages(model) for key in _model_state(stage)]
    gathered = [keys] if topology is None else topology.gather_by_stage(keys)
    repeated = [key for key, count in Counter(key for theirs in gathered for key in theirs).items() if count > 1]
    if repeated:
        raise CheckpointError(
            f"two pipeline stages both hold {repeated[0].removeprefix('model.')}, and one would be lost: "
            "keep the whole model's names in each stage, for instance with an nn.ModuleDict of layers"
        )


def _check_fit(path: Path, state: dict[str, Any], held: set[str], entries: dict[str, Any]) -> None:
    problems = [f"it has {key}, which the model lacks" for key in entries if key[:6] == "model." and key not in held]
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if key not in entries:
            problems.append(f"it lacks {key}")
        elif entries[key].size != value.shape:
            problems.append(f"its {key} is {list(entries[key].size)}, but the model's is {list(value.shape)}")
        elif value.is_meta:
            problems.append(f"{key} is on the meta device, so call materialize or to_empty first")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise CheckpointError(f"{path} does not fit this model: {'; '.join(problems[:3])}{more}")


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    return [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def _optimized(
    model: Model, optimizer: Optimizers
) -> list[tuple[str, nn.Parameter, ExpertShards | None, Optimizer, dict[str, Any]]]:
    """Each optimized parameter, with its name, how it is sharded if that is not in its type, and its group."""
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
                found.append((names[parameter], parameter, shards.get(parameter), owner, group))
    return found


def _empty_optimizer_state(path: Path, model: Model, optimizer: Optimizers, entries: dict[str, Any]) -> dict[str, Any]:
    """A place for each saved value. A new optimizer has no state of its own to load into."""
    saved = _state_by_parameter(entries)
    state: dict[str, Any] = {}
    for name, parameter, shards, owner, _ in _optimized(model, optimizer):
        if f"optimizer.{name}/settings" not in entries:
            raise CheckpointError(f"{path} has no optimizer state for {name}: load it without the optimizer")
        state[f"optimizer.{name}/settings"] = b""
        for key, entry in saved.get(name, {}).items():
            empty = _empty(entry, parameter, shards) if isinstance(entry, TensorStorageMetadata) else b""
            if empty is None:
                raise CheckpointError(f"{type(owner).__name__}'s {key} of {name} cannot be sharded as FSDP needs")
            state[f"optimizer.{name}/state/{key}"] = empty
    return state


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


def _restore(optimizer: Optimizer, model: Model, state: dict[str, Any]) -> None:
    loaded, restored = _state_by_parameter(state), optimizer.state_dict()
    places = [(group, index) for group in restored["param_groups"] for index in group["params"]]
    restored["state"] = {}
    for (name, _, shards, _, _), (group, index) in zip(_optimized(model, optimizer), places, strict=True):
        group.update(unpickled(state[f"optimizer.{name}/settings"]))
        for key, value in sorted(loaded.get(name, {}).items()):
            is_whole = isinstance(value, DTensor) or (shards and shards.interleaved and getattr(value, "ndim", 0) == 3)
            if shards is not None and is_whole:
                value = shards.local(value)
            restored["state"].setdefault(index, {})[key] = unpickled(value) if isinstance(value, bytes) else value
    optimizer.load_state_dict(restored)


def _restore_extra(gathered: list[dict[str, bytes]], extra: dict[str, Any], world: Group) -> dict[str, Any]:
    if len(gathered) not in (1, world.size):
        differing = [key for key, value in gathered[0].items() if any(e.get(key) != value for e in gathered)]
        warnings.warn(
            f"extra {differing} differed among the {len(gathered)} ranks that saved, and there are now "
            f"{world.size}: every rank gets rank 0's",
            stacklevel=3,
        )
    for key, value in gathered[world.rank if len(gathered) == world.size else 0].items():
        if _is_stateful(extra.get(key)):
            extra[key].load_state_dict(unpickled(value))
        else:
            extra[key] = unpickled(value)
    return extra


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
