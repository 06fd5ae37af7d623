"""The router's kernels against their definition in torch."""

import math

import pytest
import torch
from helpers import needs_triton
from hypothesis import given
from hypothesis import strategies as st
from operands import ACCELERATOR, seeds
from torch.testing import assert_close

from moe_comm.kernels import TopK
from moe_comm.kernels.interface import SCORES
from moe_comm.routing.routing import Routing, distinct_choices
from moe_comm.routing.scores import score

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def on_the_accelerator():
    with ACCELERATOR:
        yield


@st.composite
def rules(draw):
    groups, size = draw(st.sampled_from([(None, 1), (None, 8), (None, 60), (3, 5), (8, 4), (4, 1)]))
    top_groups = groups and draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(size * (top_groups or 1), 6)))
    kind, wanted = draw(st.sampled_from(SCORES)), draw(st.tuples(*[st.booleans()] * 3))
    return size * (groups or 1), TopK(top_k, kind, draw(st.booleans()), 2.5, groups, top_groups, *wanted)


@given(seeds, rules(), st.sampled_from([(1, 0), (1, 1), (1, 150), (3, 20)]), *[st.booleans()] * 3)
def test_both_passes_of_the_router(seed, case, shape, has_bias, has_mask, has_loss):
    (experts, rule), (sequences, length), results = case, shape, []
    rule = rule._replace(balance=0.3 if has_loss and sequences == 1 else 0.0)
    for kernels in ("triton", "torch"):
        torch.manual_seed(seed)
        logits, bias = torch.randn(sequences * length, experts, requires_grad=True), torch.randn(experts) / 4
        real = torch.rand(len(logits)) < (0.7 if has_mask else 2)
        scored = score(logits, rule, bias if has_bias else None, real if has_mask else None, sequences, None, kernels)
        assert (type(scored.gates.grad_fn).__name__ == "_FusedBackward") == (kernels == "triton")
        partitions = None if scored.partitions is None else scored.partitions[real]
        outputs = [
            output for output in (scored.gates[real], scored.sums, partitions, scored.balance) if output is not None
        ]
        grads = torch.autograd.grad(outputs, logits, [torch.randn_like(output) for output in outputs])
        results.append((scored.ids, scored.counts, outputs, grads))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("share", [0.0, 0.7])
def test_the_balance_loss_of_more_blocks_than_one_tile_holds(share):
    torch.manual_seed(0)
    logits, real = torch.randn(40, 1000), torch.rand(40) < share
    rule = TopK(2, "softmax", True, 1.0, None, None, True, False, False, balance=0.1)
    fused, plain = (score(logits, rule, None, real, 1, None, kernels) for kernels in ("triton", "torch"))
    assert_close((fused.counts, fused.balance), (plain.counts, plain.balance))


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0.0, -200.0])
def test_any_logits_give_distinct_experts_that_exist(kind, value):
    logits = torch.full((2, 15), value)
    logits[1, :2] = 1
    ids = score(logits, TopK(6, kind, True, 1.0, 3, 2, True, True, True), None, None, 1, None, "triton").ids
    assert all(len(set(row) & set(range(15))) == 6 for row in ids.tolist())


def test_a_second_derivative_of_the_router_is_right():
    rule, results = TopK(2, "softmax", True, 1.0, None, None, False, False, False, balance=0.5), []
    for kernels in ("triton", "torch"):
        torch.manual_seed(0)
        logits = torch.randn(5, 6, requires_grad=True)
        scored = score(logits, rule, None, None, 1, None, kernels)
        (grad,) = torch.autograd.grad(scored.gates.pow(3).sum() + scored.balance, logits, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), logits))
    assert_close(*results)


@given(seeds, st.sampled_from([0, 1, 200]), st.integers(1, 9), st.booleans())
def test_merging_repeated_ids(seed, tokens, top_k, has_mask):
    results = []
    for kernels in ("triton", "torch"):
        torch.manual_seed(seed)
        routing = Routing(torch.randint(-1, 6, (tokens, top_k)), torch.rand(tokens, top_k, requires_grad=True))
        ids, gates = distinct_choices(routing, torch.rand(tokens) < 0.7 if has_mask else None, kernels)
        gates = gates * (ids >= 0)  # The layer gives the others no gradient.
        results.append((ids.long(), gates, torch.autograd.grad(gates, routing.weights, torch.randn_like(gates))))
    assert_close(*results)
