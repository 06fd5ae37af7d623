"""An optimizer's state for sharded experts: whole in its state dict, as the model's weights are."""

import traceback
import warnings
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
    _refuse_broadcasts(optimizer)
    if sharded := list(_sharded(optimizer)):
        for _, parameter, shards in sharded:
            if parameter in optimizer.state:  # It was loaded before the hook below was there.
                optimizer.state[parameter] = _own_part(optimizer.state[parameter], parameter, shards)
        optimizer.register_state_dict_post_hook(_show_whole)
        optimizer.register_load_state_dict_pre_hook(_take_own_part)
    _seen.add(optimizer)


def _refuse_broadcasts(optimizer: Optimizer) -> None:
    experts = {p for layer in spread_layers() for p in layer.experts.parameters() if not isinstance(p, DTensor)}
    if not experts:
        return
    # One that wraps another may run no hooks of its own, and shows only as the caller.
    for own in (optimizer, *(frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))):
        kind = next((kind.__name__ for kind in type(own).__mro__ if kind.__name__ in _ASSUME_REPLICAS), None)
        if own is not None and kind and any(p in experts for group in own.param_groups for p in group["params"]):
            raise RuntimeError(
                f"{kind} would copy one rank's experts over another's: give moe_comm.expert_parameters(model) an "
                "ordinary optimizer of their own, or use data_parallel='fsdp'"
            )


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
            try:
                shards.check_state(optimizer, parameter)
            except ValueError as problem:  # A file for each rank still keeps it.
                warnings.warn(f"a distributed checkpoint would keep one rank's state only. {problem}", stacklevel=2)
            whole = {key: shards.whole(state[key]) for key in sorted(state) if shards.covers(state[key], parameter)}
            saved["state"][number] = state | whole


def _take_own_part(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state, numbers = dict(saved["state"]), [number for group in saved["param_groups"] for number in group["params"]]
    for place, parameter, shards in _sharded(optimizer):
        if place < len(numbers) and numbers[place] in state:
            state[numbers[place]] = _own_part(state[numbers[place]], parameter, shards)
    return {**saved, "state": state}


def _own_part(state: dict[str, Any], parameter: Tensor, shards: ExpertShards) -> dict[str, Any]:
    def is_whole(value: Any) -> bool:
        if isinstance(value, DTensor):
            return True
        return isinstance(value, Tensor) and value.numel() != parameter.numel() and shards.is_whole(value, parameter)

    return state | {key: shards.local(state[key]) for key in sorted(state) if is_whole(state[key])}


register_optimizer_step_pre_hook(watch_optimizer)
