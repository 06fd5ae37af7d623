"""Stops tools that take sharded experts for replicated ones, before they lose any."""

import functools
import os
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..comm.groups import Group
from ..layer.base import ExpertLayer

_WAIT_VARIABLE, _WAIT_SECONDS = "MOE_COMM_SAVE_WAIT", 20
_REMEDY = (
    "call moe_comm.save_checkpoint or moe_comm.hf.save_pretrained on every rank, or see moe_comm.integrations for "
    "accelerate and Lightning"
)


def guarded(entry: Tensor, group: Group) -> Tensor:
    """Has experts in a state dict refuse the writers that would keep this rank's part alone."""
    if group.size > 1:
        vars(entry)["_moe_comm_guard"] = _PicklingGuard(group)
        if isinstance(entry, DTensor):
            vars(entry.untyped_storage())["data_ptr"] = _refuse_address  # It fails anyway, but does not say why.
    return entry


def _refuse_address() -> NoReturn:
    raise RuntimeError(f"these experts are sharded over ranks, so no one rank can write them: {_REMEDY}")


class _PicklingGuard:
    def __init__(self, group: Group) -> None:
        self._group = group

    def __reduce__(self) -> tuple:
        require_all_ranks(self._group)
        return set, ()  # Something that `torch.load` takes with `weights_only`.

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def require_all_ranks(group: Group) -> None:
    """Raises unless the others save their parts too. A collective would hang, or meet a barrier of theirs."""
    if not (seconds := _seconds_to_wait()):
        return
    process_group: Any = group.process_group
    store, deadline = process_group.get_group_store(), time.monotonic() + seconds
    arrived = store.add("moe_comm saves", 1)
    wanted = -(-arrived // group.size) * group.size
    with suppress(dist.DistError):  # The store's host has saved its part, and left.
        while arrived < wanted:
            if time.monotonic() > deadline:
                store.add("moe_comm saves", -1)
                raise RuntimeError(
                    f"rank {group.ranks[group.rank]} alone is saving, but holds only its own experts, and the others' "
                    f"would be lost: {_REMEDY}. If they save over {seconds:g} s later, set {_WAIT_VARIABLE}=0"
                )
            time.sleep(0.005)
            arrived = store.add("moe_comm saves", 0)


def _seconds_to_wait() -> float:
    try:
        return float(os.environ.get(_WAIT_VARIABLE) or _WAIT_SECONDS)
    except ValueError:
        raise ValueError(f"{_WAIT_VARIABLE} must be a number of seconds, not {os.environ[_WAIT_VARIABLE]!r}") from None


def _spread_layers(model: nn.Module) -> list[ExpertLayer]:
    return [layer for layer in model.modules() if isinstance(layer, ExpertLayer) and layer.layout.ranks > 1]


@functools.cache
def guard_wrappers() -> None:
    """Has DDP and FSDP1 refuse sharded experts from now on. It is called when a spread model first appears.

    A wrapper calls nothing on its model before it overwrites the parameters, so the hook has to be process-wide.
    """
    register_module_module_registration_hook(_before_wrapping)


def _before_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP stores its model before it broadcasts rank 0's parameters, and FSDP1 when it has flattened them."""
    if model is not None and isinstance(wrapper, DistributedDataParallel):
        sharded = {tensor for layer in _spread_layers(model) for tensor in layer.store.plain_tensors()}
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        if exposed := next(
            (name for name, p in model.named_parameters() if p in sharded and name not in ignored), None
        ):
            raise RuntimeError(
                f"DistributedDataParallel would copy rank 0's experts over this rank's, such as {exposed}: call "
                "moe_comm.parallelize on the very module that DDP wraps, after any other wrapping, or use its "
                "data_parallel"
            )
    elif model is not None and isinstance(wrapper, FullyShardedDataParallel):
        flattened = [all(p.dim() == 1 for p in layer.experts.parameters()) for layer in _spread_layers(model)]
        if any(flattened):
            raise RuntimeError(
                "FullyShardedDataParallel mixes different ranks' experts: build the model again, and shard it with "
                "moe_comm.parallelize(data_parallel='fsdp')"
            )
