"""Every use of a private name of torch, each behind a public one of ours.

The names are looked up on import. If a release of torch has dropped one, that fails with a clear error, where an
override that is no longer called, or an attribute that is no longer read, would give wrong results in silence.
"""

import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator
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
stall_gpu = _private("torch.cuda:_sleep")
is_profiling = _private("torch.autograd:_profiler_enabled")
register_pytree_node = _private("torch.utils._pytree:register_pytree_node")
tree_flatten = _private("torch.utils._pytree:tree_flatten")
tree_unflatten = _private("torch.utils._pytree:tree_unflatten")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_map_only = _private("torch.utils._pytree:tree_map_only")
FakeTensor = _private("torch._subclasses:FakeTensor")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _private("torch.utils._python_dispatch:TorchDispatchMode")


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


@torch.compiler.disable
def is_being_traced() -> bool:
    """Whether the compiler is calling this code to build a graph, as it does with a checkpoint's `context_fn`."""
    return _tracing_context() is not None


def uses_cuda_graph_trees(device: torch.device) -> bool:
    """Whether `torch.compile` has begun to record CUDA graphs on `device`, as `mode="reduce-overhead"` does."""
    if device.type != "cuda":
        return False
    return _private("torch._inductor.cudagraph_trees:get_manager")(device.index, False) is not None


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

_CompiledModule = _private("torch._dynamo.eval_frame:OptimizedModule")
_CHECKPOINT_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_MODULE_CALL = _private("torch.nn:Module._call_impl").__code__
_private("torch.nn:Module._apply")

#: What `torch.compile` and `checkpoint_wrapper` add to the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", _private(f"{_CHECKPOINT_WRAPPER}:_CHECKPOINT_WRAPPED_MODULE"))


def uncompiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, _CompiledModule) else module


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
_private("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.unsharded_param")
_reset_reducer = _private("torch.distributed:Reducer._reset_state")


def join_fake_job(rank: int, world_size: int) -> None:
    """Starts a default group whose other ranks do not exist, and whose collectives do nothing."""
    store = _private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=store)


def ignore_in_ddp(model: nn.Module, names: Collection[str]) -> None:
    """Adds to the parameters and buffers that a DDP wrapper of `model`, compiled or not, will leave alone."""
    names = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names}
    _ignore_in_ddp(model, sorted({*names, *(f"_orig_mod.{name}" for name in names)}))


def parameters_in_ddp(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return ddp._module_parameters


def forget_backward(ddp: DistributedDataParallel) -> None:
    """Otherwise DDP refuses every step after a backward pass that has failed."""
    _reset_reducer(ddp.reducer)


def drop_unreduced_gradients(root: Any) -> None:
    """FSDP keeps those of a failed backward pass where `zero_grad` cannot see them, also after `reset_iter_state`."""
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for parameter in (parameter for group in state._fsdp_param_groups for parameter in group.fsdp_params):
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
