"""Llama 4, whose experts lack transformers' interface and whose gates multiply their inputs."""

import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, in_flight, thorough
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import small_model, token_ids  # noqa: E402
from same_gradients import assert_same_gradients  # noqa: E402

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
STACKS = ["feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"]


def llama4(top_k=1, experts=4, **sizes):
    sizes |= {"head_dim": 16, "intermediate_size_mlp": 24}
    return small_model("llama4_text", num_local_experts=experts, num_experts_per_tok=top_k, **sizes)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, target_modules=["o_proj"], target_parameters=STACKS, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def padded_batch(rank):
    ids = token_ids(rank)
    ids[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def matches_original(top_k, experts=4, data_parallel="ddp", lora=False, checkpointing=False):
    adapt = with_lora if lora else lambda model: model
    original = adapt(llama4(top_k, experts))
    ours = adapt(mc.hf.convert(llama4(top_k, experts)))
    if checkpointing:
        ours.gradient_checkpointing_enable()
    wrapper = mc.parallelize(ours, topology(), data_parallel=data_parallel)
    with torch.no_grad():
        got, expected = (model(token_ids(dist.get_rank()), output_router_logits=True) for model in (wrapper, original))
    assert len(expected.router_logits) == 2
    assert_close((got.logits, got.router_logits), (expected.logits, expected.router_logits), **CLOSE)
    wrapper(**padded_batch(dist.get_rank()), use_cache=False).loss.backward()
    for rank in range(2):
        (original(**padded_batch(rank)).loss / 2).backward()
    assert_same_gradients(ours, original)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1},
        {"top_k": 3, "experts": 5, "checkpointing": True},
        {"top_k": 1, "lora": True, "data_parallel": "fsdp"},
        {"top_k": 2, "experts": 2, "lora": True},
        *thorough({"top_k": 2, "data_parallel": "fsdp"}),
    ],
    ids=str,
)
def test_logits_and_gradients_equal_the_originals(two_ranks, options):
    two_ranks.run(matches_original, **options)


def overlaps_and_skips_padding(top_k):
    model, seen = mc.parallelize(mc.hf.convert(llama4(top_k)), topology(), data_parallel=None), []
    batch = padded_batch(0)
    with exchange_log() as events, mc.record_routes(model) as routes:
        shared = model.model.layers[1].feed_forward.shared_expert.down_proj
        shared.register_forward_hook(lambda *_: seen.append(in_flight(events)))
        shared.weight.register_hook(lambda _: seen.append(in_flight(events)))
        model(**batch).loss.backward()
    assert seen == [1, 1]
    _, _, rows_by_rank, _ = events[0]
    (ids,) = next(iter(routes.values()))
    of_real_tokens = ids.view(-1, top_k)[batch["attention_mask"].flatten().bool()]
    other = 1 - dist.get_rank()
    assert rows_by_rank[other] == (of_real_tokens // 2 == other).sum()


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_shared_expert_runs_while_only_real_tokens_travel(two_ranks, top_k):
    two_ranks.run(overlaps_and_skips_padding, top_k)


def loads_and_saves(folder):
    original, ids = llama4(), token_ids(0)
    model = mc.hf.from_pretrained(folder / "published", topology())
    assert [len(stack) for stack in mc.expert_parameters(model)] == [2] * 4
    mc.hf.save_pretrained(model, folder / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
    assert_close(saved.state_dict(), original.state_dict())

    model = with_lora(model)
    mc.hf.save_pretrained(model, folder / "adapters")
    expected = with_lora(original)(ids).logits
    assert_close(peft.PeftModel.from_pretrained(saved, folder / "adapters")(ids).logits, expected, **CLOSE)
    assert_close(model.merge_and_unload()(ids).logits, expected, **CLOSE)


def test_it_loads_sharded_and_what_it_saves_loads_in_transformers_and_peft(two_ranks, tmp_path):
    llama4().save_pretrained(tmp_path / "published")
    two_ranks.run(loads_and_saves, tmp_path)


def trains_on_packed_experts(folder):
    model = mc.hf.from_pretrained(folder / "published", topology(), expert_format="mxfp4")
    assert {stack.dtype for stack in mc.expert_parameters(model)} == {torch.uint8}
    mc.hf.save_pretrained(model, folder / "decoded", dtype=torch.float32)
    decoded = transformers.AutoModelForCausalLM.from_pretrained(folder / "decoded")
    for mine, theirs in zip(decoded.parameters(), llama4(intermediate_size=64).parameters(), strict=True):
        assert (mine - theirs).norm() <= 0.2 * theirs.norm()
    ours, original = with_lora(model), with_lora(decoded)
    mc.parallelize(ours, topology())(**padded_batch(dist.get_rank())).loss.backward()
    for rank in range(2):
        (original(**padded_batch(rank)).loss / 2).backward()
    assert_same_gradients(ours, original)


def test_adapters_on_packed_experts_train_as_on_the_decoded_ones(two_ranks, tmp_path):
    llama4(intermediate_size=64).save_pretrained(tmp_path / "published")
    two_ranks.run(trains_on_packed_experts, tmp_path)


@pytest.mark.parametrize("top_k", [1, 2])
def test_replayed_routes_choose_the_experts_and_their_gates(top_k):
    model, ids = mc.hf.convert(llama4(top_k)), token_ids(0)
    with mc.record_routes(model) as routes:
        free = model(ids).logits
    with mc.replay_routes(model, routes):
        assert_close(model(ids).logits, free)

    shifted = {name: [(passes[0] + 1) % 4] for name, passes in routes.items()}
    original = llama4(top_k)
    for layer, (chosen,) in zip(original.model.layers, shifted.values(), strict=True):

        def choose(router, args, output, chosen=chosen):
            logits = output[1]
            return logits.sigmoid() * torch.zeros_like(logits).scatter(1, chosen.view(-1, top_k), 1), logits

        layer.feed_forward.router.register_forward_hook(choose)
    with mc.replay_routes(model, shifted):
        assert_close(model(ids).logits, original(ids).logits, **CLOSE)


def test_another_moe_model_without_the_interface_is_not_told_to_upcycle():
    with pytest.raises(ValueError, match="not behind transformers' experts interface") as refusal:
        mc.hf.convert(small_model("jetmoe", kv_channels=8, num_local_experts=4))
    assert "upcycle" not in str(refusal.value)
