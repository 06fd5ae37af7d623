"""Questions about the mode that torch is running in. Those that need a private call are all here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's second one does."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_reentrant_first_pass(*, if_compiled: bool = False) -> bool:
    """Whether gradients are off only because reentrant checkpointing will run this pass again.

    A compiled pass cannot tell why they are off, and answers `if_compiled`.
    """
    if torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling():
        return if_compiled
    # An autograd function turns forward-mode differentiation off as well. `no_grad` does not.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def write_once(target: torch.Tensor, value: torch.Tensor, *, add: bool) -> None:
    """Adds `value` to a statistic, or replaces it, unless this pass is a recomputation."""
    (_write_once_op if torch.compiler.is_compiling() else _write_once)(target, value, add)


def _write_once(target: torch.Tensor, value: torch.Tensor, add: bool) -> None:
    if torch._C._current_graph_task_id() == -1:
        target.add_(value) if add else target.copy_(value)


# As an operation, it decides each time that a compiled graph runs, and not once when it is traced.
_write_once_op = torch.library.custom_op("moe_comm::write_once", _write_once, mutates_args=("target",))


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def group_named(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()
