"""A scheduler's state goes by the position of each parameter group, whereas an optimizer's is loaded by name."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from .comparing import same

_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")  # in the state of a `LambdaLR`


def fitted_to_groups(scheduler: object, state: Any) -> Any:
    """Returns the state to give `scheduler`, whose optimizer is loaded. It raises if groups would swap their rates."""
    if not isinstance(scheduler, LRScheduler) or not isinstance(state, dict):
        return state
    groups = scheduler.optimizer.param_groups
    for saved in _base_rates(state):
        if len(saved) != len(groups):
            if type(scheduler) is LambdaLR and _treats_groups_alike(state):  # FSDP has Trainer split its groups.
                return state | {key: state[key][:1] * len(groups) for key in _FOR_EACH_GROUP}
            raise ValueError(f"it was saved for {len(saved)} parameter groups, and the optimizer has {len(groups)}")
        rates = [float(group.get("initial_lr", rate)) for group, rate in zip(groups, saved, strict=True)]
        if rates != saved and sorted(rates) == sorted(saved):
            raise ValueError(f"its rates are {saved}, but the groups' are {rates}: put the groups in their saved order")
    return state


def _base_rates(state: dict[str, Any]) -> list[list[float]]:
    """Returns the base rates of the scheduler, and of each one that it chains."""
    found = [[float(rate) for rate in state["base_lrs"]]] if "base_lrs" in state else []
    for value in state.values():
        if isinstance(value, list):
            found += [rates for inner in value if isinstance(inner, dict) for rates in _base_rates(inner)]
    return found


def _treats_groups_alike(state: dict[str, Any]) -> bool:
    return all(same(value, state[key][0]) for key in _FOR_EACH_GROUP for value in state[key])
