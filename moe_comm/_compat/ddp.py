"""Private parts of `DistributedDataParallel`."""

from collections.abc import Collection

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .lookup import private, require
from .pytree import tree_leaves

_ignore_in_ddp = private("torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model")
active_ddp = private("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")
_reset_reducer = private("torch.distributed:Reducer._reset_state")
_prepare_reducer = private("torch.distributed:Reducer.prepare_for_backward")


def ignored_in_ddp(model: nn.Module) -> Collection[str]:
    """Returns the names of the parameters and buffers that a DDP wrapper of `model` will leave alone."""
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())


def ignore_in_ddp(model: nn.Module, names: Collection[str]) -> None:
    """Adds to the parameters and buffers that a DDP wrapper of `model`, compiled or not, will leave alone."""
    names = {*ignored_in_ddp(model), *names}
    compiled_names = {f"_orig_mod.{name}" for name in names}
    _ignore_in_ddp(model, sorted(names | compiled_names))
    require("torch", model, "_ddp_params_and_buffers_to_ignore")  # `ignored_in_ddp` would otherwise find none.


def parameters_in_ddp(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Returns the parameters whose gradients `ddp` averages."""
    require("torch", ddp, "_module_parameters")
    return ddp._module_parameters


def forget_backward(ddp: DistributedDataParallel) -> None:
    """Makes DDP forget a backward pass that has failed, after which it would refuse every step."""
    _reset_reducer(ddp.reducer)


def can_arm_ddp_late(ddp: DistributedDataParallel) -> bool:
    """Whether `arm_ddp` works with this wrapper's options."""
    require("torch", ddp, "_use_python_reducer", "_delay_all_reduce_params")
    return not (ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params)


def arm_ddp(ddp: DistributedDataParallel, outputs: object) -> None:
    """Has the next backward pass reduce, though its forward pass ran under `no_sync`, as torch's pipelines do."""
    require("torch", ddp, "require_backward_grad_sync", "require_forward_param_sync", "reducer")
    if ddp.require_backward_grad_sync:
        ddp.require_forward_param_sync = True
        _prepare_reducer(ddp.reducer, tree_leaves(outputs) if ddp.find_unused_parameters else [])
