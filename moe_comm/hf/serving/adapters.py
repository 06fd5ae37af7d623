"""LoRA adapters as vLLM and SGLang read them: a pair of matrices for each projection of each expert.

PEFT keeps one pair for a whole stack of experts. SGLang skips that, and vLLM refuses it for most families.
"""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...parallel.discovery import plain_name
from .companions import read_json, write_json
from .stale import ADAPTER_CONFIG, holds_base_model


class _Family(NamedTuple):
    """How a family's experts are named in the servers, and laid out in transformers."""

    block: str = "mlp"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    is_interleaved: bool = False
    is_stacked_in_vllm: bool = False


_LIKE_MIXTRAL = _Family("block_sparse_moe", ("w1", "w3", "w2"))
_FAMILIES = {
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe"), _Family()),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"), _Family()),
    **dict.fromkeys(("qwen3_vl_moe_text", "qwen3_5_moe_text"), _Family(is_stacked_in_vllm=True)),
    "mixtral": _LIKE_MIXTRAL,
    "minimax_m2": _LIKE_MIXTRAL,
    "granitemoe": _Family("block_sparse_moe"),
    "gpt_oss": _Family(gate_up_down=_LIKE_MIXTRAL.gate_up_down, is_interleaved=True, is_stacked_in_vllm=True),
}
#: SGLang joins the projections of each of these groups, and needs an adapter on all of them or on none.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
_PROJECTIONS = {*(name for group in _JOINED for name in group), "o_proj", "down_proj", "q_b_proj", "kv_b_proj"}
_STACKS = ("gate_up_proj", "down_proj")
#: With any of these options, an adapter is more than a product of two matrices.
_UNSERVED_OPTIONS = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication")
#: Any other way to initialise an adapter changes the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

Pair = tuple[Tensor, Tensor]  # A is [r, in], and B is [out, r] with the scaling in it.


def check_servable(model: Any) -> None:
    """Raises unless both servers can apply each adapter of the PEFT model."""
    for adapter in model.peft_config:
        if problem := next(_problems(model, adapter), None):
            raise ValueError(
                f"vLLM and SGLang cannot both apply the adapter {adapter!r}, since {problem}: "
                "pass merge_adapters=True, and serve the whole model"
            )


def _problems(model: Any, adapter: str) -> Iterator[str]:
    config, family = model.peft_config[adapter], model.config.get_text_config().model_type
    if config.peft_type != "LORA":
        yield "it is not LoRA"
    if family not in _FAMILIES:
        yield f"moe_comm knows their layout only for {', '.join(sorted(_FAMILIES))}, and not for {family}"
    for option in _UNSERVED_OPTIONS:
        if getattr(config, option):
            yield f"it has {option}"
    if config.bias != "none":
        yield f"it has bias={config.bias!r}"
    if config.init_lora_weights not in _PLAIN_STARTS:
        yield f"init_lora_weights={config.init_lora_weights!r} changes the base model"
    modules = _modules(model)
    for name, layer in _layers(model, adapter).items():
        parent, _, leaf = _target(name, layer).rpartition(".")
        is_known = leaf in _STACKS if parent.endswith(".experts") else leaf in _PROJECTIONS
        if adapter in layer.lora_variant:
            yield "it is a variant of LoRA"
        if not is_known or not all(f"{parent}.{other}" in modules for other in _siblings(leaf)):
            yield f"it adapts {parent}.{leaf}"
        if _has_unusual_size(model.config.get_text_config(), parent, leaf):
            yield f"SGLang expects another shape for {parent}.{leaf}"


def _has_unusual_size(config: Any, parent: str, leaf: str) -> bool:
    """Returns whether SGLang would size a projection's adapter wrongly, by formulas that know nothing of the family."""
    if config.model_type == "qwen3_next" and leaf in _JOINED[0]:  # Its q_proj also gives the attention's gate.
        return True
    is_shared = config.model_type in ("qwen2_moe", "qwen3_next") and parent.endswith(".shared_expert")
    return is_shared and config.shared_expert_intermediate_size != config.intermediate_size


def _modules(model: Any) -> dict[str, Any]:
    return {plain_name(name): module for name, module in model.named_modules()}


def _layers(model: Any, adapter: str) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: part for name, part in _modules(model).items() if isinstance(part, LoraLayer) and adapter in part.r}


def _target(name: str, layer: Any) -> str:
    """Returns the name of the projection or the stack that a layer of PEFT's adapts."""
    module = name.replace(".base_layer", "")
    return f"{module}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else module


def _siblings(leaf: str) -> tuple[str, ...]:
    return next((group for group in _JOINED if leaf in group), ())


def save_for_servers(model: Any, state: dict[str, Tensor], draft: Path) -> None:
    """Writes each adapter in the PEFT model's whole `state`. As with PEFT, all but the default one get a subfolder."""
    for adapter in model.peft_config:
        subfolder = "" if adapter == "default" else adapter
        if read_json(draft.parent / subfolder / ADAPTER_CONFIG).get("target_parameters"):
            raise ValueError(
                f"{draft.parent / subfolder} holds adapters in PEFT's layout, and files for servers cannot stand in "
                "for those in training: use another folder"
            )
        _write_adapter(model, adapter, state, draft / subfolder)
    if (draft / ADAPTER_CONFIG).exists() and holds_base_model(draft):
        raise ValueError(f"SGLang would read the model in {draft.parent} in place of the adapters: use another folder")


def _write_adapter(model: Any, adapter: str, tensors: dict[str, Tensor], folder: Path) -> None:
    config, family = model.peft_config[adapter], _FAMILIES[model.config.get_text_config().model_type]
    pairs = _pairs(model, adapter, tensors, family)
    rank = max(len(a) for a, _ in pairs.values())
    written = {}
    for name, (a, b) in pairs.items():  # SGLang knows one rank and one scaling for a whole adapter.
        missing = rank - len(a)
        written[f"{name}.lora_A.weight"] = torch.cat([a, a.new_zeros(missing, a.shape[1])])
        written[f"{name}.lora_B.weight"] = torch.cat([b, b.new_zeros(len(b), missing)], 1)
    # SGLang adapts experts only if the config names these three, whatever their tensors are called.
    usual_names = dict(zip(family.gate_up_down, _Family().gate_up_down, strict=True))
    targets = {name.rpartition(".")[2] for name in pairs}
    settings = {
        "peft_type": "LORA",
        "task_type": config.task_type,
        "base_model_name_or_path": config.base_model_name_or_path,
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": sorted({usual_names.get(target, target) for target in targets}),
    }
    folder.mkdir(exist_ok=True)
    save_file(written, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, settings)
    if family.is_stacked_in_vllm and any(".experts." in name for name in pairs):
        warnings.warn("start vLLM with --enable-mixed-moe-lora-format to serve this family's adapters", stacklevel=2)
    if any(".shared_experts." in name for name in pairs):  # SGLang may otherwise run it as one more routed expert.
        warnings.warn("start SGLang with --disable-shared-experts-fusion to serve these adapters", stacklevel=2)


def _pairs(model: Any, adapter: str, tensors: dict[str, Tensor], family: _Family) -> dict[str, Pair]:
    """Returns the matrices of each projection, by its name in the servers."""
    modules = _modules(model)
    pairs: dict[str, Pair] = {}
    stacks: dict[str, dict[str, Pair]] = {}
    for name, layer in _layers(model, adapter).items():
        a, b = (tensors[f"{name}.lora_{side}.{adapter}.weight"].to("cpu", torch.float32) for side in "AB")
        b = b * layer.scaling[adapter]
        parent, _, leaf = _target(name, layer).rpartition(".")
        if parent.endswith(".experts"):
            rank = layer.r[adapter]  # The expert varies slowest among A's rows, and fastest among B's columns.
            by_expert = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
            stacks.setdefault(parent, {})[leaf] = by_expert
            continue
        pairs[f"{parent}.{leaf}"] = a, b
        for sibling in (f"{parent}.{other}" for other in _siblings(leaf)):
            linear = modules[sibling]
            pairs.setdefault(sibling, (a.new_zeros(1, linear.in_features), a.new_zeros(linear.out_features, 1)))
    for experts, adapted in stacks.items():
        prefix = re.sub(r"\w+\.experts$", f"{family.block}.experts", experts)
        for projection, (a, b) in zip(family.gate_up_down, _gate_up_down(adapted, family), strict=True):
            pairs |= {f"{prefix}.{expert}.{projection}": pair for expert, pair in enumerate(zip(a, b, strict=True))}
    return pairs


def _gate_up_down(adapted: dict[str, Pair], family: _Family) -> tuple[Pair, Pair, Pair]:
    """Returns the stacked matrices of the three projections. The servers need all, so zeros stand for a missing one."""
    if "down_proj" in adapted:
        down_a, down_b = adapted["down_proj"]
        experts, hidden, ffn = len(down_a), down_b.shape[1], down_a.shape[2]
        a, b = adapted.get("gate_up_proj", (torch.zeros(experts, 1, hidden), torch.zeros(experts, 2 * ffn, 1)))
    else:
        a, b = adapted["gate_up_proj"]
        experts, hidden, ffn = len(a), a.shape[2], b.shape[1] // 2
        down_a, down_b = torch.zeros(experts, 1, ffn), torch.zeros(experts, hidden, 1)
    gate_b, up_b = (b[:, 0::2], b[:, 1::2]) if family.is_interleaved else b.chunk(2, 1)
    return (a, gate_b), (a, up_b), (down_a, down_b)
