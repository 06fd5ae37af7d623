"""FSDP2's private state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from .lookup import private

_FSDP = "torch.distributed.fsdp._fully_shard"  # slow to import, so its names are looked up when it is used


class FsdpUnits:
    """What FSDP2 keeps about the passes through some modules."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules, self._states = modules, [module._get_fsdp_state() for module in modules]
        self._groups = [group for state in self._states for group in _parameter_groups(state)]
        phases = private(f"{_FSDP}._fsdp_common:TrainingState")
        self._phases_in_use = phases.FORWARD, phases.PRE_BACKWARD

    def keep_state(self) -> Callable[[], None]:
        """FSDP knows one pass at a time. The result puts this one's state back, and gathers the units that it is in."""
        phases = [(owner, owner._training_state) for owner in (*self._states, *self._groups)]
        roots = [(state._state_ctx, state._state_ctx.iter_forward_root) for state in self._states if state._is_root]
        pending = [(s._modules_to_run_forward, {*s._modules_to_run_forward}) for s in self._states if s._modules[1:]]
        in_use = [g for g in self._groups if g._training_state in self._phases_in_use and g.is_unsharded]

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

    @contextmanager
    def more_to_come(self, *, reduces: bool) -> Iterator[None]:
        """For backward passes before a step's last. FSDP has setters for these, but no getters to restore them by."""
        flags = [(state._state_ctx, "is_last_backward") for state in self._states if state._is_root]
        for group in () if reduces else self._groups:
            policy = group.mp_policy  # Held in 16 bits, gradients would add up worse than in their shards.
            if policy.param_dtype is None or (policy.reduce_dtype or policy.param_dtype).itemsize > 2:
                flags += [(group, "reduce_grads"), (group, "all_reduce_grads")]
        before = [getattr(*flag) for flag in flags]
        for flag in flags:
            setattr(*flag, False)
        try:
            yield
        finally:
            for flag, value in zip(flags, before, strict=True):
                setattr(*flag, value)

    def loses_split_gradients(self) -> bool:
        """Whether a pipeline stage, known by its settings, has looked for weights that were sharded again."""
        return any(g._reshard_after_forward and not (g.reshard_after_backward or g.reduce_grads) for g in self._groups)

    def manage(self, parameter: Tensor) -> bool:
        own = (own for group in self._groups for own in group.fsdp_params)
        return any(parameter is getattr(each, "_unsharded_param", None) for each in own)

    def mend_empty_shards(self) -> None:
        """FSDP empties the dimension that it cuts a tensor without elements along, and then refuses the result."""
        for own in (own for group in self._groups for own in group.fsdp_params):
            if own.fsdp_placement.dim != 0 and own.sharded_size.numel() == 0:
                local = own.sharded_param._local_tensor = own._sharded_param_data.view(own.padded_sharded_param_size)
                own.sharded_size, own.contiguous_sharded_stride = local.shape, local.stride()

    def forget_step(self) -> None:
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
            if state._is_root:
                drop_unreduced_gradients(module)


def _parameter_groups(state: Any) -> list[Any]:
    """Before torch 2.12, a unit has at most one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def drop_unreduced_gradients(root: Any) -> None:
    """FSDP keeps those of a failed backward pass where `zero_grad` cannot see them, also after `reset_iter_state`."""
    private(f"{_FSDP}._fsdp_param:FSDPParam.unsharded_param")
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for parameter in (parameter for group in _parameter_groups(state) for parameter in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            with suppress(AttributeError):  # It has never been gathered.
                parameter.unsharded_param.grad = None
