"""Small transformers models, built from their configs."""

import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

VOCABULARY = 48
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_LATENT_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 12},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "tie_word_embeddings": True},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        **_LATENT_ATTENTION,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 32, "swiglu_limit": 1.0},
}


def small_model(family, **settings):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(std=0.2)
    return model


def letter_tokenizer():
    letters = {letter: number for number, letter in enumerate(["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"])}
    return transformers.GPT2Tokenizer(vocab=letters, merges=[], pad_token="<|endoftext|>")


def token_ids(rank, length=None):
    noise = torch.Generator().manual_seed(rank)
    return torch.randint(3, VOCABULARY, (2, length or 5 + rank), generator=noise)


def with_lora(model):
    import peft

    torch.manual_seed(1)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=["o_proj"], target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def sequences(count=64):
    noise = torch.Generator().manual_seed(0)
    rows = (torch.randint(VOCABULARY, (count, 1), generator=noise) + 5 * torch.arange(8)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in rows]


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    """Four steps with a checkpoint after two. A micro-batch is 4 sequences over all ranks."""
    usual = {"use_cpu": True, "bf16": False, "max_steps": 4, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True}
    usual |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "gradient_accumulation_steps": 2}
    usual["per_device_train_batch_size"] = 4 // (dist.get_world_size() if dist.is_initialized() else 1)
    return kind(str(folder), report_to=[], **usual | settings)


def logged(trainer, keys=("loss", "grad_norm")):
    return {key: [float(entry[key]) for entry in trainer.state.log_history if key in entry] for key in keys}


def assert_follows_and_resumes(ranks, run, folder, *args, **options):
    """`run(folder, resume, ...)` gives the logged figures: of the stock tool here, and of ours on `ranks`."""
    expected = run(folder / "alone", None, *args, **options)
    assert len(expected["loss"]) == 4
    assert all(norm > 0.5 for norm in expected["grad_norm"][:2]), "clipping should take part"
    runs = ranks.run(run, folder / "spread", None, *args, **options)
    runs += ranks.run(run, folder / "resumed", str(folder / "spread/checkpoint-2"), *args, **options)
    for figures in runs:
        assert_close(figures, expected, rtol=1e-3, atol=1e-4)
