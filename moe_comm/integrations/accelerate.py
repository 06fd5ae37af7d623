"""Replaces the parts of accelerate that assume that every rank holds the same parameters."""

import functools
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.accelerate import prepared, registered_objects, seeing_only
from .._util.files import resolved
from .._util.writer_lock import WriterLock
from ..checkpoint.errors import agree, decided_by_first_rank, refusing, require_all_ranks
from ..checkpoint.per_rank import refuse_copies_of_experts
from ..checkpoint.pickling import check_loadable, unpickled
from ..checkpoint.state import load_checkpoint, save_checkpoint
from ..comm.groups import world_group
from ..parallel.discovery import expert_parameters, layers
from ..parallel.gradients import GradScaler, clip_grad_norm_
from ..parallel.parallelize import stand_in_for_ddp, trains_dense_parameters

A = TypeVar("A")
_REGISTERED_FILES = "custom_checkpoint_*.pkl"


def adapt(accelerator: A) -> A:
    """Makes an `Accelerator` clip, scale, save and load with the experts of all ranks.

    Give its `prepare` a model from `parallelize(model, topology, data_parallel=None)`. `save_state` then writes that
    model and its optimizers with `save_checkpoint`, into a subfolder. `load_state` runs no code from the files, unless
    you pass `load_kwargs={"weights_only": False}`.

    Args:
        accelerator: An `Accelerator` that uses DDP, or runs in a single process.

    Returns:
        The same accelerator.

    Raises:
        ValueError: If the accelerator uses FSDP, DeepSpeed or Megatron-LM.
    """
    adapt_gradients(accelerator, lambda: prepared(accelerator)[0])
    vars(accelerator)["save_state"] = functools.partial(_save_state, accelerator)
    vars(accelerator)["load_state"] = functools.partial(_load_state, accelerator)
    return accelerator


def adapt_gradients(accelerator: Any, models: Callable[[], Iterable[nn.Module]]) -> None:
    """Makes `accelerator` average, clip and scale across all ranks. `models` returns those that may have experts."""
    kind = accelerator.distributed_type.value
    if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        raise ValueError(
            f"accelerate's {kind} would mix different ranks' experts: launch without it, and shard with "
            "moe_comm.parallelize(data_parallel='fsdp'), or with fsdp=True in the arguments of moe_comm.hf.Trainer"
        )

    def clip(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if norm_type != 2:
            if all(set(expert_parameters(model)).isdisjoint(given) for model in models()):
                return type(accelerator).clip_grad_norm_(accelerator, given, max_norm, norm_type)
            raise ValueError("sharded experts are clipped by their 2-norm: leave norm_type out")
        accelerator.unscale_gradients()
        return clip_grad_norm_(given, max_norm)

    accelerator.clip_grad_norm_ = clip
    accelerator.prepare_model = functools.partial(_prepare_model, accelerator.prepare_model)
    if accelerator.scaler is not None:
        accelerator.scaler.__class__ = GradScaler


def _prepare_model(
    prepare: Callable[..., nn.Module], model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
) -> nn.Module:
    """Prepares a model as accelerate does, but leaves DDP out if only experts train, since DDP refuses that."""
    if evaluation_mode or not layers(model) or trains_dense_parameters(model):
        return prepare(model, device_placement=device_placement, evaluation_mode=evaluation_mode)
    # accelerate cannot unwrap a class that it does not know, so the model gets the stand-in's method alone.
    model.no_sync = stand_in_for_ddp(model).no_sync
    return prepare(model, device_placement=device_placement, evaluation_mode=True)


def _save_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    for folder in (*args[:1], kwargs.get("output_dir"), accelerator.project_dir):
        if folder is not None:
            resolved(folder)  # This refuses a URL, of which accelerate would make a local folder.
    require_all_ranks("save")
    sharded, world = _sharded(accelerator), world_group()
    for registered in registered_objects(accelerator):
        what = f"the registered {type(registered).__name__}"
        refuse_copies_of_experts(what, registered.state_dict(), list(sharded), world)
    with ExitStack() as stack:

        def save_first(models: object, weights: object, folder: str) -> None:
            """Runs before accelerate writes, so that a save that fails leaves the older state in the folder whole."""
            agree(world, lambda: stack.enter_context(WriterLock(resolved(folder))) if world.rank == 0 else None)
            for number, (model, optimizers) in enumerate(sharded.items()):
                save_checkpoint(Path(folder, f"moe_comm-{number}"), model, optimizers)

        with _hiding(accelerator, sharded), accelerator.register_save_state_pre_hook(save_first):
            folder = type(accelerator).save_state(accelerator, *args, **kwargs)
        decided_by_first_rank(world, lambda: _check_registered(Path(folder)))
    return folder


def _check_registered(folder: Path) -> None:
    """Warns if the saved state of a registered object will need the caller's permission to load."""
    for file in folder.glob(_REGISTERED_FILES):
        with suppress(Exception):  # The state is saved by now, and only the warning is wanted.
            check_loadable(str(file), file.read_bytes())


def _load_state(
    accelerator: Any, input_dir: str | None = None, load_kwargs: dict[str, Any] | None = None, **options: Any
) -> None:
    require_all_ranks("load")
    sharded = _sharded(accelerator)
    weights_only = (load_kwargs or {}).get("weights_only") is not False

    def load_first(models: object, folder: str) -> None:
        """Runs before accelerate changes anything, so that a refusal leaves its objects as they are too."""
        if weights_only:
            agree(world_group(), lambda: _require_harmless(Path(folder)))
        for number, (model, optimizers) in enumerate(sharded.items()):
            load_checkpoint(Path(folder, f"moe_comm-{number}"), model, optimizers, weights_only=weights_only)

    with _hiding(accelerator, sharded), accelerator.register_load_state_pre_hook(load_first):
        type(accelerator).load_state(accelerator, input_dir, load_kwargs, **options)


def _require_harmless(folder: Path) -> None:
    """Raises if the state of a registered object would run code, since accelerate unpickles those without any check."""
    for file in folder.glob(_REGISTERED_FILES):
        with refusing(f"{file} cannot be loaded with these load_kwargs"):
            unpickled(file.read_bytes(), weights_only=True)


def _sharded(accelerator: Any) -> dict[nn.Module, list[Optimizer]]:
    """Returns the models that have experts, each with its optimizers, without accelerate's wrapper."""
    models, optimizers = prepared(accelerator)
    return {model: [each.optimizer for each in optimizers if _trains(each, model)] for model in models if layers(model)}


def _hiding(accelerator: Any, sharded: Collection[nn.Module]) -> AbstractContextManager[None]:
    """Leaves accelerate all but the models with experts, and their optimizers."""
    models, optimizers = prepared(accelerator)
    other_optimizers = [each for each in optimizers if not any(_trains(each, model) for model in sharded)]
    return seeing_only(accelerator, [model for model in models if model not in sharded], other_optimizers)


def _trains(optimizer: Any, model: nn.Module) -> bool:
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return not trained.isdisjoint(model.parameters())
