"""Routers, their losses and their state."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, in_flight, own_tokens, sharded_layer, small_layer, started
from hypothesis import given
from hypothesis import strategies as st
from ranks import topology
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.tools.diagnostics.reference import reference_forward


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def passing_logits_through(router):
    with torch.no_grad():
        router.weight.copy_(torch.eye(router.num_experts))
    return router


def test_softmax_weights_and_both_losses_by_hand():
    router = passing_logits_through(mc.TopKRouter(3, 3, 2, balance_loss=0.1, z_loss=0.01))
    routing = router(torch.tensor([[5.0, 3.0, 2.0], [6.0, 1.0, 3.0]]).log())
    assert routing.expert_ids.tolist() == [[0, 1], [0, 2]]
    assert_close(routing.weights, torch.tensor([[5 / 8, 3 / 8], [6 / 9, 3 / 9]]))
    balance = 3 * (2 / 4 * 0.55 + 1 / 4 * 0.2 + 1 / 4 * 0.25)
    assert routing.loss.item() == pytest.approx(0.1 * balance + 0.01 * math.log(10) ** 2)


def test_the_bias_steers_the_choice_but_not_the_weights():
    router = passing_logits_through(mc.TopKRouter(3, 3, 2, score="sigmoid", scale=2.5, bias_update_rate=0.1))
    router.bias[2] = 1
    routing = router(torch.tensor([[0.9, 0.6, 0.1]]).logit())
    assert routing.expert_ids.tolist() == [[2, 0]]
    assert_close(routing.weights, 2.5 * torch.tensor([[0.1, 0.9]]))


@given(st.integers(0, 1000), st.sampled_from([0.0, -2.0]))
def test_group_limited_routing_stays_in_the_best_groups_also_with_negative_scores(seed, bias):
    router = mc.TopKRouter(16, 16, 5, score="sigmoid", groups=4, top_groups=2, bias_update_rate=0.1)
    passing_logits_through(router).bias.fill_(bias)
    x = own_tokens(9, 16, seed=seed)
    for scores, ids in zip(x.sigmoid().tolist(), router(x).expert_ids.tolist(), strict=True):
        groups = sorted(range(4), key=lambda g: -sum(sorted(scores[4 * g : 4 * g + 4])[2:]))[:2]
        assert ids == sorted((e for e in range(16) if e // 4 in groups), key=lambda e: -scores[e])[:5]


def test_top_1_gives_the_router_a_gradient_from_the_task():
    layer = small_layer(top_k=1)
    layer(own_tokens(8, 16)).square().sum().backward()
    assert layer.router.weight.grad.abs().max() > 1e-4


def test_routing_runs_in_fp32_under_bf16_and_autocast():
    router, x = mc.TopKRouter(16, 8, 2).bfloat16(), own_tokens(9, 16).bfloat16()
    expected = copy.deepcopy(router).float()(x.float()).weights
    with torch.autocast("cpu"):
        assert torch.equal(router(x).weights, expected)


def test_the_bias_stays_fp32_so_that_small_updates_register():
    layer = small_layer(router={"bias_update_rate": 1e-4})
    layer.router.bias.fill_(1.0001)
    layer.bfloat16()(own_tokens(9, 16).bfloat16())
    load = mc.update_routers(layer)["router"]
    assert_close(layer.router.bias, 1.0001 + 1e-4 * (18 / 8 - load).sign(), rtol=0, atol=1e-6)
    assert not layer.router.load.any()


@pytest.mark.parametrize("over", ["micro_batch", "sequence", "global_batch"])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_padding_adds_nothing_to_the_losses(over, score):
    router = mc.TopKRouter(16, 8, 2, score=score, balance_loss=1.0, z_loss=1.0, balance_over=over)
    x, mask = own_tokens(3, 7, 16), torch.zeros(3, 7, dtype=torch.bool)
    empty = router(x, mask=mask).loss
    assert empty == 0 == router(x[:0]).loss
    assert not torch.autograd.grad(empty, router.weight)[0].any()
    mask[:2, :4] = True
    assert_close(copy.deepcopy(router)(x, mask=mask).loss, router(x[:2, :4]).loss)
    assert router.load.sum() == 16


def test_the_sequence_loss_is_the_mean_of_each_sequences():
    router, x = mc.TopKRouter(16, 8, 2, balance_loss=1.0, balance_over="sequence"), own_tokens(3, 7, 16)
    assert_close(router(x).loss, sum(router(sequence).loss for sequence in x) / 3)


def test_layers_unbalanced_in_opposite_ways_are_each_penalised():
    layers = nn.ModuleList(small_layer(2, 1, 2, router={"balance_loss": 1.0}) for _ in range(2))
    for layer, logits in zip(layers, ([9.0, -9.0], [-9.0, 9.0]), strict=True):
        passing_logits_through(layer.router)
        layer(torch.tensor([logits] * 4))
    assert mc.aux_loss(layers).item() == pytest.approx(4)  # Pooled, they would look even, and give 2.
    assert mc.aux_loss(small_layer()) == 0


def micro_batches_or_ranks():
    whole = small_layer(router={"balance_loss": 1.0})
    layer = mc.parallelize(copy.deepcopy(whole), topology())
    (0 * layer(own_tokens(9, 16)).sum() + mc.aux_loss(layer)).backward()
    for rank in range(4):
        whole(own_tokens(9, 16, rank=rank))
        (mc.aux_loss(whole) / 4).backward()
    assert_close(layer.module.router.weight.grad, whole.router.weight.grad)


def test_four_micro_batches_and_four_ranks_give_the_same_router_gradient(four_ranks):
    four_ranks.run(micro_batches_or_ranks)


def global_balance(reentrant):
    whole = small_layer(router={"balance_loss": 1.0})
    layer = sharded_layer(router={"balance_loss": 1.0, "balance_over": "global_batch"})
    layer.router.load_state_dict(whole.router.state_dict())
    mc.attach_aux_loss(layer, 1.0)
    x = own_tokens(9, 16).requires_grad_()
    (0 * checkpoint(layer, x, use_reentrant=reentrant).sum()).backward()
    dist.all_reduce(layer.router.weight.grad)
    whole.router(torch.cat([own_tokens(9, 16, rank=rank) for rank in range(4)])).loss.backward()
    assert_close(layer.router.weight.grad / 4, whole.router.weight.grad)
    assert torch.equal(mc.update_routers(layer)["router"], whole.router.load)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_global_batch_loss_is_that_of_all_ranks_tokens_together(four_ranks, reentrant):
    four_ranks.run(global_balance, reentrant)


def test_the_global_batch_loss_counts_earlier_micro_batches_and_not_later_ones():
    layer = small_layer(router={"balance_loss": 1.0, "balance_over": "global_batch"})
    a, b = own_tokens(9, 16), own_tokens(9, 16, seed=1)
    losses = [0 * checkpoint(layer, x, use_reentrant=False).sum() + mc.aux_loss(layer) for x in (a, b)]
    for x, seen, loss in zip((a, b), (a, torch.cat([a, b])), losses, strict=True):
        counts = (seen @ layer.router.weight.T).topk(2).indices.flatten().bincount(minlength=8)
        expected = 8 * (counts / counts.sum() * (x @ layer.router.weight.T).softmax(1).mean(0)).sum()
        assert_close(*(torch.autograd.grad(value, layer.router.weight) for value in (loss, expected)))


@pytest.mark.parametrize("how", ["plain", "reentrant", "non-reentrant"])
def test_each_training_token_counts_once(how):
    layer, x = small_layer(router={"z_loss": 1.0}), own_tokens(9, 16).requires_grad_()
    y = layer(x) if how == "plain" else checkpoint(layer, x, use_reentrant=how == "reentrant")
    (run,) = layer.router_loss._runs
    y.sum().backward()
    assert layer.router_loss._runs == [run]
    with torch.no_grad():
        layer(x)
    layer.eval()(x)
    assert mc.update_routers(layer)["router"].sum() == 18


def recomputed(how, options, experts):
    """Two layers in one checkpoint, with exact ties, jitter, a bias and an empty rank."""

    def layer():
        built = small_layer(shared=True, router={"jitter": 0.3, "bias_update_rate": 0.1, "z_loss": 0.1}, **options)
        built.router.weight.data[1] = built.router.weight.data[0]
        built.router.bias[2:].normal_(std=0.05)
        if experts == "modules":
            return mc.MoE(built.router, [mc.GatedMLP(16, 8) for _ in range(8)], built.shared_expert, built.dispatch)
        return built

    model = mc.parallelize(nn.Sequential(layer(), layer()), topology(None, 2), data_parallel=None)
    if experts == "frozen":
        model[0].experts.requires_grad_(False), model[0].router.requires_grad_(False)
    tokens = 9 * (dist.get_rank() != 2)
    x = own_tokens(tokens, 16).requires_grad_(how == "reentrant" or (tokens > 0 and experts != "frozen"))
    if how == "reentrant":
        mc.attach_aux_loss(model, 1.0)
    arguments = {"use_reentrant": how == "reentrant"}
    if how == "keeping rows":
        arguments["context_fn"] = mc.keep_exchanged_rows
    grads, sent = [], []
    for call in (model, lambda x: checkpoint(model, x, **arguments)):
        torch.manual_seed(dist.get_rank())
        model.zero_grad()
        with exchange_log() as events:
            (call(x).square().sum() + mc.aux_loss(model)).backward()
        assert in_flight(events) == 0
        grads.append([p.grad for p in model.parameters()]), sent.append(len(started(events)))
    assert_close(*grads, rtol=0, atol=0)
    assert sent[1] == sent[0] if how == "keeping rows" else sent[1] > sent[0]


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "keeping rows"])
@pytest.mark.parametrize("options", [{}, {"chunks": 2, "padded": True, "max_tokens": 9}, {"max_rows": 10}])
@pytest.mark.parametrize("experts", ["stacked", "frozen"])
def test_recomputation_finds_the_first_passes_routes_and_leaves_nothing_in_flight(four_ranks, how, options, experts):
    four_ranks.run(recomputed, how, options, experts)


@pytest.mark.parametrize("options", [{"chunks": 2}, {"max_rows": 10}])
def test_recomputation_with_modules_as_experts(four_ranks, options):
    four_ranks.run(recomputed, "non-reentrant", options, "modules")


@pytest.mark.parametrize("how", ["reentrant", "compiled"])
@pytest.mark.slow
def test_router_losses_under_checkpointing_arrive_or_say_why_not(how):
    torch.compiler.reset()
    layer = small_layer(router={"balance_loss": 1.0}, padded=True, max_tokens=9)
    x = own_tokens(9, 16).requires_grad_()
    (layer(x).sum() + 0.5 * mc.aux_loss(layer)).backward()
    expected, figure = layer.router.weight.grad, mc.aux_loss(layer).detach()

    def call(x):
        return checkpoint(layer, x, use_reentrant=how == "reentrant")

    if how == "reentrant":
        call(x)
        with pytest.raises(RuntimeError, match=r"reentrant checkpointing.*attach_aux_loss"):
            mc.aux_loss(layer)
    else:
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    layer.zero_grad(), mc.update_routers(layer)
    mc.attach_aux_loss(layer, 0.5)
    (call(x).sum() + mc.aux_loss(layer)).backward()
    assert_close(layer.router.weight.grad, expected)
    assert_close(mc.aux_loss(layer), figure)
    assert not mc.aux_loss(layer).requires_grad
    assert layer.router.load.sum() == 18


def test_jitter_acts_in_training_only():
    router, x = mc.TopKRouter(16, 8, 2, jitter=0.01), own_tokens(9, 16)
    noisy, clean = router(x).weights, router.eval()(x).weights
    assert 0 < (noisy - clean).abs().max() < 0.02
    assert torch.equal(router(x).weights, clean)


def test_sinkhorn_balances_a_skewed_batch_and_ignores_bad_tokens():
    router, x = passing_logits_through(mc.SinkhornRouter(8, 8, 1)), 3 * own_tokens(800, 8)
    x[:, 0] += 9
    ids = router(x).expert_ids
    assert ids.flatten().bincount().max() < 125
    spoiled = torch.cat([x, torch.full((1, 8), math.nan), 50 * x[:100]])
    assert torch.equal(router(spoiled, mask=torch.arange(901) <= 800).expert_ids[:800], ids)
    assert router.eval()(x).expert_ids.flatten().bincount().max() > 600


def test_expert_choice_gives_each_expert_its_best_real_tokens():
    router, x = passing_logits_through(mc.ExpertChoiceRouter(8, 8, 2)), own_tokens(40, 8)
    ids = router(x, mask=torch.arange(40) < 30).expert_ids
    for expert, scores in enumerate(x[:30].softmax(1).T):
        assert set((ids == expert).nonzero()[:, 0].tolist()) == set(scores.topk(10).indices.tolist())
    assert mc.ExpertChoiceRouter(8, 8, 2, max_per_token=3)(x).expert_ids.shape == (40, 3)


class HashRouter(nn.Module):
    def forward(self, x, mask=None):
        assert x.dim() == 3
        ids = torch.arange(x.shape[1]).repeat(x.shape[0])[:, None] % 8
        return mc.Routing(ids, torch.ones(ids.shape))


def other_routers(kind):
    whole = mc.MoE(HashRouter() if kind is HashRouter else kind(16, 8, 2), mc.Experts(16, 8, 8))
    layer = mc.parallelize(copy.deepcopy(whole), topology(), data_parallel=None)
    for tokens in (9, 5 * dist.get_rank()):
        x = own_tokens(2, tokens, 16)
        y, expected = layer(x), reference_forward(whole, x)[0]
        assert_close(y, expected)
        y.square().sum().backward()
        if tokens and kind is not HashRouter:
            expected.square().sum().backward()
            assert_close(layer.router.weight.grad, whole.router.weight.grad)


@pytest.mark.parametrize("kind", [mc.SinkhornRouter, mc.ExpertChoiceRouter, HashRouter])
def test_any_module_that_returns_a_routing_is_a_router(two_ranks, kind):
    two_ranks.run(other_routers, kind)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_replayed_routes_hold_after_the_router_has_changed_and_it_still_learns(checkpointed):
    model, x = nn.Sequential(small_layer()), own_tokens(2, 5, 16)
    router = model[0].router
    with mc.record_routes(model) as routes, torch.inference_mode():
        model(x)
    assert routes["0"][0].shape == (2, 5, 2)
    router.reset_parameters()
    with mc.replay_routes(model, routes):
        y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        with pytest.raises(ValueError, match="more forward passes than there are recorded routes"):
            model(x)
    ids = routes["0"][0].flatten(0, 1).clone()
    weights = (x.flatten(0, 1) @ router.weight.T).gather(1, ids).softmax(1)
    expected = model[0](x, routing=mc.Routing(ids, weights))
    assert_close(*((out, torch.autograd.grad(out.square().sum(), router.weight)) for out in (y, expected)))
    assert not torch.allclose(model(x), y)
    assert not router._forward_pre_hooks


def test_replay_refuses_what_it_cannot_do():
    model, x = nn.Sequential(small_layer()), own_tokens(5, 16)
    ids = model[0].router(x).expert_ids
    with pytest.raises(ValueError, match=r"routes are for layers \['1'\]"), mc.replay_routes(model, {"1": ids}):
        pass
    with pytest.raises(ValueError, match=r"shape \[4, 2\] for x of \[5, 16\]"), mc.replay_routes(model, {"0": ids[1:]}):
        model(x)
    with pytest.raises(ValueError, match="names expert 8"), mc.replay_routes(model, {"0": ids * 0 + 8}):
        model(x)
    model[0].router = HashRouter()
    with pytest.raises(TypeError, match="lacks expert_ids="), mc.replay_routes(model, {"0": ids}):
        pass


def repeat_in_place(routing):
    routing.expert_ids[:, 1] = routing.expert_ids[:, 0]


def repeat_by_assignment(routing):
    routing.expert_ids = routing.expert_ids[:, [0, 0]]


def repeat_unseen_by_autograd(routing):
    routing.expert_ids.data.fill_(1)


def expand_the_weights(routing):
    routing.weights = routing.weights[:, :1].expand(-1, 2)


def by_a_hook(router, edit):
    return router.register_forward_hook(lambda _, __, routing: edit(routing))


def by_a_global_hook(router, edit):
    return register_module_forward_hook(lambda module, _, routing: edit(routing) if module is router else None)


def by_another_forward(router, edit):
    def forward(x, mask=None):
        routing = mc.TopKRouter.forward(router, x, mask)
        edit(routing)
        return routing

    return mock.patch.object(router, "forward", forward)


@pytest.mark.parametrize("install", [by_a_hook, by_a_global_hook, by_another_forward])
@pytest.mark.parametrize("edit", [repeat_in_place, repeat_by_assignment, repeat_unseen_by_autograd, expand_the_weights])
@torch.no_grad()
def test_the_layer_follows_any_edit_of_its_routers_choice(edit, install):
    layer, x = mc.MoE(mc.TopKRouter(4, 6, 2), mc.Experts(4, 4, 6)), torch.randn(5, 4)
    routing = layer.router(x)
    edit(routing)
    expected = layer(x, routing=mc.Routing(routing.expert_ids.clone(), routing.weights.contiguous()))
    with install(layer.router, edit):
        assert_close(layer(x), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_routers_own_choice_is_not_searched_for_repeats(mode):
    layer, x = mc.MoE(mc.TopKRouter(4, 6, 2), mc.Experts(4, 4, 6)), torch.randn(3, 4)
    mask = torch.tensor([True, False, True])
    with mode():
        expected = layer(x, mask=mask, routing=layer.router(x))
        with mock.patch("moe_comm.layer.forward.distinct_choices", side_effect=AssertionError):
            assert_close(layer(x, mask=mask), expected)
