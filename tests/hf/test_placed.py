"""Placements in `from_pretrained` and `Trainer`, and for transformers models under FSDP."""

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology
from routes import following, served
from same_gradients import assert_same_gradients
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.parallel.discovery import layers

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import arguments, logged, sequences, small_model, token_ids, with_lora  # noqa: E402
from lora_models import CLOSE, PLACED, REDUNDANT, same_logits, twins  # noqa: E402

pytestmark = pytest.mark.slow

NAME = "model.layers.1.mlp.experts"


def held(model):
    return list(layers(model)[-1].layout.local_experts)


def reads_placed_experts(source, expert_map, expert_format):
    def load(**options):
        return mc.hf.from_pretrained(source, topology(2), expert_format=expert_format, **options)

    own, ids = sorted(expert_map[dist.get_rank() % 2]), token_ids(dist.get_rank())
    expected, model = load(), load(placement=mc.Placement({f"base_model.model.{NAME}": expert_map}))
    assert held(model) == own
    logits, weights = expected(ids).logits, dict(mc.hf.named_weights(expected))
    assert_close(model(ids).logits, logits, **CLOSE)
    mc.parallelize(model, topology(2), data_parallel="fsdp")
    assert held(model) == own
    with torch.no_grad():
        assert_close(model(ids).logits, logits, **CLOSE)
    assert_close(dict(mc.hf.named_weights(model)), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "expert_map", "expert_format"),
    [
        ("qwen3_moe", REDUNDANT, None),
        ("gpt_oss", [[3, 0], [1, 2]], None),
        ("gpt_oss", [[3, 0, 1], [1, 2, 3]], "mxfp4"),
        *thorough(("deepseek_v3", PLACED, "fp8")),
    ],
)
def test_each_rank_reads_its_placed_experts_and_keeps_them(four_ranks, tmp_path, family, expert_map, expert_format):
    small_model(family).save_pretrained(tmp_path)
    four_ranks.run(reads_placed_experts, tmp_path, expert_map, expert_format)


def refuses_to_load(source):
    for placement, message in [
        (mc.Placement({"model.layers.7.mlp.experts": PLACED}), "has the layer 'model.layers.7.mlp.experts'"),
        (mc.Placement({NAME: PLACED}), "on 2 ranks, but there are 8 experts and 4 ranks"),
        (source / "missing.json" if dist.get_rank() == 1 else None, "missing.json"),
        (mc.Placement({NAME: [[0, 7], [1, 6], [2, 5], [3, 4]]}) if dist.get_rank() else None, "must be the same"),
    ]:
        with pytest.raises(ValueError, match=message):
            mc.hf.from_pretrained(source, topology(), placement=placement)


def test_a_placement_that_does_not_fit_is_refused_on_all_ranks(four_ranks, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path)
    four_ranks.run(refuses_to_load, tmp_path)


def merges(expert_map, expert_format):
    options = {"expert_parallel": 2, "data_parallel": "fsdp", "expert_format": expert_format}
    stock, ours = twins("qwen3_moe", settings={"moe_intermediate_size": 32}, placement=expert_map, **options)
    same_logits(stock, ours)
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    same_logits(stock, ours)
    assert_close(ours.state_dict()[f"{NAME}.down_proj"].full_tensor(), stock.state_dict()[f"{NAME}.down_proj"], **CLOSE)


@pytest.mark.parametrize(("expert_map", "expert_format"), [(PLACED, None), *thorough((REDUNDANT, "fp8"))])
def test_adapters_merge_into_placed_experts_under_fsdp(four_ranks, expert_map, expert_format):
    four_ranks.run(merges, expert_map, expert_format)


def replays(expert_map):
    stock, model = (small_model("qwen3_moe", norm_topk_prob=True).train() for _ in range(2))
    mc.hf.convert(model).gradient_checkpointing_enable()
    mc.parallelize(model, topology(2), data_parallel="fsdp", placement=mc.Placement({NAME: expert_map}))
    ranks = dist.get_world_size()
    for rank in range(ranks):
        ids = token_ids(rank)[:1]
        routes = served(ids.shape[1], rank)
        with following(stock, routes):
            expected = stock(ids, use_cache=False).logits
        (expected.sin().mean(-1).sum() / ranks).backward()
        if rank == dist.get_rank():
            own_ids, own_routes, own_logits = ids, routes, expected
    with mc.replay_routes(model, [own_routes]):
        logits = model(own_ids, use_cache=False).logits
    logits.sin().mean(-1).sum().backward()
    assert_close(logits, own_logits, **CLOSE)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("expert_map", [PLACED, *thorough(REDUNDANT)])
def test_routes_replay_on_placed_experts_under_fsdp(four_ranks, expert_map):
    four_ranks.run(replays, expert_map)


def trainer_run(folder, resume, source, lora, on_load=None, in_trainer=None, fsdp=False):
    if dist.is_initialized():
        model = mc.hf.from_pretrained(source, topology(2), placement=on_load and mc.Placement({NAME: on_load}))
        kind, options = mc.hf.Trainer, {"placement": in_trainer and mc.Placement({NAME: in_trainer})}
    else:
        model, kind, options = transformers.AutoModelForCausalLM.from_pretrained(source), transformers.Trainer, {}
    with as_under_torchrun():
        args = arguments(folder, **{"fsdp": True, "fsdp_config": {}} if fsdp else {})
        trainer = kind(with_lora(model) if lora else model, args, train_dataset=sequences(), **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(folder / "final")
    if dist.is_initialized():
        assert held(model) == sorted((in_trainer or on_load)[dist.get_rank() % 2])
    return logged(trainer)


@pytest.mark.parametrize(("ranks", "lora"), [(2, True), *thorough((4, False), (4, True))])
def test_trainer_follows_one_process_and_resumes_under_another_placement(pools, tmp_path, ranks, lora):
    source, checkpoint = tmp_path / "model", str(tmp_path / "spread/checkpoint-2")
    small_model("qwen3_moe").save_pretrained(source)
    expected = trainer_run(tmp_path / "alone", None, source, lora)
    runs = pools[ranks].run(trainer_run, tmp_path / "spread", None, source, lora, REDUNDANT, fsdp=True)
    runs += pools[ranks].run(trainer_run, tmp_path / "resumed", checkpoint, source, lora, REDUNDANT, PLACED, fsdp=True)
    for figures in runs:
        assert_close(figures, expected, rtol=1e-3, atol=1e-4)

    def logits(run):
        if lora:
            return peft.PeftModel.from_pretrained(small_model("qwen3_moe"), tmp_path / run / "final")(
                token_ids(0)
            ).logits
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / run / "final")(token_ids(0)).logits

    for run in ("spread", "resumed"):
        assert_close(logits(run), logits("alone"), rtol=1e-3, atol=1e-3)


def hands_over_a_stepped_optimizer(folder):
    model = mc.parallelize(mc.hf.convert(small_model("qwen3_moe")), topology(), data_parallel=None)
    optimizer = torch.optim.AdamW(mc.expert_parameters(model))
    model(ids := token_ids(dist.get_rank()), labels=ids).loss.backward()
    optimizer.step()

    def moments():
        return [state["exp_avg"].full_tensor() for state in optimizer.state_dict()["state"].values()]

    expected = moments()
    with as_under_torchrun():
        mc.hf.Trainer(model, arguments(folder), optimizers=(optimizer, None), placement=mc.Placement({NAME: PLACED}))
    assert held(model) == sorted(PLACED[dist.get_rank()])
    assert_close(moments(), expected, rtol=0, atol=0)


def test_trainer_moves_the_state_of_an_optimizer_that_it_is_given(two_ranks, tmp_path):
    two_ranks.run(hands_over_a_stepped_optimizer, tmp_path)


def takes_references(folder):
    model = mc.hf.convert(small_model("qwen3_moe"))
    with as_under_torchrun():
        trainer = mc.hf.Trainer(model, arguments(folder), placement=mc.Placement({NAME: PLACED}))
    trainer.ref_model = small_model("qwen3_moe")
    assert held(trainer.ref_model) == held(model)
    trainer.ref_model = small_model("qwen3_moe", num_hidden_layers=1)
    assert [layer.layout.held_experts for layer in layers(trainer.ref_model)] == [4]
    trainer.ref_model = torch.nn.Linear(4, 4)


def test_a_reference_takes_the_placement_only_if_it_is_built_like_the_policy(two_ranks, tmp_path):
    two_ranks.run(takes_references, tmp_path)


def places_from_a_stock_models_trace(folder):
    stock = with_lora(small_model("qwen3_moe"))
    with mc.record_traffic(stock, folder), torch.no_grad():
        stock(token_ids(dist.get_rank(), 64))
    dist.barrier()
    names = mc.place_experts(folder).layers
    placement = mc.Placement(dict.fromkeys(names, PLACED))
    assert len(names) == 2
    ours = mc.hf.convert(small_model("qwen3_moe"))
    ours.gradient_checkpointing_enable()
    ours = mc.parallelize(with_lora(ours), topology(), placement=placement)
    assert held(ours) == sorted(PLACED[dist.get_rank()])
    same_logits(stock, ours)


def test_the_trace_of_a_stock_model_with_adapters_places_a_converted_one(two_ranks, tmp_path):
    two_ranks.run(places_from_a_stock_models_trace, tmp_path)
