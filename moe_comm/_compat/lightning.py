"""The private names of Lightning."""

from typing import Any

from .lookup import require


def logger_step(trainer: Any) -> int:
    """Returns the step under which Lightning logs the present batch. `global_step` counts each optimizer's steps."""
    loop = trainer.fit_loop.epoch_loop
    require(type(loop).__module__.partition(".")[0], loop, "_batches_that_stepped")
    return loop._batches_that_stepped


def ddp_options(strategy: Any, package: str) -> dict[str, Any]:
    """Returns the dict from which a `DDPStrategy` of `package` takes its arguments for DDP."""
    require(package.partition(".")[0], strategy, "_ddp_kwargs")
    return strategy._ddp_kwargs
