"""Replaces the parts of accelerate that assume that every rank holds the same parameters."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from .._compat.accelerate import prepared, seeing_only
from ..checkpoint.state import load_checkpoint, save_checkpoint
from ..parallel.discovery import expert_parameters, layers
from ..parallel.gradients import GradScaler, clip_grad_norm_

A = TypeVar("A")


def adapt(accelerator: A) -> A:
    """Makes an `Accelerator` clip, scale, save and load with the experts of all ranks.

    Give its `prepare` a model from `parallelize(model, topology, data_parallel=None)`. `save_state` then writes that
    model and its optimizers with `save_checkpoint`, into a subfolder.

    Args:
        accelerator: An `Accelerator` that uses DDP, or runs in a single process.

    Returns:
        The same accelerator.

    Raises:
        ValueError: If the accelerator uses FSDP, DeepSpeed or Megatron-LM.
    """
    adapt_gradients(accelerator, lambda: prepared(accelerator)[0])
    for verb, function in (("save", save_checkpoint), ("load", load_checkpoint)):
        setattr(accelerator, f"{verb}_state", functools.partial(_with_checkpoints, accelerator, verb, function))
    return accelerator


def adapt_gradients(accelerator: Any, models: Callable[[], Iterable[nn.Module]]) -> None:
    """Makes `accelerator` clip and scale across all ranks. `models` returns the models that may have experts."""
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
    if accelerator.scaler is not None:
        accelerator.scaler.__class__ = GradScaler


def _with_checkpoints(accelerator: Any, verb: str, function: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
    """Saves or loads the models with experts, and their optimizers. accelerate sees to the rest."""
    models, optimizers = prepared(accelerator)
    sharded_models = [model for model in models if layers(model)]
    other_models = [model for model in models if model not in sharded_models]
    other_optimizers = [
        optimizer for optimizer in optimizers if not any(_trains(optimizer, model) for model in sharded_models)
    ]
    folders = []  # accelerate may choose the folder itself, and tells it only to its hooks.
    with (
        seeing_only(accelerator, other_models, other_optimizers),
        getattr(accelerator, f"register_{verb}_state_pre_hook")(lambda *given: folders.append(given[-1])),
    ):
        result = getattr(type(accelerator), f"{verb}_state")(accelerator, *args, **kwargs)
    for number, model in enumerate(sharded_models):
        unwrapped = [optimizer.optimizer for optimizer in optimizers if _trains(optimizer, model)]
        function(Path(folders[0], f"moe_comm-{number}"), model, unwrapped)
    return result


def _trains(optimizer: Any, model: nn.Module) -> bool:
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return not trained.isdisjoint(model.parameters())
