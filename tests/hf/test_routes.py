"""Recorded routes, correction biases and padding in transformers models."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, started
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

pytest.importorskip("transformers")
from hf_models import FAMILIES, small_model, token_ids

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def router_weights(model):
    return [own for name, own in model.named_parameters() if name.endswith(("mlp.gate.weight", "router.weight"))]


def recorded(model, ids):
    with torch.no_grad(), mc.record_routes(model) as routes:
        model(ids)
    return routes


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_replaying_a_models_own_routes_changes_nothing_and_others_are_followed(family, checkpointing):
    model, original, ids = mc.hf.convert(small_model(family)).train(), small_model(family).train(), token_ids(0)
    if checkpointing:
        model.gradient_checkpointing_enable()
    routes = recorded(model, ids)
    with mc.replay_routes(model, routes):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    original(ids, labels=ids).loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in original.parameters()], **CLOSE)

    for weight in router_weights(model):
        weight.detach().neg_()
    assert not any(torch.equal(new[0], routes[name][0]) for name, new in recorded(model, ids).items())
    with mc.replay_routes(model, routes):
        assert_close(recorded(model, ids), routes)


def test_routes_come_as_inference_servers_give_them():
    model, ids = mc.hf.convert(small_model("qwen3_moe")), token_ids(0)
    served = np.random.default_rng(0).random((ids.numel(), 2, 8)).argsort()[..., :2].astype(np.int16)
    with mc.replay_routes(model, served):
        followed = torch.stack([passes[0] for passes in recorded(model, ids).values()], 1)
    assert followed.tolist() == served.tolist()
    for wrong, message in ((served[:, :1], "2 MoE layers"), (served[2:], "routes of shape"), (served + 7, "names exp")):
        with pytest.raises(ValueError, match=message), mc.replay_routes(model, wrong):
            model(ids)
    with pytest.raises(ValueError, match="routes of 1 experts"), mc.replay_routes(model, served[..., :1]):
        model(ids)


def test_helpers_say_when_they_cannot_serve_a_model():
    plain = small_model("qwen3_moe")
    for action in (
        lambda: mc.replay_routes(plain, {}).__enter__(),
        lambda: mc.update_routers(plain, bias_update_rate=0.1),
    ):
        with pytest.raises(ValueError, match=r"hf\.convert"):
            action()
    with pytest.warns(UserWarning, match=r"hf\.convert"):
        mc.parallelize(plain, mc.Topology())
    with pytest.raises(ValueError, match="no correction bias"):
        mc.update_routers(converted := mc.hf.convert(small_model("qwen3_moe")), bias_update_rate=0.1)
    with pytest.warns(UserWarning, match="output_router_logits"):
        mc.aux_loss(converted)


def bias_after_a_step(checkpointing):
    model = mc.parallelize(mc.hf.convert(small_model("deepseek_v3")).train(), topology(), data_parallel=None)
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids, bias = token_ids(dist.get_rank()), model.model.layers[1].mlp.gate.e_score_correction_bias
    for rate in (0.0, 0.25):
        assert not bias.any()
        model(ids, labels=ids, use_cache=False).loss.backward()
        (load,) = mc.update_routers(model, bias_update_rate=rate).values()
    return load, bias


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_correction_bias_moves_when_asked_by_all_ranks_loads(two_ranks, checkpointing):
    model = mc.hf.convert(small_model("deepseek_v3"))
    chosen = [passes[0].flatten() for rank in range(2) for passes in recorded(model, token_ids(rank)).values()]
    load = torch.cat(chosen).bincount(minlength=8)
    expected = load, 0.25 * (load.float().mean() - load).sign()
    assert_close(two_ranks.run(bias_after_a_step, checkpointing), [expected] * 2)


def rows_sent_with_padding(side, checkpointing):
    settings = {"num_experts_per_tok": 6}  # Every token then visits both ranks.
    original = small_model("qwen3_moe", **settings).train()
    model = mc.parallelize(mc.hf.convert(small_model("qwen3_moe", **settings)).train(), topology())
    if checkpointing:
        model.module.gradient_checkpointing_enable()
    ids, batches = token_ids(0, 8), []
    for length in (5, 3):
        mask = (torch.arange(8) < torch.tensor([[length], [8]])).long()
        mask = mask if side == "right" else mask.flip(1)
        batches.append({"attention_mask": mask, "labels": ids.where(mask == 1, -100), "use_cache": False})
        original(ids, **batches[-1]).loss.backward()
    with exchange_log() as events:
        mc.accumulate_gradients(model, batches, lambda batch: model(ids, **batch).loss)
    assert_close(model.module.lm_head.weight.grad, original.lm_head.weight.grad, **CLOSE)
    return {sum(event[2]) for event in started(events, "combine")}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_padding_stays_off_the_wire_unless_the_loss_reads_it(two_ranks, checkpointing):
    assert two_ranks.run(rows_sent_with_padding, "right", checkpointing) == [{8 + 5, 8 + 3}] * 2
    assert two_ranks.run(rows_sent_with_padding, "left", checkpointing) == [{16}] * 2


def test_generation_from_padded_prompts_equals_the_originals():
    ids = token_ids(0, 8)
    options = {"attention_mask": (torch.arange(8) >= torch.tensor([[3], [0]])).long(), "max_new_tokens": 4}
    original, model = small_model("qwen3_moe"), mc.hf.convert(small_model("qwen3_moe"))
    assert_close(model.generate(ids, **options), original.generate(ids, **options))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loss_outside_the_model_may_read_the_position_before_the_first_token(attention):
    ids, mask = token_ids(0, 8), (torch.arange(8) >= torch.tensor([[3], [0]])).long()
    logits = []
    for model in (small_model("qwen3_moe"), mc.hf.convert(small_model("qwen3_moe"))):
        model.set_attn_implementation(attention)
        logits.append(model(ids, attention_mask=mask).logits[:, :-1][mask[:, 1:] == 1])
    assert_close(*logits, **CLOSE)


def test_a_replayed_expert_keeps_its_gate_outside_the_groups_that_the_router_would_choose():
    settings = FAMILIES["deepseek_v3"] | {"n_shared_experts": 1}
    limited, free = (
        mc.hf.convert(small_model("deepseek_v2", **settings, topk_method=method))
        for method in ("group_limited_greedy", "greedy")
    )
    ids = token_ids(0)
    with mc.replay_routes(limited, recorded(free, ids)):
        assert_close(limited(ids).logits, free(ids).logits)
    assert not torch.allclose(limited(ids).logits, free(ids).logits)


def passes_of_generation():
    model = mc.parallelize(mc.hf.convert(small_model("qwen3_moe")), topology(), data_parallel=None)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 2 + 2 * dist.get_rank())
    with mc.record_routes(model) as routes:
        generated = model.generate(token_ids(0)[:1], **lengths)
    with mc.replay_routes(model, routes):
        assert_close(model.generate(token_ids(0)[:1], **lengths), generated)
    return {len(passes) for passes in routes.values()}


@pytest.mark.slow
def test_a_rank_that_finishes_generating_early_records_and_replays_only_its_own_passes(two_ranks):
    assert two_ranks.run(passes_of_generation) == [{2}, {4}]
