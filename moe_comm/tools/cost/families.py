"""The shape of a model from the keys of its config.json, for the families in `families.hjson`."""

import difflib
import functools
import json
from importlib import resources
from typing import Any, NamedTuple

from ...pricing.limits import require_within_limits
from .packing import stored_format
from .workload import Model

#: Each matrix's inputs and outputs, by its name in transformers.
Matrices = dict[str, tuple[int, int]]

_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_SHARED_EXPERTS = "n_shared_experts", "num_shared_experts", "moe_num_shared_experts"
_FULL_ATTENTION_EVERY = "full_attention_interval", "global_attn_every_n_layers", "sliding_window_pattern"
#: These families wrap a text model. They take `tie_word_embeddings` from the outer config, by default false.
_WRAPPERS = {
    "aria": "aria_text",
    "glm4v_moe": "glm4v_moe_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
#: Linear attention works on chunks of this many tokens, and costs about as much as a window of that length.
_LINEAR_CHUNK = 64


class Architecture(NamedTuple):
    """What a config describes.

    Attributes:
        projections: The names of attention's matrices that LoRA adapts.
        is_nested: Whether this is the language model inside a larger one.
        stored_format: The format of the experts in the published files, if they are packed.
    """

    family: str
    model: Model
    projections: tuple[str, ...]
    is_nested: bool
    stored_format: str | None


class _Attention(NamedTuple):
    """One kind of attention, in one layer."""

    matrices: Matrices  # LoRA adapts these.
    other_parameters: int

    @property
    def parameters(self) -> int:
        return self.other_parameters + sum(inputs * outputs for inputs, outputs in self.matrices.values())

    @property
    def adapter_parameters(self) -> int:
        """The parameters that LoRA adds for each unit of its rank."""
        return sum(inputs + outputs for inputs, outputs in self.matrices.values())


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
        """Returns the value of the first of `names` that the family has, or `default` for none or for null."""
        key = next((name for name in names if name in self), names[0])
        value = self.get(key)
        if isinstance(value, list) and value and all(other == value[0] for other in value):
            value = value[0]  # Hunyuan repeats some values for each layer.
        if value is None and default is not None:
            return default
        if type(value) not in (int, float) or not least <= value <= 10**9 or value % 1:
            raise ValueError(f'"{key}" must be a whole number from {least} to 1e9, not {json.dumps(value)[:40]}')
        return int(value)

    def kinds(self, key: str, known: tuple[str, ...]) -> list[str] | None:
        """Returns the list under `key`, which has an entry for each layer, or None if the config has none."""
        kinds = self.get(key)
        if kinds is None:
            return None
        layers = self.number("num_hidden_layers")
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
            raise ValueError(f'"{key}" must list one of {", ".join(known)} for each of the {layers} layers')
        return kinds


def architecture_of(config: object) -> Architecture:
    """Returns what a parsed config.json describes. Raises `ValueError` if its parameters cannot be counted."""
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    outer = config
    is_nested = isinstance(config.get("text_config"), dict)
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
    tied = keys.get("tie_word_embeddings")
    if not isinstance(tied, bool):
        raise ValueError(f'"tie_word_embeddings" must be true or false, not {json.dumps(tied)[:40]}')

    blocks = _feed_forward(keys, layers)
    attention, projections = _attention(keys, layers, hidden)
    if keys.get("shared_expert_gate"):  # The gate is one row in each MoE layer, and is counted with attention.
        attention["attention"] += round(hidden * (1 - blocks.get("dense_layers", 0) / layers))
    model = Model(
        layers=layers, hidden=hidden, vocabulary=keys.number("vocab_size"), tied_embeddings=tied, **blocks, **attention
    )
    return Architecture(family, model, projections, is_nested, stored_format(outer))


def _family_of(config: dict[str, Any], outer: dict[str, Any]) -> str:
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ValueError('it has no "model_type", so it is not a config of transformers')
    if family in _WRAPPERS and config is outer:
        raise ValueError(f'a {family} config needs a "text_config"')
    family = _WRAPPERS.get(family, family)
    if family not in families():
        near = difflib.get_close_matches(family[:100], families(), n=3, cutoff=0.75)
        hint = f" (similar names: {', '.join(near)})" if near else ""
        raise ValueError(f"the family {family[:100]!r} is unknown{hint}")
    return family


def _ties_embeddings(outer: dict[str, Any], inner: dict[str, Any]) -> object:
    key = "tie_word_embeddings"
    wrapper = str(outer.get("model_type"))
    if wrapper == "glm4v_moe":
        return outer.get(key) or inner.get(key, False)
    if key in outer or wrapper in _WRAPPERS:
        return outer.get(key, False)
    if key not in inner:
        raise ValueError(f'it does not say "{key}", and the default of {wrapper[:100]!r} is not known')
    return inner[key]


def _feed_forward(keys: _Keys, layers: int) -> dict[str, Any]:
    """Returns the fields of `Model` that describe the experts and the feed-forward blocks."""
    has_experts = any(key in keys for key in _EXPERTS)
    experts = keys.number(*_EXPERTS, least=0) if has_experts else 0
    if not experts:
        return {"dense_ffn": keys.number("intermediate_size")}
    width = keys.number("moe_intermediate_size", "intermediate_size")
    shared = keys.number("shared_expert_intermediate_size", "shared_intermediate_size", least=0, default=0)
    dense_layers = layers - sum(_is_sparse(keys, layers))
    dense_width = keys.number("prefix_dense_intermediate_size", default=0)
    if not dense_width:
        dense_width = keys.number("intermediate_size", least=0, default=0)
    return {
        "experts": experts,
        "top_k": keys.number("num_experts_per_tok", "moe_k", "moe_topk"),
        "expert_ffn": width,
        "dense_ffn": shared + width * keys.number(*_SHARED_EXPERTS, least=0, default=0),
        "dense_layers": dense_layers,
        "dense_layer_ffn": dense_width if dense_layers else 0,
    }


def _is_sparse(keys: _Keys, layers: int) -> list[bool]:
    """Returns whether each layer has experts."""
    kinds = keys.kinds("mlp_layer_types", ("dense", "sparse"))
    if kinds is not None:
        return [kind == "sparse" for kind in kinds]
    first = keys.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", least=0, default=0)
    last = keys.number("moe_layer_end_index", least=-1, default=-1)
    every = keys.number("decoder_sparse_step", "moe_layer_interval", default=1)
    dense = keys.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(place) is not int for place in dense):
        raise ValueError('"mlp_only_layers" must be a list of layer numbers')
    chosen = set(range(first, layers if last == -1 else min(last + 1, layers))) - set(dense)
    return [place in chosen and (place + 1) % every == 0 for place in range(layers)]


def _attention(keys: _Keys, layers: int, hidden: int) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the fields of `Model` that describe attention, and the names of the matrices that LoRA adapts."""
    heads = keys.number("num_attention_heads")
    if "kv_lora_rank" in keys:
        usual, width = _latent(keys, hidden, heads)
    else:
        usual, width = _grouped_query(keys, hidden, heads)
    is_linear = "linear_num_key_heads" in keys
    windowed = _windowed_layers(keys, layers, "linear_attention" if is_linear else "sliding_attention")
    layers_of_kind = [(layers, usual)]
    window = 0
    if windowed and is_linear:
        layers_of_kind = [(layers - windowed, usual), (windowed, _gated_delta_net(keys, hidden))]
        window = _LINEAR_CHUNK
    elif windowed:
        window = keys.number("sliding_window")

    parameters = sum(count * kind.parameters for count, kind in layers_of_kind) + _indexers(keys, layers, hidden)
    fields = {
        "heads": heads,
        "attention": round(parameters / layers),
        "attention_width": width,
        "attention_lora": round(sum(count * kind.adapter_parameters for count, kind in layers_of_kind) / layers),
        "windowed_share": windowed / layers,
        "window": window,
    }
    return fields, tuple(name for count, kind in layers_of_kind if count for name in kind.matrices)


def _grouped_query(keys: _Keys, hidden: int, heads: int) -> tuple[_Attention, int]:
    """Returns grouped-query attention, and the width of all its heads."""
    size = keys.number("head_dim", default=hidden // heads)
    width = heads * size
    narrow = keys.number("num_key_value_heads", default=heads) * size
    # A gate on the output is a part of the queries' matrix, or else has the same name as the feed-forward block's.
    gate = keys.get("attention_gate")
    query = {"q_proj": (hidden, width)} if gate in (None, "gate_proj") else {gate: (hidden, 2 * width)}
    matrices = query | {"k_proj": (hidden, narrow), "v_proj": (hidden, narrow), "o_proj": (width, hidden)}
    return _Attention(matrices, other_parameters=hidden * width if gate == "gate_proj" else 0), width


def _latent(keys: _Keys, hidden: int, heads: int) -> tuple[_Attention, int]:
    """Returns multi-head latent attention, and the mean of the widths of its queries and its values."""
    kv_rank = keys.number("kv_lora_rank")
    value = keys.number("v_head_dim")
    rotated = keys.number("qk_rope_head_dim", least=0)
    plain = keys.number("qk_nope_head_dim", least=0)
    query_rank = keys.number("q_lora_rank", default=0)
    queries = heads * (rotated + plain)
    if query_rank:
        matrices = {"q_a_proj": (hidden, query_rank), "q_b_proj": (query_rank, queries)}
    else:
        matrices = {"q_proj": (hidden, queries)}
    matrices["kv_a_proj_with_mqa"] = hidden, kv_rank + rotated
    matrices["kv_b_proj"] = kv_rank, heads * (plain + value)
    matrices["o_proj"] = heads * value, hidden
    return _Attention(matrices, other_parameters=0), (queries + heads * value) // 2


def _gated_delta_net(keys: _Keys, hidden: int) -> _Attention:
    """Returns Qwen's linear attention, whose other parameters are those of its convolution."""
    heads = keys.number("linear_num_value_heads")
    values = heads * keys.number("linear_value_head_dim")
    mixed = 2 * keys.number("linear_num_key_heads") * keys.number("linear_key_head_dim") + values
    if keys.get("linear_projections") == "fused":
        outputs = {"in_proj_qkvz": mixed + values, "in_proj_ba": 2 * heads}
    else:
        outputs = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
    matrices = {name: (hidden, size) for name, size in outputs.items()} | {"out_proj": (values, hidden)}
    return _Attention(matrices, other_parameters=mixed * keys.number("linear_conv_kernel_dim"))


def _windowed_layers(keys: _Keys, layers: int, kind: str) -> int:
    kinds = keys.kinds("layer_types", ("full_attention", kind))
    if kinds is not None:
        return kinds.count(kind)
    if kind == "sliding_attention" and not keys.get("sliding_window"):
        return 0
    if "layer_types" not in keys:
        return layers
    return layers - layers // keys.number(*_FULL_ATTENTION_EVERY, default=1)


def _indexers(keys: _Keys, layers: int, hidden: int) -> int:
    """Returns the parameters, in all layers, that choose the tokens of DeepSeek's sparse attention."""
    if "index_n_heads" not in keys:
        return 0
    kinds = keys.kinds("indexer_types", ("full", "shared"))
    if kinds is not None:
        count = kinds.count("full")
    elif keys.get("index_topk_pattern") is not None:
        raise ValueError('"index_topk_pattern" is not read: give "indexer_types", as transformers saves it')
    else:
        every = keys.number("index_topk_freq", default=1)
        offset = keys.number("index_skip_topk_offset", least=0, default=2)
        count = sum(max(place - offset + 1, 0) % every == 0 for place in range(layers))
    heads, size = keys.number("index_n_heads"), keys.number("index_head_dim")
    return count * (keys.number("q_lora_rank") * heads * size + hidden * (size + heads))
