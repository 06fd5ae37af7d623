"""An attempt of a job that may restart leaves no address behind. tests/cli restarts a real job."""

from unittest import mock

import torch
import torch.distributed as dist

import moe_comm as mc


def attempts_share_a_store():
    rank = dist.get_rank()
    server = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
    dist.broadcast_object_list(port := [server and server.port])
    store = dist.PrefixStore("default_pg", dist.TCPStore("127.0.0.1", port[0]))
    store.set("the user's own", "value")
    for _ in range(2):
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        early = dist.new_group()
        assert len(store.list_keys()) > 1
        with mock.patch.dict("os.environ", TORCHELASTIC_MAX_RESTARTS="3", TORCHELASTIC_USE_AGENT_STORE="True"):
            mc.Topology()
        assert store.list_keys() == ["the user's own"]
        dist.barrier()
        for group in (None, early, dist.new_group()):  # The last group's keys stay until the next attempt.
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2


def test_the_first_topology_removes_the_groups_keys_and_no_others(two_ranks):
    two_ranks.run(attempts_share_a_store)
