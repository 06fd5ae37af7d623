"""LoRA's factors and packed stacks on the path that GPUs take, against autograd on dense weights in fp64."""

import dataclasses
import gc
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import FP8, THOROUGH, empty_means_nan, needs_interpreter, needs_triton, own_tokens, thorough
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import ACCELERATOR, seeds, wire_rows
from ranks import topology

import moe_comm as mc
from moe_comm.experts.choice import stacked_experts
from moe_comm.experts.modules import GPT_OSS
from moe_comm.experts.weights import ExpertWeights
from moe_comm.kernels import Activation, ExpertInput, Permutation, select_kernels, torch_kernels
from moe_comm.kernels.alignment import aligned
from moe_comm.kernels.packed_weights import PackedWeights
from moe_comm.kernels.packing import FORMATS, Packing, Packings, decode
from moe_comm.kernels.quantising import quantise, usual_packing
from moe_comm.kernels.torch_gemms import TorchGemms
from moe_comm.pricing.experts import MOST_DECODED_BYTES
from moe_comm.tools.diagnostics.fine_tuned import FineTunedExperts, FineTuning

pytestmark = needs_triton
FACTORS = ("up_a", "up_b", "down_a", "down_b")
SWIGLU = Activation("silu", True)
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, FP8]


@pytest.fixture
def triton():
    with ACCELERATOR:
        yield select_kernels("triton", ACCELERATOR)


def decoded(packed, packing, dtype):
    out = torch.empty(len(packed), packing.rows, packing.columns, dtype=dtype)
    decode(packed, packing, out)
    return out


def assert_same_bits(actual, expected):
    """NaN has many forms, but the sign of a zero counts."""
    assert torch.equal(actual.isnan(), expected.isnan())
    ours, theirs = (values.masked_fill(values.isnan(), 0).view(torch.uint8) for values in (actual, expected))
    assert torch.equal(ours, theirs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy meets infinities.
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
@settings(max_examples=12 if THOROUGH else 4)
@given(
    seeds,
    st.sampled_from([(70, 136), (5, 64), (1, 1), (9, 37)]),
    st.sampled_from([(1, 16), (1, 32), (128, 128), (3, 5), (4, 48), (1, 1000)]),
    st.sampled_from([2, 1]),
    st.booleans(),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
)
def test_any_bytes_are_decoded_to_the_definitions_bits(
    triton, format, scale_dtype, seed, shape, block, parts, divides, dtype
):
    torch.manual_seed(seed)
    packing = Packing(format, parts * shape[0], shape[1], block, scale_dtype, parts, divides)
    packed = torch.randint(256, (4, packing.nbytes), dtype=torch.uint8)[::2]
    memory = torch.full((2, packing.rows + 1, packing.columns + 3), 7.0, dtype=dtype)
    out = memory[:, :-1, :-3]
    triton.decode(packed, packing, out)
    assert_same_bits(out.contiguous(), decoded(packed, packing, dtype))
    out.fill_(7)
    assert (memory == 7).all()


def test_experts_without_rows_are_not_decoded(triton):
    from moe_comm.kernels.triton_kernels.decoding import decoded_ranges

    packing = usual_packing("mxfp4", 4, 32)
    packed = quantise(torch.randn(6, 4, 32), packing)
    offsets = torch.tensor([0, 2, 2, 2, 2, 5], dtype=torch.int32)
    written = []
    with empty_means_nan():
        for _, matrices in decoded_ranges(PackedWeights(packed, packing), torch.float32, offsets):
            written += matrices.isfinite().all((1, 2)).tolist()
            matrices.fill_(math.nan)
    assert written == [False, True, False, False, False, True]


@pytest.mark.parametrize(
    ("experts", "shape", "sizes"),
    [
        (32, (4096, 7168), [8] * 4),
        (16, (1536, 2048), [8, 8]),
        (5, (8, 32), [2, 2, 1]),
        (1, (8, 32), [1]),
        (2, (32768, 16384), [1, 1]),
    ],
)
def test_ranges_share_one_bounded_scratch(experts, shape, sizes):
    packing = usual_packing("fp8", *shape)
    weights = PackedWeights(torch.empty(experts, packing.nbytes, dtype=torch.uint8, device="meta"), packing)
    ranges, rooms = zip(*weights.ranges(torch.bfloat16), strict=True)
    assert [(part.start, part.stop) for part in ranges] == list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    assert [len(room) for room in rooms] == sizes
    (memory,) = {room.untyped_storage() for room in rooms}
    assert memory.nbytes() <= max(MOST_DECODED_BYTES, rooms[0][0].nbytes)


class Strict(TorchGemms):
    """A user's GEMMs, which check what they are promised and note the shapes that they are asked for."""

    row_alignment = 4

    def __init__(self):
        super().__init__()
        self.products, self.gradients = set(), set()

    def multiply(self, rows, weights, offsets):
        assert (weights.dtype, len(weights), offsets.dtype) == (rows.dtype, len(offsets), torch.int32)
        assert not (offsets % 4).any()
        assert len(rows) % 4 == 0
        assert weights.isfinite().all()
        assert rows[: offsets[-1]].isfinite().all()
        self.products.add(weights.shape[1:])
        out = super().multiply(rows, weights, offsets)
        out[offsets[-1] :] = math.nan
        return out

    def weight_gradient(self, left, right, offsets):
        self.gradients.add((left.shape[1], right.shape[1]))
        return super().weight_gradient(left, right, offsets)


def own_activation(pre):
    """It gives NaN for a row of zeros."""
    first, second = pre.chunk(2, 1)
    return F.silu(first) * second / pre.square().mean(1, keepdim=True).sqrt()


@dataclasses.dataclass(frozen=True)
class Case:
    ranks: tuple[int, int] = (4, 8)  # of the two projections' factors, or 0 for none
    format: str | None = None
    trains: tuple[str, ...] = FACTORS
    counts: tuple[int, ...] = (5, 0, 1, 9, 3)
    hidden: int = 32
    ffn: int = 16
    dtype: torch.dtype = torch.float32
    activation: object = SWIGLU
    bias: bool = False
    wire: torch.dtype | None = None
    chunks: int = 1
    defer: bool = False
    saves: bool = True
    for_tokens: bool = True


def weights_of(case):
    """Returns the weights that a pass takes, their packings, and their values in fp64."""
    gated = getattr(case.activation, "gated", True)
    shapes = {"up": ((1 + gated) * case.ffn, case.hidden), "down": (case.hidden, case.ffn)}
    for (name, (rows, columns)), rank in zip(list(shapes.items()), case.ranks, strict=True):
        if case.bias:
            shapes[f"{name}_bias"] = (rows,)
        if rank:
            shapes |= {f"{name}_a": (rank, columns), f"{name}_b": (rank, rows)}
    values = {
        name: (torch.randn(len(case.counts), *shape) / shape[-1] ** 0.5).to(case.dtype)
        for name, shape in shapes.items()
    }
    given, packings = dict(values), None
    if case.format is not None:
        packings = Packings(
            usual_packing(case.format, *shapes["up"], 1 + gated), usual_packing(case.format, *shapes["down"])
        )
        for name, packing in packings._asdict().items():
            given[name] = quantise(values[name], packing)
            values[name] = decoded(given[name], packing, case.dtype)
    exact = {name: value.double().clone().requires_grad_() for name, value in values.items()}
    return ExpertWeights(**given), packings, exact


def chunk_of(case, kernels, number, alignment):
    """Returns tokens and gradients, with three rows of padding after the last expert's."""
    counts = torch.tensor(case.counts).roll(number)
    index = F.pad(torch.randint(16, (int(counts.sum()),)).int(), (0, 3), value=-1)
    order = Permutation(index, index[:0], counts.cumsum(0).int(), torch.rand(len(index)).to(gate_dtype(case)))
    index, _, offsets, gates = aligned(order, alignment)
    inputs = []
    for _ in range(2):
        local, received = torch.randn(9, case.hidden).to(case.dtype), torch.randn(7, case.hidden)
        inputs.append(ExpertInput(kernels, local, wire_rows(received, case.wire or case.dtype), index, offsets, gates))
    return inputs


def gate_dtype(case):
    return torch.promote_types(case.dtype, torch.float32)


def by_autograd(case, weights, rows, grad):
    """Returns the output and the inputs' gradients for the real rows, and adds to the gradients of `weights`."""
    real = rows.gather_index >= 0
    x, grad_out = (dataclasses.replace(part, kernels=torch_kernels).gather()[real].double() for part in (rows, grad))
    x, gates = x.requires_grad_(), rows.gates[real].double().requires_grad_()
    owner = torch.searchsorted(rows.offsets, real.nonzero()[:, 0].int(), right=True)

    def project(name, left):
        matrices = weights[name]
        if f"{name}_a" in weights:
            matrices = matrices + weights[f"{name}_b"].mT @ weights[f"{name}_a"]
        product = torch.cat([left[owner == expert] @ matrix.T for expert, matrix in enumerate(matrices)])
        return product + weights[f"{name}_bias"][owner] if case.bias else product

    pre = project("up", x)
    if isinstance(case.activation, Activation):
        hidden = torch_kernels.activate(case.activation, pre, torch.ones_like(gates))
    else:
        hidden = case.activation(pre)
    out = project("down", hidden) * gates[:, None]
    out.backward(grad_out)
    return real, (out.detach(), x.grad if case.for_tokens else None, gates.grad)


def assert_near(actual, expected, case):
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 4e-2}[case.dtype]
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def check(case, kernels, gemm):
    torch.manual_seed(0)
    weights, packings, exact = weights_of(case)
    trainable = [name in case.trains and name in exact for name in ExpertWeights._fields]
    chunks = [chunk_of(case, kernels, number, getattr(gemm, "row_alignment", 1)) for number in range(case.chunks)]
    options = {"kernels": kernels, "packings": packings, "dtype": case.dtype, "gemm": gemm, "saves": case.saves}
    experts = stacked_experts(case.activation, trainable, 0.5, weights, **options)
    for number, (rows, grad) in enumerate(chunks):
        with empty_means_nan():
            out, pre = experts.forward(rows)
            grads = experts.input_gradients(
                rows,
                pre if case.saves else None,
                grad,
                for_tokens=case.for_tokens,
                defer=case.defer,
                is_last=number == case.chunks - 1,
            )
        real, expected = by_autograd(case, exact, rows, grad)
        for ours, theirs in zip((out, *grads), expected, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert_near(ours[real], theirs, case)
    with empty_means_nan():
        grads = experts.weight_gradients()
    assert [grad is not None for grad in grads] == trainable
    for name, grad in itertools.compress(zip(ExpertWeights._fields, grads, strict=True), trainable):
        assert grad.dtype == case.dtype
        assert_near(grad, 0.5 * exact[name].grad, case)


CASES = {
    "factors": Case(),
    "only up, a rank of 1": Case(ranks=(1, 0), dtype=torch.float16, activation=Activation("gelu", False)),
    "only down, a rank of several tiles": Case(ranks=(0, 130), counts=(3, 20), dtype=torch.bfloat16),
    "only a trains, for no tokens": Case(trains=("up_a", "down_a"), for_tokens=False, counts=(2, 3)),
    "only b trains, and nothing is saved": Case(trains=("up_b", "down_b"), saves=False, counts=(2, 3)),
    "all trains": Case(trains=ExpertWeights._fields, bias=True, chunks=2, counts=(4, 0, 2), hidden=10, ffn=6),
    "deferred chunks on an FP8 wire": Case(chunks=5, defer=True, wire=FP8, counts=(0, 3), dtype=torch.bfloat16),
    "an activation of one's own": Case(activation=own_activation, saves=False, format="int4", counts=(3, 2)),
    "many rows": Case(counts=(140, 70), hidden=136, ffn=136, dtype=torch.float16, format="fp8"),
    "gpt-oss": Case(
        format="mxfp4",
        activation=Activation("silu", True, GPT_OSS._replace(interleaved=True)),
        bias=True,
        trains=(*FACTORS, "up_bias", "down_bias"),
        dtype=torch.bfloat16,
    ),
    "packed without factors": Case(ranks=(0, 0), format="nvfp4", counts=(0, 0, 7, 1), hidden=22, ffn=9),
    "one packed expert": Case(format="fp8", counts=(6,)),
    "no rows": Case(format="nvfp4", counts=(0, 0)),
    "fp64": Case(format="int4", dtype=torch.float64, chunks=2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fused_gemms(triton, case):
    check(CASES[case], triton, "fused")


@pytest.mark.parametrize("case", CASES if THOROUGH else ["only down, a rank of several tiles", "one packed expert"])
def test_grouped_mm(triton, case):
    case = dataclasses.replace(CASES[case], dtype=torch.bfloat16, counts=(3, 0, 5, 1), hidden=32, ffn=16, bias=False)
    with mock.patch("torch.nn.functional.grouped_mm", wraps=F.grouped_mm) as native:
        check(case, triton, "grouped_mm")
    assert native.called


def check_own_gemms(case, kernels):
    gemms = Strict()
    check(case, kernels, gemms)
    shapes = {tuple(weight.shape[1:]) for weight in (weights_of(case)[2][name] for name in ("up", "down"))}
    assert gemms.products <= shapes | {shape[::-1] for shape in shapes}
    assert gemms.products or not any(case.counts)
    assert gemms.gradients == (shapes if "up" in case.trains else set())


@pytest.mark.parametrize("case", CASES)
def test_a_users_gemms_get_only_the_dense_stacks_without_triton(case):
    with ACCELERATOR:
        check_own_gemms(CASES[case], torch_kernels)


@pytest.mark.parametrize("case", CASES if THOROUGH else ["an activation of one's own", "gpt-oss", "no rows", "fp64"])
def test_a_users_gemms_get_only_the_dense_stacks_with_triton(triton, case):
    check_own_gemms(CASES[case], triton)


def test_borrowed_stacks_and_factors_are_freed_before_the_weight_gradients(triton):
    case = Case(format="mxfp4", counts=(2, 1))
    weights, packings, _ = weights_of(case)
    memory = [weakref.ref(stack.untyped_storage()) for stack in weights if stack is not None]
    trainable = [name in FACTORS for name in ExpertWeights._fields]
    experts = stacked_experts(SWIGLU, trainable, 1.0, weights, kernels=triton, packings=packings, dtype=case.dtype)
    del weights
    rows, grad = chunk_of(case, triton, 0, 1)
    experts.input_gradients(rows, None, grad, for_tokens=True, defer=True, is_last=True)
    gc.collect()
    assert [stack() for stack in memory] == [None] * 6
    assert all(grad.isfinite().all() for grad in experts.weight_gradients()[4:])


def through_a_layer(options):
    """Every token chooses experts of rank 0. Returns the sizes of the stacks that this rank has computed."""
    torch.manual_seed(0)
    case = Case(ranks=(4, 4), format="int4", counts=(0,) * 6)
    weights, packings, exact = weights_of(case)
    experts = FineTunedExperts(case.hidden, case.ffn, 6, FineTuning(4, "int4"))
    for parameter, values in zip(experts.weights(), weights, strict=True):
        if parameter is not None:
            parameter.data = values
    layer = mc.MoE(mc.TopKRouter(case.hidden, 6, 2), experts, dispatch=mc.DispatchConfig(**options))
    layer.packings = packings
    mc.parallelize(layer, topology(), data_parallel=None)
    ids, gates = torch.tensor([[0, 2], [1, 2]]).repeat(6, 1), torch.rand(12, 2)

    x = own_tokens(12, case.hidden).requires_grad_()
    with empty_means_nan(), mock.patch("moe_comm.layer.call.stacked_experts", wraps=stacked_experts) as made:
        out = layer(x, routing=mc.Routing(ids, gates))
        out.square().sum().backward()

    up, down = (exact[name] + exact[f"{name}_b"].mT @ exact[f"{name}_a"] for name in ("up", "down"))
    tokens = torch.stack([own_tokens(12, case.hidden, rank=rank) for rank in range(2)]).double().requires_grad_()
    first, second = torch.einsum("rth,tkwh->rtkw", tokens, up[ids]).chunk(2, 3)
    expected = torch.einsum("rtkf,tkhf,tk->rth", F.silu(first) * second, down[ids], gates.double())
    expected.square().sum().backward()
    assert_near(out.detach(), expected[dist.get_rank()].detach(), case)
    assert_near(x.grad, tokens.grad[dist.get_rank()], case)
    for name in FACTORS:
        assert_near(getattr(experts, name).grad, exact[name].grad[experts.local_experts] / 2, case)
    return {len(call.args[3][0]) for call in made.call_args_list}


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "triton", "rebalance": True, "max_borrowed": 2},
        {"gemm": Strict(), "rebalance": True, "max_borrowed": 2, "chunks": 2},
        {"gemm": Strict(), "max_rows": 16, "rebalance": False},
        *thorough({"kernels": "triton", "padded": True, "max_tokens": 16, "chunks": 2}),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_layer_on_two_ranks(two_ranks, options):
    lender, borrower = two_ranks.run(through_a_layer, options)
    assert lender == {3}
    assert (min(borrower) < 3) == options.get("rebalance", False)
