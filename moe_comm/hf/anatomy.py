"""Sorting the parameters of an unconverted transformers model into the parts that a step's price tells apart.

A part of a layer that is not recognised still counts, as parameters that every token is multiplied by.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..parallel.discovery import indexers
from ..parallel.routes.steering import router_sizes
from ..pricing.model import Architecture, Model
from .adapter import weight_names
from .configs import auto_class_of

#: These match the ends of the names that transformers gives to its classes.
_RECURRENT = re.compile(r"(Mamba\w*|Mixer|DeltaNet|(Delta|Lightning|Linear)Attention|ShortConv)$")
_ATTENTION = re.compile(r"(Attention|MLA)$")
_PLAIN_BLOCK = re.compile(r"(MLP|Mlp|FeedForward|FFN|SharedExperts?)$")
#: Recurrent attention works on chunks of about this many tokens, and costs about as much as a window of that length.
_RECURRENT_CHUNK = 64
#: A router that does not keep its top-k reads it from the config.
_TOP_K = ("num_experts_per_tok", "top_k_experts")


class _Attention(NamedTuple):
    parameters: int
    heads: int  # 0 if it has none
    width: int
    window: int  # 0 if it has none
    projections: dict[str, nn.Linear]


class _Experts(NamedTuple):
    name: str
    module: Any
    number: int
    top_k: int
    hidden: int


@dataclass
class _Layer:
    attention: list[_Attention] = field(default_factory=list)
    experts: _Experts | None = None
    plain_blocks: int = 0  # the parameters in their matrices


def describe(model: Any, experts: dict[str, nn.Module]) -> Architecture:
    """Returns the architecture of `model`, which has these `experts`. Its parameters add up to the model's own."""
    layers_name = _find_layers(model, has_experts=bool(experts))
    decoder = model.get_submodule(layers_name.rpartition(".")[0])
    config = getattr(decoder, "config", model.config)
    modules = model.get_submodule(layers_name)
    routed = set(experts.values())
    layers = [_read_layer(module, place, config, routed) for place, module in enumerate(modules)]
    text_experts = [layer.experts for layer in layers if layer.experts is not None]

    hidden = config.hidden_size
    head = _find_head(model, layers_name)
    embedding = decoder.get_input_embeddings().weight
    counted = Model(
        layers=len(layers),
        hidden=hidden,
        vocabulary=0 if head is None else min(head.numel(), embedding.numel()) // hidden,
        tied_embeddings=head is embedding,
        **_attention_fields(layers),
        **_feed_forward_fields(layers, hidden),
    )

    # What is left is told apart by whether text is multiplied by it, and whether expert parallelism spreads it.
    of_experts = {parameter for module in routed for parameter in module.parameters()}
    tables = {module.weight for module in decoder.modules() if isinstance(module, nn.Embedding)}
    multiplied = set(decoder.parameters()) - tables - of_experts | ({head} if head is not None else set())
    looked_up = 0 if counted.tied_embeddings else counted.per_embedding
    chosen = counted.moe_layers * counted.top_k * counted.per_expert
    other = _size(multiplied) + looked_up + chosen - counted.active_parameters
    further_experts = (_size(of_experts) - counted.expert_parameters) // max(counted.moe_layers, 1)
    counted = replace(counted, other=other / counted.layers, inactive_experts=further_experts)
    counted = replace(counted, inactive=_size(model.parameters()) - counted.parameters)

    projections = (name for layer in layers for block in layer.attention for name in block.projections)
    stacks = (f"{found.name}.{name}" for found in text_experts for name in weight_names(found.module)[:2])
    return Architecture(
        family=model.config.model_type,
        model=counted,
        projections=tuple(dict.fromkeys(projections)),
        is_nested=config.model_type != model.config.model_type,
        model_class=type(model).__name__,
        layers_name=layers_name,
        stacks=tuple(dict.fromkeys(stacks)),
        expert_modules=tuple(experts),
        router_loss=_router_loss(config),
        auto_class=auto_class_of(model),
        untrained=_untrained(decoder),
    )


def _untrained(decoder: nn.Module) -> tuple[str, ...]:
    """Names what only chooses: sparse attention's indexer, and routers' biases, which loading makes trainable."""
    names = [name for name, parameter in decoder.named_parameters() if not parameter.requires_grad]
    names += indexers(decoder)
    return tuple(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _router_loss(config: Any) -> float:
    """Returns the coefficient, which goes into printed code. transformers checks it only in families that use it."""
    value = getattr(config, "router_aux_loss_coef", None) or 0.0
    if type(value) not in (int, float) or not 0 <= value <= 1e9:
        raise ValueError(f'"router_aux_loss_coef" must be a number from 0 to 1e9, not {value!r:.40}')
    return float(value)


def _size(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _find_layers(model: Any, *, has_experts: bool) -> str:
    """Returns the name of the language model's list of layers. Towers, and a model that speaks, have lists too."""
    text_config = type(model.config.get_text_config(decoder=True))
    lists = {
        f"{path}.{name}".lstrip("."): child
        for path, module in model.named_modules()
        if isinstance(getattr(module, "config", None), text_config) and hasattr(module, "get_input_embeddings")
        for name, child in module.named_children()
        if isinstance(child, nn.ModuleList) and len(child)
    }
    if not lists or model.main_input_name != "input_ids" or (model.config.is_encoder_decoder and not has_experts):
        raise ValueError(f"{type(model).__name__} is not a language model with one list of layers")
    return max(lists, key=lambda name: _size(lists[name].parameters()))


def _find_head(model: nn.Module, layers_name: str) -> Tensor | None:
    """Returns the weight of the output layer, from the first of the models around the layers that has one."""
    module: Any = model
    for name in layers_name.split("."):
        if hasattr(module, "get_output_embeddings") and (head := module.get_output_embeddings()) is not None:
            return head.weight
        module = module.get_submodule(name)
    return None


def _read_layer(module: nn.Module, place: int, config: Any, routed: set[nn.Module]) -> _Layer:
    layer = _Layer()
    for name, parent, part in _parts(module, routed):
        kind = type(part).__name__
        if part in routed:
            # ERNIE-VL's layers also have experts for images, after those for text.
            layer.experts = layer.experts or _read_experts(name, parent, part, config)
        elif _PLAIN_BLOCK.search(kind):
            layer.plain_blocks += _size(parameter for parameter in part.parameters() if parameter.dim() > 1)
        elif _RECURRENT.search(kind) and not hasattr(part, "is_causal"):  # Kimi Linear so names its full attention.
            layer.attention.append(_read_recurrent(name, part))
        elif _ATTENTION.search(kind):
            layer.attention.append(_read_attention(name, part, place, config))
    return layer


def _parts(parent: nn.Module, routed: set[nn.Module], prefix: str = "") -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Yields the name, the parent and the module of each part of a layer. It looks into lists and MoE blocks."""
    for name, child in parent.named_children():
        if child not in routed and (isinstance(child, nn.ModuleList) or not routed.isdisjoint(child.modules())):
            yield from _parts(child, routed, f"{prefix}{name}.")
        else:
            yield prefix + name, parent, child


def _number(holders: Iterable[object], *names: str) -> int:
    """Returns the first positive whole number that one of the `holders` has under one of the `names`, or else 0."""
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if type(value) is int and value > 0), 0)


def _read_experts(name: str, block: nn.Module, module: Any, config: Any) -> _Experts:
    down = module.down_proj
    count, hidden, _ = (down.mT if getattr(module, "is_transposed", True) else down).shape  # Llama 4 does not say.
    top_k = router_sizes(block, count)[1] or _number([config], *_TOP_K)
    if not top_k:
        raise ValueError(f'it does not say how many experts a token chooses, as "{_TOP_K[0]}" would')
    return _Experts(name=name, module=module, number=count, top_k=top_k, hidden=hidden)


def _projections(name: str, module: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers that LoRA adapts, which are not those of an indexer, or of other side branches."""
    found = {}
    for child_name, child in module.named_children():
        if child_name == "gate_proj":  # PEFT takes this name for a part of the experts' stack.
            continue
        if type(child) is nn.Linear:  # LoRA would not follow the arithmetic of a subclass.
            found[f"{name}.{child_name}"] = child
        elif child_name.endswith("_proj"):
            found |= _projections(f"{name}.{child_name}", child)
    return found


def _read_attention(name: str, module: nn.Module, place: int, config: Any) -> _Attention:
    holders = module, config
    heads = _number(holders, "num_heads", "num_attention_heads")
    key = _number(holders, "qk_head_dim", "head_dim") or config.hidden_size // max(heads, 1)
    value = _number([module], "v_head_dim") or key

    # transformers scores all earlier tokens for sparse and compressed attention, and masks most of them.
    kinds = getattr(config, "layer_types", None)
    kind = kinds[place] if kinds else "sliding_attention"
    window = 0
    if kind in ("sliding_attention", "hybrid_sliding"):
        window = _number(holders, "sliding_window")
    elif kind == "chunked_attention":
        window = _number(holders, "attention_chunk_size")
    return _Attention(
        parameters=_size(module.parameters()),
        heads=heads,
        width=heads * (key + value) // 2,
        window=window,
        projections=_projections(name, module),
    )


def _read_recurrent(name: str, module: nn.Module) -> _Attention:
    projections = _projections(name, module)
    outputs = [linear for path, linear in projections.items() if path.endswith((".out_proj", ".o_proj"))]
    if "Mamba" in type(module).__name__:  # Its kernels read the other weights themselves, and would skip adapters.
        projections = {path: linear for path, linear in projections.items() if path.endswith(".in_proj")}
    return _Attention(
        parameters=_size(module.parameters()),
        heads=_number([module], "num_k_heads", "num_heads", "num_attention_heads"),
        width=sum(linear.in_features for linear in outputs),
        window=_RECURRENT_CHUNK,
        projections=projections,
    )


def _attention_fields(layers: list[_Layer]) -> dict[str, Any]:
    blocks = [block for layer in layers for block in layer.attention]
    width = sum(block.width for block in blocks)
    if not width:
        raise ValueError("none of its layers has a kind of attention that is known")
    windowed = sum(block.width for block in blocks if block.window)
    linears = [linear for block in blocks for linear in block.projections.values()]
    return {
        "heads": math.gcd(*(block.heads for block in blocks)) or 1,
        "attention": sum(block.parameters for block in blocks) // len(layers),
        "attention_width": round(width / len(layers)),
        "attention_lora": round(sum(linear.in_features + linear.out_features for linear in linears) / len(layers)),
        "attention_blocks": len(blocks) / len(layers),
        "windowed_share": windowed / width,
        "window": round(sum(block.width * block.window for block in blocks) / max(windowed, 1)),
    }


def _feed_forward_fields(layers: list[_Layer], hidden: int) -> dict[str, Any]:
    experts = [layer.experts for layer in layers if layer.experts is not None]
    gated = all(found.module.has_gate for found in experts)

    def plain_width(chosen: list[_Layer]) -> int:
        return sum(layer.plain_blocks for layer in chosen) // ((3 if gated else 2) * hidden * max(len(chosen), 1))

    if not experts:
        return {"dense_ffn": plain_width(layers)}
    dense_layers = [layer for layer in layers if layer.experts is None]
    count = max(found.number for found in experts)
    latent = max(found.hidden for found in experts)
    return {
        "experts": count,
        "top_k": round(fmean(found.top_k for found in experts)),
        "expert_ffn": sum(found.module.down_proj.numel() for found in experts) // (len(experts) * count * latent),
        "gated": gated,
        "expert_biases": all(found.module.has_bias for found in experts),
        "latent": 0 if latent == hidden else latent,
        "dense_ffn": plain_width([layer for layer in layers if layer.experts is not None]),
        "dense_layers": len(dense_layers),
        "dense_layer_ffn": plain_width(dense_layers),
    }
