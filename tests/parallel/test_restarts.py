"""An attempt of a job that may restart leaves no address behind. tests/cli restarts a real job."""

from unittest import mock

import torch
import torch.distributed as dist

import moe_comm as mc


def clears_addresses():
    store = dist.group.WORLD.get_group_store().underlying_store
    early = dist.new_group()
    if dist.get_rank() == 0:
        store.set("the user's own", "value")
        for key in store.list_keys():  # These stand for the keys of a group that a dead attempt made later.
            if key.startswith("1//"):
                store.set(f"2{key[1:]}", store.get(key))
        assert {key[0] for key in store.list_keys() if "//" in key} == {"0", "1", "2"}
    dist.barrier()
    with mock.patch.dict("os.environ", TORCHELASTIC_MAX_RESTARTS="3", TORCHELASTIC_USE_AGENT_STORE="True"):
        mc.Topology()
    assert store.list_keys() == ["the user's own"]
    dist.barrier()
    for group in (None, early, dist.new_group()):
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2


def test_the_first_topology_removes_the_groups_keys_and_no_others(two_ranks):
    two_ranks.run(clears_addresses)
