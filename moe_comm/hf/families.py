"""What each published MoE family can express, and the config fields that say so."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers
from torch import nn

from .._compat.modules import unwrapped
from ..experts.modules import GatedMLP
from ..layer.moe import MoE
from ..routing.sinkhorn import SinkhornRouter
from ..routing.top_k import TopKRouter

#: Qwen2-MoE always has a shared expert. One of zeros, of a width that servers can split, stands for none.
_IDLE_SHARED_FFN = 128
_HIDDEN_ACTS = {"swiglu": "silu", "geglu": "gelu"}
_UPCYCLED = {"llama": "mixtral", "mistral": "mixtral", "qwen2": "qwen2_moe", "qwen3": "qwen3_moe"}


class NotExpressibleError(ValueError):
    """No published family can express the model. It is raised before any file is touched."""


class Settings(NamedTuple):
    """All that decides what a layer computes in evaluation, by the names that the user gave it."""

    num_experts: int
    top_k: int
    ffn_size: int
    activation: str
    score: str
    normalize: bool
    scale: float = 1.0
    groups: int | None = None
    top_groups: int | None = None
    bias_update_rate: bool = False
    quantile_balancing: bool = False
    shared_expert: int = 0  # its ffn size


_SOFTMAX = {"score": "softmax", "scale": 1.0, "groups": None, "bias_update_rate": False, "quantile_balancing": False}
#: The settings that each family has only one value for.
_FIXED: dict[str, dict[str, Any]] = {
    "mixtral": {**_SOFTMAX, "normalize": True, "shared_expert": 0},
    "qwen2_moe": _SOFTMAX,
    "qwen3_moe": {**_SOFTMAX, "shared_expert": 0},
    "deepseek_v3": {"score": "sigmoid"},
}


def settings_of(name: str, layer: MoE) -> Settings:
    """Returns the settings of `layer`, or raises if no family could express them."""

    def refuse(setting: str, remedy: str = "keep it with moe_comm.save_checkpoint") -> NotExpressibleError:
        return NotExpressibleError(f"no family that can be exported has {setting}, as layer {name!r} does: {remedy}")

    router: Any = unwrapped(layer.router)
    experts: Any = layer.experts
    shared: Any = None if layer.shared_expert is None else unwrapped(layer.shared_expert)
    if layer.to_latent is not None:
        raise refuse("latent experts (to_latent)")
    if layer.dispatch.capacity_factor is not None:
        raise refuse("a capacity_factor", "load a checkpoint into a dropless model, and export that")
    if shared is not None and not _is_a(shared, GatedMLP):
        raise refuse(f"a shared_expert of class {type(shared).__name__}", "use moe_comm.GatedMLP")
    if layer.store.gives_stacks:
        if experts.weights().up_bias is not None:
            raise refuse("experts with bias=True")
        if experts.limit is not None:
            raise refuse(f"experts with limit={experts.limit}")
        if experts.activation not in _HIDDEN_ACTS:
            raise refuse(f"experts with activation={experts.activation!r}")
        ffn_size, activation = experts.ffn_size, experts.activation
    else:
        modules = [unwrapped(module) for module in experts.children()]
        sizes = {module.up_proj.out_features if _is_a(module, GatedMLP) else None for module in modules}
        if None in sizes or len(sizes) > 1:
            raise refuse("experts that are other modules than moe_comm.GatedMLP of one size")
        ffn_size, activation = next(iter(sizes), 0), "swiglu"
    if _is_a(router, TopKRouter):
        rule = {
            "score": router.score,
            "normalize": router.normalize,
            "scale": router.scale,
            "groups": router.groups,
            "top_groups": router.top_groups,
            "bias_update_rate": bool(router.bias_update_rate),
            "quantile_balancing": router.quantile_balancing,
        }
    elif _is_a(router, SinkhornRouter):
        rule = {"score": "sigmoid" if router.top_k == 1 else "softmax", "normalize": False}
    else:
        raise refuse(f"a router of class {type(router).__name__}")
    return Settings(
        num_experts=layer.num_experts,
        top_k=router.top_k,
        ffn_size=ffn_size,
        activation=activation,
        shared_expert=0 if shared is None else shared.up_proj.out_features,
        **rule,
    )


def _is_a(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` computes what `kind` does. FSDP's subclasses do, but one with its own `forward` may not."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def fitted_config(config: Any, by_layer: dict[str, Settings], sparse: Sequence[int]) -> Any:
    """Returns a copy of `config` with these layers at the places `sparse`. Only fields at their defaults may change."""
    family = config.model_type
    first, settings = next(iter(by_layer.items()))
    if family not in _FIXED:
        raise NotExpressibleError(f"the config is for {family!r}, but the families are {', '.join(_FIXED)}")
    for name, other in by_layer.items():
        for field in Settings._fields:
            if getattr(settings, field) != getattr(other, field):
                raise NotExpressibleError(f"{family} has one {field} for all layers, but {first!r} and {name!r} differ")
    for field, value in _FIXED[family].items():
        if getattr(settings, field) != value:
            setting = f"{field}={getattr(settings, field)!r}" if value or field == "groups" else field
            raise NotExpressibleError(
                f"{family} cannot express the {setting} of layer {first!r}: choose another family"
            )
    if config.hidden_act != _HIDDEN_ACTS[settings.activation] or (
        settings.shared_expert and settings.activation != "swiglu"
    ):
        message = (
            f"{family} has one activation, and the config's is hidden_act={config.hidden_act!r}, but layer {first!r} "
            f"has activation={settings.activation!r}"
        )
        if settings.shared_expert:
            message += " and a SwiGLU shared_expert"
        raise NotExpressibleError(message)
    fitted = copy.deepcopy(config)
    defaults = type(config)()
    for field, value in {**_fields(config, settings), **_places(config, sparse)}.items():
        if getattr(config, field) not in (value, getattr(defaults, field)):
            raise NotExpressibleError(
                f"the config has {field}={getattr(config, field)!r}, but the model needs {value!r}"
            )
        setattr(fitted, field, value)
    return fitted


def _fields(config: Any, settings: Settings) -> dict[str, Any]:
    """Returns the values of the config's fields that describe an MoE layer."""
    fields: dict[str, Any] = {"num_experts_per_tok": settings.top_k}
    if config.model_type == "mixtral":
        return fields | {"num_local_experts": settings.num_experts, "intermediate_size": settings.ffn_size}
    fields |= {"moe_intermediate_size": settings.ffn_size, "norm_topk_prob": settings.normalize}
    if config.model_type == "qwen2_moe":
        fields["shared_expert_intermediate_size"] = settings.shared_expert or _IDLE_SHARED_FFN
    if config.model_type != "deepseek_v3":
        return fields | {"num_experts": settings.num_experts}
    if settings.shared_expert % settings.ffn_size:
        raise NotExpressibleError(
            f"deepseek_v3 cannot express a shared_expert of size {settings.shared_expert}, "
            f"no multiple of {settings.ffn_size}"
        )
    if settings.num_experts < 2 * (settings.groups or 1):
        raise NotExpressibleError(f"deepseek_v3 needs two experts in each of the groups={settings.groups or 1}")
    fields |= {
        "n_routed_experts": settings.num_experts,
        "n_shared_experts": settings.shared_expert // settings.ffn_size,
    }
    fields |= {"n_group": settings.groups or 1, "topk_group": settings.top_groups or 1}
    return fields | {"routed_scaling_factor": float(settings.scale), "num_mtp_layers": 0}


def _places(config: Any, sparse: Sequence[int]) -> dict[str, Any]:
    """Returns the values of the config's fields that say which layers are dense."""
    family = config.model_type
    dense = sorted(set(range(config.num_hidden_layers)) - set(sparse))
    if family == "deepseek_v3" and dense == list(range(len(dense))):
        return {"first_k_dense_replace": len(dense)}
    if family.startswith("qwen") and all((place + 1) % config.decoder_sparse_step == 0 for place in sparse):
        skipped = [place for place in dense if (place + 1) % config.decoder_sparse_step]
        return {} if sorted({*skipped, *config.mlp_only_layers}) == dense else {"mlp_only_layers": dense}
    if dense:
        raise NotExpressibleError(
            f"this {family} config cannot have dense MLPs in layers {dense}: upcycle all mlps, or choose another family"
        )
    return {}


def upcycled_config(dense: Any) -> Any:
    """Returns a config of the MoE family that differs from the `dense` one only in its MLPs."""
    if (family := _UPCYCLED.get(dense.model_type)) is None:
        raise NotExpressibleError(
            f"{dense.model_type} has no MoE family, as {', '.join(_UPCYCLED)} have: use moe_comm.save_checkpoint"
        )
    kind = transformers.CONFIG_MAPPING[family]
    shared = {field.name for field in dataclasses.fields(kind)} & {field.name for field in dataclasses.fields(dense)}
    options = {name: copy.deepcopy(getattr(dense, name)) for name in (*shared, "head_dim") if hasattr(dense, name)}
    if family == "mixtral":
        del options["intermediate_size"]  # In mixtral, this field is the experts' size.
        if getattr(dense, "attention_bias", False):
            raise NotExpressibleError("mixtral cannot express attention_bias=True: use moe_comm.save_checkpoint")
    if family == "qwen3_moe":
        if len(set(dense.layer_types)) > 1:
            raise NotExpressibleError("qwen3_moe cannot express mixed layer_types: use moe_comm.save_checkpoint")
        options["use_sliding_window"] = dense.layer_types[0] == "sliding_attention"
    return kind(**options)
