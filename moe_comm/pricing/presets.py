"""The models that the commands know by name. `cost step` prices a whole one, and `bench` and `tune` run a layer."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    """The sizes of one MoE layer's call."""

    tokens: int  # on each rank
    hidden: int
    ffn: int
    experts: int
    top_k: int


#: Configs of transformers. A key that is left out has the default of its family, as in a config.json.
MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "mixtral": {
        "model_type": "mixtral",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "quantization_config": {"quant_method": "fp8"},
    },
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "llama-70b": {
        "model_type": "llama",
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
}

#: The tokens in a sequence, and so in one rank's call, unless a flag says otherwise.
SEQUENCE_LENGTH = 4096


def _layer_of(config: dict[str, Any]) -> Shape:
    return Shape(
        tokens=SEQUENCE_LENGTH,
        hidden=config["hidden_size"],
        ffn=config.get("moe_intermediate_size") or config["intermediate_size"],
        experts=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
    )


#: A layer of each MoE model above, and two that belong to no model.
PRESETS = {
    "small": Shape(tokens=2048, hidden=512, ffn=128, experts=64, top_k=8),
    **{name: _layer_of(config) for name, config in MODEL_CONFIGS.items() if "num_local_experts" in config},
    "fine-grained": Shape(tokens=24576, hidden=1536, ffn=256, experts=128, top_k=8),
}
