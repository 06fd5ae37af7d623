"""Every use of a private name of torch, each behind a public one of ours.

The names are looked up on import. If a release of torch has dropped one, that fails with a clear error, where an
override that is no longer called, or an attribute that is no longer read, would give wrong results in silence.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"moe_comm needs {name.replace(':', '.')}, which torch {torch.__version__} does not have: "
            "upgrade moe_comm, or install torch 2.13"
        ) from error


# Tensors and operations

assert_async = _private("torch:_assert_async")
foreach_norm = _private("torch:_foreach_norm")
foreach_mul_ = _private("torch:_foreach_mul_")
muon_step = _private("torch.optim._muon:muon")
stall_gpu = _private("torch.cuda:_sleep")
is_profiling = _private("torch.autograd:_profiler_enabled")
register_pytree_node = _private("torch.utils._pytree:register_pytree_node")
tree_flatten = _private("torch.utils._pytree:tree_flatten")
tree_unflatten = _private("torch.utils._pytree:tree_unflatten")
tree_flatten_with_path = _private("torch.utils._pytree:tree_flatten_with_path")
tree_map_with_path = _private("torch.utils._pytree:tree_map_with_path")
keystr = _private("torch.utils._pytree:keystr")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_map_only = _private("torch.utils._pytree:tree_map_only")
FakeTensor = _private("torch._subclasses:FakeTensor")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _private("torch.utils._python_dispatch:TorchDispatchMode")

_dispatch_mode_stack = _private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_disable_modes = _private("torch.utils._python_dispatch:_disable_current_modes")
_push_mode, _pop_mode = (_private(f"torch.utils._python_dispatch:_{verb}_mode") for verb in ("push", "pop"))
_version_of = _private("torch:Tensor._version").__get__


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place, except for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else _version_of(tensor)


def dispatch_modes() -> AbstractContextManager:
    """A context that puts another thread under this one's modes, such as a counter of FLOPs."""
    modes = _dispatch_mode_stack()

    @contextmanager
    def under_them() -> Iterator[None]:
        for mode in modes:
            _push_mode(mode)
        try:
            yield
        finally:
            for mode in reversed(modes):
                _pop_mode(getattr(mode, "_mode_key", None))

    return under_them()


def unseen_by_modes() -> AbstractContextManager:
    """For operations that are no part of the model.

    Selective checkpointing matches saved results to a recomputation's operations by counting them. One that ran in only
    one of the two passes would shift the count, and give wrong gradients.
    """
    return _disable_modes() if _dispatch_mode_stack() else nullcontext()


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an ATen operation changes in place."""
    formal = operation._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False), **kwargs)
    return [given.get(argument.name) for argument in formal if argument.is_write]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a GEMM with `x` would run in."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


_get_sm_carveout = _private("torch._C:_get_sm_carveout_experimental")
_set_sm_carveout = _private("torch._C:_set_sm_carveout_experimental")


@contextmanager
def sm_carveout(count: int) -> Iterator[None]:
    """Has `grouped_mm` leave `count` SMs free, unless the user has asked for a number."""
    before = _get_sm_carveout()
    _set_sm_carveout(count if before is None else before)
    try:
        yield
    finally:
        _set_sm_carveout(before)


_tracing_context = _private("torch._guards:TracingContext.try_get")


def is_being_traced() -> bool:
    """Whether the compiler is calling this code to build a graph, as it does with a checkpoint's `context_fn`."""
    return _tracing_context() is not None


def uses_cuda_graph_trees(device: torch.device) -> bool:
    """Whether `torch.compile` has begun to record CUDA graphs on `device`, as `mode="reduce-overhead"` does."""
    if device.type != "cuda":
        return False
    with suppress(AssertionError):  # Before torch 2.13, it refuses a thread that has recorded none.
        return _private("torch._inductor.cudagraph_trees:get_manager")(device.index, False) is not None
    return False


# Autograd

_graph_task_id = _private("torch._C:_current_graph_task_id")
_is_forward_ad_enabled = _private("torch._C:_is_fwd_grad_enabled")
_engine = _private("torch.autograd:Variable._execution_engine")
_forward_ad = _private("torch.autograd.forward_ad")
_private("torch.autograd.forward_ad:_current_level")
_top_saved_tensors_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks")

backward_retains_graph = _private("torch._C:_autograd._get_current_graph_task_keep_graph")
backward_will_run = _private("torch._C:_will_engine_execute_node")
is_under_func_transform = _private("torch._C:_are_functorch_transforms_active")
is_batched_gradient = _private("torch._C:_functorch.is_legacy_batchedtensor")


def backward_wants(node: Any) -> bool:
    """Whether the backward pass under way asks for the gradient that goes to `node`."""
    try:
        return backward_will_run(node)
    except RuntimeError:  # It refuses to answer for a leaf that is among the inputs of `autograd.grad`.
        return True


def is_in_backward() -> bool:
    return _graph_task_id() != -1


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
    """The hook that a tensor would go to if autograd saved it now. Each checkpointed region has its own."""
    hooks = _top_saved_tensors_hooks(True)
    return hooks and hooks[0]


def after_backward(finished: Callable[[], None] | None = None, failed: Callable[[], None] | None = None) -> None:
    """Calls `finished` when the backward pass under way ends, or `failed` if an exception ends it."""

    _engine.queue_callback(_Callback(finished, failed))


class _Callback:
    """Autograd has no hook for a failure, but it lets go of the callbacks that it will never call."""

    def __init__(self, finished: Callable[[], None] | None, failed: Callable[[], None] | None) -> None:
        self._finished, self._failed = finished, failed

    def __call__(self) -> None:
        if self._finished is not None:
            self._finished()
        self._failed = None

    def __del__(self) -> None:
        if self._failed is not None:
            self._failed()


# Modules

_CHECKPOINT_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_MODULE_CALL = _private("torch.nn:Module._call_impl").__code__
_private("torch.nn:Module._apply")

#: What `torch.compile` and `checkpoint_wrapper` add to the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", _private(f"{_CHECKPOINT_WRAPPER}:_CHECKPOINT_WRAPPED_MODULE"))


def uncompiled(module: nn.Module) -> nn.Module:
    # Looked up here, since importing the compiler takes seconds that `moe-comm plan` has no use for.
    return module._orig_mod if isinstance(module, torch._dynamo.eval_frame.OptimizedModule) else module


def unwrapped(module: nn.Module) -> Any:
    """Out of its compiled and checkpoint wrappers."""
    inner = next((child for name, child in module.named_children() if name in WRAPPER_NAMES), None)
    return module if inner is None else unwrapped(inner)


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    """`nn.MultiheadAttention` and `nn.Transformer` keep theirs under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def running_module_calls() -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each module whose call is under way, from the inside out, with a dict that lasts as long as that call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == "forward":  # Some callers skip `__call__`.
            variables = frame.f_locals
            if isinstance(module := variables.get("self"), nn.Module):
                yield module, variables
        frame = frame.f_back


class ConvertibleModule(nn.Module):
    """A module that is told when `to`, `bfloat16`, `to_empty` and the like replace its tensors."""

    def while_converting(self) -> AbstractContextManager:
        return nullcontext()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self.while_converting():
            return super()._apply(*args, **kwargs)


_private("torch.amp:GradScaler._unscale_grads_")


class OverflowAwareScaler(torch.amp.GradScaler):
    """A loss scaler whose subclass decides which gradients are looked at, and what counts as an overflow."""

    def gradients_to_unscale(self, optimizer: torch.optim.Optimizer) -> Any:
        raise NotImplementedError

    def agree_on_overflow(self, found: Tensor) -> Tensor:
        raise NotImplementedError

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        by_device = super()._unscale_grads_(self.gradients_to_unscale(optimizer), inv_scale, found_inf, allow_fp16)
        found = sum((flag.to(found_inf.device) for flag in by_device.values()), found_inf).clamp(max=1)
        return {found.device: self.agree_on_overflow(found)}


# torch.distributed

_ignore_in_ddp = _private("torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model")
active_ddp = _private("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")
flatten_mesh = _private("torch.distributed.device_mesh:DeviceMesh._flatten")
_FSDP = "torch.distributed.fsdp._fully_shard"  # slow to import, so its names are looked up when it is used
_reset_reducer = _private("torch.distributed:Reducer._reset_state")


def join_fake_job(rank: int, world_size: int) -> None:
    """Starts a default group whose other ranks do not exist, and whose collectives do nothing."""
    store = _private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=store)


def ignored_in_ddp(model: nn.Module) -> Collection[str]:
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())


def ignore_in_ddp(model: nn.Module, names: Collection[str]) -> None:
    """Adds to the parameters and buffers that a DDP wrapper of `model`, compiled or not, will leave alone."""
    names = {*ignored_in_ddp(model), *names}
    _ignore_in_ddp(model, sorted({*names, *(f"_orig_mod.{name}" for name in names)}))


def parameters_in_ddp(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return ddp._module_parameters


def forget_backward(ddp: DistributedDataParallel) -> None:
    """Otherwise DDP refuses every step after a backward pass that has failed."""
    _reset_reducer(ddp.reducer)


def can_arm_ddp_late(ddp: DistributedDataParallel) -> bool:
    return not (ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params)


def arm_ddp(ddp: DistributedDataParallel, outputs: Any) -> None:
    """Has the next backward pass reduce, though its forward pass ran under `no_sync`, as torch's pipelines do."""
    if ddp.require_backward_grad_sync:
        ddp.require_forward_param_sync = True
        ddp.reducer.prepare_for_backward(tree_leaves(outputs) if ddp.find_unused_parameters else [])  # type: ignore[attr-defined]


class FsdpUnits:
    """What FSDP2 keeps about the passes through some modules."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules, self._states = modules, [module._get_fsdp_state() for module in modules]
        self._groups = [group for state in self._states for group in _parameter_groups(state)]
        phases = _private(f"{_FSDP}._fsdp_common:TrainingState")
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
    _private(f"{_FSDP}._fsdp_param:FSDPParam.unsharded_param")
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for parameter in (parameter for group in _parameter_groups(state) for parameter in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            with suppress(AttributeError):  # It has never been gathered.
                parameter.unsharded_param.grad = None


def default_timeout() -> timedelta:
    """The timeout given to `init_process_group`, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    for device in world._device_types:
        if (options := getattr(world._get_backend(device), "options", None)) is not None:
            return options._timeout
    return dist.default_pg_timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    """`new_group` warns if a back end's options have another timeout than it is given."""
    options._timeout = timeout


# Pipelines. Their package is slow to import, so its names are looked up at their first use.

_SCHEDULES = "torch.distributed.pipelining.schedules"


class PipelineRuntime:
    """A schedule with several stages on a rank. It lets a function serve an action, but keeps its own ones private."""

    def __init__(self, schedule: Any) -> None:
        self._schedule, self._stages = schedule, {stage.stage_index: stage for stage in schedule._stages}
        self.modules, self.device = (
            [stage.submod for stage in schedule._stages],
            torch.device(schedule._stages[0].device),
        )

    @staticmethod
    def serves(schedule: Any) -> bool:
        if not isinstance(schedule, _private(f"{_SCHEDULES}:_PipelineSchedule")):
            raise TypeError(f"schedule must be one of torch.distributed.pipelining, not {type(schedule).__name__}")
        return isinstance(schedule, _private(f"{_SCHEDULES}:_PipelineScheduleRuntime"))

    @property
    def splits_backward(self) -> bool:
        kind = _private(f"{_SCHEDULES}:BACKWARD_WEIGHT")
        actions = self._schedule.pipeline_order_with_comms[self._schedule.rank]
        return any(action.computation_type == kind for action in actions)

    def after_split_last_backward(self, function: Callable[[nn.Module], None]) -> None:
        """Calls `function` on a stage's module if its step has ended with weight gradients, which call no hooks."""

        def wrap(stage: Any) -> None:
            run = stage.backward_maybe_with_nosync

            def backward(kind: str, arguments: Any, last_backward: bool = False) -> Any:
                result = run(kind, arguments, last_backward and kind != "weight")
                if last_backward and kind == "weight":
                    function(stage.submod)
                return result

            stage.backward_maybe_with_nosync = backward

        for stage in self._stages.values():
            wrap(stage)

    def on_paired_passes(self, function: Callable[[Callable[[], None], Callable[[], None]], None]) -> None:
        def serve(action: Any, context: Any) -> None:
            forward, backward = action.sub_actions
            self._receive(forward, self._schedule.fwd_recv_ops)
            self._receive(backward, self._schedule.bwd_recv_ops)
            function(functools.partial(self._forward, forward, context), functools.partial(self._backward, backward))

        # What `step` was given beyond its inputs, the context does not tell.
        run = self._schedule._step_microbatches

        @functools.wraps(run)
        def step(*args: Any, **kwargs: Any) -> Any:
            self._arguments = inspect.signature(run).bind(*args, **kwargs).arguments
            return run(*args, **kwargs)

        self._schedule._step_microbatches = step
        self._schedule.register_custom_function(_private(f"{_SCHEDULES}:OVERLAP_F_B"), serve)

    def _receive(self, action: Any, receives: dict[tuple[int, int], list[Any]]) -> None:
        self._schedule._assert_unsharded(self._stages[action.stage_index])
        for work in receives.pop((action.stage_index, action.microbatch_index), ()):
            work.wait()

    def _forward(self, action: Any, context: Any) -> None:
        stage, number, given = self._stages[action.stage_index], action.microbatch_index, self._arguments
        inputs = context.arg_mbs[number], context.kwarg_mbs[number]
        output = stage.forward_one_chunk(number, *inputs, save_forward_output=given.get("return_outputs", True))
        options = [given["loss_kwargs"]] if "loss_kwargs" in given else []
        self._schedule._maybe_compute_loss(stage, output, context.target_mbs, number, *options)
        if following := self._stages.get(action.stage_index + 1):
            following.set_local_fwd_input(output, number)

    def _backward(self, action: Any) -> None:
        stage, number, schedule = self._stages[action.stage_index], action.microbatch_index, self._schedule
        is_whole = action.computation_type == _private(f"{_SCHEDULES}:FULL_BACKWARD")
        schedule.backward_counter[action.stage_index] += is_whole
        is_last = is_whole and schedule.backward_counter[action.stage_index] == schedule._n_microbatches
        stage.backward_one_chunk(number, schedule._maybe_get_loss(stage, number), is_whole, is_last)
        if previous := self._stages.get(action.stage_index - 1):
            previous.set_local_bwd_input(stage.get_local_bwd_output(number), number)
