"""`plan` and `place` import neither torch nor the layer, so what they assume of the layer is checked against it."""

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
from moe_comm.dispatch.hops import path_of
from moe_comm.dispatch.padded import padded_plan
from moe_comm.dispatch.plan import Needs
from moe_comm.dispatch.wire import Wire
from moe_comm.kernels import Buckets, select_kernels
from moe_comm.tools.plan import calls
from moe_comm.tools.plan.cluster import TargetCluster
from moe_comm.tools.plan.exchanges import flat_hop, relayed_hops
from moe_comm.tools.plan.prediction import Predictor
from moe_comm.tools.plan.sampling import rows_per_choice
from moe_comm.tools.plan.settings import BF16, FP8, Setting
from moe_comm.tools.traces.summary import Summary
from moe_comm.tools.traces.totals import Totals
from moe_comm.tools.traces.trace import Trace

SAMPLE = Path(__file__).parent.parent / "samples" / "trace-2"
LINKS = mc.LinkProfile.preset(across_nodes="ethernet-100g")


def test_plan_and_place_run_without_torch(tmp_path):
    job = f"{SAMPLE} --nodes 2 --ranks-per-node 2 --expert-parallel 4 --ffn 64"
    placement = tmp_path / "placement.json"
    commands = [f"plan {SAMPLE} --nodes 2", f"place {job} -o {placement}", f"plan {job} --placement {placement}"]
    code = """if True:
        import sys
        from moe_comm.cli import main
        for command in sys.argv[1:]:
            assert main(command.split()) == 0 and "torch" not in sys.modules, command
    """
    subprocess.run([sys.executable, "-c", code, *commands], check=True)


def test_the_totals_are_those_of_the_summary():
    totals, summary = Totals(Trace(SAMPLE)), Summary(Trace(SAMPLE))
    assert totals.load.any()
    np.testing.assert_equal([totals.load, totals.kept, totals.steps], [summary.load, summary.kept, summary.steps])
    np.testing.assert_equal(dict(totals.totals), {name: summary.totals[name] for name in totals.totals})


def test_a_setting_has_the_defaults_of_the_options_that_it_names():
    assert vars(Setting()).items() <= vars(mc.DispatchConfig()).items()


@given(
    st.integers(1, 300),
    st.sampled_from(["bfloat16", "float16", "float32", "float64"]),
    st.integers(1, 9),
    st.sampled_from([None, torch.bfloat16, torch.float8_e4m3fn]),
)
def test_the_rows_are_those_of_each_wire_format(hidden, name, top_k, narrow):
    dtype = getattr(torch, name)
    wire = Wire(dtype, hidden, top_k, torch.promote_types(dtype, torch.float32), narrow)
    outward = [wire.to_experts(with_metadata=True), wire.to_experts(with_metadata=False)]
    back = [wire.from_experts(), wire.from_experts(gates=True), wire.from_experts(rows=False, gates=True)]
    rows = calls.Wire(name, hidden, top_k).rows(narrow and str(narrow))
    assert [rows.dispatch, rows.combine_backward] == [form.row_bytes for form in outward]
    assert [rows.combine, rows.dispatch_backward, rows.dispatch_backward - rows.combine] == [f.row_bytes for f in back]
    assert {BF16, FP8} == {str(torch.bfloat16), str(torch.float8_e4m3fn)}


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 16), st.integers(0, 100))
def test_the_hops_cost_what_their_matrices_do(nodes, per_node, sources, seed):
    cluster, luck = TargetCluster(nodes, per_node, ranks := nodes * per_node), np.random.default_rng(seed)
    node, local = np.divmod(np.arange(ranks), per_node)
    source = np.arange(ranks) % sources
    to_rank, to_node = (luck.integers(3, size=(sources, places)) * 1e3 for places in (ranks, nodes))
    same_node, same_index = node[:, None] == node, local[:, None] == local
    matrices = [to_rank[source], to_node[source][:, node] * same_index, same_index @ to_rank[source] * same_node]
    hops = [flat_hop(cluster, to_rank, source), *relayed_hops(cluster, to_rank, to_node, source)]
    for hop, matrix in zip(hops, matrices, strict=True):
        np.fill_diagonal(matrix, 0)
        assert hop.loads.seconds(LINKS, 100) == pytest.approx(
            mc.collectives.all_to_all_seconds(100 * matrix, node, LINKS)
        )
        assert (hop.inter_node_rows, hop.intra_node_rows) == (matrix[~same_node].sum(), matrix[same_node].sum())
        assert hop.received.tolist() == matrix.sum(0).tolist()


@given(st.integers(1, 4), st.integers(1, 3), st.integers(2, 3), st.integers(1, 4), st.integers(0, 100))
def test_tokens_are_counted_as_the_kernels_count_them(per_rank, per_node, nodes, top_k, seed):
    ranks = per_node * nodes
    routes = np.random.default_rng(seed).integers(-1, per_rank * ranks, (2, 20, top_k), np.int32)
    ids = torch.from_numpy(routes).flatten(0, 1)
    shares = rows_per_choice(routes.transpose(2, 0, 1).astype(np.int16), per_rank, per_node, ranks)
    for share, buckets in zip(
        shares, [Buckets(0, per_rank, ranks), Buckets(0, per_rank * per_node, nodes)], strict=True
    ):
        tokens, choices = select_kernels("torch", ids.device).count(ids, buckets, 20, 2).numpy().swapaxes(0, 1)
        assert share * choices == pytest.approx(tokens)


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 4), (2, 2), (2, 3), (4, 1)])
@pytest.mark.parametrize("factor", [None, 0.3])
def test_padding_and_chunks_are_those_of_the_layer(nodes, per_node, factor):
    cluster, tokens, hidden = TargetCluster(nodes, per_node, ranks := nodes * per_node), 20000, 2048
    given = calls.Overrides(tokens=tokens, hidden=hidden, ffn=64, dtype="float32", training=False)
    predictor = Predictor(Totals(Trace(SAMPLE)), cluster, LINKS, given=given)
    name = predictor.layers[0]
    experts, top_k = predictor.summary.trace.layers[name], predictor.calls[name].wire.top_k
    cost, wire = predictor.cost(name, predictor.sampled(name), None), Wire(torch.float32, hidden, top_k, torch.float32)
    row_bytes, forward = wire.to_experts(with_metadata=True).row_bytes, predictor.calls[name].passes.forward
    for hierarchical in (False, True, None):
        setting = Setting(padded=True, max_tokens=tokens, capacity_factor=factor, hierarchical=hierarchical)
        layout = cluster.layout(0, experts, mc.DispatchConfig(**setting.arguments), LINKS)
        (chunk,) = padded_plan(layout, tokens, top_k, 1, Needs()).chunks
        rows, predicted = path_of(chunk, layout.levels(top_k)).received_rows, cost.predict("", setting)
        assert predicted.buffer_bytes == pytest.approx(rows * row_bytes + chunk.expert_rows * 2 * 64 * 4)
        sent = forward * ranks * rows * (row_bytes + wire.from_experts().row_bytes)
        assert predicted.inter_node_bytes + predicted.intra_node_bytes == pytest.approx(sent)

    chunks = defaults.chunk_count(layout.hierarchy, layout.experts_per_rank, wire, torch.device("cuda"), tokens)
    assert predictor.recommend(predictor.predict({"": Setting()})).config.chunks == chunks
