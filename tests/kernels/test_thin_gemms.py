"""The CPU's kernels for LoRA's factors and for packed stacks, against their definitions."""

from unittest import mock

import pytest
import torch
from helpers import needs_cpp
from hypothesis import given, settings
from hypothesis import strategies as st
from operands import seeds
from torch.testing import assert_close

from moe_comm.experts.blocks import Block
from moe_comm.kernels import cpp_arguments, select_kernels
from moe_comm.kernels.packed_weights import PackedWeights
from moe_comm.kernels.packing import FORMATS, Packing, decode

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.float8_e4m3fn]

both_kernels = pytest.mark.parametrize("name", [pytest.param("cpp", marks=needs_cpp), "torch"])
instruction_sets = st.integers(0, 2)
row_counts = st.lists(st.integers(0, 20) | st.sampled_from([96, 97, 300]), min_size=1, max_size=4)


@st.composite
def packings(draw):
    parts = draw(st.integers(1, 2))
    return Packing(
        format=draw(st.sampled_from(FORMATS)),
        rows=parts * draw(st.sampled_from([1, 5, 16, 37])),
        columns=draw(st.sampled_from([1, 7, 32, 75, 290])),
        block=(draw(st.sampled_from([1, 4, 128])), draw(st.sampled_from([1, 3, 16, 32, 128]))),
        scale_dtype=draw(st.sampled_from(SCALE_DTYPES)),
        parts=parts,
        divides=draw(st.booleans()),
    )


def on_instruction_set(number):
    return mock.patch.object(cpp_arguments, "INSTRUCTION_SET", number)


def any_bytes(experts, packing):
    return torch.randint(256, (experts, packing.nbytes), dtype=torch.uint8)


def moderate_values(experts, packing):
    packed = any_bytes(experts, packing)
    codes, scales, global_scales = packing.sections(packed)
    if packing.format == "fp8":
        codes &= 0xBF
    scales.copy_(torch.rand(scales.shape) + 0.25)
    if global_scales is not None:
        global_scales.uniform_(0.5, 2)
    return packed


def strided(rows, width, dtype):
    return torch.randn(rows, width + 3).to(dtype)[:, 1 : width + 1]


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


def assert_rounded(actual, exact):
    """The torch kernels may round a partial sum to 16 bits, so the bound follows the largest value."""
    largest = exact.abs().max().item() if exact.numel() else 0
    epsilons = 2 if actual.itemsize == 2 else 20
    assert_close(actual.double(), exact, rtol=0, atol=epsilons * torch.finfo(actual.dtype).eps * max(largest, 1))


@needs_cpp
@settings(max_examples=300)
@given(packings(), st.integers(0, 3), st.sampled_from(FLOATS), st.booleans(), instruction_sets, seeds)
def test_cpp_decodes_any_bytes_as_the_definition_does(packing, experts, dtype, transposed, instruction_set, seed):
    torch.manual_seed(seed)
    cpp, packed = select_kernels("cpp", CPU), any_bytes(2 * experts, packing)[::2]
    expected = torch.empty(experts, packing.rows, packing.columns, dtype=dtype)
    actual = torch.ones_like(expected.mT.contiguous().mT if transposed else expected)
    decode(packed, packing, expected)
    with on_instruction_set(instruction_set):
        cpp.decode(packed, packing, actual)
    assert_same_bits(actual, expected)


@needs_cpp
@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES[1:])
def test_cpp_reads_every_scale(scale_dtype):
    count = 256**scale_dtype.itemsize
    packing = Packing("int4", count, 2, (1, 2), scale_dtype)
    packed = torch.full((1, packing.nbytes), 0x79, dtype=torch.uint8)  # The codes stand for 1 and -1.
    every = torch.arange(count).to(torch.uint8 if count == 256 else torch.int16).view(scale_dtype)
    packing.sections(packed).scales.copy_(every.view(1, 1, count, 1))
    actual = torch.empty(1, count, 2)
    select_kernels("cpp", CPU).decode(packed, packing, actual)
    assert_same_bits(actual[0], every.float()[:, None] * torch.tensor([1, -1]))


@both_kernels
@settings(max_examples=100)
@given(packings(), row_counts, st.sampled_from(FLOATS), st.booleans(), instruction_sets, seeds)
def test_a_gemm_with_a_packed_stack_is_one_with_its_values(
    name, packing, counts, dtype, transposed, instructions, seed
):
    torch.manual_seed(seed)
    kernels, packed = select_kernels(name, CPU), moderate_values(len(counts) + 2, packing)
    values = torch.empty(len(packed), packing.rows, packing.columns, dtype=dtype)
    decode(packed, packing, values)
    matrices = PackedWeights(packed, packing)
    if transposed:
        values, matrices = values.mT, matrices.mT
    left = strided(sum(counts), values.shape[1], dtype)
    out = strided(sum(counts), values.shape[2], dtype).fill_(torch.nan)
    with on_instruction_set(instructions):
        Block(kernels, 1, counts, None, len(left), len(packed)).gemm_into(out, left, matrices)
    pairs = zip(left.double().split(counts), values[1:-1].double(), strict=True)
    assert_rounded(out, torch.cat([rows @ matrix for rows, matrix in pairs]))


@both_kernels
@settings(max_examples=100)
@given(
    row_counts,
    st.integers(1, 9) | st.sampled_from([16, 17, 40]),
    st.sampled_from([1, 7, 16, 64, 83, 150]),
    st.sampled_from(FLOATS),
    st.booleans(),
    instruction_sets,
    seeds,
)
def test_the_thin_gemms_are_products_by_expert(name, counts, rank, width, dtype, adds, instruction_set, seed):
    torch.manual_seed(seed)
    kernels, rows = select_kernels(name, CPU), sum(counts)
    thin, wide = strided(rows, rank, dtype), strided(rows, width, dtype)
    factor = torch.randn(len(counts), rank, width).to(dtype)
    contracted, expanded = strided(rows, rank, dtype).fill_(torch.nan), strided(rows, width, dtype).copy_(wide)
    gradient = factor.clone() if adds else torch.full_like(factor, torch.nan)
    with on_instruction_set(instruction_set):
        kernels.contract(wide, factor, counts, contracted)
        kernels.add_expanded(thin, factor, counts, expanded)
        kernels.factor_gradient(thin, wide, counts, gradient, 0.3, adds)

    by_expert = list(zip(thin.double().split(counts), wide.double().split(counts), factor.double(), strict=True))
    assert_rounded(contracted, torch.cat([x @ f.T for _, x, f in by_expert]))
    assert_rounded(expanded, torch.cat([x + t @ f for t, x, f in by_expert]))
    assert_rounded(gradient, torch.stack([0.3 * t.T @ x + adds * f for t, x, f in by_expert]))


@needs_cpp
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_cpp_and_the_blas_share_experts_of_any_load(transposed, threads):
    counts, weights = [0, 1, 16, 17, 70, 128, 129, 200], torch.randn(8, 35, 515)
    weights = weights.mT if transposed else weights
    left = torch.randn(sum(counts), weights.shape[1])
    block = Block(select_kernels("cpp", CPU), 0, counts, None, len(left), len(counts))
    with mock.patch.object(torch, "get_num_threads", return_value=threads):
        out = block.gemm_into(torch.full((len(left), weights.shape[2]), torch.nan), left, weights)
    pairs = zip(left.double().split(counts), weights.double(), strict=True)
    assert_rounded(out, torch.cat([rows @ matrix for rows, matrix in pairs]))


@needs_cpp
def test_cpp_thin_gemms_give_the_same_bits_on_any_number_of_threads():
    cpp, counts, packing = select_kernels("cpp", CPU), [250, 0, 90, 7], Packing("int4", 40, 700, (1, 32), torch.float16)
    wide, factor, packed = torch.randn(347, 700), torch.randn(4, 40, 700), moderate_values(4, packing)

    def results(threads):
        thin, expanded, gradient, decoded = torch.empty(347, 40), wide.clone(), factor.clone(), factor.clone()
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            cpp.contract(wide, factor, counts, thin)
            cpp.add_expanded(thin, factor, counts, expanded)
            cpp.factor_gradient(thin, wide, counts, gradient, 1.0, True)
            cpp.decode(packed, packing, decoded)
        return thin, expanded, gradient, decoded

    assert_close(results(3), results(1), rtol=0, atol=0)


@needs_cpp
def test_cpp_refuses_operands_that_do_not_fit():
    cpp, packing = select_kernels("cpp", CPU), Packing("mxfp4", 4, 8, (1, 32), torch.float8_e8m0fnu)
    thin, wide, factor, packed = torch.ones(5, 4), torch.ones(5, 8), torch.ones(2, 4, 8), any_bytes(2, packing)
    with pytest.raises(IndexError, match="the counts do not fit"):
        cpp.contract(wide, factor, [3, 3], thin)
    with pytest.raises(IndexError, match="more counts than experts"):
        cpp.factor_gradient(thin, wide, [1, 1, 1], factor, 1.0, False)
    with pytest.raises(IndexError, match="more counts than experts"):
        cpp.gemm_few_rows_packed(wide, packed, packing, True, [1, 1, 1], thin)
    with pytest.raises(ValueError, match="a contiguous factor"):
        cpp.add_expanded(thin, factor.mT.contiguous().mT, [2, 3], wide)
    with pytest.raises(ValueError, match="dense bytes for each expert"):
        cpp.decode(packed[:, :-1], packing, factor)
    with pytest.raises(ValueError, match="2 matrices of 4 x 8"):
        cpp.decode(packed, packing, factor[:1])
