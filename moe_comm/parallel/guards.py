"""Stops one rank from saving sharded experts as if it held them all.

`torch.save` empties its file before it looks at what it is to save, and torch has no hook ahead of that. So once a
model is spread, `torch.save` is wrapped, and a save that would lose experts is refused while the older file is still
whole. A guard on each entry of a state dict stops the writers that the wrapper does not see, such as `pickle.dump`.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._util.contents import Contents
from .._util.dtensors import local_shard
from ..comm.groups import Group
from ..comm.roll_call import RollCall
from ..layer.base import spread_layers

_WAIT_VARIABLE = "MOE_COMM_SAVE_WAIT"
_WAIT_SECONDS = 20
_GUARD = "_moe_comm_guard"
_REMEDY = (
    "call moe_comm.save_checkpoint or moe_comm.hf.save_pretrained on every rank, or see moe_comm.integrations for "
    "accelerate and Lightning"
)

#: The ranks of an expert-parallel group, in the default group's numbering.
Ranks = tuple[int, ...]


class _ListedExpert(NamedTuple):
    """What tells that a dict has this rank's part of a list of modules."""

    shape: torch.Size
    absent_prefix: str  # The keys of one of the other ranks' experts begin with this.
    ranks: Ranks


# A copy of a tensor loses its guard. A DTensor's copy keeps its mesh, and that of a listed expert its key.
_ranks_by_mesh: dict[tuple[object, ...], Ranks] = {}
_listed_experts: dict[str, _ListedExpert] = {}
_is_checked = ContextVar("is_checked", default=False)


def guarded(entry: Tensor, group: Group) -> Tensor:
    """Returns `entry`, a state dict's tensor of experts, which now refuses writers that would keep one part of it."""
    if group.size > 1:
        vars(entry)[_GUARD] = _PicklingGuard(group.ranks)
        if isinstance(entry, DTensor):
            _ranks_by_mesh[_mesh_of(entry)] = group.ranks
            # safetensors asks for the address. A DTensor has none, and its own error does not name the remedy.
            vars(entry.untyped_storage())["data_ptr"] = _refuse_address
    return entry


def guard_key(key: str, shape: torch.Size, absent_prefix: str, group: Group) -> None:
    """Guards each dict that has a tensor of `shape` at `key`, and no key that begins with `absent_prefix`."""
    _listed_experts[key] = _ListedExpert(shape=shape, absent_prefix=absent_prefix, ranks=group.ranks)


def _mesh_of(tensor: DTensor) -> tuple[object, ...]:
    """Describes the mesh by plain values, since the mesh itself would keep its process groups alive."""
    return tensor.device_mesh.mesh_dim_names, tensor.device_mesh.shape


def _refuse_address() -> NoReturn:
    raise RuntimeError(f"these experts are sharded over ranks, so no one rank can write them: {_REMEDY}")


class _PicklingGuard:
    """An attribute of a tensor, which checks that all ranks are saving when the tensor is pickled."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __reduce__(self) -> tuple:
        if not _is_checked.get():
            _require_all_to_save(self.ranks, path="")
        return set, ()  # `torch.load` accepts a set even with `weights_only`.

    def __deepcopy__(self, memo: dict) -> Self:
        return self


@functools.cache
def guard_torch_save() -> None:
    """Wraps `torch.save` for the rest of the process. A value without sharded experts is saved as before."""
    save: Callable[..., None] = torch.save

    @functools.wraps(save)
    def guarded_save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        groups = _groups_that_share(obj)
        for ranks in groups:
            _require_all_to_save(ranks, _path_of(f))
        token = _is_checked.set(bool(groups))
        try:
            save(obj, f, *args, **kwargs)
        finally:
            _is_checked.reset(token)

    guarded_save.__module__ = torch.__name__  # Pickle finds a function by this, as when it goes to another process.
    vars(torch)["save"] = guarded_save


def _path_of(file: object) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.realpath(name) if isinstance(name, str | os.PathLike) else ""


def _groups_that_share(value: object) -> list[Ranks]:
    """Returns the groups of whose experts `value` holds only this rank's part."""
    contents = Contents(value)
    groups = set()
    for tensor in contents.tensors:
        if isinstance(guard := vars(tensor).get(_GUARD), _PicklingGuard):
            groups.add(guard.ranks)
        elif isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements):
            groups.add(_ranks_by_mesh.get(_mesh_of(tensor), ()))
    if parameters := {tensor for tensor in contents.tensors if isinstance(tensor, nn.Parameter)}:
        groups |= _groups_with(parameters)
    for entries in contents.dicts:
        groups |= _groups_listed_in(entries) | _groups_stacked_in(entries)
    return sorted(groups - {()})


def _groups_with(parameters: set[nn.Parameter]) -> set[Ranks]:
    groups = set()
    for layer in spread_layers():
        # A rank without experts would not know that it has to come.
        if layer.store.is_on_all_ranks() and not parameters.isdisjoint(layer.store.by_parameter()):
            groups.add(layer.layout.hierarchy.flat.ranks)
    return groups


def _groups_listed_in(entries: dict[Any, Any]) -> set[Ranks]:
    groups = set()
    for key in _listed_experts.keys() & entries.keys():
        listed = _listed_experts[key]
        is_weight = isinstance(entries[key], Tensor) and entries[key].shape == listed.shape
        if is_weight and not any(str(other).startswith(listed.absent_prefix) for other in entries):
            groups.add(listed.ranks)
    return groups


def _groups_stacked_in(entries: dict[Any, Any]) -> set[Ranks]:
    """Finds plain copies of this rank's stacks, which have their parameters' names and lack the whole shape."""
    keys_by_shape = defaultdict(list)
    for key, value in entries.items():
        if isinstance(key, str) and type(value) is Tensor and not value.is_nested:
            keys_by_shape[value.shape].append(key)
    if not keys_by_shape:
        return set()
    groups = set()
    for layer in spread_layers():
        layout = layer.layout
        if layer.store.gives_stacks and layout.held_experts < layout.num_experts:
            for name, parameter in layer.store.module.named_parameters():
                keys = keys_by_shape.get(local_shard(parameter.detach()).shape, [])
                if any(key.endswith(f"experts.{name}") for key in keys):
                    groups.add(layout.hierarchy.flat.ranks)
    return groups


def _require_all_to_save(ranks: Ranks, path: str) -> None:
    """Raises unless the other ranks save their parts too, and each to a file of its own."""
    seconds = _seconds_to_wait()
    if not seconds:
        return
    if not dist.is_initialized() or dist.get_world_size() <= max(ranks):
        raise RuntimeError(
            f"these experts are sharded over ranks that are gone, and theirs would be lost: before "
            f"destroy_process_group, {_REMEDY}"
        )
    roll_call = RollCall("a save", ranks)
    with suppress(dist.DistError):  # The rank that serves the store may have saved its part, and left.
        if problem := roll_call.wait(limit=seconds, silence=seconds, note=path):
            raise RuntimeError(
                f"rank {dist.get_rank()} alone is saving, but holds only its own experts, and the others' would be "
                f"lost, since {problem}: {_REMEDY}. If they save later, set {_WAIT_VARIABLE}=0"
            )
        paths = [other for other in roll_call.notes() if other]
        if len(set(paths)) < len(paths):
            raise RuntimeError(
                f"several ranks are saving to {max(paths, key=paths.count)}, but each holds its own experts, and all "
                f"but one's would be lost: put the rank into the file's name, or {_REMEDY}"
            )


def require_all_for_state_dict(group: Group) -> None:
    """Waits for the ranks that are late for a `state_dict()` that needs them all, and raises if one will not come."""
    seconds = _seconds_to_wait()
    if seconds and (problem := RollCall("state_dict()", group.ranks).wait(silence=seconds)):
        raise RuntimeError(
            f"every rank must call state_dict(), since each holds its own experts, but {problem}: call it on every "
            f"rank, and not under `if rank == 0`. To save, {_REMEDY}"
        )


def _seconds_to_wait() -> float:
    try:
        return float(os.environ.get(_WAIT_VARIABLE) or _WAIT_SECONDS)
    except ValueError:
        raise ValueError(f"{_WAIT_VARIABLE} must be a number of seconds, not {os.environ[_WAIT_VARIABLE]!r}") from None
