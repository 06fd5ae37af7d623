"""transformers models, against the same models left as they are."""

import copy
import json
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, exchange_log, in_flight, passes_overlap, thorough
from models import whole
from ranks import topology
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import FAMILIES, VOCABULARY, small_model, token_ids, with_lora  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def same_logits(ours, theirs):
    ids = token_ids(dist.get_rank() if dist.is_initialized() else 0)
    with torch.no_grad():
        assert_close(ours.eval()(ids).logits, theirs.eval()(ids).logits, **CLOSE)


def one_step(model, ranks):
    """Plain gradient descent, so that equal weights afterwards mean equal gradients."""
    for rank in ranks:
        ids = token_ids(rank)
        output = model(ids, labels=ids, output_router_logits=True, use_cache=False)
        (output.loss / len(ranks)).backward()
    norm = mc.clip_grad_norm_(model, math.inf)
    torch.optim.SGD(model.parameters(), lr=1).step()
    return output.logits, norm


def matches_original(family, expert_parallel=None, data_parallel="ddp", lora=False, checkpointing=False, **dispatch):
    adapt = with_lora if lora else lambda model: model
    original = adapt(small_model(family))
    ours = adapt(mc.hf.convert(small_model(family), mc.DispatchConfig(**dispatch)))
    assert list(ours.state_dict()) == list(original.state_dict())
    if checkpointing:
        ours.gradient_checkpointing_enable()
    wrapper = mc.parallelize(ours, topology(expert_parallel, 2), data_parallel=data_parallel)
    rank = dist.get_rank()
    others = [other for other in range(dist.get_world_size()) if other != rank]
    assert_close(one_step(wrapper, [rank]), one_step(original, [*others, rank]), **CLOSE)
    expected = original.state_dict()
    for key, value in ours.state_dict().items():
        assert_close(whole(value).reshape(expected[key].shape), expected[key], **CLOSE, msg=key)


@pytest.mark.parametrize("ranks", [*thorough(2), 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_equal_the_originals(pools, ranks, family):
    pools[ranks].run(matches_original, family)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"data_parallel": "fsdp", "expert_parallel": 2}),
        ("gpt_oss", {"data_parallel": "fsdp", "expert_parallel": 2}),
        ("deepseek_v3", {"checkpointing": True, "expert_parallel": 2, "chunks": 2}),
        ("gpt_oss", {"padded": True, "max_tokens": 16}),
        ("mixtral", {"lora": True, "expert_parallel": 2}),
        ("qwen2_moe", {"lora": True, "checkpointing": True}),
        ("gpt_oss", {"lora": True}),  # one transposed expert on each rank
    ],
)
def test_other_stacks(four_ranks, family, options):
    four_ranks.run(matches_original, family, **options)


def shared_expert_is_overlapped(family, name):
    model, seen = mc.parallelize(mc.hf.convert(small_model(family)), topology(), data_parallel=None), []
    with exchange_log() as events:
        shared = getattr(model.model.layers[1].mlp, name).down_proj
        shared.register_forward_hook(lambda *_: seen.append(in_flight(events)))
        shared.weight.register_hook(lambda _: seen.append(in_flight(events)))
        model(token_ids(dist.get_rank())).logits.sum().backward()
    return seen


@pytest.mark.parametrize(("family", "name"), [("qwen2_moe", "shared_expert"), ("deepseek_v3", "shared_experts")])
def test_shared_experts_run_while_tokens_travel(two_ranks, family, name):
    assert two_ranks.run(shared_expert_is_overlapped, family, name) == [[1, 1]] * 2


def test_a_converted_model_can_be_copied():
    model = mc.hf.convert(small_model("qwen2_moe"))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    same_logits(twin, small_model("qwen2_moe"))


def test_models_that_cannot_be_converted_are_refused_by_name():
    with pytest.raises(ValueError, match=r"LlamaForCausalLM cannot be converted: it has no experts .*upcycle"):
        mc.hf.convert(small_model("llama"))
    with pytest.raises(ValueError, match="MixtralForCausalLM cannot be converted: it has been converted already"):
        mc.hf.convert(mc.hf.convert(small_model("mixtral")))
    with pytest.raises(ValueError, match="has adapters: convert the model first"):
        mc.hf.convert(with_lora(small_model("mixtral")))


def load_train_export(family, folder, data_parallel):
    original, rank = small_model(family), dist.get_rank()
    model = mc.hf.from_pretrained(folder / "published", topology(2))
    assert type(model) is type(original)
    assert 2 * len(mc.expert_parameters(model)[0]) == len(original.model.layers[1].mlp.experts.down_proj)
    same_logits(model, original)
    wrapper = mc.parallelize(model.train(), topology(2), data_parallel=data_parallel)
    one_step(wrapper, [rank]), one_step(original.train(), range(4))

    mc.save_checkpoint(folder / "checkpoint", wrapper)
    other = mc.hf.from_pretrained(folder / "published", topology(4))
    mc.load_checkpoint(folder / "checkpoint", other)
    same_logits(other, original)
    for exported in (other, wrapper):  # Over the folder that they were loaded from.
        mc.hf.save_pretrained(exported, folder / "published")
        same_logits(transformers.AutoModelForCausalLM.from_pretrained(folder / "published"), original)


@pytest.mark.parametrize(
    ("family", "per_expert", "data_parallel"),
    [
        ("mixtral", True, "ddp"),
        ("qwen2_moe", True, "fsdp"),
        ("qwen3_moe", False, "ddp"),
        ("deepseek_v3", True, "ddp"),
        ("gpt_oss", False, "fsdp"),
    ],
)
def test_load_train_reload_on_another_layout_and_export(four_ranks, tmp_path, family, per_expert, data_parallel):
    small_model(family).save_pretrained(tmp_path / "published", save_original_format=per_expert)
    keys = set(load_file(tmp_path / "published/model.safetensors"))
    assert any(".experts.3." in key for key in keys) == per_expert
    four_ranks.run(load_train_export, family, tmp_path, data_parallel)
    keys.add("lm_head.weight")  # Qwen3-MoE's head is tied here, but SGLang would not tie it.
    assert set(json.loads((tmp_path / "published/model.safetensors.index.json").read_text())["weight_map"]) == keys
    assert not list((tmp_path / "published").glob(".draft*"))


def expert_bytes_read(folder):
    from transformers import core_model_loading

    read, materialize = [], core_model_loading._materialize_copy
    with mock.patch.object(
        core_model_loading, "_materialize_copy", lambda *a: read.append(materialize(*a)) or read[-1]
    ):
        model = mc.hf.from_pretrained(folder, topology())
    return sum(tensor.nbytes for tensor in read), sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("per_expert", [True, False])
def test_a_rank_reads_only_what_it_keeps(four_ranks, tmp_path, per_expert):
    small_model("mixtral").save_pretrained(tmp_path, save_original_format=per_expert, max_shard_size="20KB")
    for read, kept in four_ranks.run(expert_bytes_read, tmp_path):
        assert read == kept


def rewrite(folder, change, quantization=None):
    tensors = load_file(folder / "model.safetensors")
    changed = {key: value.clone() for old in tensors for key, value in change(old, tensors[old]).items()}
    save_file(changed, folder / "model.safetensors", metadata={"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))


def as_fp8(key, tensor):
    if ".experts." not in key:
        return {key: tensor}
    scales = torch.rand(tensor.shape[0] // 16, tensor.shape[1] // 16) + 0.5
    return {key: tensor.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(key, tensor):
    if ".experts." not in key or key.endswith("bias"):
        return {key: tensor}
    shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(122, 125, shape)
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}


def dequantises(folder, config):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype="bfloat16")
    model = mc.hf.from_pretrained(folder, topology(), dtype="bfloat16")
    assert_close({key: whole(value) for key, value in model.state_dict().items()}, expected.state_dict())
    mc.hf.save_pretrained(model, folder / "exported", dtype="model")
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "exported").state_dict(), expected.state_dict()
    )


@pytest.mark.parametrize(
    ("family", "change", "stored", "config"),
    [
        ("deepseek_v3", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}, "FineGrainedFP8Config"),
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}, "Mxfp4Config"),
    ],
)
def test_quantised_checkpoints_are_dequantised(two_ranks, tmp_path, family, change, stored, config):
    small_model(family).save_pretrained(tmp_path)
    rewrite(tmp_path, change, stored)
    two_ranks.run(dequantises, tmp_path, getattr(transformers, config)(dequantize=True))


def test_checkpoints_that_cannot_be_loaded_say_why(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda key, tensor: {} if ".experts.5." in key else {key: tensor})
    with pytest.raises(ValueError, match="has 12 experts, but the checkpoint has 11 tensors"):
        mc.hf.from_pretrained(tmp_path, mc.Topology())
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated or damaged"):
        mc.hf.from_pretrained(tmp_path, mc.Topology())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(ValueError, match="is quantised with awq"):
        mc.hf.from_pretrained(tmp_path, mc.Topology())


def adapters_round_trip(folder):
    model = with_lora(mc.hf.from_pretrained(folder / "base", topology(2)))
    one_step(mc.parallelize(model, topology(2)), [dist.get_rank()])
    mc.hf.save_pretrained(model, folder / "adapters")
    same_logits(model, peft.PeftModel.from_pretrained(small_model("mixtral"), folder / "adapters"))
    same_logits(
        model, peft.PeftModel.from_pretrained(mc.hf.from_pretrained(folder / "base", topology()), folder / "adapters")
    )
    merged = copy.deepcopy(model).merge_and_unload()
    mc.hf.save_pretrained(merged, folder / "merged")
    same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(folder / "merged"))


def test_adapters_are_saved_alone_loaded_on_any_layout_and_merged(four_ranks, tmp_path):
    small_model("mixtral").save_pretrained(tmp_path / "base")
    (tmp_path / "adapters").mkdir()
    (tmp_path / "adapters/README.md").write_text("My own card.")
    four_ranks.run(adapters_round_trip, tmp_path)
    assert "My own card." in (tmp_path / "adapters/README.md").read_text()
    with pytest.raises(ValueError, match="get_peft_model"):
        mc.hf.save_pretrained(with_lora(mc.hf.convert(small_model("mixtral"))).get_base_model(), tmp_path)
    assert all("lora_" in key for key in load_file(tmp_path / "adapters/adapter_model.safetensors"))


def generates_alike(data_parallel=None, **options):
    rank, original = dist.get_rank(), small_model("qwen3_moe").eval()
    model = mc.parallelize(mc.hf.convert(small_model("qwen3_moe")).eval(), topology(), data_parallel=data_parallel)
    options |= {"max_new_tokens": 2 + 6 * rank, "do_sample": False}
    assert_close(model.generate(token_ids(rank), **options), original.generate(token_ids(rank), **options))
    with pytest.raises(RuntimeError, match=r"hf\.save_pretrained\(model, path\) on every rank"):
        model.save_pretrained("nowhere")


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}, {"data_parallel": "fsdp"}],
)
def test_generate_when_ranks_finish_at_different_times(two_ranks, options):
    two_ranks.run(generates_alike, **options)


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("gpt2", {"n_inner": 24}, mc.Experts),
        ("llama", {}, mc.Experts),
        ("gpt_neox", {}, mc.Experts),
        ("phi3", {}, torch.nn.ModuleList),
        ("llama", {"hidden_act": "mish"}, torch.nn.ModuleList),
    ],
)
def test_an_upcycled_model_starts_as_the_dense_one(family, settings, kind):
    dense = small_model(family, **settings)
    model = mc.hf.upcycle(copy.deepcopy(dense), num_experts=4, top_k=2)
    assert [type(layer.experts) for layer in model.modules() if isinstance(layer, mc.MoE)] == [kind] * 2
    same_logits(model, dense)


def test_upcycling_names_what_it_cannot_do(tmp_path):
    with pytest.raises(ValueError, match="has experts already"):
        mc.hf.upcycle(small_model("mixtral"), 4, 2)
    with pytest.raises(ValueError, match=r"has no module called \['ffn'\]"):
        mc.hf.upcycle(small_model("llama"), 4, 2, mlps=["ffn"])
    with pytest.raises(ValueError, match="save_checkpoint"):
        mc.hf.save_pretrained(mc.hf.upcycle(small_model("gpt2"), 4, 2), tmp_path)


def trainer_run(folder, lora, upcycled=False, resume=None):
    """The logged figures of a run with 4 sequences a micro-batch. Without a process group, Trainer is the stock one."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model = mc.hf.upcycle(small_model("llama"), 4, 2, z_loss=0.1) if upcycled else small_model("qwen2_moe")
    model = mc.hf.convert(model) if ranks > 1 and not upcycled else model
    noise = torch.Generator().manual_seed(0)
    rows = (torch.randint(VOCABULARY, (64, 1), generator=noise) + 5 * torch.arange(8)) % VOCABULARY
    data = [{"input_ids": row, "labels": row} for row in rows]
    with as_under_torchrun():
        args = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=8,
            per_device_train_batch_size=4 // ranks,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            adam_epsilon=1e-3,
            max_grad_norm=0.5,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=4,
            load_best_model_at_end=True,
            disable_tqdm=True,
        )
        kind = mc.hf.Trainer if ranks > 1 or upcycled else transformers.Trainer
        trainer = kind(with_lora(model) if lora else model, args, train_dataset=data, eval_dataset=data[:8])
        with exchange_log() as events:
            trainer.train(resume_from_checkpoint=resume)
        assert passes_overlap(events) == (ranks > 1)
        trainer.save_model(folder / "final")
    log = trainer.state.log_history
    return {key: [float(entry[key]) for entry in log if key in entry] for key in ("loss", "grad_norm", "eval_loss")}


@pytest.mark.parametrize(("lora", "upcycled"), [(False, False), (True, False), (False, True)])
def test_trainer_follows_one_process_and_resumes(two_ranks, tmp_path, lora, upcycled):
    expected = trainer_run(tmp_path / "alone", lora, upcycled)
    assert expected["loss"][-1] < expected["loss"][0]
    runs = two_ranks.run(trainer_run, tmp_path / "two", lora, upcycled)
    runs += two_ranks.run(trainer_run, tmp_path / "resumed", lora, upcycled, str(tmp_path / "two/checkpoint-4"))
    for figures in runs:
        assert_close(figures, expected, rtol=1e-3, atol=1e-4)

    def final(run):
        if lora:
            return peft.PeftModel.from_pretrained(small_model("qwen2_moe"), tmp_path / run / "final")
        if not upcycled:
            return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / run / "final")
        mc.load_checkpoint(tmp_path / run / "final", model := mc.hf.upcycle(small_model("llama"), 4, 2))
        return model

    same_logits(final("resumed"), final("alone"))
    if upcycled:
        same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "resumed/final"), final("alone"))


def gradients_seen_by_a_subclass(folder):
    seen = []

    class Watching(mc.hf.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            seen.append(self.model.lm_head.weight.grad is not None)
            return loss

    with as_under_torchrun():
        args = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=1, gradient_accumulation_steps=2, save_strategy="no"
        )
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
        with pytest.warns(UserWarning, match="Watching may need each micro-batch's gradients"):
            Watching(mc.hf.convert(small_model("qwen2_moe")), args, train_dataset=data).train()
    return seen


def test_a_training_step_of_ones_own_gets_its_gradients_at_once(two_ranks, tmp_path):
    assert two_ranks.run(gradients_seen_by_a_subclass, tmp_path) == [[True, True]] * 2
