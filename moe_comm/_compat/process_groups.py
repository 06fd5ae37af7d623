"""Private parts of process groups and device meshes."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .lookup import private, require

flatten_mesh = private("torch.distributed.device_mesh:DeviceMesh._flatten")


def join_fake_job(rank: int, world_size: int) -> None:
    """Starts a default group whose other ranks do not exist, and whose collectives do nothing."""
    store = private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=store)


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


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Sets the timeout in a back end's options. `new_group` warns if it differs from the one that it is given."""
    require("torch", options, "_timeout")
    options._timeout = timeout
