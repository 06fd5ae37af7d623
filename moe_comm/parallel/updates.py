"""Refusing an optimizer whose update of one expert depends on other experts, of which each rank sees different ones.

No list of optimizers could be complete. So before its first step, a copy of the optimizer takes a few steps on small
stand-ins for the parameters, and then again with other values for all experts but one. That one must end up the same.
"""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat.modes import TorchDispatchMode, written_arguments
from .._compat.pytree import tree_leaves
from .._util.random_draws import own_random_state
from ..layer.base import spread_layers
from .optimizers import parameters_of

#: The usual optimizers treat each value on its own, and need no trial.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_SIDE = 16  # of a stand-in, in each dimension
_STEPS = 4
_LEAST_RATE = 0.01  # A warm-up may begin with a rate at which nothing moves.
_MOST_COPIED_VALUES = 2**16
#: For each optimizer that has passed, this has the number of parameters that it trained then.
_passed: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


class _Case(NamedTuple):
    """A kind of expert parameter in one of an optimizer's groups."""

    layer_name: str
    group: dict[str, Any]
    parameter: Tensor
    expert_dimension: int | None  # This is None if the parameter belongs to one expert.


@functools.cache
def watch_updates() -> None:
    """Hooks the steps of every optimizer in this process, since torch tells a model nothing of its optimizers."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
    if type(optimizer) not in _ELEMENTWISE:
        _check(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))


@torch.compiler.disable
def _check(optimizer: Optimizer, has_closure: bool) -> None:
    trained = sum(parameter.requires_grad for parameter in parameters_of(optimizer))
    if _passed.get(optimizer) == trained:
        return
    for case in _cases(optimizer):
        if _mixes_experts(optimizer, case, has_closure):
            raise ValueError(
                f"{case.layer_name}: {type(optimizer).__name__}'s update of one expert depends on other experts, so "
                "the result would depend on which rank holds which. Give moe_comm.expert_parameters(model) to an "
                "optimizer that treats each expert on its own, such as AdamW or moe_comm.Muon, or use expert_parallel=1"
            )
    _passed[optimizer] = trained


def _cases(optimizer: Optimizer) -> Iterator[_Case]:
    """Yields each kind once. A DTensor is left out, since it shows an optimizer all experts."""
    places = {}
    for layer in spread_layers():
        store = layer.store
        plain, over_experts = set(store.plain_tensors()), set(store.parameters_over_experts())
        for parameter, owner in store.by_parameter().items():
            if parameter in plain and parameter.requires_grad:
                places[parameter] = layer.layout.name, owner.expert_dimension if parameter in over_experts else None
    for group in optimizer.param_groups:
        kinds: dict[tuple[int, int | None], _Case] = {}
        for parameter in group["params"]:
            if parameter in places:
                name, dimension = places[parameter]
                kinds.setdefault((parameter.dim(), dimension), _Case(name, group, parameter, dimension))
        yield from kinds.values()


def _mixes_experts(optimizer: Optimizer, case: _Case, has_closure: bool) -> bool:
    """Returns whether a trial shows that. It shows nothing of an optimizer that fails on the stand-ins."""
    for keeps_state in (
        False,
        True,
    ):  # Some optimizers make their state at the first step, and some when they are built.
        try:
            with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"), _Confined():
                first, again, changed = [
                    _trial(optimizer, case, others, has_closure=has_closure, keeps_state=keeps_state)
                    for others in (1, 1, 30)
                ]
        except Exception:
            continue
        return torch.equal(first, again) and not torch.equal(first, changed) and bool(changed.isfinite().all())
    return False


@torch.no_grad()
def _trial(optimizer: Optimizer, case: _Case, others: float, *, has_closure: bool, keeps_state: bool) -> Tensor:
    """Returns one expert's values after a few steps, in which the other experts' values are scaled by `others`."""
    device, shape = case.parameter.device, [_SIDE] * case.parameter.dim()

    def watched_part(pair: Tensor) -> Tensor:
        return pair[0] if case.expert_dimension is None else pair[0].narrow(case.expert_dimension, 0, _SIDE // 2)

    def draw(scale_of_others: float) -> Tensor:
        pair = torch.randn(2, *shape, dtype=torch.float32, device=device)
        scaled = pair * scale_of_others
        watched_part(scaled).copy_(watched_part(pair))
        return scaled

    with own_random_state(device) as reseed:
        reseed(0)
        stand_ins = [nn.Parameter(values.clone()) for values in 0.02 * draw(others)]
        twin = _twin(optimizer, case, stand_ins, keeps_state)
        step = inspect.unwrap(type(optimizer).step)  # The hooks must not take this for a step of the job.
        for number in range(_STEPS):
            # Gradients that grow make any clipping of the update take effect.
            closure = functools.partial(_set_gradients, stand_ins, draw(others ** (number + 1)))
            closure()
            step(twin, *([closure] if has_closure else []))
    return watched_part(torch.stack([*stand_ins]))


@torch.no_grad()
def _set_gradients(stand_ins: list[nn.Parameter], targets: Tensor) -> Tensor:
    """Returns a loss, which is half the squared distance from `targets`, and gives `stand_ins` its gradients."""
    errors = torch.stack([*stand_ins]) - targets
    for stand_in, error in zip(stand_ins, errors, strict=True):
        stand_in.grad = error.clone()
    return errors.square().sum() / 2


def _twin(optimizer: Optimizer, case: _Case, stand_ins: list[nn.Parameter], keeps_state: bool) -> Optimizer:
    """Returns an optimizer like `optimizer` that trains only `stand_ins`, and shares nothing with it."""
    twin = object.__new__(type(optimizer))
    of_every_optimizer = {*vars(Optimizer([torch.empty(0)], {})), "step"}  # A scheduler wraps the instance's `step`.
    attributes = {name: value for name, value in vars(optimizer).items() if name not in of_every_optimizer}
    group = {name: value for name, value in case.group.items() if name not in ("params", "param_names")}
    state = optimizer.state.get(case.parameter, {}) if keeps_state else {}

    copies: dict[int, Any] = {id(parameter): stand_ins[0] for parameter in parameters_of(optimizer)}
    copies[id(optimizer)] = twin
    for value in tree_leaves([attributes, group, state]):
        if id(value) in copies:
            continue
        if isinstance(value, Tensor) and value.shape == case.parameter.shape:
            copies[id(value)] = torch.zeros_like(stand_ins[0])
        elif isinstance(value, Optimizer | nn.Module):  # An optimizer inside this one gets a trial of its own.
            raise TypeError("the optimizer holds a module or another optimizer")
        elif isinstance(value, Tensor) and value.numel() > _MOST_COPIED_VALUES:
            raise TypeError("the optimizer holds a tensor that is too large to copy")
    attributes, group, state, defaults = copy.deepcopy((attributes, group, state, optimizer.defaults), copies)

    if isinstance(rate := group.get("lr"), Tensor):
        rate.clamp_(min=_LEAST_RATE)
    elif rate is not None:
        group["lr"] = max(rate, _LEAST_RATE)
    vars(twin).update(attributes)
    Optimizer.__init__(twin, [group | {"params": stand_ins}], defaults)
    if state:
        twin.state.update({stand_in: copy.deepcopy(state) for stand_in in stand_ins})
    return twin


class _Confined(TorchDispatchMode):
    """Ends a trial before it changes a tensor of the job's, and before any collective.

    An optimizer that talks to other ranks is trusted to know of the experts.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()  # the addresses of the memory that the trial has allocated

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in function.namespace or not _addresses(written_arguments(function, args, kwargs)) <= self._made:
            raise RuntimeError("the optimizer reaches outside the trial")
        # `torch.tensor` and `deepcopy` allocate their memory first, and then pass it to these operations.
        adopts = function.overloadpacket in (torch.ops.aten.lift_fresh, torch.ops.aten.set_)
        given = set() if adopts else _addresses([args, kwargs])
        result = function(*args, **kwargs)
        self._made |= _addresses(result) - given
        return result


def _addresses(values: object) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
