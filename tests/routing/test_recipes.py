"""Scores at their extremes, quantile balancing, and losses over sequences that are split between ranks."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import HAS_TRITON, own_tokens, small_layer
from hypothesis import given
from hypothesis import strategies as st
from ranks import topology
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.kernels import TopK
from moe_comm.routing.scores import score

SCORES = {"softmax": lambda x: x.softmax(1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


@pytest.mark.parametrize("kernels", ["torch", *["triton"] * (HAS_TRITON and not torch.cuda.is_available())])
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("groups", [None, 2])
def test_scores_choose_and_normalise_exactly_however_small(kernels, kind, groups):
    torch.manual_seed(0)
    logits = (3 * torch.randn(6, 8) + torch.tensor([0.0, 4, -12, -50, -110, -300])[:, None]).requires_grad_()
    ids, gates, *_ = score(
        logits, TopK(3, kind, True, 1.0, groups, groups and 1, *[False] * 3), None, None, 1, None, kernels
    )
    scores = SCORES[kind](logits.double())
    if groups:
        best = scores.view(6, 2, 4).topk(2).values.sum(2).argmax(1, keepdim=True)
        scores = scores * (torch.arange(8) // 4 == best)
    top = scores.topk(3)
    expected, grad = (top.values / top.values.sum(1, keepdim=True)).float(), torch.randn(6, 3)
    assert_close((ids, gates), (top.indices, expected), atol=3e-5, rtol=1e-5)
    assert_close(*(torch.autograd.grad(own, logits, grad) for own in (gates, expected)), atol=3e-5, rtol=1e-4)


def next_bias(router, x):
    scores = SCORES[router.score](x @ router.weight.detach().T)
    thresholds = (scores + router.bias).topk(router.top_k + 1).values[:, -1:]
    return -(scores - thresholds).sort(0, descending=True).values[len(x) * router.top_k // router.num_experts]


@given(st.integers(0, 99), st.sampled_from(list(SCORES)), st.integers(1, 5), st.lists(st.integers(0, 30), max_size=3))
def test_the_next_bias_is_the_quantile_of_the_steps_real_tokens(seed, kind, top_k, calls):
    torch.manual_seed(seed)
    router = mc.TopKRouter(4, 6, top_k, score=kind, quantile_balancing=True)
    router.bias.normal_(std=0.1)
    real = [torch.empty(0, 4)]
    for count in calls:
        x, mask = torch.randn(count, 4), torch.rand(count) < 0.8
        router(x.masked_fill(~mask[:, None], math.nan), mask)
        real.append(x[mask])
        with torch.no_grad():
            router(x)
    expected = next_bias(router, torch.cat(real)) if sum(map(len, real)) else router.bias.clone()
    mc.update_routers(router)
    assert_close(router.bias, expected, atol=1e-6, rtol=0)


def test_a_few_steps_even_out_a_skewed_router():
    torch.manual_seed(0)
    router, busiest = mc.TopKRouter(16, 16, 2, score="sigmoid", quantile_balancing=True), []
    for _ in range(8):
        router(torch.randn(8192, 16) + 1)
        busiest.append(mc.update_routers(router)[""].max().item() / 1024)
    assert busiest[0] > 2.5
    assert busiest[-1] < 1.15


def biases_over_ranks(how):
    static = {"padded": True, "max_tokens": 40} if how == "compiled" else {}
    model = nn.Sequential(
        *(small_layer(router={"score": "sigmoid", "quantile_balancing": True}, **static) for _ in "ab")
    )
    model = copy.deepcopy(mc.parallelize(model, topology(2), data_parallel=None))
    batches = [own_tokens(11 * rank, 16, rank=rank) for rank in range(dist.get_world_size())]
    expected, x = next_bias(model[0].router, torch.cat(batches)), batches[dist.get_rank()].requires_grad_()
    if how == "after a failure":
        with pytest.raises(ZeroDivisionError), model[1].register_forward_hook(lambda *_: 1 / 0):
            model(x + 1)
    for layer in model if how == "compiled" else ():
        layer.compile(fullgraph=True, backend="aot_eager")
    mc.accumulate_gradients(model, [x[:5], x[5:]], lambda x: checkpoint(model, x, use_reentrant=False).sum())
    mc.update_routers(model)
    assert_close(model[0].router.bias, expected, atol=1e-6, rtol=0)
    return model[1].router.bias


@pytest.mark.parametrize(
    ("ranks", "how"), [(4, "after a failure"), pytest.param(2, "compiled", marks=pytest.mark.slow)]
)
def test_the_quantile_is_that_of_all_ranks_tokens_each_counted_once(pools, ranks, how):
    first, *others = pools[ranks].run(biases_over_ranks, how)
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


def test_quantile_balancing_refuses_what_it_has_no_rule_for():
    for options in ({"bias_update_rate": 0.1}, {"groups": 2, "top_groups": 1}):
        with pytest.raises(ValueError, match="leave bias_update_rate and groups out"):
            mc.TopKRouter(4, 4, 1, quantile_balancing=True, **options)


def split_sequences(split, over, masked):
    """Two batches of three sequences, each cut unequally between two ranks, or one batch between four."""
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), dist.get_rank()
    layout = mc.Topology(2, context_parallel=2) if split is None else mc.Topology.from_mesh(mesh, expert="b", **split)
    parts = layout.sequence.size
    own_batch = rank % 2 if split == {"context": "a"} else rank // parts
    cut = slice(*[0, 5, 8][layout.sequence.rank :][:2]) if parts == 2 else slice(2 * rank, 2 * rank + 2)
    x = own_tokens(4 // parts, 3, 8, 16, rank=0).requires_grad_()
    mask = torch.arange(8).expand(x.shape[:-1]) < torch.tensor([[8], [4], [0]]) if masked else [None] * 2
    alone = small_layer(router={"balance_loss": 1.0, "z_loss": 0.1, "balance_over": over})
    layer = mc.parallelize(copy.deepcopy(alone), layout, data_parallel=None)

    losses = []
    for number, batch in enumerate(x):
        alone(batch, mask=mask[number])
        losses.append(mc.aux_loss(alone))
    expected = torch.autograd.grad(sum(losses) / len(x), [alone.router.weight, x])
    own, own_mask = x[own_batch, :, cut], mask[own_batch][:, cut] if masked else None
    checkpoint(layer, own, mask=own_mask, use_reentrant=False)
    assert_close(loss := mc.aux_loss(layer), losses[own_batch])
    grads = list(torch.autograd.grad(loss, [layer.router.weight, x]))
    grads[1] *= layout.tensor_parallel  # Those ranks' gradients add up, where the others' are averaged.
    for grad, wanted in zip(grads, expected, strict=True):
        dist.all_reduce(grad)
        assert_close(grad / 4, wanted)


@pytest.mark.parametrize(
    ("split", "over", "masked"),
    [
        (None, "sequence", True),
        ({"context": "a"}, "micro_batch", False),
        ({"tensor": "b"}, "sequence", False),
        ({"tensor": "b"}, "micro_batch", True),
        ({"context": "a", "tensor": "b"}, "global_batch", True),
    ],
)
def test_split_sequences_give_the_whole_ones_losses_and_gradients(four_ranks, split, over, masked):
    four_ranks.run(split_sequences, split, over, masked)


def different_sequences():
    layer = small_layer(router={"balance_loss": 1.0, "balance_over": "sequence"})
    mc.parallelize(layer, mc.Topology(context_parallel=2), data_parallel=None)
    with pytest.raises(ValueError, match="the loss of 1 split sequences"):
        layer(own_tokens(1 + dist.get_rank(), 4, 16))


def test_ranks_must_bring_parts_of_the_same_sequences(two_ranks):
    two_ranks.run(different_sequences)
