"""What `plan` and `place` predict and recommend, against what real ranks then send and keep."""

import itertools
import json
import sys
import time

import numpy as np
import pytest
import torch
from helpers import FP8, own_tokens, small_layer
from ranks import topology
from recordings import record, report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import moe_comm as mc
from moe_comm.cli import main

SETTINGS = {
    "flat": {"hierarchical": False},
    "hierarchical": {},
    "hierarchical, FP8 wire": {"wire_dtype": FP8},
    "flat, padded": {"hierarchical": False, "padded": True, "max_tokens": 300},
    "hierarchical, capacity 0.6": {"capacity_factor": 0.6},
    "hierarchical, padded, capacity 0.6": {"capacity_factor": 0.6, "padded": True, "max_tokens": 300},
}


@pytest.mark.slow
def test_a_one_node_trace_predicts_two_nodes_under_each_setting(four_ranks, tmp_path, command):
    four_ranks.run(record, tmp_path / "one node", ranks_per_node=4)
    cluster = ["--nodes", 2, "--ranks-per-node", 2, "--ep", 4, "--capacity-factor", 0.6, "--across", "ethernet-100g"]
    plan = json.loads(command("plan", tmp_path / "one node", *cluster, "--json"))
    predicted = {setting["name"]: setting for setting in plan["settings"]}
    for name, options in SETTINGS.items():
        four_ranks.run(record, tmp_path / name, **options)
        actual = report(command, tmp_path / name)
        for figure in ("inter_node_bytes", "intra_node_bytes"):
            assert 3 * predicted[name][figure] == pytest.approx(actual[figure], rel=0.05), (name, figure)
        assert predicted[name]["dropped_share"] == pytest.approx(actual["dropped_share"], abs=1e-3)
    assert mc.DispatchConfig(**plan["recommended"]).hierarchical
    assert "The answer is dp" in command("plan", tmp_path / "one node", "--nodes", 128, "--ranks-per-node", 8)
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


@pytest.mark.slow
def test_plan_follows_the_recorded_groups_and_passes(four_ranks, tmp_path, command):
    four_ranks.run(staged_and_evaluated, tmp_path)
    predicted = json.loads(command("plan", tmp_path, "--json"))["settings"][0]
    assert predicted["inter_node_bytes"] == pytest.approx(report(command, tmp_path)["inter_node_bytes"], rel=0.03)
    assert predicted["inter_node_bytes"] > predicted["intra_node_bytes"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
def test_a_transformers_model_on_one_device_plans_a_cluster(tmp_path, command, converted):
    pytest.importorskip("transformers")
    from hf_models import small_model, token_ids

    model = small_model("qwen3_moe").eval()
    with mc.record_traffic(mc.hf.convert(model) if converted else model, tmp_path):
        model.generate(token_ids(0), max_new_tokens=3, min_new_tokens=3)
    loads = {layer["name"]: sum(layer["load"]) for layer in report(command, tmp_path)["by_layer"]}
    assert loads == {f"model.layers.{number}.mlp.experts": 2 * (5 + 2) * 2 for number in range(2)}
    plan = json.loads(command("plan", tmp_path, "--ranks", 8, "--nodes", 2, "--ep", 8, "--tokens", 4096, "--json"))
    sent = {setting["name"]: setting["inter_node_bytes"] for setting in plan["settings"]}
    assert 0 < sent["hierarchical, FP8 wire"] < sent["hierarchical"] < sent["flat"]


def write_trace(folder, routes, experts, hidden=16, ffn=8, training=False, **dispatch):
    """Of one layer in one process. `routes` is `[steps, tokens, k]`."""
    layer = mc.MoE(
        mc.TopKRouter(hidden, experts, routes.shape[2]),
        mc.Experts(hidden, ffn, experts),
        dispatch=mc.DispatchConfig(**dispatch),
    )
    with mc.record_traffic(layer, folder) as recorder, torch.set_grad_enabled(training):
        for ids in torch.from_numpy(routes):
            x = torch.ones(len(ids), hidden, requires_grad=training)
            layer(x, routing=mc.Routing(ids, torch.ones(ids.shape)))
            recorder.step()
    return folder


def drawn(scores, top_k, steps=4, tokens=500):
    return np.argsort(-(scores + np.random.default_rng(0).gumbel(size=(steps, tokens, scores.shape[-1]))))[..., :top_k]


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Inference with 16 experts, of which nearly every token chooses the first."""
    return write_trace(tmp_path_factory.mktemp("skewed"), drawn(-1.5 * np.log(np.arange(1, 17)), 2), 16)


LARGE = ["--hidden", 4096, "--ffn", 2048, "--dtype", "bf16"]
EXPERT_BYTES = 3 * 4096 * 2048 * 2


def as_json(command, *words):
    return json.loads(command(*words, "--json"))


def test_the_busiest_ranks_compute_is_priced(tmp_path, command):
    write_trace(tmp_path, np.zeros((2, 100, 1), int), 4)
    job = ["plan", tmp_path, "--ranks-per-node", 4, "--ep", 4, *LARGE, "--tflops", 100]
    flat = as_json(command, *job, "--tokens", 10000)["settings"][0]
    assert flat["compute_seconds"] == pytest.approx(40000 * EXPERT_BYTES / 100e12)  # Two operations for two bytes.
    assert flat["total_seconds"] == pytest.approx(
        flat["seconds"] + flat["compute_seconds"] - flat["lending_seconds_saved"]
    )
    assert 0 < flat["lending_seconds_saved"] < 0.75 * (flat["seconds"] + flat["compute_seconds"])
    one, two = (as_json(command, *job, "--tokens", tokens)["settings"][0]["compute_seconds"] for tokens in (1, 2))
    assert one == two  # Reading the weights takes longer.


def test_an_inference_trace_predicts_training_and_the_reverse(tmp_path, command, skewed):
    write_trace(tmp_path, drawn(-1.5 * np.log(np.arange(1, 17)), 2), 16, training=True)
    cluster = ["--nodes", 2, "--ranks-per-node", 4]
    served, trained = (as_json(command, "plan", trace, *cluster) for trace in (skewed, tmp_path))
    assert (served["training"], trained["training"]) == (False, True)
    assert as_json(command, "plan", skewed, *cluster, "--training") == trained
    assert as_json(command, "plan", tmp_path, *cluster, "--inference") == served
    assert "add --training" in command("plan", skewed, *cluster)


def saved_for_backward(folder, **dispatch):
    layer = mc.MoE(mc.TopKRouter(256, 16, 4), mc.Experts(256, 256, 16), dispatch=mc.DispatchConfig(**dispatch))
    mc.parallelize(layer, topology(None, 2), data_parallel=None)
    x, kept = own_tokens(200, 256).requires_grad_(), {}
    ids = torch.from_numpy(drawn(np.zeros(16), 4, 1, 200)[0])

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with mc.record_traffic(layer, folder), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x, routing=mc.Routing(ids, torch.ones(200, 4)))
    for tensor in (x, *layer.parameters()):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(kept.values())


@pytest.mark.slow
def test_the_buffers_are_what_the_layer_keeps(four_ranks, tmp_path, command):
    for name, options in {"hierarchical": {}, "hierarchical, padded": {"padded": True, "max_tokens": 200}}.items():
        kept = four_ranks.run(saved_for_backward, tmp_path / name, **options)
        settings = as_json(command, "plan", tmp_path / name, "--ep", 4)["settings"]
        predicted = {setting["name"]: setting for setting in settings}
        assert predicted[name]["buffer_bytes"] == pytest.approx(max(kept), rel=0.05)


@pytest.mark.slow
def test_place_keeps_a_running_jobs_layout_and_plan_compares_it(four_ranks, tmp_path, command):
    four_ranks.run(record, tmp_path / "trace")
    plan = as_json(command, "plan", tmp_path / "trace")
    assert {layout["layout"]["expert"] for layout in plan["layouts"]} == {1, 2, 4}
    assert plan["expert_parallel"] < 4  # Such small experts cost less to replicate than tokens cost to send.
    assert "The recorded job has dp4 tp1 pp1 ep4, which is predicted" in command("plan", tmp_path / "trace")
    assert as_json(command, "place", tmp_path / "trace", "-o", tmp_path / "p.json")["expert_parallel"] == 4


def test_padding_comes_with_a_warning_and_only_if_it_is_faster_and_small(command, skewed):
    job = ["plan", skewed, "--nodes", 2, "--ranks-per-node", 4, "--ep", 8]
    plan = as_json(command, *job)  # Such small rows take less time than the exchange of counts.
    assert plan["recommended"]["max_tokens"] == 500
    assert "max_tokens=500 is the longest call in this trace. A call with more tokens" in plan["warnings"][0]
    assert f"Warning: {plan['warnings'][0]}" in command(*job)

    large = as_json(command, *job, *LARGE, "--tokens", 65536, "--latency", "100s")
    totals = {s["name"]: s["total_seconds"] for s in large["settings"] if s["name"].endswith(("flat", "al", "padded"))}
    assert min(totals, key=totals.get) == "hierarchical, padded"
    assert ("padded" not in large["recommended"], large["warnings"]) == (True, [])

    plan = as_json(command, *job, *LARGE, "--tokens", 4096, "--across", "ethernet-100g")
    config = {key: value for key, value in plan["recommended"].items() if key != "chunks"}
    exact = [s for s in plan["settings"] if not {"wire_dtype", "capacity_factor"} & set(s["config"])]
    assert min(exact, key=lambda setting: setting["total_seconds"])["config"] == config


def test_redundant_experts_come_only_where_they_pay_and_their_memory_is_stated(tmp_path, command, skewed):
    job = ["place", skewed, "-o", tmp_path / "p.json", "--ranks-per-node", 8, "--ep", 8, *LARGE, "--training"]
    many = as_json(command, *job, "--tokens", 16384)
    assert (many["placed"]["redundant_bytes"], many["placed"]["redundant_share"]) == (EXPERT_BYTES, 0.5)
    assert many["placed"]["total_seconds"] < 0.95 * many["contiguous"]["total_seconds"]
    assert "add 50.33 MB of weights to each rank, which is 50% more memory" in command(*job, "--tokens", 16384)

    few = as_json(command, *job, "--tokens", 64)  # Exchanging the gradients would take longer than the layer.
    assert (few["placed"]["redundant_bytes"], few["warnings"]) == (0, [])
    assert few["placed"]["total_seconds"] <= few["contiguous"]["total_seconds"]

    assert "Warning: this placement is predicted to be slower" in command(*job, "--tokens", 64, "--spare-slots", 1)
    sizes = {"hidden": 4096, "ffn": 2048, "dtype": torch.bfloat16, "tokens": 64, "training": True}
    with pytest.warns(UserWarning, match="spare_slots=1 is predicted to be slower"):
        forced = mc.place_experts(skewed, ranks_per_node=8, spare_slots=1, **sizes)
    assert (forced, len(forced.layers[""][0])) == (mc.Placement.load(tmp_path / "p.json"), 3)
    assert len(mc.place_experts(skewed, ranks_per_node=8, **sizes).layers[""][0]) == 2
    plan = as_json(command, "plan", *job[1:2], *job[4:], "--tokens", 64, "--placement", tmp_path / "p.json")
    assert "slower than contiguous experts" in plan["warnings"][-1]


def test_a_placement_must_beat_lending_only_if_the_job_lends(tmp_path, command):
    for rebalance in (None, False):
        trace = write_trace(tmp_path / str(rebalance), np.zeros((1, 50, 1), int), 4, rebalance=rebalance)
        job = ["--ranks-per-node", 4, "--ep", 4, *LARGE, "--tokens", 16384, "-o", tmp_path / "p.json"]
        saved = as_json(command, "place", trace, *job)["contiguous"]["lending_seconds_saved"]
        assert (saved > 0) == (rebalance is None)


def test_steps_without_sampled_routes_are_placed_by_their_loads(tmp_path, command):
    write_trace(tmp_path, drawn(-np.log(np.arange(1, 9)), 2), 8)
    job = ["place", tmp_path, "--ranks-per-node", 4, "--ep", 4, "-o", tmp_path / "p.json"]
    with_routes = as_json(command, *job)
    (tmp_path / "rank-00000.routes").unlink()
    for figure in ("compute_seconds", "seconds", "busiest_rank"):
        assert as_json(command, *job)["placed"][figure] == pytest.approx(with_routes["placed"][figure], rel=0.05)


def test_even_routing_keeps_contiguous_experts(tmp_path, command):
    write_trace(tmp_path, np.arange(800).reshape(1, 400, 2) % 8, 8)
    text = command("place", tmp_path, "-o", tmp_path / "p.json", "--ranks", 4, "--nodes", 2, "--ep", 4, *LARGE)
    assert "It keeps contiguous experts" in text
    assert mc.Placement.load(tmp_path / "p.json").layers == {"": ((0, 1), (2, 3), (4, 5), (6, 7))}


def test_a_routers_groups_stay_on_their_nodes(tmp_path, command):
    scores = np.tile([3, 2.5, 0, 0, 0, 0, 0, 0], 2) + 50 * (np.arange(16) // 8 == np.arange(500)[:, None] % 2)
    write_trace(tmp_path, drawn(scores, 4), 16)
    job = ["--ranks", 8, "--nodes", 2, "--ep", 8, *LARGE, "--tokens", 16384, "--across", "ethernet-100g"]
    result = as_json(command, "place", tmp_path, "-o", tmp_path / "p.json", *job, "--spare-slots", 1)
    assert result["placed"]["inter_node_bytes"] == pytest.approx(result["contiguous"]["inter_node_bytes"], rel=1e-3)
    assert result["placed"]["busiest_rank"] < 1.1 < 1.5 < result["contiguous"]["busiest_rank"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan --capacity-factor 1e308", "from 0.001 to 1,000, not 1e+308"),
        *((f"plan --capacity-factor {value}", "capacity-factor must be from") for value in ("nan", "inf", "0", "-1")),
        *((f"place --tflops {value}", "tflops must be from") for value in ("nan", "inf", "0", "1e-320")),
        *((f"plan --{flag} {10**24}", "may be up to") for flag in ("tokens", "hidden", "ffn", "top-k")),
        *((f"place --{flag} {10**24}", "up to 1,024 ranks") for flag in ("nodes", "ranks-per-node")),
        (f"place --expert-parallel {10**24}", "must divide"),
        ("place --spare-slots -1", "0 or more"),
        (f"place --nodes 128 --ranks-per-node 8 --expert-parallel 1024 --spare-slots {10**24}", "up to 8,192"),
        ("place --ranks-per-node 3 --expert-parallel 3 --within-nodes", "16 experts must divide among the 3 ranks"),
        ("place --output .", "must name a file"),
        ("plan --top-k 4", "has top-2 routes"),
    ],
)
def test_what_is_past_the_limits_is_refused(tmp_path, command, skewed, words, message):
    name, *options = words.split()
    assert message in command(name, skewed, *["-o", tmp_path / "p.json"] * (name == "place"), *options, fails=True)
    assert not list(tmp_path.iterdir())


def test_the_extremes_within_the_limits_give_finite_figures(command, skewed):
    largest = ["--tokens", 2**24, "--hidden", 10**7, "--ffn", 10**7, "--capacity-factor", 1000, "--tflops", 1e-6]
    smallest = ["--tokens", 1, "--hidden", 1, "--ffn", 1, "--capacity-factor", 0.001, "--tflops", 1e9]
    for sizes in (largest, smallest):
        text = command("plan", skewed, "--nodes", 4, "--ranks-per-node", 4, "--training", "--json", *sizes)
        settings = json.loads(text, parse_constant=pytest.fail)["settings"]
        assert all(setting["total_seconds"] > 0 for setting in settings)


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_progress_goes_to_stderr(tmp_path, capsys, monkeypatch, on_a_terminal):
    np.save(tmp_path / "routes.npy", drawn(np.zeros(4), 2, 8, 20))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_a_terminal)
    if not on_a_terminal:
        monkeypatch.setattr(time, "monotonic", itertools.count(step=10).__next__)
    assert main(["plan", str(tmp_path), "--hidden", "8", "--ranks-per-node", "2", "--json"]) == 0
    out, errors = capsys.readouterr()
    assert json.loads(out)["settings"]
    if on_a_terminal:
        assert "Pricing layers" in errors
        assert "100%" in errors
    else:
        assert errors.splitlines() == [f"Pricing layers: {done} of 20" for done in (1, 6, 11, 16)]
