"""Computing a placement, training under one, and moving to another."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from hypothesis import given
from hypothesis import strategies as st
from models import Model, optimizer_for, train, whole_state
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.dispatch.placement.expert_map import contiguous_map, instances
from moe_comm.dispatch.placement.physical import to_physical
from moe_comm.tools.plan.affinity import ExpertAffinity, physical_routes
from moe_comm.tools.plan.packing import pack, pack_within_nodes

SAMPLE = Path(__file__).parents[1] / "samples/placement-1.json"
SHUFFLED = mc.Placement({"blocks.1.moe": [[7, 0, 2, 5], [1, 3, 4, 6]]})
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def rank_loads(expert_map, load):
    counts = instances(expert_map)
    return np.array([sum(load[expert] / counts[expert] for expert in held) for held in expert_map])


def nodes_visited(expert_map, routes, per_node):
    node = {expert: rank // per_node for rank, held in enumerate(expert_map) for expert in held}
    return np.mean([len({node[expert] for expert in route}) for route in routes])


def draw_routes(scores, top_k, seed=0):
    return np.argsort(-(scores + np.random.default_rng(seed).gumbel(size=scores.shape)), axis=1)[:, :top_k]


@pytest.mark.parametrize(
    ("experts", "ranks", "per_node", "top_k", "slots"), [(64, 4, 2, 8, 16), (16, 8, 8, 2, 3), (256, 64, 8, 8, 5)]
)
def test_zipf_routing_is_evened_out_within_five_percent(experts, ranks, per_node, top_k, slots):
    scores = np.tile(-np.log(np.arange(1, experts + 1)), (8000, 1))
    routes, unseen = draw_routes(scores, top_k), draw_routes(scores, top_k, seed=1)
    load = np.bincount(routes.ravel(), minlength=experts)
    expert_map = pack(load, routes, np.arange(ranks) // per_node, slots)
    assert rank_loads(contiguous_map(experts, ranks), load).max() > 1.5 * load.sum() / ranks
    assert rank_loads(expert_map, load).max() < 1.05 * load.sum() / ranks
    mean = load.sum() / ranks
    noise = np.sqrt(2 * mean)  # of the difference between two counts
    assert rank_loads(expert_map, np.bincount(unseen.ravel(), minlength=experts)).max() < 1.05 * mean + 3 * noise


def test_experts_that_are_chosen_together_end_up_on_one_node():
    topics = np.random.default_rng(0).permutation(32) % 4
    routes = draw_routes(8.0 * (topics == np.arange(4000)[:, None] % 4), 4)
    expert_map = pack(np.bincount(routes.ravel()), routes, np.arange(8) // 2, 4)
    assert nodes_visited(contiguous_map(32, 8), routes, 2) > 2.5
    assert nodes_visited(expert_map, routes, 2) < 1.05


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(0, 9), st.integers(0, 99))
def test_any_placement_is_valid(nodes, per_node, per_rank, spare, seed):
    ranks, luck = nodes * per_node, np.random.default_rng(seed)
    routes = np.minimum(luck.geometric(0.3, (seed, 2)) - 2, ranks * per_rank - 1)
    load = np.bincount(routes[routes >= 0], minlength=ranks * per_rank)
    anywhere = pack(load, routes, np.arange(ranks) // per_node, min(per_rank + spare, len(load)))
    within = pack_within_nodes(load, np.arange(ranks) // per_node, min(per_rank + spare, per_rank * per_node))
    for expert_map in (anywhere, within):
        assert mc.Placement({"a": expert_map}).expert_map("a", ranks * per_rank, ranks) == expert_map
    assert all(
        expert // (per_rank * per_node) == rank // per_node for rank, held in enumerate(within) for expert in held
    )
    as_in_the_layer = to_physical(anywhere, torch.from_numpy(routes), 0)
    assert physical_routes(np.ravel(anywhere), routes).tolist() == as_in_the_layer.tolist()


@given(st.integers(2, 6), st.integers(1, 3), st.integers(1, 4), st.integers(0, 99))
def test_the_gain_of_a_swap_is_what_counting_again_gives(homes, per_home, top_k, seed):
    count, luck = homes * per_home, np.random.default_rng(seed)
    routes = draw_routes(np.zeros((30, count + 1)), top_k, seed) - 1
    home, movable = luck.permutation(count) % homes, np.flatnonzero(luck.random(count) < 0.8)

    def pairs_and_visits(home):
        shares = np.array([np.bincount(home[route[route >= 0]], minlength=homes) for route in routes])
        return np.array([(shares * (shares - 1)).sum() / 2, -np.count_nonzero(shares)])

    if len(movable):
        affinity = ExpertAffinity(routes, count, movable)
        gains = np.stack([affinity.pairs_joined(home), affinity.visits_saved(home)], 2)
        for a, b in np.argwhere(home[movable, None] != home[movable])[:8]:
            swapped = home.copy()
            swapped[movable[[a, b]]] = home[movable[[b, a]]]
            assert gains[a, b].tolist() == (pairs_and_visits(swapped) - pairs_and_visits(home)).tolist()


def trains_alike_while_experts_move(folder):
    alone = Model()
    expected = train(alone, optimizer_for(alone), range(12), alone=True)
    model = mc.parallelize(Model(), topology(2), placement=SHUFFLED)
    optimizer = optimizer_for(model)
    curve = [train(model, optimizer, range(3))]
    kept_graph = model(torch.zeros(1, 8, dtype=torch.long)).sum()  # As a loop's last loss is.
    (0 * kept_graph).backward(), optimizer.zero_grad()
    for router in (block.moe.router for block in model.module.blocks.values()):
        router.load.zero_()

    mc.move_experts(model, SAMPLE, optimizer)
    curve.append(train(model, optimizer, range(3, 6)))
    experts = model.module.blocks["0"].moe.experts
    everyones = topology().world.gather_objects(
        dict(zip(experts.local_experts, experts.down_proj.detach(), strict=True))
    )
    assert len(experts.local_experts) == 5
    assert all(torch.equal(theirs[expert], everyones[0][expert]) for theirs in everyones for expert in (0, 3))

    mc.save_checkpoint(folder, model, optimizer)
    everywhere = mc.Placement({"blocks.0.moe": [[0, 1, 7], [2, 3, 7], [4, 5, 7], [6, 0, 7]]})
    model = mc.parallelize(Model(seed=5), topology(4), placement=everywhere)
    mc.load_checkpoint(folder, model, optimizer := optimizer_for(model))
    curve.append(train(model, optimizer, range(6, 9)))
    mc.move_experts(model, None, optimizer)
    curve.append(train(model, optimizer, range(9, 12)))
    assert_close(torch.cat(curve), expected, **CLOSE)
    assert_close(whole_state(model), alone.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_training_is_the_same_under_placements_moves_and_checkpoints(four_ranks, tmp_path):
    four_ranks.run(trains_alike_while_experts_move, tmp_path)


def places_from_its_own_trace(folder):
    layer = mc.parallelize(
        mc.MoE(mc.TopKRouter(16, 8, 2), mc.Experts(16, 256, 8)), topology(None, 2), data_parallel=None
    )
    scores = np.tile(-1.5 * np.log(np.arange(1, 9)), (2000, 1))
    routing = mc.Routing(
        torch.from_numpy(draw_routes(scores, 2, dist.get_rank())), torch.ones(2000, 2, requires_grad=True)
    )
    x, outputs = own_tokens(2000, 16), []
    for name in ("before", "after"):
        with mc.record_traffic(layer, folder / name):
            outputs.append(layer(x, routing=routing))
            outputs[-1].sum().backward()
        dist.barrier()
        placement = mc.place_experts(folder / "before", links=mc.LinkProfile.preset(), tflops=0.001)  # Copies then pay.
        mc.move_experts(layer, placement, optimizer=None)
    assert_close(*outputs)


def test_a_job_evens_itself_out_from_its_own_trace(four_ranks, tmp_path, command):
    four_ranks.run(places_from_its_own_trace, tmp_path)
    before, after = (json.loads(command("report", tmp_path / name, "--json")) for name in ("before", "after"))
    assert before["by_layer"][0]["busiest_rank"] > 2
    assert after["by_layer"][0]["busiest_rank"] < 1.05
    assert after["by_layer"][0]["load"] == before["by_layer"][0]["load"]

    assert after["by_pass"]["copies"]["inter_node_bytes"] > 0.1 * after["inter_node_bytes"]
    prices = ["--inside", "nvlink4", "--tflops", 0.001]
    assert "placed" in command("place", tmp_path / "before", "-o", tmp_path / "placement.json", *prices)
    plan = json.loads(command("plan", tmp_path / "before", "--placement", tmp_path / "placement.json", "--json"))
    predicted = next(setting for setting in plan["settings"] if setting["name"] == "hierarchical")
    assert predicted["inter_node_bytes"] == pytest.approx(after["inter_node_bytes"], rel=0.05)


def copies_from_different_seeds():
    torch.manual_seed(dist.get_rank())
    experts = mc.parallelize(
        small_layer(4), topology(), placement=mc.Placement({"": [[0, 1, 3], [0, 2, 3]]})
    ).module.experts
    return experts.down_proj[::2].tolist()


def test_copies_start_equal_whatever_the_ranks_seeds(two_ranks):
    first, second = two_ranks.run(copies_from_different_seeds)
    assert first == second


def refuses_what_cannot_be_placed():
    model = mc.parallelize(Model(), topology())
    optimizer = optimizer_for(model)
    optimizer.state[mc.expert_parameters(model)[0]]["blocks"] = torch.ones(7)
    with pytest.raises(ValueError, match=r"AdamW's blocks of shape \[7\] cannot be split by expert"):
        mc.move_experts(model, SHUFFLED, optimizer)
    with pytest.raises(ValueError, match="placement must be the same on every rank"):
        mc.parallelize(Model(), topology(), placement=SHUFFLED if dist.get_rank() else None)
    with pytest.raises(ValueError, match=r"has the layer 'blocks\.1\.moe', but the model's are \[''\]"):
        mc.parallelize(small_layer(), topology(), placement=SHUFFLED)
    with pytest.raises(ValueError, match=r"puts 8 experts .* on 2 ranks, but there are 8 experts and 1 ranks"):
        mc.parallelize(Model(), topology(1), placement=SHUFFLED)
    with pytest.raises(ValueError, match=r"a list of modules .* cannot be redundant"):
        mc.parallelize(Model(modules=True), topology(), placement=SAMPLE)


def test_placements_that_do_not_fit_are_refused(two_ranks):
    two_ranks.run(refuses_what_cannot_be_placed)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[0], [1, 2]], r"equally many experts on each rank, or as many as .* but has \[1, 2\]"),
        ([[0, 1, 2], [0, 3]], "equally many experts on each rank"),
        ([[], []], "equally many experts on each rank"),
        ([[0, 0], [1, 2]], "expert 0 twice on rank 0"),
        ([[0, 1], [3, 4]], "expert 2 on no rank"),
        ([[0, 1], [2, -1]], "names the expert -1"),
        ([[0, 1], [2, True]], "names the expert True"),
        ([0, 1], "a list of experts for each rank"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, ranks, message):
    (tmp_path / "p.json").write_text(json.dumps({"format": "moe_comm placement", "version": 1, "layers": {"a": ranks}}))
    with pytest.raises(ValueError, match=rf"p\.json: layer 'a' .*{message}"):
        mc.Placement.load(tmp_path / "p.json")


def test_format_1_opens_also_as_an_editor_saves_it(tmp_path):
    expected = mc.Placement({"blocks.0.moe": [[0, 1, 3, 4, 6], [0, 2, 3, 5, 7]]})
    assert mc.Placement.load(SAMPLE) == expected
    edited = SAMPLE.read_text().replace("7]", '"7",], // by hand\n')
    (tmp_path / "edited.json").write_text(edited, encoding="utf-16", newline="\r\n")
    assert mc.Placement.load(tmp_path / "edited.json") == expected
    expected.save(tmp_path / "saved.json")
    assert mc.Placement.load(tmp_path / "saved.json") == expected
