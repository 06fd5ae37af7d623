"""`Trainer` under FSDP, and TRL's trainers through the mixin, against the stock ones in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
import datasets  # noqa: E402
import tokenizers  # noqa: E402
from hf_models import (  # noqa: E402
    VOCABULARY,
    arguments,
    assert_follows_and_resumes,
    logged,
    sequences,
    small_model,
    token_ids,
    with_lora,
)

pytestmark = pytest.mark.slow


def load(source, expert_parallel=None, **options):
    if dist.is_initialized():
        return mc.hf.from_pretrained(source, topology(expert_parallel), **options)
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def fsdp_settings(config):
    return {"fsdp": True, "fsdp_config": dict(config)} if dist.is_initialized() and config is not None else {}


def fsdp_run(folder, resume, source, lora=False, expert_parallel=None, checkpointing=False, **config):
    model = load(source, expert_parallel)
    with as_under_torchrun():
        args = arguments(folder, gradient_checkpointing=checkpointing, **fsdp_settings(config))
        kind = mc.hf.Trainer if dist.is_initialized() else transformers.Trainer
        trainer = kind(with_lora(model) if lora else model, args, train_dataset=sequences())
        trainer.train(resume_from_checkpoint=resume)
        assert isinstance(model.lm_head.weight, DTensor) == dist.is_initialized()
        evaluated = trainer.evaluate(sequences(16))["eval_loss"]
        trainer.save_model(folder / "final")
    return logged(trainer) | {"eval_loss": [evaluated]}


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("qwen3_moe", 4, {"expert_parallel": 2}),
        ("deepseek_v3", 2, {"cpu_offload": True, "checkpointing": True}),
        *thorough(("qwen2_moe", 4, {"lora": True, "expert_parallel": 2})),
        ("gpt_oss", 2, {"lora": True, "checkpointing": True, "reshard_after_forward": False}),
    ],
)
def test_trainer_under_fsdp_follows_one_process_resumes_and_exports(pools, tmp_path, family, ranks, options):
    small_model(family).save_pretrained(tmp_path / "model")
    assert_follows_and_resumes(pools[ranks], fsdp_run, tmp_path, tmp_path / "model", **options)

    def logits(run):
        if options.get("lora"):
            return peft.PeftModel.from_pretrained(small_model(family), tmp_path / run / "final")(token_ids(0)).logits
        return load(tmp_path / run / "final")(token_ids(0)).logits

    assert_close(logits("resumed"), logits("alone"), rtol=1e-3, atol=1e-3)


def low_precision_run(folder, source, fsdp, dtype, **settings):
    with as_under_torchrun():
        args = arguments(folder, save_strategy="no", **fsdp_settings(fsdp), **settings)
        trainer = mc.hf.Trainer(load(source, dtype=dtype), args, train_dataset=sequences(), bias_update_rate=0.01)
        trainer.train()
    assert trainer.model.model.layers[1].mlp.gate.e_score_correction_bias.any()
    return logged(trainer, ["loss"])


@pytest.mark.parametrize(("dtype", "settings"), [(torch.bfloat16, {}), (torch.float32, {"bf16": True})])
def test_fsdp_in_bf16_with_an_fp32_gate_follows_ddp(two_ranks, tmp_path, dtype, settings):
    small_model("deepseek_v3").save_pretrained(tmp_path / "model")
    ddp, fsdp = (
        two_ranks.run(low_precision_run, tmp_path, tmp_path / "model", config, dtype, **settings)
        for config in (None, {})
    )
    assert_close(fsdp, ddp, rtol=0.03, atol=0)


def ernie():
    sizes = {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 1}
    model = small_model("ernie4_5_moe", **sizes)
    router = model.model.layers[1].mlp.gate
    if not router.weight.any():  # transformers 5.17 leaves it at zero, so all tokens would choose alike.
        torch.nn.init.normal_(router.weight, std=model.config.initializer_range)
    return mc.hf.convert(model)


def biases_after_training(folder, resume, fsdp):
    with as_under_torchrun():
        args = arguments(folder, **fsdp_settings(fsdp))
        trainer = mc.hf.Trainer(ernie(), args, train_dataset=sequences(), bias_update_rate=0.01)
        trainer.train(resume_from_checkpoint=resume)
    return trainer.model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias.detach()


@pytest.mark.parametrize("fsdp", [*thorough(None), {}])
def test_correction_biases_that_are_frozen_parameters_move_and_resume(two_ranks, tmp_path, fsdp):
    unbroken = two_ranks.run(biases_after_training, tmp_path / "a", None, fsdp)
    assert unbroken[0].abs().max() > 0.025
    assert_close(two_ranks.run(biases_after_training, tmp_path / "b", str(tmp_path / "a/checkpoint-2"), fsdp), unbroken)


def test_a_checkpoint_without_frozen_correction_biases_loads_as_in_the_first_release(tmp_path):
    with mock.patch("moe_comm.checkpoint.state.frozen_correction_biases", return_value=[]):
        mc.save_checkpoint(tmp_path, ernie(), frozen=False)
    (model := ernie()).lm_head.weight.detach().zero_()
    mc.load_checkpoint(tmp_path, model, frozen=False)
    assert_close(model.state_dict(), ernie().state_dict())


class FreezesInTurn(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model=None, **_):
        for name, parameter in model.named_parameters():
            if "layers.0." in name and ("lora_" in name or not hasattr(model, "peft_config")):
                parameter.requires_grad_(state.global_step in (1, 2))


def loss_of_the_best_and_at_the_end(folder, lora):
    model = mc.hf.convert(small_model("mixtral"))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    with as_under_torchrun():
        args = arguments(folder, save_steps=1, eval_strategy="steps", eval_steps=1, **best)
        args.ddp_find_unused_parameters = True
        data = {"train_dataset": sequences(), "eval_dataset": sequences(8)}
        trainer = mc.hf.Trainer(with_lora(model) if lora else model, args, callbacks=[FreezesInTurn()], **data)
        trainer.train()
        assert not trainer.state.best_model_checkpoint.endswith(str(trainer.state.global_step))
        return trainer.state.best_metric, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("lora", [False, True])
def test_the_best_checkpoint_comes_back_whole_though_layers_were_frozen_in_turn(two_ranks, tmp_path, lora):
    assert_close(*two_ranks.run(loss_of_the_best_and_at_the_end, tmp_path, lora)[0])


def test_moving_the_biases_beside_adapters_is_refused(tmp_path):
    with pytest.raises(ValueError, match="adapters would not hold"):
        mc.hf.Trainer(with_lora(ernie()), arguments(tmp_path), bias_update_rate=0.01)


def refuses(folder, config):
    with as_under_torchrun(), pytest.raises(ValueError) as refusal:  # noqa: PT011
        mc.hf.Trainer(mc.hf.convert(small_model("mixtral")), arguments(folder, **fsdp_settings(config)))
    return str(refusal.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"version": 1}, "only FSDP2"),
        ({"activation_checkpointing": True}, "use the training argument"),
        ({"transformer_layer_cls_to_wrap": ["Nothing"]}, "names Nothing"),
    ],
)
def test_fsdp_settings_that_cannot_be_followed_are_refused(two_ranks, tmp_path, config, message):
    assert message in two_ranks.run(refuses, tmp_path, config)[0]


def trains_after_evaluating(folder, resume, source, **settings):
    with as_under_torchrun():
        kind = mc.hf.Trainer if dist.is_initialized() else transformers.Trainer
        trainer = kind(load(source), arguments(folder, **settings), train_dataset=sequences())
        trainer.evaluate(sequences(8))
        trainer.train(resume_from_checkpoint=resume)
    return logged(trainer)


@pytest.mark.parametrize("settings", [{}, *thorough({"torch_compile": True, "torch_compile_backend": "eager"})])
def test_an_evaluation_before_training_does_not_keep_ddp_away(two_ranks, tmp_path, settings):
    small_model("qwen3_moe", router_aux_loss_coef=0.0).save_pretrained(tmp_path / "model")
    assert_follows_and_resumes(two_ranks, trains_after_evaluating, tmp_path, tmp_path / "model", **settings)


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def words(first, count):
    return "".join(f" w{3 + (first + 5 * n) % (VOCABULARY - 3)}" for n in range(count))


def mean_word(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


def gumbel_by_prompt(generate):
    """Samples that follow from the prompt and its place in its group, and not from the rank that draws them."""

    def add_noise(ids, scores):
        seeds = [int(row.sum()) * 2 + place % 2 for place, row in enumerate(ids)]
        draws = [torch.rand(VOCABULARY, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return 1e4 * (scores - (-torch.stack(draws).log()).log())

    return lambda *args, **kwargs: generate(*args, **kwargs, logits_processor=[add_noise])


def trl_run(folder, resume, source, method, fsdp=None, lora=False, placed=None, **settings):
    options = {"processing_class": word_tokenizer()}
    if placed and dist.is_initialized():
        options["placement"] = mc.Placement({f"model.layers.{n}.mlp.experts": placed for n in range(2)})
    prompts = [{"prompt": words(n, 2 + n % 3)} for n in range(32)]
    if method == "SFT":
        rows = [{"text": words(n, 4 + n % 5)} for n in range(32)]
    elif method == "DPO":
        rows = [row | {"chosen": words(n, 3) + " ", "rejected": words(n + 1, 2) + " "} for n, row in enumerate(prompts)]
    else:
        rows, options["reward_funcs"] = prompts, mean_word
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "gradient_accumulation_steps": 1}
    if lora:
        targets = {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"]}
        options["peft_config"] = peft.LoraConfig(r=2, lora_alpha=64, **targets)
    kind = getattr(trl, f"{method}Trainer")
    kind = type("Parallel", (mc.hf.ExpertParallelMixin, kind), {}) if dist.is_initialized() else kind
    model = load(source)
    model.generate = gumbel_by_prompt(model.generate)
    # dill cannot hash pyarrow's types.
    with as_under_torchrun(), mock.patch("datasets.arrow_dataset.generate_fingerprint", return_value="fixed"):
        datasets.disable_progress_bars()
        args = arguments(folder, getattr(trl, f"{method}Config"), **fsdp_settings(fsdp), **settings)
        torch.manual_seed(0)
        trainer = kind(model, args=args, train_dataset=datasets.Dataset.from_list(rows), **options)
        trainer.train(resume_from_checkpoint=resume)
    if dist.is_initialized() and method != "SFT" and not lora:
        held = mc.expert_parameters(trainer.ref_model)[0]
        assert len(held.to_local() if isinstance(held, DTensor) else held) == 4
        assert fsdp is None or not held.requires_grad, "it would get master weights"
        if placed:
            assert (
                trainer.ref_model.model.layers[1].mlp.experts.moe_comm.layout.local_experts == placed[dist.get_rank()]
            )
    return logged(trainer)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *thorough(("DPO", {"fsdp": {}, "placed": [(0, 2, 5, 7), (1, 3, 4, 6)]})),
        *thorough(("SFT", {})),
        ("SFT", {"fsdp": {}, "lora": True}),
        ("DPO", {}),
        ("DPO", {"fsdp": {"reshard_after_forward": False}, "sync_ref_model": True, "ref_model_sync_steps": 3}),
        *thorough(("DPO", {"lora": True})),
        *thorough(("GRPO", {})),
        ("GRPO", {"fsdp": {}}),
    ],
)
def test_trl_follows_one_process_and_resumes(two_ranks, tmp_path, method, options):
    small_model("qwen3_moe", router_aux_loss_coef=0.0).save_pretrained(tmp_path / "model")
    assert_follows_and_resumes(two_ranks, trl_run, tmp_path, tmp_path / "model", method, **options)


def precomputes(folder):
    with pytest.raises(ValueError, match=r"precompute_ref_log_probs.*leave it out"):
        trl_run(folder, None, folder / "model", "DPO", precompute_ref_log_probs=True)


def test_precomputed_reference_figures_are_refused(two_ranks, tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path / "model")
    two_ranks.run(precomputes, tmp_path)
