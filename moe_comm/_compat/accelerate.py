"""The private lists in which an `Accelerator` keeps what it has prepared, and its mark on a prepared model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .lookup import require


def prepared(accelerator: Any) -> tuple[list[nn.Module], list[Any]]:
    """Returns the models and the optimizers that `prepare` has been given."""
    require("accelerate", accelerator, "_models", "_optimizers")
    return accelerator._models, accelerator._optimizers


def forget_preparation(model: nn.Module) -> None:
    """Has `prepare` work on `model` again. Since accelerate 1.16, it returns a model that it has seen as it is."""
    vars(model).pop("_is_accelerate_prepared", None)


def registered_objects(accelerator: Any) -> list[Any]:
    """Returns what `register_for_checkpointing` has been given."""
    require("accelerate", accelerator, "_custom_objects")
    return accelerator._custom_objects


@contextmanager
def seeing_only(accelerator: Any, models: list[nn.Module], optimizers: list[Any]) -> Iterator[None]:
    """Hides all other models and optimizers from `save_state` and `load_state`, whose hooks can hide only models."""
    all_models, all_optimizers = prepared(accelerator)
    accelerator._models, accelerator._optimizers = models, optimizers
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers = all_models, all_optimizers
