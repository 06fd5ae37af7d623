"""The state of the autograd engine."""

from collections.abc import Callable
from typing import Any

import torch

from .lookup import private, private_owner, require

_graph_task_id = private("torch._C:_current_graph_task_id")
_running_node = private("torch._C:_current_autograd_node")
_is_forward_ad_enabled = private("torch._C:_is_fwd_grad_enabled")
_queue_callback = private("torch.autograd:Variable._execution_engine.queue_callback")
_forward_ad = private_owner("torch.autograd.forward_ad:_current_level")
_top_saved_tensors_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks")

at_end_of_backward = _queue_callback
backward_retains_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph")
backward_will_run = private("torch._C:_will_engine_execute_node")
#: Identifies the backward pass under way in this thread, and is -1 outside of any.
backward_id = _graph_task_id
#: Autograd numbers the nodes that a thread makes in their order. This is the number of the next.
next_node_number = private("torch._C:_autograd._get_sequence_nr")
is_under_func_transform = private("torch._C:_are_functorch_transforms_active")
is_batched_gradient = private("torch._C:_functorch.is_legacy_batchedtensor")


def backward_wants(node: Any) -> bool:
    """Whether the backward pass under way asks for the gradient that goes to `node`."""
    try:
        return backward_will_run(node)
    except RuntimeError:  # Autograd refuses to answer for a leaf that is among the inputs of `autograd.grad`.
        return True


def is_in_backward() -> bool:
    return _graph_task_id() != -1


def running_node_number() -> int:
    """Returns the number of the node that the backward pass is running, or -1 if it is running none."""
    node = _running_node()
    if node is None:
        return -1
    require("torch", node, "_sequence_nr")
    return node._sequence_nr()


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's second one does."""
    return not torch.compiler.is_compiling() and is_in_backward()


def is_reentrant_first_pass(*, if_compiled: bool = False) -> bool:
    """Whether gradients are off only because reentrant checkpointing will run this pass again.

    A compiled pass cannot tell why they are off, and answers `if_compiled`.
    """
    if torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling():
        return if_compiled
    # An autograd function turns forward-mode differentiation off as well. `no_grad` does not.
    return not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def is_in_dual_level() -> bool:
    """Whether tensors may carry the tangents of forward-mode differentiation."""
    return _forward_ad._current_level >= 0


def innermost_pack_hook() -> object:
    """Returns the hook that would get a tensor if autograd saved it now, or None. Each checkpointed region has one."""
    hooks = _top_saved_tensors_hooks(True)
    return None if hooks is None else hooks[0]


def after_backward(finished: Callable[[], None] | None = None, failed: Callable[[], None] | None = None) -> None:
    """Calls `finished` when the backward pass under way ends, or `failed` if an exception ends it."""
    _queue_callback(_Callback(finished, failed))


class _Callback:
    """Learns of a failure by being deleted uncalled, since autograd has no hook for one."""

    def __init__(self, finished: Callable[[], None] | None, failed: Callable[[], None] | None) -> None:
        self._finished = finished
        self._failed = failed

    def __call__(self) -> None:
        if self._finished is not None:
            self._finished()
        self._failed = None

    def __del__(self) -> None:
        if self._failed is not None:
            self._failed()
