"""Latent experts, and clamped SwiGLU."""

import math

import pytest
import torch
from helpers import assert_matches_reference, exchange_log, in_flight, needs_interpreter, own_tokens, started
from ranks import topology
from torch import nn
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.kernels import Clamp
from moe_comm.tools.diagnostics.parity import Case, Trial

STATIC = mc.DispatchConfig(padded=True, max_tokens=24)
FUSED = mc.DispatchConfig(kernels="triton", gemm="fused")


@pytest.mark.parametrize(
    "case",
    [
        Case(latent=8, masked=True, tokens=(24, 0, 7)),
        Case(mc.DispatchConfig(chunks=2, rebalance=True), latent=8, skew=3, autocast=True, dtype=torch.bfloat16),
        Case(latent=8, activation="modules", shared=False),
        Case(activation="clamped_swiglu", limit=0.5, bias=True),
        Case(mc.DispatchConfig(kernels="torch"), activation="clamped_swiglu", dtype=torch.float64),
        Case(limit=0.5),
        pytest.param(
            Case(FUSED, tokens=(6,), activation="clamped_swiglu", limit=0.5, bias=True), marks=needs_interpreter
        ),
    ],
)
def test_both_passes_match_the_reference(four_ranks, case):
    four_ranks.run(assert_matches_reference, case, None, 2)


def compiled_whole():
    trial = Trial(Case(STATIC, latent=8, activation="clamped_swiglu", limit=0.5, masked=True), topology())
    assert max(trial.errors(torch.compile(trial.layer, fullgraph=True, backend="aot_eager")).values()) < 2e-5


@pytest.mark.slow
def test_they_compile_whole(two_ranks):
    two_ranks.run(compiled_whole)


def latent_layer(width, hidden=1024, **projections):
    torch.manual_seed(0)
    router, shared = mc.TopKRouter(hidden, 8, 2), mc.GatedMLP(hidden, 8)
    if width != hidden:
        projections = {"to_latent": nn.Linear(hidden, width), "from_latent": nn.Linear(width, hidden)} | projections
    return mc.MoE(router, mc.Experts(width, 8, 8), shared, mc.DispatchConfig(rebalance=False), **projections)


def bytes_sent(width):
    layer, flying = mc.parallelize(latent_layer(width), topology(), data_parallel="fsdp"), []
    with exchange_log() as events:
        layer.shared_expert.register_forward_hook(lambda *_: flying.append(in_flight(events)))
        layer.shared_expert.up_proj.register_full_backward_hook(lambda *_: flying.append(in_flight(events)))
        layer(own_tokens(64, 1024).requires_grad_()).sum().backward()
    assert len(flying) == 2
    assert all(flying), "the shared expert should run while rows travel"
    return sum(sum(send) * size for _, _, send, size in started(events))


def test_a_quarter_of_the_width_sends_a_quarter_and_stays_overlapped(two_ranks):
    assert sum(two_ranks.run(bytes_sent, 1024)) / sum(two_ranks.run(bytes_sent, 256)) == pytest.approx(4, rel=0.05)


def test_a_nan_in_padding_reaches_no_projection():
    layer, x = latent_layer(4, 16), torch.randn(5, 16)
    layer.shared_expert, x[0] = None, math.nan
    (out := layer(x, mask=torch.arange(5) > 0)).sum().backward()
    assert not out[0].any()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_settings_that_do_not_fit():
    with pytest.raises(ValueError, match="need two modules"):
        latent_layer(4, 16, from_latent=None)
    with pytest.raises(ValueError, match=r"experts' hidden_size=4, but gave \[3, 5\]"):
        latent_layer(4, 16, to_latent=nn.Linear(16, 5))(torch.randn(3, 16))
    with pytest.raises(ValueError, match="limit must be a positive number, beside a SwiGLU"):
        mc.Experts(4, 4, 2, activation="relu", limit=1)


def test_gpt_oss_runs_on_the_kernels_and_is_what_experts_compute():
    pytest.importorskip("transformers")
    from hf_models import small_model

    host = small_model("gpt_oss").model.layers[0].mlp
    ours = mc.Experts(32, 32, 4, activation="clamped_swiglu", bias=True, limit=1.0)
    up, down, up_bias, down_bias = (own.detach() for own in ours.weights()[:4])
    halves = torch.arange(64).view(32, 2).T.flatten()
    up[:], up_bias[:] = host.experts.gate_up_proj.mT[:, halves], host.experts.gate_up_proj_bias[:, halves]
    down[:], down_bias[:] = host.experts.down_proj.mT, host.experts.down_proj_bias
    x, ids = torch.randn(8, 32), torch.arange(8)[:, None] // 2
    assert_close(ours(x, torch.full((4,), 2)), host.experts(x, ids, torch.ones(8, 1)))
    assert mc.hf.convert(host).experts.moe_comm.activation().clamp == Clamp(1.0, 1.702, 1.0, interleaved=True)
