"""Private parts of process groups and device meshes."""

import json
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .lookup import is_missing, private, require

abort_process_groups = private("torch.distributed.distributed_c10d:_abort_process_group")
flatten_mesh = private("torch.distributed.device_mesh:DeviceMesh._flatten")
_FakeWork = private("torch._C._distributed_c10d:FakeWork")


def join_fake_job(rank: int, world_size: int) -> None:
    """Starts a default group whose other ranks do not exist, and whose collectives do nothing."""
    store = private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=store)


def finished_work() -> Any:
    """Returns what a collective's operation returns to the dispatcher, for one that has nothing to do."""
    return _FakeWork().boxed()


def sparse_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Returns a gloo group that opens a socket to a member only once it talks to that member."""
    gloo = dist.ProcessGroupGloo
    options = private("torch.distributed:ProcessGroupGloo._Options")()
    require("torch", options, "_devices", "_threads")
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        options._devices = [gloo.create_device(interface=interface, lazy_init=True)]
    else:
        options._devices = [gloo.create_default_device(lazy_init=True)]
    options._threads = 1
    set_timeout(options, timeout)
    return gloo(store, rank, size, options)


def count_process_groups() -> int:
    """Returns the number of process groups that this rank is a member of."""
    return len(private("torch.distributed.distributed_c10d:_world.pg_names"))


def default_timeout() -> timedelta:
    """Returns the timeout that `init_process_group` was given, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    require("torch", world, "_device_types", "_get_backend")
    for device in world._device_types:
        options = getattr(world._get_backend(device), "options", None)
        if options is not None:
            require("torch", options, "_timeout")
            return options._timeout
    return dist.default_pg_timeout


def cpu_backend(process_group: Any) -> Any:
    """Returns the back end for CPU tensors. Calling it passes by torch's dispatcher, which is slower than a send."""
    require("torch", process_group, "_get_backend")
    return process_group._get_backend(torch.device("cpu"))


def default_collectives(*, only_unfinished: bool) -> dict[str, int]:
    """Returns the number of the default group's latest collective, by back end, from torch's flight recorders.

    A back end is left out if it has recorded no such collective, or if this build of torch lacks its recorder.
    """
    world: Any = dist.group.WORLD
    latest: dict[str, int] = {}
    for backend, name in (("gloo", "_dump_fr_trace_json"), ("nccl", "_dump_nccl_trace_json")):
        dump = private(f"torch._C._distributed_c10d:{name}")
        for entry in () if is_missing(dump) else json.loads(dump(True, False)).get("entries", ()):
            is_wanted = not (entry["is_p2p"] or (only_unfinished and entry["retired"]))
            if is_wanted and entry["process_group"][0] == world.group_name:
                latest[backend] = max(latest.get(backend, 0), entry["collective_seq_id"])
    return latest


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Sets the timeout in a back end's options. `new_group` warns if it differs from the one that it is given."""
    require("torch", options, "_timeout")
    options._timeout = timeout
