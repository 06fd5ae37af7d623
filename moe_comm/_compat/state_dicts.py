"""What torch's `set_model_state_dict` does before it calls a model's `load_state_dict`.

It cuts whole tensors as the parameters are cut, and may write them into the parameters themselves. It also hands over
each parameter for which it has no values. The model cannot tell any of these from a user's copy of a parameter.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .lookup import private, private_owner, require

_LOAD = "torch.distributed.checkpoint.state_dict:_load_model_state_dict"


class _Load(NamedTuple):
    given: set[Tensor]  # the DTensors that the user has given
    versions: dict[Tensor, int]  # of the model's sharded parameters, at the start


_under_way: ContextVar[_Load | None] = ContextVar("moe_comm_load", default=None)


@functools.cache
def watch_torch_loads(check_broadcast: Callable[[nn.Module], None]) -> None:
    """Wraps the function that does that work, since it tells the model nothing.

    `check_broadcast` is called with the model on every rank, before rank 0's tensors are broadcast into it.
    """
    owner, load = private_owner(_LOAD), private(_LOAD)
    require("torch", owner, "_load_model_state_dict")

    @functools.wraps(load)
    def watched(model: nn.Module, state_dict: dict[str, Any], info: Any, *args: Any, **kwargs: Any) -> Any:
        if info.broadcast_from_rank0:
            check_broadcast(model)
        given: set[Tensor] = {value for value in state_dict.values() if isinstance(value, DTensor)}
        versions: dict[Tensor, int] = {each: _version(each) for each in model.parameters() if isinstance(each, DTensor)}
        token = _under_way.set(_Load(given, versions))
        try:
            return load(model, state_dict, info, *args, **kwargs)
        finally:
            _under_way.reset(token)

    owner._load_model_state_dict = watched


def is_cut_by_torch(value: Tensor) -> bool:
    """Returns whether the load that is under way has filled the DTensor `value` from a whole tensor."""
    load = _under_way.get()
    if load is None or value in load.given:
        return False
    return value not in load.versions or load.versions[value] != _version(value)


def _version(parameter: Any) -> int:
    require("torch", parameter, "_local_tensor")
    require("torch", parameter._local_tensor, "_version")
    return parameter._local_tensor._version
