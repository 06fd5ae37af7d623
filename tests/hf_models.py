"""Small transformers models, built from their configs."""

import torch
import transformers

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


def token_ids(rank, length=None):
    noise = torch.Generator().manual_seed(rank)
    return torch.randint(3, VOCABULARY, (2, length or 5 + rank), generator=noise)


def with_lora(model):
    import peft

    torch.manual_seed(1)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=["o_proj"], target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(model, config)
