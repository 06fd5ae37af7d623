"""What only a busy GPU can show. Without one, small stand-ins run in Triton's interpreter."""

import dataclasses
from unittest import mock

import pytest
import torch
from helpers import FP8, needs_cuda, needs_triton
from operands import ACCELERATOR, wire_rows

import moe_comm as mc
from moe_comm.experts.choice import stacked_experts
from moe_comm.kernels import Activation, ExpertInput, select_kernels, torch_kernels
from moe_comm.kernels.packing import FORMATS, Packings, decode
from moe_comm.kernels.quantising import quantise, usual_packing
from moe_comm.pricing.presets import PRESETS
from moe_comm.tools.diagnostics.layer_bench import build_layer

pytestmark = needs_triton
ON_GPU = ACCELERATOR.type == "cuda"
SWIGLU = Activation("silu", True)


def one_ranks_inputs(wire_dtype):
    """Returns Qwen3's weights, tokens and gradients on one of 8 ranks. One expert is idle."""
    experts, hidden, ffn, tokens = (16, 2048, 768, 4096) if ON_GPU else (3, 136, 16, 2)
    torch.manual_seed(0)
    with ACCELERATOR:
        weights = [torch.randn(experts, 2 * ffn, hidden) / hidden**0.5, torch.randn(experts, hidden, ffn) / ffn**0.5]
        index = torch.randint(6 * tokens, (8 * tokens,), dtype=torch.int32)
        offsets = torch.randint(1, experts, index.shape).bincount(minlength=experts).cumsum(0).int()
        kernels, gates = select_kernels("triton", ACCELERATOR), torch.rand(index.shape)
        inputs = []
        for _ in range(2):
            local, received = torch.randn(tokens, hidden).bfloat16(), torch.randn(5 * tokens, hidden)
            inputs.append(ExpertInput(kernels, local, wire_rows(received, wire_dtype), index, offsets, gates))
    return [weight.bfloat16() for weight in weights], *inputs


def both_passes(gemm, weights, rows, grad):
    rows, grad = dataclasses.replace(rows), dataclasses.replace(grad)  # The copies have decoded nothing yet.
    experts = stacked_experts(SWIGLU, [True] * 2, 1.0, weights, kernels=rows.kernels, gemm=gemm)
    out, pre = experts.forward(rows)
    grad_inputs = experts.input_gradients(rows, pre, grad, for_tokens=True, defer=True, is_last=True)
    return [out, *grad_inputs, *experts.weight_gradients()[:2]]


@pytest.mark.parametrize("wire_dtype", [FP8, torch.bfloat16], ids=["fp8", "bf16"])
def test_the_fused_gemms_repeat_their_bits_and_agree_with_grouped_mm(wire_dtype):
    inputs = one_ranks_inputs(wire_dtype)
    first = both_passes("fused", *inputs)
    for _ in range(30 if ON_GPU else 1):
        assert all(map(torch.equal, both_passes("fused", *inputs), first))
    unfused = both_passes("grouped_mm", *inputs)
    for ours, theirs in zip(first, unfused, strict=True):
        # A race spoils only a few elements, which a norm over the whole tensor would hide.
        assert (ours - theirs).abs().max() <= 0.03 * theirs.abs().max()
    assert not any(gradient[0].any() for gradient in (*first[-2:], *unfused[-2:]))


@pytest.mark.parametrize(("format", "rank"), list(zip(FORMATS, (4, 16, 64, 256), strict=True))[: 4 if ON_GPU else 1])
def test_lora_on_packed_experts_gives_the_same_bits_each_time_and_agrees_with_torch(format, rank):
    stacks, rows, grad = one_ranks_inputs(torch.bfloat16)
    packings = Packings(*(usual_packing(format, *stack.shape[1:]) for stack in stacks))
    packed = list(map(quantise, stacks, packings))
    for codes, packing, stack in zip(packed, packings, stacks, strict=True):
        decode(codes, packing, stack)
    widths = [width for packing in packings for width in (packing.columns, packing.rows)]
    factors = [(torch.randn(len(stacks[0]), rank, width) / width**0.5).to(stacks[0]) for width in widths]

    def step(stacks, kernels, **options):
        weights, trainable = [*stacks, None, None, *factors], [False] * 4 + [True] * 4
        experts = stacked_experts(SWIGLU, trainable, 1.0, weights, kernels=kernels, dtype=torch.bfloat16, **options)
        tokens, grads = (dataclasses.replace(part, kernels=kernels) for part in (rows, grad))
        out, pre = experts.forward(tokens)
        grad_inputs = experts.input_gradients(tokens, pre, grads, for_tokens=True, defer=True, is_last=True)
        return [out, *grad_inputs, *experts.weight_gradients()[4:]]

    expected = step(stacks, torch_kernels)
    for gemm in ("fused", "grouped_mm")[: 2 if ON_GPU else 1]:
        first = step(packed, rows.kernels, packings=packings, gemm=gemm)
        for _ in range(10 if ON_GPU else 0):
            assert all(map(torch.equal, step(packed, rows.kernels, packings=packings, gemm=gemm), first))
        for ours, theirs in zip(first, expected, strict=True):
            assert (ours - theirs).abs().max() <= 0.05 * theirs.abs().max()


@needs_cuda
def test_a_packed_stack_of_more_than_2_to_the_31_values_is_decoded_to_its_end():
    packing = usual_packing("fp8", 4096, 7168)
    one = quantise(torch.randn(1, 4096, 7168, device="cuda"), packing)
    out, expected = (torch.zeros(count, 4096, 7168, dtype=torch.bfloat16, device="cuda") for count in (80, 1))
    select_kernels("triton", ACCELERATOR).decode(one.repeat(80, 1), packing, out)
    decode(one, packing, expected)
    assert all(torch.equal(matrix, expected[0]) for matrix in out)


@needs_cuda
@pytest.mark.parametrize("tokens", [16, 4096])
def test_direct_launches_give_the_bits_of_tritons_own(tokens):
    from moe_comm._compat import triton_launch

    shape = PRESETS["qwen3-moe"]._replace(experts=16)
    # On a stream of its own, a launch that went to the default stream would race with the others.
    with torch.cuda.stream(torch.cuda.Stream()):
        layer = build_layer(shape, torch.bfloat16, mc.DispatchConfig(), mc.Topology())
        x, grad = torch.randn(2, tokens, shape.hidden, dtype=torch.bfloat16, device="cuda")

        def step():
            given = x.detach().requires_grad_()
            y = layer(given)
            return [y, *torch.autograd.grad(y, [given, *layer.parameters()], grad)]

        step()
        with mock.patch("triton.runtime.JITFunction.run", side_effect=AssertionError("a launch was not direct")):
            direct = step()
        with mock.patch.object(triton_launch, "_IS_KNOWN_RELEASE", False):
            assert all(map(torch.equal, direct, step()))
