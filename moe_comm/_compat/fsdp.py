"""FSDP2's private state."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .lookup import private, require

_FSDP = "torch.distributed.fsdp._fully_shard"  # It is slow to import, so its names are looked up inside functions.


class FsdpUnits:
    """What FSDP2 keeps about the passes through some modules. Each method checks the names that it alone needs."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._states = [_state_of(module) for module in modules]
        self._groups = [group for state in self._states for group in _parameter_groups(state)]

    def keep_state(self) -> Callable[[], None]:
        """Notes the state of the pass under way, since FSDP knows of only one pass at a time.

        The returned function puts that state back, and gathers the units that the pass is in the middle of.
        """
        phases_in_use = self._phases_in_use
        phases = [(owner, owner._training_state) for owner in (*self._states, *self._groups)]
        roots = [(state._state_ctx, state._state_ctx.iter_forward_root) for state in self._states if state._is_root]
        pending = [
            (state._modules_to_run_forward, set(state._modules_to_run_forward))
            for state in self._states
            if len(state._modules) > 1
        ]
        in_use = [group for group in self._groups if group._training_state in phases_in_use and group.is_unsharded]

        def put_back() -> None:
            for owner, phase in phases:
                owner._training_state = phase
            for context, root in roots:
                context.iter_forward_root = root
            for modules, members in pending:
                modules.clear()
                modules.update(members)
            for group in in_use:
                group.unshard()
                group.wait_for_unshard()

        return put_back

    @functools.cached_property
    def _phases_in_use(self) -> tuple[object, ...]:
        """The phases in which a unit's weights must be whole. The first read checks all that `keep_state` needs."""
        if not self._states:
            return ()
        for state in self._states:
            require("torch", state, "_training_state", "_is_root", "_state_ctx", "_modules", "_modules_to_run_forward")
            require("torch", state._state_ctx, "iter_forward_root")
        for group in self._groups:
            require("torch", group, "_training_state", "is_unsharded", "unshard", "wait_for_unshard")
        phases = f"{_FSDP}._fsdp_common:TrainingState"
        require("torch", private(phases), "FORWARD", "PRE_BACKWARD")
        return private(phases).FORWARD, private(phases).PRE_BACKWARD

    @contextmanager
    def more_to_come(self, *, reduces: bool) -> Iterator[None]:
        """Tells FSDP that the backward passes in this context are not the step's last.

        FSDP has public setters for these flags, but no getters by which to restore them.
        """
        flags = [(state._state_ctx, "is_last_backward") for _, state in self._roots()]
        if not reduces:
            for group in filter(_accumulates_in_full_precision, self._groups):
                flags += [(group, "reduce_grads"), (group, "all_reduce_grads")]
        for owner, name in flags:
            require("torch", owner, name)
        before = [getattr(owner, name) for owner, name in flags]
        for owner, name in flags:
            setattr(owner, name, False)
        try:
            yield
        finally:
            for (owner, name), value in zip(flags, before, strict=True):
                setattr(owner, name, value)

    def reopen_backward(self) -> None:
        """Gathers the units that are recomputed after their gradients were reduced, and has FSDP reduce them again.

        Reentrant checkpointing does that to a unit that ran twice. FSDP sets no hooks in the second recomputation, and
        skips the unit at the end of the pass, so it would lose those gradients.
        """
        phases = private(f"{_FSDP}._fsdp_common:TrainingState")
        require("torch", phases, "PRE_BACKWARD", "POST_BACKWARD")
        for state in self._states:
            require("torch", state, "_training_state")
            if state._training_state is not phases.PRE_BACKWARD:
                continue
            for group in _parameter_groups(state):
                require("torch", group, "_training_state", "unshard", "wait_for_unshard")
                if group._training_state is phases.POST_BACKWARD:
                    group._training_state = phases.PRE_BACKWARD
                    group.unshard()
                    group.wait_for_unshard()

    def loses_split_gradients(self) -> bool:
        """Whether a pipeline stage, known by its settings, has looked for weights that were sharded again."""
        for group in self._groups:
            require("torch", group, "_reshard_after_forward", "reshard_after_backward", "reduce_grads")
            if group._reshard_after_forward and not group.reshard_after_backward and not group.reduce_grads:
                return True
        return False

    def mend_empty_shards(self) -> None:
        """Restores the shape of each shard without elements. FSDP empties the cut dimension, and then refuses that."""
        for group in self._groups:
            for sharded in _parameters(group):
                require("torch", sharded, "fsdp_placement", "sharded_size")
                if sharded.fsdp_placement.dim != 0 and sharded.sharded_size.numel() == 0:
                    _restore_shape(sharded)

    def policies(self) -> dict[str, Any]:
        """Returns the first unit's options for `fully_shard` that say how its parameters are kept and cast."""
        group = self._groups[0]
        first = _parameters(group)[0]  # Since torch 2.16, only the parameters know their precision.
        require("torch", group, "offload_policy")
        require("torch", first, "mp_policy")
        return {"mp_policy": first.mp_policy, "offload_policy": group.offload_policy}

    def take_over(self, donor: nn.Module) -> None:
        """Replaces parameters with those of the same names in `donor`, a unit with the same mesh and `policies`."""
        given = {_name_of(new): new for group in _parameter_groups(_state_of(donor)) for new in _parameters(group)}
        for group in self._groups:
            for sharded in _parameters(group):
                if (new := given.get(_name_of(sharded))) is None:
                    continue
                require("torch", sharded, "_param_fqn", "_setattr_on_modules", "init_dtype_attrs")
                # The object itself stays, since the hooks of its module refer to it.
                place = {"_module_info": sharded._module_info, "_param_fqn": sharded._param_fqn}
                sharded.__dict__ = vars(new) | place
                sharded._setattr_on_modules(sharded.sharded_param)
                sharded.init_dtype_attrs(sharded.mp_policy)

    @contextmanager
    def showing_shards(self) -> Iterator[None]:
        """Has the modules show their sharded parameters, where a pass has left gathered copies, perhaps in 16 bits.

        FSDP's state stays as it is. After `reshard` on one rank alone, only that rank would gather in the next pass.
        """
        shown = []
        for group in self._groups:
            require("torch", group, "is_sharded")
            if group.is_sharded:
                continue
            for sharded in _parameters(group):
                require("torch", sharded, "_module_info", "_setattr_on_modules", "sharded_param")
                shown.append((sharded, getattr(sharded._module_info.module, sharded._module_info.param_name)))
        for sharded, _ in shown:
            sharded._setattr_on_modules(sharded.sharded_param)
        try:
            yield
        finally:
            for sharded, parameter in shown:
                sharded._setattr_on_modules(parameter)

    def holds_unreduced_gradients(self) -> bool:
        """Whether a backward pass has left whole gradients behind, to be reduced with those of a later one."""
        for group in self._groups:
            for sharded in _parameters(group):
                require("torch", sharded, "unsharded_accumulated_grad")
                gathered = _gathered(sharded)
                if sharded.unsharded_accumulated_grad is not None or getattr(gathered, "grad", None) is not None:
                    return True
        return False

    def follow_new_shards(self) -> None:
        """Has FSDP gather from the tensors that `replace_shard` has put into its parameters."""
        for group in self._groups:
            for sharded in _parameters(group):
                require("torch", sharded, "reset_sharded_param")
                sharded.reset_sharded_param()

    def forget_step(self) -> None:
        """Drops what FSDP holds of a step that will not be finished."""
        for module, _ in self._roots():
            if hasattr(module, "reset_iter_state"):  # Older releases of torch lack it.
                module.reset_iter_state()
            drop_unreduced_gradients(module)

    def _roots(self) -> list[tuple[Any, Any]]:
        """Returns each outermost module with its state."""
        for state in self._states:
            require("torch", state, "_is_root", "_state_ctx")
        return [(module, state) for module, state in zip(self._modules, self._states, strict=True) if state._is_root]


def replace_shard(parameter: Any, shard: Tensor) -> None:
    """Gives a DTensor another shard of the same shape. Its unit must then be told, by `follow_new_shards`."""
    require("torch", parameter, "_local_tensor")
    parameter._local_tensor = shard


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP has been applied to `module` or to a module around it, and was not told to ignore all of it."""
    return vars(module).get("_is_fsdp_managed_module", False)


@contextmanager
def taking_integers(module: nn.Module) -> Iterator[None]:
    """Lets `fully_shard(module)` in this context take frozen integer parameters, as it does from torch 2.12 on.

    Before that release, it makes each new parameter trainable for a moment, and mixed precision casts integers too.
    """
    if torch.__version__ >= "2.12" or all(parameter.is_floating_point() for parameter in module.parameters()):
        yield
        return
    with _IntegersStayFrozen():
        yield
    for group in _parameter_groups(_state_of(module)):
        for sharded in _parameters(group):
            require("torch", sharded, "sharded_param", "init_dtype_attrs")
            if not sharded.sharded_param.is_floating_point():
                sharded.init_dtype_attrs = functools.partial(_without_cast, sharded.init_dtype_attrs)


class _IntegersStayFrozen(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


def _without_cast(init_dtype_attrs: Callable[[Any], None], policy: Any) -> None:
    init_dtype_attrs(dataclasses.replace(policy, param_dtype=None))


def drop_unreduced_gradients(root: Any) -> None:
    """Drops the whole gradients of a failed backward pass, which FSDP keeps where `zero_grad` cannot see them."""
    root_state = _state_of(root)
    require("torch", root_state, "_state_ctx")
    require("torch", root_state._state_ctx, "all_states")
    for state in root_state._state_ctx.all_states:
        for group in _parameter_groups(state):
            for sharded in _parameters(group):
                if (gathered := _gathered(sharded)) is not None:
                    gathered.grad = None
                # In torch 2.16 this only shows the gradient above. In 2.13 it is a second one, in the reduced dtype.
                require("torch", sharded, "unsharded_accumulated_grad")
                if sharded.unsharded_accumulated_grad is not None:
                    sharded.unsharded_accumulated_grad = None


def _state_of(module: Any) -> Any:
    require("torch", module, "_get_fsdp_state")
    return module._get_fsdp_state()


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return [group for group in state._fsdp_param_groups if group is not None]
    require("torch", state, "_fsdp_param_group")  # Before torch 2.12, a unit has at most one group.
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _parameters(group: Any) -> list[Any]:
    require("torch", group, "fsdp_params")
    return group.fsdp_params


def _name_of(sharded: Any) -> str:
    require("torch", sharded, "_module_info")
    return sharded._module_info.param_name


def _gathered(sharded: Any) -> Tensor | None:
    """Returns the whole parameter, or None if FSDP has never gathered it."""
    require("torch", type(sharded), "unsharded_param")
    return getattr(sharded, "unsharded_param", None)


def _accumulates_in_full_precision(group: Any) -> bool:
    """Whether unreduced gradients are held in over 16 bits. Otherwise they would add up worse than in their shards."""
    for sharded in _parameters(group):
        require("torch", sharded, "mp_policy")
        policy = sharded.mp_policy
        if policy.param_dtype is not None and (policy.reduce_dtype or policy.param_dtype).itemsize <= 2:
            return False
    return True


def _restore_shape(sharded: Any) -> None:
    require("torch", sharded, "_sharded_param_data", "padded_sharded_param_size", "contiguous_sharded_stride")
    require("torch", sharded.sharded_param, "_local_tensor")
    local = sharded._sharded_param_data.view(sharded.padded_sharded_param_size)
    sharded.sharded_param._local_tensor = local
    sharded.sharded_size = local.shape
    sharded.contiguous_sharded_stride = local.stride()
