"""Stops one rank from saving a state dict with sharded experts as if it held them all."""

import math
import os
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..comm.groups import Group

_WAIT_VARIABLE = "MOE_COMM_SAVE_WAIT"
_WAIT_SECONDS = 20
_COUNTER = "moe_comm saves"
_REMEDY = (
    "call moe_comm.save_checkpoint or moe_comm.hf.save_pretrained on every rank, or see moe_comm.integrations for "
    "accelerate and Lightning"
)


def guarded(entry: Tensor, group: Group) -> Tensor:
    """Returns `entry`, a state dict's tensor of experts, which now refuses writers that would keep one part of it."""
    if group.size > 1:
        vars(entry)["_moe_comm_guard"] = _PicklingGuard(group)
        if isinstance(entry, DTensor):
            # safetensors asks for the address. A DTensor has none, and its own error does not name the remedy.
            vars(entry.untyped_storage())["data_ptr"] = _refuse_address
    return entry


def _refuse_address() -> NoReturn:
    raise RuntimeError(f"these experts are sharded over ranks, so no one rank can write them: {_REMEDY}")


class _PicklingGuard:
    """An attribute of a tensor, which checks that all ranks are saving when the tensor is pickled."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __reduce__(self) -> tuple:
        require_all_ranks(self._group)
        return set, ()  # `torch.load` accepts a set even with `weights_only`.

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def require_all_ranks(group: Group) -> None:
    """Raises unless the other ranks save their parts too.

    It counts them in the group's store, since a collective would hang, or be matched with a barrier of theirs.
    """
    seconds = _seconds_to_wait()
    if not seconds:
        return
    process_group: Any = group.process_group
    store = process_group.get_group_store()
    deadline = time.monotonic() + seconds
    arrived = store.add(_COUNTER, 1)
    wanted = math.ceil(arrived / group.size) * group.size  # The counter goes on from one save to the next.
    with suppress(dist.DistError):  # The rank that serves the store may have saved its part, and left.
        while arrived < wanted:
            if time.monotonic() > deadline:
                store.add(_COUNTER, -1)
                raise RuntimeError(
                    f"rank {group.ranks[group.rank]} alone is saving, but holds only its own experts, and the others' "
                    f"would be lost: {_REMEDY}. If they save over {seconds:g} s later, set {_WAIT_VARIABLE}=0"
                )
            time.sleep(0.005)
            arrived = store.add(_COUNTER, 0)


def _seconds_to_wait() -> float:
    try:
        return float(os.environ.get(_WAIT_VARIABLE) or _WAIT_SECONDS)
    except ValueError:
        raise ValueError(f"{_WAIT_VARIABLE} must be a number of seconds, not {os.environ[_WAIT_VARIABLE]!r}") from None
