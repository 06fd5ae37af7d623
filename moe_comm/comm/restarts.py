"""Keeping a job able to connect again after torchrun has restarted it.

Ranks find each other through addresses that they leave in torchrun's store. That store outlives a restart, and each
attempt uses the same keys, so a new rank may read a dead rank's address before its successor has replaced it.
"""

import os
import re
import weakref
from typing import Any

import torch.distributed as dist

from .groups import Group

#: Torch puts each process group's keys under that group's name, which is a number or a hash.
_KEY_OF_A_GROUP = re.compile(r"[0-9a-f]+//")
_cleared: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def clear_addresses(world: Group) -> None:
    """Removes the process groups' keys from torchrun's store, once for each default group. Every rank calls it.

    The groups that exist have connected, and the next attempt must not find their keys. The groups that are yet to be
    made must not find those of the last attempt.
    """
    default: Any = world.process_group
    if world.size == 1 or default in _cleared:
        return
    _cleared.add(default)
    if not all(world.gather_objects(_is_needed())):  # After this exchange, no rank is still connecting.
        return
    if world.rank == 0:
        store = default.get_group_store().underlying_store
        for key in store.list_keys():
            if _KEY_OF_A_GROUP.match(key):
                store.delete_key(key)
    world.gather_objects(None)  # No rank may write a new key until the old ones have gone.


def _is_needed() -> bool:
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    store_outlives_ranks = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    reads_addresses_later = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() not in ("0", "n", "no", "f", "false")
    return may_restart and store_outlives_ranks and not reads_addresses_later
