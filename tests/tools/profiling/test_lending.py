"""The layer lends only where that saves time, and `plan` and `place` predict it by the same price."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_comm as mc
from moe_comm.dispatch.lending.balancing import Limits, plan_moves, predicted_rows, rows_by_source
from moe_comm.dispatch.lending.decision import Compute, choose_moves, to_slots, with_borrowed_slots
from moe_comm.dispatch.plan import Needs
from moe_comm.dispatch.wire import Wire
from moe_comm.kernels import select_kernels
from moe_comm.links import LINK_PRESETS
from moe_comm.pricing.following import tokens_reaching
from moe_comm.pricing.hardware import GPU
from moe_comm.tools.plan.calls import Overrides
from moe_comm.tools.plan.cluster import TargetCluster
from moe_comm.tools.plan.prediction import Predictor
from moe_comm.tools.plan.settings import Setting
from moe_comm.tools.plan.solver import Search
from moe_comm.tools.traces.records import Header, TraceWriter
from moe_comm.tools.traces.totals import Totals
from moe_comm.tools.traces.trace import Trace

ETHERNET, INFINIBAND = mc.LinkProfile.preset(across_nodes="ethernet-100g"), mc.LinkProfile.preset()
HIDDEN, FFN, TOKENS, TOP_K = 1024, 512, 4096, 8
COMPUTE = Compute(3 * HIDDEN * FFN, torch.bfloat16, Needs(True, True, True))
WIRE = Wire(torch.bfloat16, HIDDEN, TOP_K, torch.float32)


def routes_of(experts, top_k, skew, calls, tokens, seed=0, drifts=False):
    """`[call, token, k]`. If the routing `drifts`, each call has other hot experts."""
    luck = np.random.default_rng(seed)
    popularity = skew * luck.normal(size=(calls if drifts else 1, 1, experts))
    return np.argpartition(-popularity - luck.normal(size=(calls, tokens, experts)), top_k - 1)[..., :top_k]


def write_trace(folder, routes, experts):
    """Of training in one process, with a step for each call."""
    header = Header(0, [0], [0], {"moe": experts})
    writer, record = TraceWriter(folder, header), np.zeros(1, header.step_type)
    figures, (_, tokens, top_k) = record["layers"][0], routes.shape
    figures["calls"] = figures["trained"] = figures["returned"] = record["steps"] = 1
    figures["tokens"] = figures["trained_tokens"] = figures["longest"] = tokens
    figures["top_k"] = top_k
    for step, ids in enumerate(routes):
        figures["load"] = figures["kept"] = load = np.bincount(ids.ravel(), minlength=experts)
        writer.write_sample(0, writer.draw_slot(0), step, tokens, ids[: 8192 // top_k], load)
        writer.write_step(record)
    writer.close()
    return folder


def counted_seconds(layout, routes, loads, moves):
    """A training call's time, from the rows that the layer's own renumbering sends. `routes` has a batch a rank."""
    node, links = np.array(layout.hierarchy.node_of_member), layout.hierarchy.links
    ranks, per_node = np.arange(layout.ranks), layout.hierarchy.node_sizes[0]
    prices = COMPUTE.work.lending_prices(GPU, links, per_node)
    by_rank = loads.sum(0).reshape(layout.ranks, -1).sum(1)
    seconds = predicted_rows(by_rank, moves, layout.experts_per_rank, node, prices) * prices.row_seconds
    if moves:
        layout, kernels = with_borrowed_slots(layout, TOP_K), select_kernels(None, torch.device("cpu"))
        each = zip(torch.from_numpy(routes).int(), loads, rows_by_source(loads, moves, node).T.tolist(), strict=True)
        routes = np.array([to_slots(layout, kernels, ids, load, moves, shares).numpy() for ids, load, shares in each])
    visits = np.zeros((layout.ranks, TOKENS, layout.ranks), bool)
    np.put_along_axis(visits, routes // layout.slots_per_rank, True, 2)
    hops = [to_rank := visits.sum(1)]
    if layout.config.hierarchical:
        to_node = visits.reshape(layout.ranks, TOKENS, -1, per_node).any(3).sum(1)
        same_index = ranks[:, None] % per_node == ranks % per_node
        hops = [to_node[:, node] * same_index, same_index @ to_rank * (node[:, None] == node)]
    return seconds + 4 * sum(mc.collectives.all_to_all_seconds(2 * HIDDEN * rows, node, links) for rows in hops)


@pytest.mark.parametrize(("experts", "top_k", "places", "error"), [(16, 1, 4, 0), (16, 4, 16, 0), (32, 8, 8, 0.02)])
def test_the_loads_tell_how_many_tokens_reach_each_rank(experts, top_k, places, error):
    (routes,) = routes_of(experts, top_k, 1, 1, 20000)
    counted = [(routes // (experts // places) == place).any(1).sum() for place in range(places)]
    loads = np.bincount(routes.ravel(), minlength=experts)[None]
    (before,), (after,) = tokens_reaching(loads, [[]], places, places, top_k)
    assert before.tolist() == after.tolist() == pytest.approx(counted, rel=error)


@pytest.mark.parametrize(
    ("experts", "links", "hierarchical", "lends"),
    [
        (64, ETHERNET, False, False),
        (64, ETHERNET, True, True),
        (64, INFINIBAND, False, True),
        (32, ETHERNET, False, True),  # With one expert on each rank, lending adds no rows.
    ],
)
def test_the_layer_lends_where_the_counted_rows_save_time_as_plan_predicts(
    tmp_path, experts, links, hierarchical, lends
):
    ranks = 32 if experts == 32 else 16
    cluster, routes = TargetCluster(ranks // 8, 8, ranks), routes_of(experts, TOP_K, 1.5, ranks, TOKENS)
    layout = cluster.layout(0, experts, mc.DispatchConfig(hierarchical=hierarchical), links)
    loads = np.array([np.bincount(ids.ravel(), minlength=experts) for ids in routes])
    prices = COMPUTE.work.lending_prices(GPU, links, 8)
    evening = plan_moves(loads, layout.hierarchy.node_of_member, prices, Limits(64))
    before, after = (counted_seconds(layout, routes, loads, moves) for moves in ([], evening))
    assert evening
    assert (after < before) == lends
    assert choose_moves(layout, loads, COMPUTE, WIRE) == (evening if lends else [])

    totals = Totals(Trace(write_trace(tmp_path, routes, experts)))
    predictor = Predictor(totals, cluster, links, given=Overrides(hidden=HIDDEN, ffn=FFN))
    (predicted,) = predictor.predict({"": Setting(hierarchical=hierarchical)})
    assert predicted.config.rebalance is None
    assert (predicted.lending_seconds_saved > 0) == lends
    assert predicted.total_seconds == pytest.approx(min(before, after), rel=0.05)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    shapes = [(32, 8, 1.5), (64, 8, 0.5), (64, 6, 3), (16, 1, 1), (24, 2, 1), (128, 4, 1)]
    found = []
    for seed, (experts, top_k, skew) in enumerate(shapes * 2):
        routes = routes_of(experts, top_k, skew, 4, 256, seed, drifts=seed >= len(shapes))
        found.append(Totals(Trace(write_trace(tmp_path_factory.mktemp("trace"), routes, experts))))
    return found


@st.composite
def any_job(draw):
    nodes, per_node = draw(st.sampled_from([(1, 8), (2, 2), (2, 8), (4, 8), (4, 1), (3, 4), (8, 8)]))
    presets = st.sampled_from(list(LINK_PRESETS.values()))
    ports, backend = draw(st.sampled_from([None, 1, 2])), draw(st.sampled_from(["nccl", "nccl", "gloo"]))
    sizes = {"tokens": [256, 4096, 65536], "hidden": [256, 4096], "ffn": [128, 2048], "dtype": ["bfloat16", "float32"]}
    sizes |= {"training": [False, True], "tflops": [None, None, 50, 5000]}
    return {
        "cluster": TargetCluster(nodes, per_node, nodes * per_node),
        "links": mc.LinkProfile(draw(presets), draw(presets), ports, backend),
        "given": Overrides(**{name: draw(st.sampled_from(values)) for name, values in sizes.items()}),
    }


@settings(max_examples=120, deadline=None)
@given(data=st.data(), job=any_job(), places=st.sampled_from([False, False, False, True]))
def test_the_default_is_never_predicted_to_lose(traces, data, job, places):
    predictor = Predictor(data.draw(st.sampled_from(traces)), **job)
    found = predictor.compare(predictor.settings(1.25))
    predictions = found.settings
    if places:
        outcome = Search(spare_slots=data.draw(st.sampled_from([0, 1]))).run(predictor)
        predictions = [*predictions, outcome.contiguous, outcome.placed]
    for prediction in predictions:
        assert prediction.lending_seconds_saved >= 0
        assert prediction.wire_saved <= prediction.seconds
        assert prediction.skew >= 1 - 1e-3
    is_faster_than_assumed = (job["given"].tflops or 0) * 1e12 > (0 if job["links"].backend == "gloo" else 1e14)
    if not is_faster_than_assumed:  # No setting had to turn lending off to get there.
        assert {prediction.config.rebalance for prediction in predictions} == {None}
        assert found.lending[0].seconds_saved >= 0


def test_ranks_that_are_faster_than_the_layer_assumes_are_told_not_to_lend(tmp_path, command):
    write_trace(tmp_path, routes_of(32, 2, 1.5, 4, 1024), 32)
    job = ["plan", tmp_path, "--ranks-per-node", 8, "--expert-parallel", 8, "--hidden", 4096, "--ffn", 2048, "--json"]
    usual, fast = (json.loads(command(*job, "--tokens", 8192, "--tflops", rate)) for rate in (400, 40000))
    assert usual["settings"][0]["lending_seconds_saved"] > 0
    assert "rebalance" not in usual["recommended"]
    assert fast["settings"][0]["lending_seconds_saved"] == 0
    assert fast["settings"][0]["config"]["rebalance"] is fast["recommended"]["rebalance"] is False
    assert fast["rebalance"][0]["seconds_saved"] < 0


def test_lora_is_priced_as_the_layer_prices_it(tmp_path):
    totals = Totals(Trace(write_trace(tmp_path, routes_of(8, 2, 1, 1, 16), 8)))
    given = Overrides(hidden=HIDDEN, ffn=FFN, gradient_bytes=4000, lora=True)
    (calls,) = Predictor(totals, TargetCluster(1, 4, 4), INFINIBAND, given=given).calls.values()
    weight_bytes = (4 * HIDDEN * FFN, 2 * HIDDEN * FFN, 1000, 1000, 1000, 1000)
    assert calls.work == COMPUTE._replace(needs=Needs(True, True, 0b111100), weight_bytes=weight_bytes).work
    assert calls.sweeps == 2
