"""Showing an optimizer's state for sharded experts whole in its state dict, as the model's weights are."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._util.dtensors import split_by_sharding
from ..experts.stores.base import ExpertStore
from ..layer.base import spread_layers
from .guards import guarded, require_all_for_state_dict
from .state_dicts import stores_by_shard

#: Each optimizer's number of groups when it was last checked.
_watched: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_mixed: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def as_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def known_optimizers() -> list[Optimizer]:
    """Returns the optimizers in this process that have stepped, or that this package has been given."""
    return list(_watched)


@functools.cache
def watch_all_optimizers() -> None:
    """Hooks the steps of every optimizer in this process, since torch tells a model nothing of its optimizers."""
    register_optimizer_step_pre_hook(watch_optimizer)
    register_optimizer_step_pre_hook(_part_mixed_groups)


@functools.cache
def watch_optimizer_loads() -> None:
    """Has an optimizer of spread experts under FSDP hooked before it loads a state dict, even if it has never stepped.

    By its first step, nothing would show in which order the state has the experts, if torch has cast or moved it.
    And `move_experts` would take its model for an untrained copy, and move the experts without their state.
    """
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def watched(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        under_fsdp = stores_by_shard(layer for layer in spread_layers() if layer.order.fsdp is not None)
        if not under_fsdp.keys().isdisjoint(parameters_of(optimizer)):
            watch_optimizer(optimizer)
        load(optimizer, state_dict)

    Optimizer.load_state_dict = watched  # type: ignore[method-assign, assignment]


def _part_mixed_groups(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    """Has the step run on a twin of `optimizer`, in which no group has both DTensors and plain tensors.

    The fused and foreach kernels refuse such a mix, which LoRA on the experts makes under FSDP. The twin shares the
    optimizer's state. The optimizer itself keeps its groups, for its scheduler and its state dict.
    """
    if torch.compiler.is_compiling() or optimizer not in _mixed:
        return None
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[])
    for group in optimizer.param_groups:
        sharded, plain = split_by_sharding(group["params"])
        twin.param_groups += [group | {"params": part} for part in (sharded, plain) if part]
    return (twin, *args[1:]), kwargs


def _needs_parting(optimizer: Optimizer) -> bool:
    """Only torch's own steps qualify, since another might keep something in its groups, which the twin would lose."""
    is_of_torch = type(optimizer).step.__module__.startswith("torch.optim.") and "foreach" in optimizer.defaults
    return is_of_torch and any(all(split_by_sharding(group["params"])) for group in optimizer.param_groups)


def watch_optimizer(optimizer: Optimizer, *step_arguments: object) -> None:
    """Checks `optimizer` and hooks its state dicts, the first time that it is called with it, and after a new group."""
    if torch.compiler.is_compiling() or _watched.get(optimizer) == len(optimizer.param_groups):
        return
    _refuse_broadcasts(optimizer)
    if _needs_parting(optimizer):
        _mixed.add(optimizer)
    converted = list(_converted(optimizer))
    if converted and optimizer not in _hooked:
        _hooked.add(optimizer)
        for _, parameter, store in converted:
            if parameter in optimizer.state:  # This state was loaded before the hook below was there.
                optimizer.state[parameter] = store.local_state(optimizer.state[parameter], parameter)
        optimizer.register_state_dict_post_hook(_show_whole)
        optimizer.register_load_state_dict_pre_hook(_take_local)
    if converted:
        optimizer.register_state_dict_pre_hook(functools.partial(_keep, {store.layer for _, _, store in converted}))
    _watched[optimizer] = len(optimizer.param_groups)


def _keep(layers: object, optimizer: Optimizer) -> None:
    """Keeps `layers` alive as long as the optimizer. Without them, its state for their experts would pass for whole."""


def is_zero(optimizer: Optimizer) -> bool:
    """Returns whether `optimizer` is a `ZeroRedundancyOptimizer`. That goes by name, since it is slow to import."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def _refuse_broadcasts(optimizer: Optimizer) -> None:
    """The audit would come too late for this optimizer, whose broadcast hangs if ranks hold different shapes."""
    if not is_zero(optimizer):
        return
    experts = {tensor for layer in spread_layers() for tensor in layer.store.plain_tensors()}
    if not experts.isdisjoint(parameters_of(optimizer)):
        raise RuntimeError(
            "ZeroRedundancyOptimizer would copy one rank's experts over another's: give "
            "moe_comm.expert_parameters(model) an ordinary optimizer of their own, or use data_parallel='fsdp'"
        )


def _converted(optimizer: Optimizer) -> Iterator[tuple[int, Tensor, ExpertStore]]:
    """Yields the position, the parameter and the store for each parameter whose state needs converting."""
    stores = stores_by_shard(spread_layers())
    for position, parameter in enumerate(parameters_of(optimizer)):
        if parameter in stores and stores[parameter].converts():
            yield position, parameter, stores[parameter]


def _show_whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for position, parameter, store in _converted(optimizer):
        state, group = saved["state"].get(position), store.layout.hierarchy.flat
        if not state:
            continue
        if store.whole_is_collective(parameter):
            require_all_for_state_dict(store.converting_group)
        store.check_state(optimizer, parameter)  # A distributed checkpoint would keep only one rank's of such state.
        whole = store.whole_state(state, parameter)
        saved["state"][position] = state | {key: guarded(value, group) for key, value in whole.items()}


def _take_local(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    states = dict(saved["state"])
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for position, parameter, store in _converted(optimizer):
        if position < len(keys) and keys[position] in states:
            for key, value in states[keys[position]].items():
                store.check_order(f"{type(optimizer).__name__}'s {key}", value, parameter)
            states[keys[position]] = store.local_state(states[keys[position]], parameter)
    return {**saved, "state": states}
