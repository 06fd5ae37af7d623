"""Private parts of `DistributedDataParallel`."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .lookup import private
from .pytree import tree_leaves

_ignore_in_ddp = private("torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model")
active_ddp = private("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")
_reset_reducer = private("torch.distributed:Reducer._reset_state")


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
