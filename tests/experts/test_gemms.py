"""A user's own GEMMs, as `examples/aligned_gemms.py` has them, against the reference."""

import ast
import copy
import dataclasses
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import FP8, empty_means_nan, needs_interpreter, own_tokens, sharded_layer, small_layer
from models import Model, optimizer_for, train
from ranks import topology
from recordings import report
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.kernels import Permutation, select_kernels
from moe_comm.kernels.alignment import aligned
from moe_comm.tools.diagnostics.parity import Case, Trial

EXAMPLE = Path(__file__).parents[2] / "examples/aligned_gemms.py"
sys.path.append(str(EXAMPLE.parent))  # The ranks import the example by its name too.
from aligned_gemms import AlignedGemms, compare  # noqa: E402


class Watched(AlignedGemms):
    """Checks what `Gemms` promises, uses all the freedom that it leaves, and counts the calls."""

    __hash__ = None  # A dataclass has no hash either.

    def __init__(self, tile_rows=4):
        super().__init__(tile_rows)
        self.products = self.gradients = 0
        self.stack_sizes = set()

    def multiply(self, rows, weights, offsets):
        self.check(offsets, rows)
        assert (weights.dtype, len(weights)) == (rows.dtype, len(offsets))
        assert min(weights.shape[1:]) > 1, "a bias"
        self.products += 1
        self.stack_sizes.add(len(weights))
        out = super().multiply(rows, weights, offsets)
        out[offsets[-1] :] = torch.nan
        return out.T.contiguous().T

    def weight_gradient(self, left, right, offsets):
        self.check(offsets, left, right)
        assert left.dtype == right.dtype
        self.gradients += 1
        return super().weight_gradient(left, right, offsets)

    def check(self, offsets, *operands):
        assert offsets.dtype == torch.int32
        assert not torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")
        for rows in operands:
            assert rows.is_contiguous()
            assert rows.numel() > 0
            assert rows[: offsets[-1]].isfinite().all()


def plugged(case, tile_rows=4, **options):
    return dataclasses.replace(case, dispatch=mc.DispatchConfig(gemm=Watched(tile_rows), **options))


def matches_reference(case, ranks_per_node=None, wrap=lambda layer: layer):
    """Returns the GEMMs that the layer has used."""
    with empty_means_nan():
        trial = Trial(case, topology(None, ranks_per_node))
        errors = trial.errors(wrap(trial.layer))
    assert max(errors.values()) <= case.tolerance, errors
    return trial.layer.dispatch.gemm


CASES = {
    "biases": Case(bias=True),
    "fp64": Case(dtype=torch.float64, activation="geglu", bias=True),
    "autocast": Case(dtype=torch.bfloat16, autocast=True, bias=True),
    "fp16 and masked": Case(dtype=torch.float16, masked=True, activation="clamped_swiglu"),
    "a rank without tokens": Case(tokens=(5, 0), activation="relu", bias=True),
    "no tokens": Case(tokens=(0,), bias=True),
    "idle experts": Case(collapsed=True, hidden=6, ffn=10, bias=True),
    "a rank without experts": Case(experts_per_rank=1, fewer_experts=1, bias=True),
    "placed, with copies": Case(spare_slots=2, bias=True),
    "only experts train": Case(frozen=("x", "router", "shared_expert")),
}
MODES = {
    "default": {},
    "chunks": {"chunks": 3, "kernels": "torch"},
    "capacity": {"capacity_factor": 0.7, "wire_dtype": FP8},
    "padded capacity": {"capacity_factor": 0.3, "padded": True, "chunks": 2},
    "static": {"padded": True, "max_tokens": 24, "chunks": 2},
    "rounds": {"max_rows": 12},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_equal_the_references(two_ranks, case, mode):
    for gemms in two_ranks.run(matches_reference, plugged(CASES[case], **MODES[mode])):
        assert gemms.products >= 3
        assert gemms.gradients >= 2


@pytest.mark.parametrize("tile_rows", [1, 3, 128])
def test_any_alignment_on_one_rank_and_over_two_hops(four_ranks, tile_rows):
    case = Case(tokens=(13, 0, 7, 20), bias=True)
    assert matches_reference(plugged(case, tile_rows)).products == 4
    # Without tokens there is only padding, if anything, and the empty input wants no gradient.
    assert matches_reference(plugged(Case(tokens=(0,)), tile_rows)).products == (0 if tile_rows == 1 else 3)
    four_ranks.run(matches_reference, plugged(case, tile_rows, hierarchical=True, chunks=2), 2)


def test_frozen_weights_get_no_product():
    assert matches_reference(plugged(Case(frozen=("experts",)))).gradients == 0
    assert matches_reference(plugged(Case(frozen=("experts.down",)))).gradients == 1


@pytest.mark.parametrize("options", [{"chunks": 2}, {"max_rows": 30}])
def test_borrowed_experts_use_them_too(two_ranks, options):
    case = plugged(Case(collapsed=True, bias=True), rebalance=True, max_borrowed=2, **options)
    lender, borrower = two_ranks.run(matches_reference, case)
    assert lender.stack_sizes == {4}
    assert min(borrower.stack_sizes) <= 2


def recomputed(layer):
    return lambda x, mask: checkpoint(layer, x, mask=mask, use_reentrant=False)


def recomputed_from_kept_rows(layer):
    return lambda x, mask: checkpoint(layer, x, mask=mask, use_reentrant=False, context_fn=mc.keep_exchanged_rows)


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer, backend="aot_eager")


@pytest.mark.parametrize(
    "wrap", [recomputed, recomputed_from_kept_rows, pytest.param(compiled, marks=pytest.mark.slow)]
)
def test_recomputed_and_compiled(two_ranks, wrap):
    case = plugged(Case(bias=True), padded=True, max_tokens=24)
    assert all(gemms.products >= 4 for gemms in two_ranks.run(matches_reference, case, None, wrap))


def with_the_fused_gemms_plugged_in(case):
    gemms = select_kernels("triton", torch.device("cpu")).fused_gemms
    matches_reference(dataclasses.replace(case, dispatch=mc.DispatchConfig(gemm=gemms)))


@needs_interpreter
@pytest.mark.slow
def test_beside_triton_kernels_whose_gemms_fit_the_same_seam(two_ranks):
    case = Case(tokens=(6, 3), hidden=6, ffn=10, experts_per_rank=2, bias=True)
    two_ranks.run(matches_reference, plugged(case, kernels="triton", padded=True, chunks=2))
    two_ranks.run(with_the_fused_gemms_plugged_in, case)


def trains_under_fsdp():
    gemms = Watched()
    model = mc.parallelize(Model(gemm=gemms), topology(2), data_parallel="fsdp")
    curve = train(model, optimizer_for(model), range(2))
    assert gemms.gradients > 0
    return curve.tolist()


@pytest.mark.slow
def test_training_under_fsdp(four_ranks):
    alone = Model()
    expected = train(alone, optimizer_for(alone), range(2), alone=True)
    assert_close(torch.tensor(four_ranks.run(trains_under_fsdp)[0]), expected, rtol=1e-4, atol=1e-5)


def converted_model(family):
    from hf_models import small_model, token_ids

    original, gemms = small_model(family), Watched()
    if family == "mixtral":  # The kernels do not know this activation, and it turns a row of zeros into NaN.
        for block in original.model.layers:
            del block.mlp.experts.act_fn
            block.mlp.experts.act_fn = lambda x: x / x.norm(dim=-1, keepdim=True)
    ours = mc.hf.convert(copy.deepcopy(original), mc.DispatchConfig(gemm=gemms))
    mc.parallelize(ours, topology(), data_parallel=None)
    results, ids = [], token_ids(0)
    for model in (ours, original):
        output = model(ids, labels=ids)
        output.loss.backward()
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        for name in grads:
            if model is original and ".experts." in name:
                grads[name] = grads[name].chunk(2)[dist.get_rank()]
        results.append((output.logits, grads))
    assert_close(*results, rtol=2e-4, atol=2e-5)
    assert gemms.gradients == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_transformers_models(two_ranks, family):
    pytest.importorskip("transformers")
    two_ranks.run(converted_model, family)


def recorded_after_a_fault(folder, gemm):
    layer, x = sharded_layer(gemm=gemm, capacity_factor=0.8), own_tokens(9, 16)
    with pytest.raises(ValueError, match=r"hidden_size=16\], not \[9, 15\]"):
        layer(x[:, dist.get_rank() :])
    with mc.record_traffic(layer, folder) as recorder:
        layer(x).sum().backward()
        recorder.step()


@pytest.mark.slow
def test_faults_reach_all_ranks_and_a_recording_counts_no_padding(two_ranks, tmp_path, command):
    figures = []
    for name, gemm in {"built in": None, "aligned": AlignedGemms()}.items():
        two_ranks.run(recorded_after_a_fault, tmp_path / name, gemm)
        result = report(command, tmp_path / name)
        figures.append([result["byte_matrix"], result["dropped_share"], [r["expert_rows"] for r in result["by_rank"]]])
    assert figures[0] == figures[1]
    assert figures[0][1] > 0


def test_the_example_runs_and_refuses_rows_that_are_not_aligned(two_ranks):
    two_ranks.run(compare, 16)
    with pytest.raises(ValueError, match="not in tiles of 4"):
        AlignedGemms(4).multiply(torch.ones(8, 2), torch.ones(2, 2, 2), torch.tensor([3, 8]))


def test_the_example_uses_only_public_names():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "moe_comm" in line] == ["import moe_comm as mc"]
    attributes = [(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    assert {"Gemms"} <= {name for owner, name in attributes if owner == "mc"} <= set(mc.__all__)
    assert [name for owner, name in attributes if name.startswith("_") and owner != "self"] == []


def test_aligning_moves_real_rows_and_keeps_the_marks_of_others():
    order = Permutation(
        gather_index=torch.tensor([2, 0, 1, -1], dtype=torch.int32),
        scatter_index=torch.tensor([[1], [2], [0], [-1], [-2]], dtype=torch.int32),
        offsets=torch.tensor([1, 1, 3], dtype=torch.int32),
        gates=torch.tensor([1.0, 2.0, 3.0, 0.0]),
    )
    spread = aligned(order, 2)
    assert spread.gather_index.tolist() == [2, -1, 0, 1, -1, -1, -1, -1]
    assert spread.scatter_index.flatten().tolist() == [2, 3, 0, -1, -2]
    assert spread.offsets.tolist() == [2, 2, 4]
    assert spread.gates.tolist() == [1, 0, 2, 3, 0, 0, 0, 0]


def members(without=None, **changed):
    good = AlignedGemms(1)
    found = {"row_alignment": 1, "multiply": good.multiply, "weight_gradient": good.weight_gradient, **changed}
    return SimpleNamespace(**{name: member for name, member in found.items() if name != without})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mc.DispatchConfig(gemm=AlignedGemms), r"not a class: pass gemm=AlignedGemms\(\)"),
        (lambda: mc.DispatchConfig(gemm=torch.mm), r"has no method multiply\(rows, weights, offsets\)"),
        (lambda: mc.DispatchConfig(gemm=members("weight_gradient")), "has no method weight_gradient"),
        (lambda: mc.DispatchConfig(gemm=members("row_alignment")), "has none: set it to 1"),
        (lambda: mc.DispatchConfig(gemm=AlignedGemms(0)), "AlignedGemms.row_alignment must be a positive integer"),
        (lambda: type("Half", (mc.Gemms,), {"multiply": torch.mm})(), "abstract method.*weight_gradient"),
        (
            lambda: mc.MoE(mc.TopKRouter(8, 1, 1), [mc.GatedMLP(8, 8)], dispatch=mc.DispatchConfig(gemm=members())),
            "use moe_comm.Experts, or leave gemm out",
        ),
        (lambda: mc.Dispatcher(2, mc.Topology(), mc.DispatchConfig(gemm=members())), "leave it out, or use MoE"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("multiply", None, "multiply must return a tensor, but returned NoneType"),
        ("multiply", torch.ones(9, 16), r"shape \[10, 16\] in torch.float32 on cpu, but returned shape \[9, 16\]"),
        ("multiply", torch.ones(10, 16).double(), "but returned .* in torch.float64"),
        ("multiply", torch.ones(10, 16, device="meta"), "but returned .* on meta"),
        ("multiply", torch.ones(10, 16), "the memory of an earlier result"),
        ("weight_gradient", torch.ones(8, 16), r"weight_gradient must return shape \[8, 16, 16\]"),
    ],
)
def test_a_wrong_result_is_named(method, result, message):
    layer = small_layer(gemm=members(**{method: mock.Mock(return_value=result)}))
    with pytest.raises((TypeError, ValueError), match=message):
        layer(own_tokens(5, 16)).sum().backward()
