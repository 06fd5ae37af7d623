"""What `plan` predicts, against what real ranks then send."""

import json

import pytest
import torch
from helpers import FP8, own_tokens, small_layer
from recordings import record, report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import moe_comm as mc

pytestmark = pytest.mark.slow

SETTINGS = {
    "flat": {"hierarchical": False},
    "hierarchical": {},
    "hierarchical, FP8 wire": {"wire_dtype": FP8},
    "flat, padded": {"hierarchical": False, "padded": True, "max_tokens": 300},
    "hierarchical, capacity 0.6": {"capacity_factor": 0.6},
    "hierarchical, padded, capacity 0.6": {"capacity_factor": 0.6, "padded": True, "max_tokens": 300},
}


def test_a_one_node_trace_predicts_two_nodes_under_each_setting(four_ranks, tmp_path, command):
    four_ranks.run(record, tmp_path / "one node", ranks_per_node=4)
    cluster = ["--nodes", 2, "--ranks-per-node", 2, "--capacity-factor", 0.6, "--across", "ethernet-100g"]
    plan = json.loads(command("plan", tmp_path / "one node", *cluster, "--json"))
    predicted = {setting["name"]: setting for setting in plan["settings"]}
    for name, options in SETTINGS.items():
        four_ranks.run(record, tmp_path / name, **options)
        actual = report(command, tmp_path / name)
        for figure in ("inter_node_bytes", "intra_node_bytes"):
            assert 3 * predicted[name][figure] == pytest.approx(actual[figure], rel=0.05), (name, figure)
        assert predicted[name]["dropped_share"] == pytest.approx(actual["dropped_share"], abs=1e-3)
    assert mc.DispatchConfig(**plan["recommended"]).hierarchical
    assert "Recommended: DispatchConfig(" in command(
        "plan", tmp_path / "one node", "--nodes", 128, "--ranks-per-node", 8
    )
    assert "up to 1,024 ranks" in command("plan", tmp_path / "one node", "--nodes", 1000, fails=True)


def staged_and_evaluated(folder):
    """Each node holds one rank of both pipeline stages, and small evaluation batches follow each step."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "pp"))
    stage = nn.ModuleDict({f"layer{mesh.get_local_rank('pp')}": (layer := small_layer(hidden=128))})
    mc.parallelize(stage, mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp", ranks_per_node=2), data_parallel=None)
    with mc.record_traffic(stage, folder):
        layer(own_tokens(1000, 128).requires_grad_()).sum().backward()
        for _ in range(3):
            torch.no_grad()(layer)(own_tokens(50, 128))


def test_plan_follows_the_recorded_groups_and_passes(four_ranks, tmp_path, command):
    four_ranks.run(staged_and_evaluated, tmp_path)
    predicted = json.loads(command("plan", tmp_path, "--json"))["settings"][0]
    assert predicted["inter_node_bytes"] == pytest.approx(report(command, tmp_path)["inter_node_bytes"], rel=0.03)
    assert predicted["inter_node_bytes"] > predicted["intra_node_bytes"] == 0


@pytest.mark.parametrize("converted", [False, True])
def test_a_transformers_model_on_one_device_plans_a_cluster(tmp_path, command, converted):
    pytest.importorskip("transformers")
    from hf_models import small_model, token_ids

    model = small_model("qwen3_moe").eval()
    with mc.record_traffic(mc.hf.convert(model) if converted else model, tmp_path):
        model.generate(token_ids(0), max_new_tokens=3, min_new_tokens=3)
    loads = {layer["name"]: sum(layer["load"]) for layer in report(command, tmp_path)["by_layer"]}
    assert loads == {f"model.layers.{number}.mlp.experts": 2 * (5 + 2) * 2 for number in range(2)}
    plan = json.loads(command("plan", tmp_path, "--nodes", 2, "--ranks-per-node", 4, "--tokens", 4096, "--json"))
    sent = {setting["name"]: setting["inter_node_bytes"] for setting in plan["settings"]}
    assert 0 < sent["hierarchical, FP8 wire"] < sent["hierarchical"] < sent["flat"]
