"""Every use of a private name of accelerate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def prepared(accelerator: Any) -> tuple[list[Any], list[Any]]:
    """The models and the optimizers that `prepare` has been given."""
    if missing := [name for name in ("_models", "_optimizers") if not hasattr(accelerator, name)]:
        raise RuntimeError(
            f"moe_comm needs Accelerator.{missing[0]}, which this accelerate does not have: upgrade moe_comm, or "
            "install accelerate 1.16"
        )
    return accelerator._models, accelerator._optimizers


@contextmanager
def seeing_only(accelerator: Any, models: list[Any], optimizers: list[Any]) -> Iterator[None]:
    """Hides the others from `save_state` and `load_state`, whose hooks can take models away, but not optimizers."""
    before = prepared(accelerator)
    accelerator._models, accelerator._optimizers = models, optimizers
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers = before
