"""Placements that keep a router's groups whole, and those that SGLang and FSDP can take."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated import SETUP, Job

import moe_comm as mc
from moe_comm.tools.plan import packing
from moe_comm.tools.plan.groups import groups_shown_by
from moe_comm.tools.plan.packing import busiest_share


def skewed_loads(layers, experts, seed=0):
    """The first groups are the busiest, as in DeepSeek-V3."""
    drawn = np.random.default_rng(seed).lognormal(0, 0.6, (layers, experts))
    return (1000 * drawn * np.linspace(1.6, 0.4, experts)).astype(int)


def dump(folder, loads):
    (folder / "loads.json").write_text(json.dumps({"logical_count": loads.tolist()}))
    return folder / "loads.json"


def nodes_of_groups(expert_map, nodes, group_size):
    found = {}
    for rank, held in enumerate(expert_map):
        for expert in held:
            found.setdefault(expert // group_size, set()).add(rank * nodes // len(expert_map))
    return found


def limited_routes(experts, groups, top_groups, top_k, tokens=1000):
    generator = np.random.default_rng(0)
    order = np.argsort(generator.gumbel(size=(tokens, groups)) + np.linspace(2, 0, groups)).argsort()
    allowed = np.repeat(order >= groups - top_groups, experts // groups, 1)
    return np.argsort(-generator.gumbel(size=(tokens, experts)) - 99 * allowed)[:, :top_k]


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_a_dump_of_256_experts_is_as_even_as_whole_groups_allow(tmp_path, nodes, spare):
    loads = skewed_loads(2, 256)
    placed = mc.place_experts(
        dump(tmp_path, loads), nodes=nodes, ranks_per_node=4, within_nodes=True, spare_slots=spare
    )
    for load, expert_map in zip(loads, placed.layers.values(), strict=True):
        assert {len(held) for held in expert_map} == {64 // nodes + spare}
        assert all(len(found) == 1 for found in nodes_of_groups(expert_map, nodes, 32).values())
        orders = np.array(list(itertools.permutations(load.reshape(8, -1).sum(1))))
        least = orders.reshape(len(orders), nodes, -1).sum(2).max(1).min() * nodes / load.sum()
        assert least <= busiest_share(expert_map, load) + 1e-9 < 1.02 * least


def test_the_command_says_which_groups_it_went_by(tmp_path, command):
    job = ["place", dump(tmp_path, skewed_loads(1, 96)), "--nodes", 2, "--ranks-per-node", 2, "-o", tmp_path / "p.json"]
    assert "If the router has other than 8 groups, give --groups" in command(*job, "--within-nodes")
    assert json.loads(command(*job, "--groups", 6, "--json"))["groups"] == 6
    (expert_map,) = mc.Placement.load(tmp_path / "p.json").layers.values()
    by_group = nodes_of_groups(expert_map, 2, 16)
    assert all(len(found) == 1 for found in by_group.values())
    assert not by_group[0] == by_group[1] == by_group[2]
    assert "every expert stays on its node" in command(*job, "--groups", 3)
    assert "96 experts do not make 5 equal groups" in command(*job, "--groups", 5, fails=True)


@pytest.mark.parametrize("shape", [(256, 8, 4, 8), (160, 8, 3, 6), (64, 4, 1, 4), (64, 16, 2, 6), (48, 6, 5, 8)])
def test_routes_show_their_groups(shape):
    experts, groups, _, top_k = shape
    assert groups_shown_by(limited_routes(*shape), experts) == groups
    assert groups_shown_by(limited_routes(experts, 1, 1, top_k, tokens=300), experts) is None


@pytest.mark.parametrize("source", ["router", "routes"])
def test_a_token_visits_no_more_nodes_than_its_groups(tmp_path, source):
    ids = limited_routes(64, 4, 1, 4, tokens=100 if source == "router" else 1000)  # So few routes show nothing.
    groups = {"groups": 4, "top_groups": 1} if source == "router" else {}
    layer = mc.MoE(mc.TopKRouter(8, 64, 4, **groups), mc.Experts(8, 8, 64))
    with mc.record_traffic(layer, tmp_path), torch.no_grad():
        layer(torch.ones(len(ids), 8), routing=mc.Routing(torch.from_numpy(ids), torch.ones(ids.shape)))
    sizes = {"hidden": 4096, "ffn": 2048, "tokens": 16384, "spare_slots": 0}
    (expert_map,) = mc.place_experts(tmp_path, nodes=2, ranks_per_node=2, within_nodes=True, **sizes).layers.values()
    by_group = nodes_of_groups(expert_map, 2, 16)
    assert all(len(found) == 1 for found in by_group.values())
    assert by_group[0] == by_group[3] != by_group[1] == by_group[2]


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([2, 4, 8]), st.integers(0, 2), st.integers(0, 99))
def test_groups_keep_to_as_many_nodes_as_before(nodes, groups, spare, seed):
    (load,) = skewed_loads(1, 32, seed) * np.random.default_rng(seed).integers(0, 3, 32)
    slots = 16 // nodes + spare
    expert_map = packing.pack_groups(load, np.arange(2 * nodes) // 2, slots, groups)
    assert mc.Placement({"": expert_map}).layers[""] == expert_map
    assert {len(held) for held in expert_map} == {slots}
    assert all(
        len(found) <= max(nodes // groups, 1) for found in nodes_of_groups(expert_map, nodes, 32 // groups).values()
    )


def loads_under_sglang(row, load, ranks, per_node):
    """With an all-to-all back end, a rank prefers its own instance, and then the first on its node."""
    rank_of_slot = np.arange(len(row)) * ranks // len(row)
    by_rank = np.zeros(ranks)
    for expert, sender in itertools.product(range(len(load)), range(ranks)):
        holders = rank_of_slot[np.array(row) == expert]
        near = holders[holders // per_node == sender // per_node]
        if sender in holders:
            holders = [sender]
        elif 0 < len(near) < len(holders):
            holders = near[:1]
        by_rank[holders] += load[expert] / ranks / len(holders)
    return by_rank


@pytest.mark.parametrize(("nodes", "options"), [(1, []), (2, []), (3, []), (4, ["--within-nodes"])])
def test_sglang_loads_the_ranks_as_they_were_priced(tmp_path, command, nodes, options):
    loads = (1000 * np.random.default_rng(0).lognormal(0, 1.2, (3, 64))).astype(int)
    cluster = ["--nodes", nodes, "--ranks-per-node", 4, "--expert-parallel", 4 * nodes, "--spare-slots", 2, *options]
    job = ["place", dump(tmp_path, loads), *cluster, "--format", "sglang", "-o", tmp_path / "p.json", "--json"]
    result = json.loads(command(*job))
    assert f"--ep-dispatch-algorithm dynamic --tp-size {4 * nodes}" in result["sglang_flags"]
    rows = json.loads((tmp_path / "p.json").read_text())["physical_to_logical_map"]
    served = [loads_under_sglang(row, load, 4 * nodes, 4) for row, load in zip(rows, loads, strict=True)]
    busiest = max(by_rank.max() / by_rank.mean() for by_rank in served)
    assert busiest == pytest.approx(result["placed"]["busiest_rank"])
    assert busiest < (1.4 if options else 1.1)


@pytest.mark.parametrize(("setup", "slots"), [({}, 3), ({"data_parallel": "fsdp"}, 2), ({"stacked": False}, 2)])
def test_experts_are_redundant_only_if_the_recorded_job_takes_that(tmp_path, command, setup, slots):
    popularity = np.array([900, 400, *[100] * 6])
    setup = SETUP | {"dispatch": {"rebalance": "False"}} | setup
    Job(popularity=popularity, steps=1, per_node=4, setup=setup).write(tmp_path)
    sizes = {"ffn": 2048, "tokens": 65536, "top_k": 2}
    assert {len(held) for held in mc.place_experts(tmp_path, **sizes).layers["blocks.0.moe"]} == {slots}


def test_without_spare_slots_experts_that_do_not_divide_are_not_redundant(tmp_path):
    loads = np.array([[900, 800, 700, 10, 10, 10, 10, 10, 10, 10]])
    placed = mc.place_experts(dump(tmp_path, loads), ranks_per_node=4, expert_parallel=4, spare_slots=0)
    (expert_map,) = placed.layers.values()
    assert [len(held) for held in expert_map] == [3, 3, 3, 1]
    assert busiest_share(expert_map, loads[0]) == pytest.approx(900 * 4 / loads.sum())
