"""Saving and loading a training run under any layout.

A checkpoint is a `torch.distributed.checkpoint` folder with these entries:

    format                          the version of this layout
    model.NAME                      the state dict, with experts whole
    optimizer.NAME/state/KEY        each parameter's optimizer state, with experts whole
    optimizer.NAME/settings         the settings of the parameter group that it is in
    extra, extra.*, layout          the caller's values, as `extras.py` describes
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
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
from ..distributed.groups import world_group
from ..distributed.optimizers import watch_optimizer
from ..distributed.shards import ExpertShards, shards_of
from ..stored import FilePath, resolved
from .background import wait_for_checkpoint, write_in_background
from .errors import CheckpointError, DamagedCheckpointError, agree
from .extras import SavedExtras, extra_entries
from .folder import INDEX, FolderWriter, write
from .pickling import pickled, unpickled
from .reading import Checkpoint

FORMAT_VERSION = 2
Optimizers = Optimizer | Sequence[Optimizer] | None

# These say how this process computes a step, not what the step is, so the loading optimizer keeps its own.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def save_checkpoint(
    path: FilePath,
    model: Model,
    optimizer: Optimizers = None,
    *,
    extra: dict[str, Any] | None = None,
    frozen: bool = True,
    background: bool = False,
) -> None:
    """Saves a model and its optimizers so that they load under any parallel layout. Every rank calls it.

    A checkpoint that is already in the folder stays intact until the new one is complete.

    Args:
        path: A folder that all ranks share.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: A dict of any values that can be pickled. For a value that has a `state_dict()`, such as a scheduler or
            an averaged copy of the model, that state dict is saved.
        frozen: If false, parameters that need no gradient are left out, as when only adapters train. Routers'
            correction biases are always kept.
        background: If true, the call returns once this rank's state has been copied to host memory, and a thread writes
            it. If the writing fails, the next save, load or `wait_for_checkpoint` raises.

    Raises:
        CheckpointError: If the folder cannot be written, a value cannot be saved whole, an optimizer has a parameter
            that the model lacks, or two pipeline stages use one name.
        ValueError: If an optimizer's state cannot be split by expert.
    """
    save(resolved(path), model, optimizer, extra, frozen, background)


def save(
    path: Path,
    model: Model,
    optimizer: Optimizers,
    extra: dict[str, Any] | None,
    frozen: bool,
    background: bool,
    afterwards: Callable[[], None] = lambda: None,
) -> None:
    refuse_hosted(model, "use the host's checkpoints")
    wait_for_checkpoint()
    world, state = world_group(), _model_state(model, frozen)
    _check_stages_differ(model, list(state))
    optimized, others = agree(world, lambda: _optimized(model, optimizer)), {}
    for name, parameter, shards, owner, group in optimized:
        others[f"optimizer.{name}/settings"] = {k: v for k, v in group.items() if k not in _LOCAL_SETTINGS}
        if shards is not None:
            shards.check_state(owner, parameter)
        for key, value in sorted(owner.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
            if shards is not None and shards.covers(value, parameter):
                value = shards.whole(value)
            (state if isinstance(value, Tensor) else others)[f"optimizer.{name}/state/{key}"] = value
    state |= agree(world, lambda: _checked(state, optimized, others))
    state |= extra_entries(extra or {}, model, world) | {"format": torch.tensor(FORMAT_VERSION)}
    (write_in_background if background else write)(FolderWriter(path, world, afterwards), state, world)


def _checked(state: dict[str, Any], optimized: list[Any], others: dict[str, Any]) -> dict[str, bytes]:
    """Refuses what could be written but not loaded again, and returns `others` as pickles."""
    if empty := [key for key, value in state.items() if isinstance(value, Tensor) and value.is_meta]:
        raise CheckpointError(f"{empty[0]} is on the meta device, and has no values to save: call materialize first")
    for name, parameter, _, owner, _ in optimized:
        for key, value in owner.state.get(parameter, {}).items() if isinstance(parameter, DTensor) else ():
            if (
                isinstance(value, Tensor)
                and value.dim()
                and not (isinstance(value, DTensor) and value.shape == parameter.shape)
            ):
                raise CheckpointError(
                    f"{type(owner).__name__}'s {key} of {name} is not sharded as FSDP shards the parameter, so it "
                    "could not be loaded: use an optimizer such as AdamW"
                )
    pickles = {}
    for key, value in others.items():
        try:
            pickles[key] = pickled(value)
        except Exception as error:  # Pickling runs the value's own code.
            raise CheckpointError(f"{key} cannot be saved: {error}") from error
    return pickles


def load_checkpoint(
    path: FilePath,
    model: Model,
    optimizer: Optimizers = None,
    *,
    extra: dict[str, Any] | None = None,
    frozen: bool = True,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` wrote, in place. Every rank calls it.

    A checkpoint holds pickles, so load only those that you trust.

    Args:
        path: The checkpoint's folder.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: A dict to fill in. Those of its values that have a `load_state_dict` are loaded in place.
        frozen: If false, parameters that need no gradient are not loaded, except for the routers' correction biases.

    Returns:
        The saved `extra`, in the given dict if there is one.

    Raises:
        CheckpointError: If the checkpoint is damaged, incomplete or from a newer release, if it does not fit the model,
            or if the other ranks are loading a different one. Nothing has changed by then.
    """
    refuse_hosted(model, "use the host's checkpoints")
    wait_for_checkpoint()
    path, world = resolved(path), world_group()
    checkpoint = Checkpoint(path, world)
    entries = checkpoint.entries
    _check_format(checkpoint)

    frozen_keys = _frozen_keys(model)
    # The first release left frozen correction biases out.
    state = {k: v for k, v in _model_state(model, frozen).items() if frozen or k in entries or k not in frozen_keys}
    held = {key for keys in world.gather_objects([*state, *frozen_keys]) for key in keys}
    agree(world, lambda: _check_fit(path, state, held, entries))
    optimizer_state = agree(world, lambda: _empty_optimizer_state(path, model, optimizer, entries))
    extras = SavedExtras(checkpoint, {} if extra is None else extra, model, world)
    checkpoint.read(optimizer_state)
    optimizer_state = agree(world, lambda: _unpickled_values(path, optimizer_state))

    checkpoint.read(state)  # The first change, now that nothing can be refused.
    for stage in stages(model):
        keys = {key: f"model.{plain_name(key)}" for key in stage.state_dict()}
        stage.load_state_dict({key: state[stored] for key, stored in keys.items() if stored in state}, strict=frozen)
    for owner in _as_list(optimizer):
        _restore(owner, model, optimizer_state)
    return extras.restore()


def _check_format(checkpoint: Checkpoint) -> None:
    path, version = checkpoint.path, torch.tensor(0)
    if "format" not in checkpoint.entries:
        raise CheckpointError(f"{path} was not written by save_checkpoint: use torch.distributed.checkpoint.load")
    checkpoint.read({"format": version})
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {int(version)}, but this moe_comm reads up to {FORMAT_VERSION}: upgrade it"
        )
    if version != 1 and not checkpoint.has_checksums:
        raise DamagedCheckpointError(f"{path / INDEX} has lost its checksums, so the checkpoint cannot be verified")


def _unpickled_values(path: Path, state: dict[str, Any]) -> dict[str, Any]:
    try:
        return {key: unpickled(value) if isinstance(value, bytes) else value for key, value in state.items()}
    except Exception as error:  # Unpickling runs the values' own code.
        raise CheckpointError(f"the optimizer's state in {path} cannot be loaded: {error!r}") from error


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
        group.update(state[f"optimizer.{name}/settings"])
        for key, value in sorted(loaded.get(name, {}).items()):
            is_whole = isinstance(value, DTensor) or (shards and shards.interleaved and getattr(value, "ndim", 0) == 3)
            if shards is not None and is_whole:
                value = shards.local(value)
            restored["state"].setdefault(index, {})[key] = value
    optimizer.load_state_dict(restored)
