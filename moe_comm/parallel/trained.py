"""Remembers which parameters have been trained, since one that is frozen afterwards must still be saved."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

# The mark is an attribute, since torch cannot swap the data of a tensor that has weak references.
_MARK = "_moe_comm_trained"
#: For each optimizer, how many parameters it had at its last step, and those of them that it has not trained.
_untrained: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[Tensor]]] = weakref.WeakKeyDictionary()


def was_trained(parameter: Tensor) -> bool:
    return _MARK in vars(parameter)


def note_trained(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        vars(parameter)[_MARK] = True


@functools.cache
def watch_training() -> None:
    """Hooks the steps of every optimizer in this process."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *step_arguments: object) -> None:
    if torch.compiler.is_compiling():
        return
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    known_count, candidates = _untrained.get(optimizer, (0, []))
    if count != known_count:
        candidates = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    elif not candidates:
        return
    note_trained(parameter for parameter in candidates if parameter.requires_grad or parameter.grad is not None)
    _untrained[optimizer] = count, [parameter for parameter in candidates if not was_trained(parameter)]
