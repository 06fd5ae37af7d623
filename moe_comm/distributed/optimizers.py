"""An optimizer's state for sharded experts: whole in its state dict, as the model's weights are."""

import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..layer.base import spread_layers
from .guards import require_all_ranks
from .shards import ExpertShards, shards_of

#: They broadcast or average parameters over all ranks. Their package is slow to import, so they go by name.
_ASSUME_REPLICAS = ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer")
_seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch_optimizer(optimizer: Optimizer, *step_arguments: object) -> None:
    """Runs before every optimizer's steps, since torch tells of no optimizer earlier, and acts at its first."""
    if torch.compiler.is_compiling() or optimizer in _seen:
        return
    if sharded := list(_sharded(optimizer)):
        # One that wraps another may run no hooks of its own, and shows only as the caller.
        callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
        kinds = (kind.__name__ for own in (optimizer, *callers) for kind in type(own).__mro__)
        if kind := next((kind for kind in kinds if kind in _ASSUME_REPLICAS), None):
            raise RuntimeError(
                f"{kind} would copy one rank's experts over another's: give moe_comm.expert_parameters(model) an "
                "ordinary optimizer of their own, or use data_parallel='fsdp'"
            )
        for _, parameter, shards in sharded:
            if parameter in optimizer.state:  # It was loaded before the hook below was there.
                optimizer.state[parameter] = _own_part(optimizer.state[parameter], shards)
        optimizer.register_state_dict_post_hook(_show_whole)
        optimizer.register_load_state_dict_pre_hook(_take_own_part)
    _seen.add(optimizer)


def _sharded(optimizer: Optimizer) -> Iterator[tuple[int, Tensor, ExpertShards]]:
    """Each with its number in a state dict."""
    shards = {parameter: own for layer in spread_layers() for parameter, own in shards_of(layer).items()}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return (
        (number, parameter, shards[parameter]) for number, parameter in enumerate(parameters) if parameter in shards
    )


def _show_whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number, parameter, shards in _sharded(optimizer):
        if state := saved["state"].get(number):
            if shards.layout.expert_map is not None:  # The experts are about to travel.
                require_all_ranks(shards.layout.hierarchy.flat)
            whole = {key: shards.whole(state[key]) for key in sorted(state) if shards.covers(state[key], parameter)}
            saved["state"][number] = state | whole


def _take_own_part(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state, numbers = dict(saved["state"]), [number for group in saved["param_groups"] for number in group["params"]]
    for place, _, shards in _sharded(optimizer):
        if place < len(numbers) and numbers[place] in state:
            state[numbers[place]] = _own_part(state[numbers[place]], shards)
    return {**saved, "state": state}


def _own_part(state: dict[str, Any], shards: ExpertShards) -> dict[str, Any]:
    return state | {key: shards.local(state[key]) for key in sorted(state) if isinstance(state[key], DTensor)}


register_optimizer_step_pre_hook(watch_optimizer)
