"""Settings that transformers follows and another loader does not, as of vLLM 0.36, SGLang 1.0 and transformers 4.57."""

from collections.abc import Iterator
from typing import Any

from .config_keys import full_attention_interval

_QWEN = ("qwen2_moe", "qwen3_moe")
_DEEPSEEK = ("deepseek_v2", "deepseek_v3", "deepseek_v32")
_ONLY_SILU = (
    *("mixtral", *_QWEN, "qwen3_next", "qwen3_vl_moe_text", "qwen3_5_moe_text", *_DEEPSEEK),
    *("glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoeshared", "minimax_m2", "olmoe"),
)
_BOTH = "vLLM and SGLang"


def misreadings(config: Any) -> Iterator[str]:
    """Yields a sentence for each setting of a text config that some loader would not compute as transformers does."""
    if config.model_type in _ONLY_SILU and config.hidden_act not in ("silu", "swish"):
        yield f"{_BOTH} have only SiLU for this family's experts, and not hidden_act={config.hidden_act!r}."
    if config.model_type == "gpt_oss" and config.to_dict().get("swiglu_limit", 7.0) != 7.0:
        yield f"vLLM clamps the experts at 7, and not at swiglu_limit={config.swiglu_limit}."
    if config.model_type == "olmoe" and config.norm_topk_prob:
        yield "SGLang ignores norm_topk_prob=True."
    yield from _of_layers(config)
    yield from _of_rope(config)
    yield from _of_attention(config)


def _of_layers(config: Any) -> Iterator[str]:
    family = config.model_type
    if family in (*_QWEN, "qwen3_next", "qwen3_vl_moe_text"):
        layers = range(config.num_hidden_layers)
        dense = [n for n in layers if n in config.mlp_only_layers or (n + 1) % config.decoder_sparse_step]
        if dense:
            yield f"SGLang ignores mlp_only_layers and decoder_sparse_step, and gives layers {dense} unfilled experts."
    if family in ("qwen3_next", "qwen3_5_moe_text") and full_attention_interval(config.layer_types) is None:
        yield "SGLang ignores layer_types, and has full attention at a fixed interval."
    if family == "glm4_moe_lite" and config.mlp_layer_types != sorted(config.mlp_layer_types):
        yield f"{_BOTH} ignore mlp_layer_types, and have dense layers only at the start."


def _of_rope(config: Any) -> Iterator[str]:
    family = config.model_type
    if family not in ("mixtral", *_DEEPSEEK):
        return
    kind = config.rope_parameters.get("rope_type", "default")
    if family == "mixtral" and kind != "default":
        yield f"SGLang ignores Mixtral's RoPE scaling, which is {kind!r} here."
    if family in _DEEPSEEK and kind not in ("default", "yarn"):
        yield f"{_BOTH} take any RoPE scaling of DeepSeek's for YaRN, and it is {kind!r} here."
    if family == "deepseek_v3" and not config.rope_interleave:
        yield "vLLM ignores rope_interleave=False."


def _of_attention(config: Any) -> Iterator[str]:
    family = config.model_type
    if family in ("mixtral", *_QWEN) and 0 < (config.sliding_window or 0) < config.max_position_embeddings:
        layer_types = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        if "sliding_attention" in layer_types:
            yield f"SGLang ignores sliding_window={config.sliding_window}, which matters for longer sequences."
        if family == "qwen2_moe" and "full_attention" in layer_types:
            yield "transformers 4 ignores layer_types, and may apply the sliding window to every layer."
    if family in ("mixtral", "qwen2_moe"):
        usual = config.hidden_size // config.num_attention_heads
        if (getattr(config, "head_dim", None) or usual) != usual:
            yield f"SGLang ignores head_dim={config.head_dim}, and would expect {usual}."
    if family in ("qwen3_moe", *_DEEPSEEK) and config.attention_bias:
        loaders = "vLLM has" if family == "qwen3_moe" else f"{_BOTH} have"
        yield f"{loaders} no place for some biases of attention_bias=True."
