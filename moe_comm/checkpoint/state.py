"""Saving and loading a training run under any layout.

A checkpoint is a `torch.distributed.checkpoint` folder with these entries:

    format                          the version of this layout
    model.NAME                      the state dict, with experts whole
    optimizer.NAME/state/KEY        each parameter's optimizer state, with experts whole
    optimizer.NAME/settings         the settings of the parameter group that it is in
    optimizer.NAME/shared           any state of its optimizer that belongs to no parameter
    extra, extra.*, layout          the caller's values, as `extras.py` describes
"""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._util.files import FilePath
from .._util.urls import Location, located
from ..comm.groups import world_group
from ..experts.stores.packed import is_label, labelled_stack
from ..parallel.audit import audit_before_saving
from ..parallel.discovery import (
    Model,
    frozen_correction_biases,
    names_in_several_stages,
    plain_name,
    refuse_if_back_end,
    stages,
    topology_of,
)
from ..parallel.trained import note_trained, was_trained, watch_training
from .background import wait_for_checkpoint, write_in_background
from .errors import CheckpointError, DamagedCheckpointError, InterruptedLoadError, agree, refusing, require_all_ranks
from .extras import SavedExtras, extra_entries
from .files import INDEX
from .folder import FolderWriter, Permit, write
from .history import history_of
from .optimizers import Optimizers, SavedOptimizers, optimizer_entries, parameters_with_state
from .pickling import check_loadable, pickled
from .reading import ATTEMPTS, Checkpoint

FORMAT_VERSION = 3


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

    A checkpoint that is already in the folder stays intact until the new one is complete. No other job can save there
    meanwhile. If this model has been saved to the folder or loaded from it before, that holds for the model's life.

    Args:
        path: A folder that all ranks share, or the URL of one on an object store, such as `"s3://bucket/model"`.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: A dict of any values that can be pickled. For a value that has a `state_dict()`, such as a scheduler or
            an averaged copy of the model, that state dict is saved. It warns of a value that will need
            `weights_only=False` to load.
        frozen: If false, parameters that need no gradient are left out, as when only adapters train. Those that
            were trained before they were frozen are kept, and so are the routers' correction biases.
        background: If true, the call returns once this rank's state has been copied to host memory, and a thread writes
            it. If the writing fails, the next save, load or `wait_for_checkpoint` raises, or else the process ends
            with status 1.

    Raises:
        CheckpointError: If the folder cannot be written, another job is writing to it, a value cannot be saved whole,
            an optimizer has a parameter that the model lacks, two pipeline stages use one name, or another rank has
            gone on without saving.
        ValueError: If an optimizer's state cannot be split by expert, or `path` is a URL that fsspec cannot open.
    """
    folder = located(path)
    save(folder, model, optimizer, extra, frozen, background, lambda: Permit(history_of(model).lock_for_saving(folder)))


def save(
    path: Location,
    model: Model,
    optimizer: Optimizers,
    extra: dict[str, Any] | None,
    frozen: bool,
    background: bool,
    admit: Callable[[], Permit],
) -> None:
    """Does the work of `save_checkpoint`. Rank 0 calls `admit` before anything is written."""
    refuse_if_back_end(model, "use the framework's checkpoints")
    require_all_ranks("save")
    wait_for_checkpoint()
    world, topology = world_group(), topology_of(model)
    if topology is not None and topology.world_size > world.size:  # Torch would take this rank's part for the whole.
        raise CheckpointError("the model is spread over ranks that are gone: save it before destroy_process_group")
    audit_before_saving(model)
    watch_training()
    note_trained(parameters_with_state(optimizer))
    state = _model_state(model, frozen)
    _check_stages_differ(model, list(state))
    state |= optimizer_entries(model, optimizer, world) | extra_entries(extra or {}, model, world)
    agree(world, lambda: _check_values(state))
    state["format"] = torch.tensor(FORMAT_VERSION)
    writer = FolderWriter(path, world, admit)
    history_of(model).note_save(path, writer.save)
    if background:
        write_in_background(writer, state, world)
    else:
        write(writer, state, world)


def _check_values(state: dict[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.is_meta:
            raise CheckpointError(f"{key} is on the meta device, and has no values to save: call materialize first")
        if not isinstance(value, Tensor | bytes):
            with refusing(f"{key} cannot be saved"):
                pickled(value)
                torch.serialization.save(value, buffer := io.BytesIO())  # Torch pickles this entry itself.
                check_loadable(key, buffer.getvalue())


def load_checkpoint(
    path: FilePath | Location,
    model: Model,
    optimizer: Optimizers = None,
    *,
    extra: dict[str, Any] | None = None,
    frozen: bool = True,
    weights_only: bool = True,
) -> dict[str, Any]:
    """Loads what `save_checkpoint` wrote, in place. Every rank calls it.

    Args:
        path: The checkpoint's folder, or its URL.
        model: A module, or a list of the pipeline stages that this rank holds.
        optimizer: One optimizer or a list.
        extra: A dict to fill in. Those of its values that have a `load_state_dict` are loaded in place. The
            checkpoint must have each of those, and each value that holds more than numbers and texts.
        frozen: If false, the checkpoint may lack parameters that need no gradient and have never been trained.
        weights_only: If true, the load runs no code from the checkpoint, as with `torch.load`. It takes tensors, plain
            values, the state of optimizers, schedulers and random generators, and the classes that you have given to
            `torch.serialization.add_safe_globals`. Pass false for other objects, if you trust the checkpoint.

    Returns:
        The saved `extra`, in the given dict if there is one.

    Raises:
        CheckpointError: If the checkpoint is damaged, incomplete or from a newer release, if it does not fit the model,
            the optimizers' groups or `extra`, if it holds an object that `weights_only` forbids, or if the other ranks
            are loading a different one. Nothing has changed by then.
    """
    refuse_if_back_end(model, "use the framework's checkpoints")
    require_all_ranks("load")
    wait_for_checkpoint()
    for _ in range(ATTEMPTS):
        with Checkpoint(located(path), world_group(), weights_only=weights_only) as checkpoint:
            try:
                values = _restore(checkpoint, model, optimizer, extra, frozen)
            except InterruptedLoadError:  # An object store, or NFS, does not keep an open file that is removed.
                if checkpoint.is_replaced():
                    continue
                raise
        history_of(model).note_load(checkpoint.path, checkpoint.save, checkpoint.stamp)
        return values
    raise CheckpointError(f"another job replaces {path} too often for a load to finish, and the model is partly loaded")


def _restore(
    checkpoint: Checkpoint, model: Model, optimizer: Optimizers, extra: dict[str, Any] | None, frozen: bool
) -> dict[str, Any]:
    path, world = checkpoint.path, world_group()
    entries = checkpoint.entries
    _check_format(checkpoint)

    state = _model_state(model)
    if not frozen:  # The first release left frozen correction biases out, so a checkpoint need not have them.
        optional = _untrained_keys(model) | _keys_of(model, set(frozen_correction_biases(model)))
        state = {key: value for key, value in state.items() if key in entries or key not in optional}
    on_any_rank = {key for keys in world.gather_objects(list(state)) for key in keys}
    objects = {key: checkpoint.empty(key) for key, value in state.items() if key in entries and _is_object(key, value)}
    tensors = {key: value for key, value in state.items() if key not in objects}
    agree(world, lambda: _check_fit(path, tensors, on_any_rank, entries))
    optimizers = SavedOptimizers(checkpoint, model, optimizer, world)
    extras = SavedExtras(checkpoint, extra, model, world)
    checkpoint.read(objects)
    with optimizers.restoring():
        extras.load_objects()

    checkpoint.read(tensors)  # This is the first change to the model, now that nothing can be refused.
    state = tensors | objects
    for stage in stages(model):
        keys = {key: f"model.{plain_name(key)}" for key in stage.state_dict()}
        stage.load_state_dict({key: state[stored] for key, stored in keys.items() if stored in state}, strict=frozen)
    watch_training()
    if not frozen:  # The next save must not leave out a frozen parameter whose values only this one has.
        note_trained(parameter for key, parameter in _parameters(model).items() if key in state)
    return extras.load_modules()


def _is_object(key: str, value: object) -> bool:
    """Returns whether `value` cannot be read in place. That of `get_extra_state` may have any saved type and size."""
    if not isinstance(value, Tensor):
        return True
    return key.endswith("._extra_state") and not isinstance(value, DTensor)


def _check_format(checkpoint: Checkpoint) -> None:
    path = checkpoint.path
    if "format" not in checkpoint.entries:
        raise CheckpointError(f"{path} was not written by save_checkpoint: use torch.distributed.checkpoint.load")
    version = torch.tensor(0)
    checkpoint.read({"format": version})
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {int(version)}, but this moe_comm reads up to {FORMAT_VERSION}: upgrade it"
        )
    if version != 1 and not checkpoint.has_checksums:
        raise DamagedCheckpointError(f"{path / INDEX} has lost its checksums, so the checkpoint cannot be verified")


def _model_state(model: Model, frozen: bool = True) -> dict[str, Any]:
    """Returns the entries `model.NAME` that this rank holds. Without `frozen`, it leaves untrained ones out."""
    state = {f"model.{plain_name(key)}": value for stage in stages(model) for key, value in stage.state_dict().items()}
    if frozen:
        return state
    left_out = _untrained_keys(model) - _keys_of(model, set(frozen_correction_biases(model)))
    return {key: value for key, value in state.items() if key not in left_out}


def _parameters(model: Model) -> dict[str, nn.Parameter]:
    return {
        f"model.{plain_name(name)}": parameter
        for stage in stages(model)
        for name, parameter in stage.named_parameters(remove_duplicate=False)
    }


def _keys_of(model: Model, parameters: set[Tensor]) -> set[str]:
    return {key for key, parameter in _parameters(model).items() if parameter in parameters}


def _untrained_keys(model: Model) -> set[str]:
    """Returns the entries of the parameters that are frozen, and always were, with the labels of packed ones."""
    keys = {key for key, each in _parameters(model).items() if not each.requires_grad and not was_trained(each)}
    buffers = (f"model.{plain_name(name)}" for stage in stages(model) for name, _ in stage.named_buffers())
    return keys | {key for key in buffers if is_label(key) and labelled_stack(key) in keys}


def _check_stages_differ(model: Model, keys: list[str]) -> None:
    if len(stages(model)) > 1:  # `keys` come from one dict, in which this rank's stages would hide each other's.
        keys = [key for stage in stages(model) for key in _model_state(stage)]
    repeated = names_in_several_stages(model, keys)
    if repeated:
        raise CheckpointError(
            f"two pipeline stages both hold {repeated[0].removeprefix('model.')}, and one would be lost: "
            "keep the whole model's names in each stage, for instance with an nn.ModuleDict of layers"
        )


def _check_fit(path: Location, state: dict[str, Tensor], on_any_rank: set[str], entries: dict[str, Any]) -> None:
    """Raises unless the checkpoint has each tensor of this rank's `state`, and none that no rank holds."""
    left_over = [key for key in entries if key.startswith("model.") and key not in on_any_rank]
    problems = [f"it has {key}, which the model lacks" for key in left_over]
    for key, value in state.items():
        if key not in entries:
            problems.append(f"it lacks {key}")
        elif not hasattr(entries[key], "size"):
            problems.append(f"its {key} is no tensor")
        elif entries[key].size != value.shape:
            problems.append(f"its {key} is {list(entries[key].size)}, but the model's is {list(value.shape)}")
        elif value.is_meta:
            problems.append(f"{key} is on the meta device, so call materialize or to_empty first")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise CheckpointError(f"{path} does not fit this model: {'; '.join(problems[:3])}{more}")
