"""The connection between the ranks' saving threads.

It is a gloo back end that torch's registry does not know. So its messages never mix with those of training, and it
outlives `destroy_process_group`. Torch's functions for objects take only registered groups, so it has its own two.
"""

import pickle
from typing import Any

import torch
import torch.distributed as dist

from .._compat.process_groups import default_timeout
from ..comm.groups import Group


class Connection:
    def __init__(self, world: Group, name: str) -> None:
        self.rank, self.size = world.rank, world.size
        if world.size > 1:
            assert world.process_group is not None
            # The name is new, so no rank can read an address that was left in the store before a restart.
            store = dist.PrefixStore(f"moe_comm saving {name}", world.process_group.get_group_store())
            self._gloo: Any = dist.ProcessGroupGloo(store, world.rank, world.size, default_timeout())

    def gather(self, value: object) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        if self.rank == 0:
            return [value, *(self._receive(rank) for rank in range(1, self.size))]
        self._send(value, 0)
        return []

    def scatter(self, values: list[Any]) -> Any:
        """Returns this rank's entry of rank 0's `values`."""
        if self.rank != 0:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(values[rank], rank)
        return values[0]

    def _send(self, value: object, rank: int) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for message in (torch.tensor([len(content)], device="cpu"), content):
            self._gloo.send([message], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([size], rank, 0).wait()
        content = bytearray(int(size))
        self._gloo.recv([torch.frombuffer(content, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(content)


def connection_for(world: Group, name: str) -> Connection:
    """Returns the job's connection. Every rank calls it, with the same `name`, which no earlier job has used."""
    if world.state.for_saving is None:
        world.state.for_saving = Connection(world, name)
    return world.state.for_saving
