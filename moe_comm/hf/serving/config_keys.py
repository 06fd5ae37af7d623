"""The keys that vLLM, SGLang or transformers 4 read from a config.json, and that transformers 5 does not write."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

_SIGMOID_WITH_BIAS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
#: transformers builds each of these families in one way only, but servers look these choices up in the config.
_FIXED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"scoring_func": "softmax", "moe_layer_freq": 1},
    "deepseek_v3": _SIGMOID_WITH_BIAS,
    "deepseek_v32": _SIGMOID_WITH_BIAS,
    "glm4_moe_lite": _SIGMOID_WITH_BIAS,
    "glm_moe_dsa": _SIGMOID_WITH_BIAS,
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
}


def keys_for_other_loaders(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Yields groups of keys that say what `config` does, in the words of other loaders."""
    fields = config.to_dict()
    if fields.get("dtype") is not None:
        yield {"torch_dtype": fields["dtype"]}
    declared = {field.name for field in dataclasses.fields(config)} - {"num_mtp_layers"}
    for name, stored_name in config.attribute_map.items():
        if name in declared and stored_name in fields:  # Qwen3-MoE's num_experts is stored as num_local_experts.
            yield {name: fields[stored_name]}
    if "rope_theta" in (fields.get("rope_parameters") or {}):
        yield _rope_keys(fields["rope_parameters"])
    yield _FIXED.get(config.model_type, {})
    yield _family_keys(config.model_type, fields)


def _rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = dict(parameters)
    keys = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    is_plain = scaling.get("rope_type", "default") == "default" and scaling.keys() <= {"rope_type", "type"}
    return keys | {"rope_scaling": None if is_plain else scaling}


def _family_keys(family: str, fields: dict[str, Any]) -> dict[str, Any]:
    if family == "minimax_m2":
        return {"rotary_dim": int(fields["head_dim"] * fields["rope_parameters"].get("partial_rotary_factor", 1))}
    if family == "glm4_moe" and "head_dim" not in fields:
        return {"head_dim": fields["hidden_size"] // fields["num_attention_heads"]}
    if family == "glm4_moe_lite":
        return {"first_k_dense_replace": fields["mlp_layer_types"].count("dense")}
    if family in ("qwen3_next", "qwen3_5_moe_text") and (interval := full_attention_interval(fields["layer_types"])):
        return {"full_attention_interval": interval}
    return {}


def full_attention_interval(layer_types: list[str]) -> int | None:
    """Returns n if exactly every nth layer has full attention, which is all that SGLang can be told."""
    is_full = [kind == "full_attention" for kind in layer_types]
    interval = [*is_full, True].index(True) + 1
    return interval if is_full == [(layer + 1) % interval == 0 for layer in range(len(is_full))] else None
