"""The fused GEMMs against separate gathers, products and activations in torch."""

import dataclasses
import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from helpers import FP8, THOROUGH, assert_matches_reference, needs_interpreter, needs_triton
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import ACCELERATOR, activations, seeds, wire_rows

import moe_comm as mc
from moe_comm.experts.choice import _grouped_mm, stacked_experts
from moe_comm.kernels import Activation, ExpertInput, gpu, select_kernels, torch_gemms, torch_kernels
from moe_comm.kernels.projections import UnfusedProjections
from moe_comm.kernels.torch_gemms import TorchGemms
from moe_comm.tools.diagnostics.parity import Case

pytestmark = needs_triton
unfused = UnfusedProjections(TorchGemms())
loads = st.lists(st.sampled_from([0, 1, 20, 150]), min_size=1, max_size=3)
widths = st.sampled_from([1, 6, 16, 130, 272])
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
wires = st.sampled_from(["own rows only", None, torch.bfloat16, FP8])


@pytest.fixture
def fused():
    with ACCELERATOR:
        yield select_kernels("triton", ACCELERATOR).fused_gemms


def expert_input(counts, width, dtype, wire):
    """With three rows of padding after the last expert's."""
    local = torch.randn(9, width).to(dtype)
    received = None if wire == "own rows only" else wire_rows(torch.randn(7, width), wire or dtype)
    index = torch.randint(9 if received is None else 16, (sum(counts) + 3,)).int()
    index[-3:] = -1
    return ExpertInput(
        torch_kernels, local, received, index, torch.tensor(counts).cumsum(0).int(), torch.rand(len(index))
    )


def by_expert_row(rows, width):
    """Its padding must not be read."""
    values = torch.randn(len(rows.gates), width).to(rows.local.dtype)
    values[-3:] = math.nan
    return values


def matrices(rows, k, n, transposed):
    weights = (torch.randn(len(rows.offsets), k, n) / k**0.5).to(rows.local.dtype)
    return weights.mT.contiguous().mT if transposed else weights


def assert_near(actual, expected, dtype):
    """In norm, since the two round at different points."""
    tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual.double() - expected).norm() <= tolerance * (expected.double().norm() + 1)


@settings(max_examples=25 if THOROUGH else 12)
@given(seeds, loads, widths, widths, dtypes, wires, activations, st.booleans())
def test_up_projection(fused, seed, counts, hidden, ffn, dtype, wire, activation, has_bias):
    torch.manual_seed(seed)
    rows, n = expert_input(counts, hidden, dtype, wire), ffn * (1 + activation.gated)
    arguments = rows, matrices(rows, hidden, n, True), torch.randn(len(counts), n).to(dtype) if has_bias else None
    actual = fused.project_up(*arguments, activation, keeps_pre=True)
    for ours, twins in zip(actual, unfused.project_up(*arguments, activation, keeps_pre=True), strict=True):
        assert_near(ours[:-3], twins[:-3], dtype)
    # Backward recomputes with the first, and inference runs the second.
    assert_near(fused.project_up(*arguments, None, keeps_pre=True)[0][:-3], actual[0][:-3], dtype)
    assert torch.equal(fused.project_up(*arguments, activation, keeps_pre=False)[1][:-3], actual[1][:-3])


@settings(max_examples=25 if THOROUGH else 12)
@given(seeds, loads, widths, widths, dtypes, wires, st.booleans(), st.booleans(), st.booleans())
def test_plain_gemm(fused, seed, counts, k, n, dtype, wire, transposed, gathers, has_bias):
    torch.manual_seed(seed)
    rows = expert_input(counts, k, dtype, wire)
    bias = torch.randn(len(counts), n).to(dtype) if has_bias else None
    arguments = rows, matrices(rows, k, n, transposed), None if gathers else by_expert_row(rows, k), bias
    assert_near(fused.project(*arguments)[:-3], unfused.project(*arguments)[:-3], dtype)


@settings(max_examples=25 if THOROUGH else 12)
@given(seeds, loads, widths, widths, dtypes, wires, activations)
def test_backward_of_the_down_projection(fused, seed, counts, hidden, ffn, dtype, wire, activation):
    torch.manual_seed(seed)
    grad = expert_input(counts, hidden, dtype, wire)
    arguments = grad, matrices(grad, hidden, ffn, False), activation, by_expert_row(grad, ffn * (1 + activation.gated))
    expected = unfused.project_down_backward(*arguments)
    for ours, twins in zip(fused.project_down_backward(*arguments), expected, strict=True):
        assert_near(ours[:-3], twins[:-3], dtype)


@settings(max_examples=25 if THOROUGH else 12)
@given(seeds, loads, widths, widths, dtypes, wires, st.sampled_from([1, 2, 5]), st.booleans())
def test_weight_gradients_over_chunks(fused, seed, counts, hidden, ffn, dtype, wire, chunks, rows_first):
    torch.manual_seed(seed)
    inputs = [expert_input([count // (n + 1) for count in counts], hidden, dtype, wire) for n in range(chunks)]
    factors = [(rows, by_expert_row(rows, ffn)) for rows in inputs]
    expected = torch.zeros(len(counts), hidden, ffn, dtype=torch.float64)
    for rows, other in factors:
        parts = (tensor[:-3].double().tensor_split(rows.offsets[:-1].tolist()) for tensor in (rows.gather(), other))
        expected += torch.stack([left.T @ right / 4 for left, right in zip(*parts, strict=True)])
    expected = (expected if rows_first else expected.mT).to(dtype)
    for gemms, kernels in ((fused, "triton"), (unfused, "triton"), (unfused, "torch")):
        kernels = select_kernels(kernels, ACCELERATOR)
        pairs = [(dataclasses.replace(rows, kernels=kernels), other) for rows, other in factors]
        total = gemms.sum_weight_gradients(pairs[:1], 0.25, None, rows_first=rows_first, is_last=chunks == 1)
        if chunks > 1:
            assert total.dtype == torch.float32
            total = gemms.sum_weight_gradients(pairs[1:], 0.25, total, rows_first=rows_first, is_last=True)
        assert_near(total, expected, dtype)


@pytest.mark.parametrize("rows_per_expert", [40, 150])
@pytest.mark.parametrize("layout", ["k is dense", "n is dense", "misaligned", "every other expert"])
def test_weights_that_tma_loads(fused, layout, rows_per_expert):
    """No size is a multiple of a tile's, and NaN lies beyond each matrix."""
    from compiling import recorded_launches

    torch.manual_seed(0)
    k, n, dtype = 136, 272, torch.bfloat16
    rows = expert_input([2 * rows_per_expert, 0, rows_per_expert], k, dtype, None)
    memory = torch.full((6, 288, 288), math.nan, dtype=dtype)
    weights = {
        "k is dense": memory[:3, :n, :k].mT,
        "n is dense": memory[:3, :k, :n],
        "misaligned": memory[:3, :n, 1 : k + 1].mT,
        "every other expert": memory[::2, :n, 8 : k + 8].mT,
    }[layout]
    weights.copy_(matrices(rows, k, n, False))
    dense, swiglu = weights.contiguous(), Activation("silu", True)
    with recorded_launches() as launches:
        assert_near(fused.project(rows, weights)[:-3], unfused.project(rows, dense)[:-3], dtype)
        _, hidden = fused.project_up(rows, weights, None, swiglu, keeps_pre=False)
        assert_near(hidden[:-3], unfused.project_up(rows, dense, None, swiglu, keeps_pre=False)[1][:-3], dtype)
    uses_tma = [arguments["descriptor"] is not None for _, programs, arguments in launches if programs]
    has_tma = gpu.gpu_of(weights.device).architecture >= 90 and layout != "misaligned"
    assert uses_tma == [has_tma, has_tma and layout != "n is dense"]


def test_a_gemm_keeps_no_weights_alive(fused):
    rows = expert_input([80], 128, torch.bfloat16, None)
    weights = matrices(rows, 128, 256, False)
    fused.project(rows, weights)
    memory = weakref.ref(weights.untyped_storage())
    del weights
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("counts", [[0, 8, 0, 0, 16, 0], [8], [0]])
def test_idle_experts_get_zeros_whatever_grouped_mm_leaves_there(fused, kernels, counts):
    def careless(left, right, *, offs):
        pairs = zip(left.tensor_split(offs.tolist(), 1), right.tensor_split(offs.tolist()), counts, strict=False)
        return torch.stack([a @ b if count else a @ b + math.nan for a, b, count in pairs])

    torch.manual_seed(0)
    rows = expert_input(counts, 72, torch.bfloat16, None)
    chunks = [(rows, by_expert_row(rows, 64))]
    expected = fused.sum_weight_gradients(chunks, 1.0, None, rows_first=True, is_last=True)
    with (
        mock.patch("torch.nn.functional.grouped_mm", careless),
        mock.patch.object(torch_gemms, "has_native_kernel", return_value=True),
    ):
        owner = torch_gemms if kernels == "torch" else select_kernels(kernels, ACCELERATOR)
        projections = _grouped_mm(owner.clear_idle_experts)
        actual = projections.sum_weight_gradients(chunks, 1.0, None, rows_first=True, is_last=True)
    assert_near(actual, expected, torch.bfloat16)
    assert [bool(matrix.any()) for matrix in actual] == [count > 0 for count in counts]


def test_weight_gradients_add_up_in_fp32(fused):
    """In bf16, 256 + 1 is 256."""
    one, index = torch.ones(1, 1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    rows = ExpertInput(torch_kernels, one, None, index, index + 1, torch.ones(1))
    chunks = [(rows, 256 * one), *[(rows, one)] * 8]
    assert fused.sum_weight_gradients(chunks, 1.0, None, rows_first=True, is_last=True).item() == 264


def test_tf32_is_rounded_and_not_cut(fused):
    index, just_below = torch.zeros(1, dtype=torch.int32), torch.full((1, 16), 1 - 2.0**-14)
    rows = ExpertInput(torch_kernels, just_below, None, index, index + 1, torch.ones(1))
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert fused.project(rows, torch.ones(1, 16, 1)).item() == 16
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("architecture", "ffn", "dtype", "options", "fuses"),
    [
        (90, 768, torch.bfloat16, {}, True),
        (90, 2048, torch.bfloat16, {}, False),
        (100, 768, torch.bfloat16, {}, False),
        (90, 2048, torch.bfloat16, {"gemm": "fused"}, True),
        (90, 768, torch.bfloat16, {"gemm": "grouped_mm"}, False),
        (90, 2048, torch.bfloat16, {"is_padded": True}, True),
        (80, 2048, torch.bfloat16, {"gemm": "grouped_mm"}, True),
        (120, 2048, torch.bfloat16, {}, True),
        (90, 2048, torch.float16, {}, True),
    ],
)
def test_which_gemms_serve(architecture, ffn, dtype, options, fuses):
    weights = [torch.empty(4, *shape, dtype=dtype, device="meta") for shape in ((2 * ffn, 64), (64, ffn))]
    kernels = select_kernels("triton", torch.device("meta"))
    with mock.patch.object(gpu, "ASSUMED_GPU", gpu.ASSUMED_GPU._replace(architecture=architecture)):
        experts = stacked_experts(Activation("silu", True), [True] * 2, 1.0, weights, kernels=kernels, **options)
    assert (experts._projections is kernels.fused_gemms) == fuses


def through_grouped_mm(case):
    """`grouped_mm` has a CPU loop behind the same checks of strides and offsets that CUDA's kernel has."""
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as native:
        assert_matches_reference(case)
    return native.call_count


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "ffn", "calls"), [(16, 8, 10), (16, 12, 0), (6, 10, 0)])
def test_products_go_to_grouped_mm_only_where_it_has_a_kernel(two_ranks, hidden, ffn, calls):
    """Four GEMMs for each chunk, and one for each weight's gradient over both."""
    config = mc.DispatchConfig(kernels="triton", chunks=2, gemm="grouped_mm")
    case = Case(config, tokens=(9,), hidden=hidden, ffn=ffn, dtype=torch.bfloat16, collapsed=True)
    assert two_ranks.run(through_grouped_mm, case)[0] == calls
