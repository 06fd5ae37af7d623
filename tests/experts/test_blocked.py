"""The CPU's experts with LoRA's factors and packed stacks, against autograd on the dense sums `W + B A`."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import empty_means_nan, needs_cpp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_comm.experts import blocks
from moe_comm.experts.choice import stacked_experts
from moe_comm.experts.weights import ExpertWeights
from moe_comm.kernels import Activation, ExpertInput, select_kernels
from moe_comm.kernels.packing import FORMATS, Packings, decode
from moe_comm.kernels.quantising import quantise, usual_packing
from moe_comm.tools.diagnostics.measure import peak_bytes

CPU, SWIGLU, SCALE = torch.device("cpu"), Activation("silu", True), 0.5
HIDDEN, FFN, TOKENS = 96, 32, 11
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}

both_kernels = pytest.mark.parametrize("name", [pytest.param("cpp", marks=needs_cpp), "torch"])


def swiglu(pre):
    return F.silu(pre[:, :FFN]) * pre[:, FFN:]


def draw_weights(experts, dtype, up_rank, down_rank, has_biases=False):
    shapes = {"up": (2 * FFN, HIDDEN), "down": (HIDDEN, FFN)}
    if has_biases:
        shapes |= {"up_bias": (2 * FFN,), "down_bias": (HIDDEN,)}
    if up_rank:
        shapes |= {"up_a": (up_rank, HIDDEN), "up_b": (up_rank, 2 * FFN)}
    if down_rank:
        shapes |= {"down_a": (down_rank, FFN), "down_b": (down_rank, HIDDEN)}
    return ExpertWeights(**{name: (torch.randn(experts, *shape) / 6).to(dtype) for name, shape in shapes.items()})


def pack(weights, format):
    """Returns the weights with packed stacks, their packings, and the weights with the values of those stacks."""
    packings = Packings(usual_packing(format, 2 * FFN, HIDDEN, parts=2), usual_packing(format, HIDDEN, FFN))
    packed = weights._replace(up=quantise(weights.up, packings.up), down=quantise(weights.down, packings.down))
    decoded = weights.map(torch.clone)
    decode(packed.up, packings.up, decoded.up)
    decode(packed.down, packings.down, decoded.down)
    return packed, packings, decoded


def draw_chunk(kernels, counts, dtype):
    """Returns some expert rows, and the gradients of their results."""
    index = torch.randint(TOKENS, (sum(counts),), dtype=torch.int32)
    offsets = torch.tensor(counts).cumsum(0).int()
    gates = torch.rand(len(index), dtype=torch.promote_types(dtype, torch.float32))
    return [ExpertInput(kernels, torch.randn(TOKENS, HIDDEN).to(dtype), None, index, offsets, gates) for _ in range(2)]


def dense_results(weights, x, gates, offsets):
    expert = torch.searchsorted(offsets, torch.arange(len(x)), right=True)

    def project(rows, matrix, bias, a, b):
        matrix = matrix if a is None else matrix + b.mT @ a
        return (matrix[expert] @ rows[:, :, None]).squeeze(2) + (0 if bias is None else bias[expert])

    pre = project(x, weights.up, weights.up_bias, weights.up_a, weights.up_b)
    return project(swiglu(pre), weights.down, weights.down_bias, weights.down_a, weights.down_b) * gates[:, None]


@both_kernels
@settings(max_examples=120)
@given(
    chunks=st.lists(st.lists(st.sampled_from([0, 1, 5, 20, 100]), min_size=3, max_size=3), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.float32, *TOLERANCES]),
    ranks=st.tuples(*[st.sampled_from([3, 0, 1, 18])] * 2),
    format=st.none() | st.sampled_from(FORMATS),
    trainable=st.lists(st.booleans(), min_size=8, max_size=8),
    activation=st.sampled_from([SWIGLU, swiglu]),
    block_rows=st.sampled_from([4, 2048]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_results_and_gradients_are_those_of_the_dense_sum(
    name, chunks, dtype, ranks, format, trainable, activation, block_rows, flags
):
    torch.manual_seed(0)
    has_biases, saves, for_tokens, defer = flags
    kernels, packings = select_kernels(name, CPU), None
    weights = values = draw_weights(3, dtype, *ranks, has_biases)
    if format is not None:
        weights, packings, values = pack(weights, format)
    trainable = [t and w is not None and w.is_floating_point() for t, w in zip(trainable, weights, strict=True)]
    dense = values.map(lambda stack: stack.double().clone().requires_grad_())

    def check(actual, expected):
        largest = expected.abs().max().item() if expected.numel() else 0
        assert_close(actual.double(), expected, rtol=0, atol=TOLERANCES[dtype] * largest)

    experts = stacked_experts(activation, trainable, SCALE, weights, kernels=kernels, packings=packings)
    for counts in chunks:
        rows, grad = draw_chunk(kernels, counts, dtype)
        x, gates = rows.gather().double().requires_grad_(), rows.gates.double().clone().requires_grad_()
        expected = dense_results(dense, x, gates, rows.offsets)
        expected.backward(grad.gather().double())
        with empty_means_nan(), mock.patch.object(blocks, "_ROWS_WORTH_A_BLOCK", block_rows):
            out, pre = experts.forward(rows)
            grad_rows, grad_gates = experts.input_gradients(
                rows, pre if saves else None, grad, for_tokens=for_tokens, defer=defer, is_last=counts is chunks[-1]
            )
        check(out, expected.detach())
        check(grad_gates, gates.grad)
        assert (grad_rows is not None) == for_tokens
        if for_tokens:
            check(grad_rows, x.grad)
    with empty_means_nan():
        gradients = experts.weight_gradients()
    for gradient, wanted, leaf in zip(gradients, trainable, dense, strict=True):
        assert (gradient is not None) == wanted
        if wanted:
            check(gradient, SCALE * leaf.grad)


def backward_of(weights, packings, trainable, rows, grad):
    experts = stacked_experts(SWIGLU, trainable, 1.0, weights, kernels=rows.kernels, packings=packings)
    experts.input_gradients(rows, experts.forward(rows)[1], grad, for_tokens=True, defer=True, is_last=True)
    return experts


@both_kernels
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_a_step_takes_less_memory_than_the_smaller_stack(name, format):
    weights, packings = draw_weights(128, torch.float32, 2, 2), None
    stack_bytes = weights.down.nbytes
    if format is not None:
        weights, packings, _ = pack(weights, format)
    rows, grad = draw_chunk(select_kernels(name, CPU), [100, 3, *[0] * 126], torch.float32)
    trainable = [False] * 4 + [True] * 4
    peak = peak_bytes(lambda: backward_of(weights, packings, trainable, rows, grad).weight_gradients(), CPU)
    assert peak < 0.6 * stack_bytes


@pytest.mark.parametrize("format", [None, "int4"])
def test_borrowed_weights_are_freed_before_the_deferred_gradients(format):
    weights, packings = draw_weights(2, torch.float32, 2, 2, has_biases=True), None
    if format is not None:
        weights, packings, _ = pack(weights, format)
    rows, grad = draw_chunk(select_kernels(None, CPU), [4, 3], torch.float32)
    experts = backward_of(weights, packings, [False] * 2 + [True] * 6, rows, grad)
    references = list(map(weakref.ref, weights))
    del weights
    assert all(reference() is None for reference in references)
    assert all(gradient is not None for gradient in experts.weight_gradients()[2:])
