"""Only groups that are used get made. They are shared, and go with the default group."""

import gc
import os
import tempfile
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from ranks import Ranks
from torch.testing._internal.distributed.fake_pg import FakeStore

import moe_comm as mc
from moe_comm import collectives


def threads_and_files():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def descriptions():
    return sorted(group.group_desc for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD)


def train(topology, **options):
    model = mc.parallelize(small_layer(**options), topology)
    model(own_tokens(5, 16)).sum().backward()
    model.state_dict()
    return model


def made_on_first_use():
    topology = mc.Topology(ranks_per_node=2)
    collectives.all_reduce(torch.ones(3), topology, algorithm="hierarchical")
    assert descriptions() == []
    train(topology, hierarchical=False)
    assert descriptions() == ["moe_comm.experts", "moe_comm.replicas"]
    train(topology)
    assert descriptions()[1:3] == ["moe_comm.experts.across_nodes", "moe_comm.experts.inside_node"]
    before = threads_and_files(), descriptions()
    for _ in range(3):
        train(mc.Topology(ranks_per_node=2))
    assert (threads_and_files(), descriptions()) == before


def test_groups_are_made_on_first_use_and_shared():
    with Ranks(4) as ranks:
        ranks.run(made_on_first_use)


def a_part_of_the_job_acts_alone():
    topology = mc.Topology(2, 1)
    if dist.get_rank() % 2 == 0:
        assert collectives.all_reduce(torch.ones(1), topology.replicas).item() == 2
    if dist.get_rank() < 2:
        plan = mc.Dispatcher(2, topology).plan(mc.Routing(torch.tensor([[0, 1]]), torch.ones(1, 2)))
        assert len(plan.dispatch(torch.ones(1, 4)).wait().tokens) == 2
    model = mc.parallelize(small_layer(), mc.Topology())
    if dist.get_rank() == 0:
        model.state_dict()
    dist.barrier(dist.new_group())  # Torch's own numbering of groups still agrees.


def test_no_group_is_made_where_only_some_ranks_are():
    with Ranks(4) as ranks:
        ranks.run(a_part_of_the_job_acts_alone, limit=30)


def released_with_the_default_group(folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    before, kept = threads_and_files(), []
    for attempt in range(2):
        dist.init_process_group("gloo", f"file://{folder}/{attempt}", rank=rank, world_size=4)
        topology = mc.Topology(2)
        layer = mc.parallelize(small_layer(), topology, data_parallel=None)
        layer(own_tokens(5, 16)).sum().backward()
        kept += [topology, layer]
        dist.barrier()
        dist.destroy_process_group()
        deadline = time.monotonic() + 5  # A thread that has been joined lingers in /proc for a moment.
        while threads_and_files() != before and time.monotonic() < deadline:
            time.sleep(0.05)
        assert threads_and_files() == before
    with pytest.raises(RuntimeError, match="the default process group has been destroyed"):
        layer(own_tokens(5, 16))


def test_groups_are_released_with_the_default_group_while_models_live():
    with Ranks(4) as ranks, tempfile.TemporaryDirectory() as folder:
        ranks.run(released_with_the_default_group, folder)


def options_reach_their_groups():
    options, seen = dist.ProcessGroupGloo._Options(), {}
    options._threads = 3  # They are known by this, since a torch that can copy them gives each group a copy.
    make = dist.new_subgroups_by_enumeration

    def noted(members, pg_options, group_desc, **rest):
        seen[group_desc] = None if pg_options is None else pg_options._threads
        return make(members, pg_options=pg_options, group_desc=group_desc, **rest)

    with mock.patch.object(dist, "new_subgroups_by_enumeration", noted):
        for _ in range(2):
            train(mc.Topology(2, pg_options={"experts": options}))
        assert seen == {"moe_comm.experts": 3, "moe_comm.replicas": None}
        seen.clear()
        train(mc.Topology(2, pg_options=options))
        assert seen == {"moe_comm.replicas": 3, "moe_comm.stage": 3}
    with pytest.raises(ValueError, match="has the key 'tokens', but the groups are experts, replicas"):
        mc.Topology(pg_options={"tokens": options})
    with pytest.raises(ValueError, match="pg_options for 'experts' must be the same on every rank"):
        mc.Topology(pg_options={"experts": options if dist.get_rank() else None})


def test_pg_options():
    with Ranks(4) as ranks:
        ranks.run(options_reach_their_groups)


def calls_of_new_group(ranks):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=11, world_size=ranks, store=FakeStore())
    c10d = dist.distributed_c10d
    with mock.patch.object(c10d, "_new_group_with_tag", wraps=c10d._new_group_with_tag) as calls:
        topology = mc.Topology(ranks_per_node=8)
        assert calls.call_count == 0
        with torch.device("meta"):
            mc.parallelize(small_layer(ranks), topology, data_parallel=None)
    return calls.call_count


def test_a_large_job_makes_few_groups():
    with Ranks(1) as ranks:
        # One for all ranks, eight across nodes, one for each of the eight nodes, and this rank alone.
        assert ranks.run(calls_of_new_group, 64) == [1 + 8 + 8 + 1]
