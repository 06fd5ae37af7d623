"""Private parts of process groups and device meshes."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .lookup import private

flatten_mesh = private("torch.distributed.device_mesh:DeviceMesh._flatten")


def join_fake_job(rank: int, world_size: int) -> None:
    """Starts a default group whose other ranks do not exist, and whose collectives do nothing."""
    store = private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=store)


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
