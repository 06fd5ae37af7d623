"""Stops TRL from sending a server the experts as they lie in memory, where no mixin has given it whole ones.

TRL only reads a model's parameters, so no hook on the model could notice. The guard therefore wraps TRL's own methods.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat.trl import imported_senders
from ..layer.moe import MoE
from ..parallel.discovery import layers

_guarded: set[tuple[type, str]] = set()


def guard_trl() -> None:
    """Wraps the senders in those modules of TRL that have been imported so far. Other models pass as before."""
    for owner, name in set(imported_senders()) - _guarded:
        setattr(owner, name, _refusing(getattr(owner, name)))
        _guarded.add((owner, name))


def _refusing(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def guarded(sender: Any, *args: Any, **kwargs: Any) -> Any:
        for model in (getattr(sender, "model", None), *args, *kwargs.values()):
            if isinstance(model, nn.Module) and _differs_from_files(model):
                raise ValueError(
                    f"TRL's {type(sender).__name__} would send the server this rank's experts as they lie in memory, "
                    "which it cannot load: put moe_comm.hf.ExpertParallelMixin before the trainer's class, or send "
                    "what moe_comm.hf.named_weights gives"
                )
        return send(sender, *args, **kwargs)

    return guarded


def _differs_from_files(model: nn.Module) -> bool:
    """Whether the experts are sharded, packed, or upcycled under names that no family has."""
    return any(
        layer.layout.ranks > 1 or layer.packings is not None or isinstance(layer, MoE) for layer in layers(model)
    )
