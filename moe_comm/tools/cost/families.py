"""The shape of a model from the keys of its config.json, for the families in `families.hjson`."""

import difflib
import functools
import json
from importlib import resources
from typing import Any, NamedTuple

from ...pricing.limits import require_within_limits
from .workload import Model

Matrices = dict[str, tuple[int, int]]  # inputs and outputs, by transformers' name

_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_SHARED_EXPERTS = "n_shared_experts", "num_shared_experts", "moe_num_shared_experts"
_FULL_ATTENTION_EVERY = "full_attention_interval", "global_attn_every_n_layers", "sliding_window_pattern"
#: These take `tie_word_embeddings` from the outer config, where it is false unless it is given.
_WRAPPERS = {
    "aria": "aria_text",
    "glm4v_moe": "glm4v_moe_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
#: Linear attention works on chunks of this many tokens, and costs about as much as a window of that length.
_LINEAR_CHUNK = 64


class Architecture(NamedTuple):
    family: str
    model: Model
    projections: tuple[str, ...]  # the names of attention's matrices that LoRA adapts
    is_nested: bool  # whether this is the language model inside a larger one


@functools.cache
def families() -> dict[str, dict[str, Any]]:
    import hjson

    return hjson.loads(resources.files(__package__).joinpath("families.hjson").read_text("utf-8"))


class _Keys:
    """A config's keys, checked as they are read, with its family's defaults."""

    def __init__(self, config: dict[str, Any], family: str) -> None:
        defaults = dict(families()[family])
        aliases, fixed = defaults.pop("aliases", {}), defaults.pop("fixed", {})
        self._values = {key: config.get(key, default) for key, default in defaults.items()} | fixed
        for key, alias in aliases.items():
            if config.get(alias) is not None:
                if config.get(key) not in (None, config[alias]):
                    raise ValueError(f'"{key}" and "{alias}" mean the same, but have different values')
                self._values[key] = config[alias]

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def number(self, *names: str, least: int = 1, default: int | None = None) -> int:
        """By the first of `names` that the family has. `default` stands in if it has none, or if the value is null."""
        key = next((name for name in names if name in self), names[0])
        value = self.get(key)
        if isinstance(value, list) and value and all(other == value[0] for other in value):
            value = value[0]  # Hunyuan repeats some for each layer.
        if value is None and default is not None:
            return default
        if type(value) not in (int, float) or not least <= value <= 10**9 or value % 1:
            raise ValueError(f'"{key}" must be a whole number from {least} to 1e9, not {json.dumps(value)[:40]}')
        return int(value)

    def kinds(self, key: str, known: tuple[str, ...]) -> list[str] | None:
        """A list with one entry for each layer, if the config has it."""
        kinds, layers = self.get(key), self.number("num_hidden_layers")
        if kinds is not None and not (
            isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)
        ):
            raise ValueError(f'"{key}" must list one of {", ".join(known)} for each of the {layers} layers')
        return kinds


def architecture_of(config: Any) -> Architecture:
    """Raises `ValueError` for what it cannot count."""
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    outer, is_nested = config, isinstance(config.get("text_config"), dict)
    if is_nested:
        config = {"model_type": _WRAPPERS.get(str(outer.get("model_type"))), **outer["text_config"]}
    family = _family_of(config, outer)
    if is_nested:
        config["tie_word_embeddings"] = _ties_embeddings(outer, config)
    for key, usual in (("per_layer_config", {}), ("moe_layer_freq", 1)):
        if config.get(key) not in (None, usual):
            raise ValueError(f'its layers differ by "{key}", which is not read')
    keys = _Keys(config, family)
    layers, hidden = keys.number("num_hidden_layers"), keys.number("hidden_size")
    require_within_limits(layers=layers)
    if not isinstance(tied := keys.get("tie_word_embeddings"), bool):
        raise ValueError(f'"tie_word_embeddings" must be true or false, not {json.dumps(tied)[:40]}')

    blocks, attention = _feed_forward(keys, layers), _attention(keys, layers, hidden)
    projections = attention.pop("projections")
    if keys.get("shared_expert_gate"):  # One row in each MoE layer.
        attention["attention"] += round(hidden * (1 - blocks.get("dense_layers", 0) / layers))
    model = Model(
        layers=layers, hidden=hidden, vocabulary=keys.number("vocab_size"), tied_embeddings=tied, **blocks, **attention
    )
    return Architecture(family, model, projections, is_nested)


def _family_of(config: dict[str, Any], outer: dict[str, Any]) -> str:
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ValueError('it has no "model_type", so it is not a config of transformers')
    if family in _WRAPPERS and config is outer:
        raise ValueError(f'a {family} config needs a "text_config"')
    if (family := _WRAPPERS.get(family, family)) not in families():
        near = difflib.get_close_matches(family[:100], families(), n=3, cutoff=0.75)
        raise ValueError(
            f"the family {family[:100]!r} is unknown" + f" (similar names: {', '.join(near)})" * bool(near)
        )
    return family


def _ties_embeddings(outer: dict[str, Any], inner: dict[str, Any]) -> Any:
    key, wrapper = "tie_word_embeddings", str(outer.get("model_type"))
    if wrapper == "glm4v_moe":
        return outer.get(key) or inner.get(key, False)
    if key in outer or wrapper in _WRAPPERS:
        return outer.get(key, False)
    if key not in inner:
        raise ValueError(f'it does not say "{key}", and the default of {wrapper[:100]!r} is not known')
    return inner[key]


def _feed_forward(keys: _Keys, layers: int) -> dict[str, Any]:
    experts, dense_layers = (
        keys.number(*_EXPERTS, least=0, default=None if any(map(keys.__contains__, _EXPERTS)) else 0),
        0,
    )
    if not experts:
        return {"dense_ffn": keys.number("intermediate_size")}
    width = keys.number("moe_intermediate_size", "intermediate_size")
    shared = keys.number("shared_expert_intermediate_size", "shared_intermediate_size", least=0, default=0)
    dense_layers = layers - sum(_is_sparse(keys, layers))
    dense_width = keys.number("prefix_dense_intermediate_size", default=0) or keys.number(
        "intermediate_size", least=0, default=0
    )
    return {
        "experts": experts,
        "top_k": keys.number("num_experts_per_tok", "moe_k", "moe_topk"),
        "expert_ffn": width,
        "dense_ffn": shared + width * keys.number(*_SHARED_EXPERTS, least=0, default=0),
        "dense_layers": dense_layers,
        "dense_layer_ffn": dense_width if dense_layers else 0,
    }


def _is_sparse(keys: _Keys, layers: int) -> list[bool]:
    if (kinds := keys.kinds("mlp_layer_types", ("dense", "sparse"))) is not None:
        return [kind == "sparse" for kind in kinds]
    first = keys.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", least=0, default=0)
    last = keys.number("moe_layer_end_index", least=-1, default=-1)
    step, dense = keys.number("decoder_sparse_step", "moe_layer_interval", default=1), keys.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(place) is not int for place in dense):
        raise ValueError('"mlp_only_layers" must be a list of layer numbers')
    chosen = set(range(first, layers if last == -1 else min(last + 1, layers))) - set(dense)
    return [place in chosen and (place + 1) % step == 0 for place in range(layers)]


def _attention(keys: _Keys, layers: int, hidden: int) -> dict[str, Any]:
    """The fields of `Model` that describe it, and `projections`."""
    heads = keys.number("num_attention_heads")
    usual, width, unadapted = (_latent if "kv_lora_rank" in keys else _grouped_query)(keys, hidden, heads)
    is_linear = "linear_num_key_heads" in keys
    windowed = _windowed_layers(keys, layers, "linear_attention" if is_linear else "sliding_attention")
    linear, convolution = _gated_delta_net(keys, hidden) if is_linear and windowed else ({}, 0)
    kinds = (
        [(layers - windowed, usual, unadapted), (windowed, linear, convolution)]
        if linear
        else [(layers, usual, unadapted)]
    )

    parameters = sum(count * (more + sum(a * b for a, b in own.values())) for count, own, more in kinds)
    return {
        "heads": heads,
        "attention": round((parameters + _indexers(keys, layers, hidden)) / layers),
        "attention_width": width,
        "attention_lora": round(sum(count * sum(map(sum, own.values())) for count, own, _ in kinds) / layers),
        "windowed_share": windowed / layers,
        "window": windowed and (_LINEAR_CHUNK if is_linear else keys.number("sliding_window")),
        "projections": tuple(name for count, own, _ in kinds if count for name in own),
    }


def _grouped_query(keys: _Keys, hidden: int, heads: int) -> tuple[Matrices, int, int]:
    """The matrices that LoRA adapts, the width of all heads, and the other parameters."""
    size, gate = keys.number("head_dim", default=hidden // heads), keys.get("attention_gate")
    width, narrow = heads * size, keys.number("num_key_value_heads", default=heads) * size
    # A gate on the output is a part of the queries' matrix, or else has the same name as the feed-forward block's.
    query = {gate: (hidden, 2 * width)} if gate not in (None, "gate_proj") else {"q_proj": (hidden, width)}
    others = {"k_proj": (hidden, narrow), "v_proj": (hidden, narrow), "o_proj": (width, hidden)}
    return query | others, width, hidden * width if gate == "gate_proj" else 0


def _latent(keys: _Keys, hidden: int, heads: int) -> tuple[Matrices, int, int]:
    """Multi-head latent attention, as `_grouped_query` describes it."""
    rank, value = keys.number("kv_lora_rank"), keys.number("v_head_dim")
    rotated, plain = keys.number("qk_rope_head_dim", least=0), keys.number("qk_nope_head_dim", least=0)
    queries, low = heads * (rotated + plain), keys.number("q_lora_rank", default=0)
    matrices = {"q_a_proj": (hidden, low), "q_b_proj": (low, queries)} if low else {"q_proj": (hidden, queries)}
    matrices |= {"kv_a_proj_with_mqa": (hidden, rank + rotated), "kv_b_proj": (rank, heads * (plain + value))}
    return matrices | {"o_proj": (heads * value, hidden)}, (queries + heads * value) // 2, 0


def _gated_delta_net(keys: _Keys, hidden: int) -> tuple[Matrices, int]:
    """The matrices of Qwen's linear attention, and the parameters of its convolution."""
    heads = keys.number("linear_num_value_heads")
    values = heads * keys.number("linear_value_head_dim")
    mixed = 2 * keys.number("linear_num_key_heads") * keys.number("linear_key_head_dim") + values
    if keys.get("linear_projections") == "fused":
        outputs = {"in_proj_qkvz": mixed + values, "in_proj_ba": 2 * heads}
    else:
        outputs = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
    matrices = {name: (hidden, size) for name, size in outputs.items()} | {"out_proj": (values, hidden)}
    return matrices, mixed * keys.number("linear_conv_kernel_dim")


def _windowed_layers(keys: _Keys, layers: int, kind: str) -> int:
    if (kinds := keys.kinds("layer_types", ("full_attention", kind))) is not None:
        return kinds.count(kind)
    if kind == "sliding_attention" and not keys.get("sliding_window"):
        return 0
    if "layer_types" not in keys:
        return layers
    return layers - layers // keys.number(*_FULL_ATTENTION_EVERY, default=1)


def _indexers(keys: _Keys, layers: int, hidden: int) -> int:
    """The parameters, in all layers, that choose the tokens of DeepSeek's sparse attention."""
    if "index_n_heads" not in keys:
        return 0
    if (kinds := keys.kinds("indexer_types", ("full", "shared"))) is not None:
        count = kinds.count("full")
    elif keys.get("index_topk_pattern") is not None:
        raise ValueError('"index_topk_pattern" is not read: give "indexer_types", as transformers saves it')
    else:
        every, offset = (
            keys.number("index_topk_freq", default=1),
            keys.number("index_skip_topk_offset", least=0, default=2),
        )
        count = sum(max(place - offset + 1, 0) % every == 0 for place in range(layers))
    heads, size = keys.number("index_n_heads"), keys.number("index_head_dim")
    return count * (keys.number("q_lora_rank") * heads * size + hidden * (size + heads))
