"""The layer, `plan`, `cost` and `bench` read one price list, so what they assume must agree."""

import dataclasses
import itertools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_comm as mc
from moe_comm.dispatch import defaults
from moe_comm.dispatch.wire import Wire
from moe_comm.pricing.dispatch import seconds_per_byte, share_reaching
from moe_comm.pricing.experts import ExpertWork
from moe_comm.pricing.hardware import GPU, hardware_behind
from moe_comm.pricing.presets import MODELS, PRESETS
from moe_comm.pricing.rows import training_rows
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.stage import Stage
from moe_comm.tools.cost.step_traffic import chunks_of, takes_two_hops
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Strategy
from moe_comm.tools.diagnostics.dry_run import dry_run
from moe_comm.tools.plan.cluster import TargetCluster

ETHERNET = mc.LinkProfile.preset(across_nodes="ethernet-100g")
MOE_MODELS = sorted(MODELS.keys() & PRESETS.keys())


def hierarchy_of(nodes, ranks_per_node, profile):
    cluster = TargetCluster(nodes, ranks_per_node, nodes * ranks_per_node)
    return cluster.layout(0, cluster.expert_parallel, mc.DispatchConfig(), profile).hierarchy


def test_pricing_imports_no_torch():
    modules = [f"moe_comm.pricing.{file.stem}" for file in Path(mc.pricing.__file__).parent.glob("[a-z]*.py")]
    assert "moe_comm.pricing.hardware" in modules
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(("backend", "device"), [("gloo", "cpu"), ("nccl", "cuda")])
def test_cost_step_assumes_the_hops_and_chunks_that_the_layer_chooses(backend, device):
    links, seen = dataclasses.replace(ETHERNET, backend=backend), set()
    models = [find_model(name).architecture.model for name in ("mixtral", "qwen3-moe")]
    models.append(dataclasses.replace(models[1], hidden=100, top_k=1))
    sizes, lengths = [(1, 8), (2, 4), (8, 1), (8, 8)], [100, 1500, 3000, 6000, 20000, 100000]
    for model, (nodes, per_node), profile, length in itertools.product(models, sizes, [None, links], lengths):
        ranks = nodes * per_node
        cluster = Cluster(nodes, per_node, links, hardware_behind(links), memory=1, profile=profile)
        stage = Stage(Job(model, Batch(ranks, length), cluster), Strategy(ranks, expert=ranks))
        hierarchy = hierarchy_of(nodes, per_node, profile)
        wire = Wire(torch.bfloat16, model.hidden, model.top_k, torch.float32)
        two_hops = hierarchy.has_two_hops and defaults.wants_two_hops(hierarchy, model.top_k)
        chunks = defaults.chunk_count(hierarchy, stage.held_experts, wire, torch.device(device), length)
        assert (takes_two_hops(stage), chunks_of(stage)) == (two_hops, chunks)
        seen.add((two_hops, chunks))
    assert seen == set(itertools.product([False, True], [1, 2, 4, 8]))


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ranks"), [("qwen3-moe", 8), ("qwen3-moe", 16), ("gpt-oss-120b", 16)])
def test_cost_step_predicts_the_bytes_that_a_dry_run_sends(command, preset, ranks):
    line = f"cost step --model {preset} --layers 1 --ranks {ranks} --batch {ranks} --tp 1 --ep {ranks} --json"
    traffic = json.loads(command(*shlex.split(line)))["layouts"][0]["traffic"]
    (predicted,) = (item["bytes_per_rank"] for item in traffic if item["parallelism"] == "expert")
    counted = dry_run(PRESETS[preset], torch.bfloat16, mc.DispatchConfig(), ranks)
    assert predicted == pytest.approx(1e9 * counted["sent_gb"], rel=0.01)


@pytest.mark.parametrize(("dtype", "backend"), [("bf16", "nccl"), ("fp32", "nccl"), ("fp32", "gloo")])
def test_plan_and_cost_step_price_the_same_layer_alike(tmp_path, command, dtype, backend):
    tokens, hidden, ffn, experts, top_k = 4096, 2048, 1024, 16, 4
    scores = np.random.default_rng(0).random((32768, 1, experts))
    np.save(tmp_path / "routes.npy", scores.argsort()[..., :top_k])
    job = shlex.split(f"--nodes 2 --ranks-per-node 4 --hidden {hidden} --dtype {dtype} --backend {backend} --json")
    plan = json.loads(command("plan", tmp_path, *job, "--ffn", ffn, "--tokens", tokens, "--training"))
    (planned,) = (setting for setting in plan["settings"] if setting["name"] == "hierarchical")

    def step(ffn):
        shape = f"--layers 1 --experts {experts} --top-k {top_k} --expert-ffn {ffn} --batch 8 --tp 1 --ep 8 --no-fsdp"
        return json.loads(command("cost", "step", *job, *shlex.split(shape)))["layouts"][0]

    narrow, wide = step(ffn), step(2 * ffn)
    (exchanges,) = (item for item in narrow["traffic"] if item["parallelism"] == "expert")
    assert 2 * exchanges["bytes_per_node"] == pytest.approx(planned["inter_node_bytes"], rel=0.01)
    # plan prices the busiest rank of random routes, which has a little more than the mean.
    assert exchanges["seconds"] == pytest.approx(planned["seconds"], rel=0.03)
    assert wide["compute_seconds"] - narrow["compute_seconds"] == pytest.approx(planned["compute_seconds"], rel=0.03)


@pytest.mark.parametrize("name", MOE_MODELS)
def test_bench_runs_a_layer_of_the_model_that_cost_step_prices(name):
    model = find_model(name).architecture.model
    assert PRESETS[name][1:] == (model.hidden, model.expert_ffn, model.experts, model.top_k)


@given(st.integers(1, 300), st.sampled_from([torch.bfloat16, torch.float32]), st.integers(1, 9))
def test_the_priced_rows_are_those_that_the_layer_sends(hidden, dtype, top_k):
    wire = Wire(dtype, hidden, top_k, torch.float32)
    formats = [
        wire.to_experts(with_metadata=True),
        wire.from_experts(),
        wire.to_experts(with_metadata=False),
        wire.from_experts(gates=True),
    ]
    assert list(training_rows(hidden, dtype.itemsize, top_k)) == [form.row_bytes for form in formats]


@pytest.mark.parametrize(("places", "top_k", "experts"), [(8, 8, 128), (8, 2, 8), (2, 5, 8), (3, 2, 8)])
def test_the_expected_rows_are_those_of_random_routes(places, top_k, experts):
    routes = np.random.default_rng(0).random((20000, experts)).argsort()[:, :top_k]
    in_first_place = (routes < np.ceil(experts / places)).any(1).mean()
    assert share_reaching(places, top_k, experts) == pytest.approx(in_first_place, abs=0.01)
    assert share_reaching(places, top_k) == pytest.approx(share_reaching(places, top_k, places * 10**5), rel=1e-4)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 8), st.sampled_from([None, 1, 2]))
def test_the_layer_estimates_an_exchange_as_the_alpha_beta_model_prices_it(nodes, per_node, top_k, ports):
    links = mc.LinkProfile(mc.links.Link(0, 1e9), mc.links.Link(0, 1e8), ports)
    node, local = np.divmod(np.arange(nodes * per_node), per_node)
    to_rank, to_node = share_reaching(len(node), top_k), share_reaching(nodes, top_k)
    flat = [np.full((len(node), len(node)), to_rank)]
    relayed = [to_node * (local[:, None] == local), nodes * to_rank * (node[:, None] == node)]
    for two_hops, hops in ((False, flat), (True, relayed)):
        expected = sum(mc.collectives.all_to_all_seconds(hop, node, links) for hop in hops)
        assert seconds_per_byte((per_node,) * nodes, links, top_k, two_hops=two_hops) == pytest.approx(expected)


def test_a_copy_gets_no_more_of_a_link_than_the_hardware_allows():
    work = ExpertWork(parameters=10**8, item_bytes=2, sweeps=3)
    for most, bandwidth in ((np.inf, GPU.links.inside_node.bandwidth), (6e10, 6e10)):
        hardware = dataclasses.replace(GPU, copy_bandwidth=most)
        seconds = work.lending_prices(hardware, None, 8).inside_node * work.row_seconds(hardware)
        assert seconds == pytest.approx(GPU.links.inside_node.latency + 6e8 / bandwidth)


def test_choosing_hops_and_chunks_again_takes_few_python_calls():
    hierarchy, device = hierarchy_of(8, 8, None), torch.device("cuda")
    wire = Wire(torch.bfloat16, 2048, 8, torch.float32)
    defaults.wants_two_hops(hierarchy, 8)
    defaults.chunk_count(hierarchy, 2, wire, device, 4096)
    events = []
    sys.setprofile(lambda frame, event, value: events.append(event))
    try:
        defaults.wants_two_hops(hierarchy, 8)
        defaults.chunk_count(hierarchy, 2, wire, device, 5000)
    finally:
        sys.setprofile(None)
    assert events.count("call") <= 3
