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
    """No file has been touched."""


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
    """Raises for what no family can express."""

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
        if experts.weights().up_bias is not None or experts.limit is not None or experts.activation not in _HIDDEN_ACTS:
            unusual = {"bias=True": experts.weights().up_bias is not None, f"limit={experts.limit}": experts.limit}
            raise refuse(f"experts with {next(filter(unusual.get, unusual), f'activation={experts.activation!r}')}")
        form: tuple[Any, str] = experts.ffn_size, experts.activation
    else:
        sizes = {
            own.up_proj.out_features if _is_a(own, GatedMLP) else None for own in map(unwrapped, experts.children())
        }
        if None in sizes or len(sizes) > 1:
            raise refuse("experts that are other modules than moe_comm.GatedMLP of one size")
        form = next(iter(sizes), 0), "swiglu"
    if _is_a(router, TopKRouter):
        biases = bool(router.bias_update_rate), router.quantile_balancing
        rule = router.score, router.normalize, router.scale, router.groups, router.top_groups, *biases
    elif _is_a(router, SinkhornRouter):
        rule = "sigmoid" if router.top_k == 1 else "softmax", False, 1.0, None, None, False, False
    else:
        raise refuse(f"a router of class {type(router).__name__}")
    return Settings(layer.num_experts, router.top_k, *form, *rule, 0 if shared is None else shared.up_proj.out_features)


def _is_a(module: nn.Module, kind: type[nn.Module]) -> bool:
    """FSDP's subclasses count, but not one that computes something else."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def fitted_config(config: Any, by_layer: dict[str, Settings], sparse: Sequence[int]) -> Any:
    """A copy of `config` that has these layers at the places `sparse`. Only fields at their defaults may change."""
    family, (first, own) = config.model_type, next(iter(by_layer.items()))
    if family not in _FIXED:
        raise NotExpressibleError(f"the config is for {family!r}, but the families are {', '.join(_FIXED)}")
    for name, other in by_layer.items():
        if field := next((field for field in own._fields if getattr(own, field) != getattr(other, field)), None):
            raise NotExpressibleError(f"{family} has one {field} for all layers, but {first!r} and {name!r} differ")
    for field, value in _FIXED[family].items():
        if getattr(own, field) != value:
            setting = f"{field}={getattr(own, field)!r}" if value or field == "groups" else field
            raise NotExpressibleError(
                f"{family} cannot express the {setting} of layer {first!r}: choose another family"
            )
    if config.hidden_act != _HIDDEN_ACTS[own.activation] or (own.shared_expert and own.activation != "swiglu"):
        raise NotExpressibleError(
            f"{family} has one activation, and the config's is hidden_act={config.hidden_act!r}, but layer {first!r} "
            f"has activation={own.activation!r}" + (" and a SwiGLU shared_expert" if own.shared_expert else "")
        )
    fitted, defaults = copy.deepcopy(config), type(config)()
    for field, value in {**_fields(config, own), **_places(config, sparse)}.items():
        if getattr(config, field) not in (value, getattr(defaults, field)):
            raise NotExpressibleError(
                f"the config has {field}={getattr(config, field)!r}, but the model needs {value!r}"
            )
        setattr(fitted, field, value)
    return fitted


def _fields(config: Any, own: Settings) -> dict[str, Any]:
    fields: dict[str, Any] = {"num_experts_per_tok": own.top_k}
    if config.model_type == "mixtral":
        return fields | {"num_local_experts": own.num_experts, "intermediate_size": own.ffn_size}
    fields |= {"moe_intermediate_size": own.ffn_size, "norm_topk_prob": own.normalize}
    if config.model_type == "qwen2_moe":
        fields["shared_expert_intermediate_size"] = own.shared_expert or _IDLE_SHARED_FFN
    if config.model_type != "deepseek_v3":
        return fields | {"num_experts": own.num_experts}
    if own.shared_expert % own.ffn_size:
        raise NotExpressibleError(
            f"deepseek_v3 cannot express a shared_expert of size {own.shared_expert}, no multiple of {own.ffn_size}"
        )
    if own.num_experts < 2 * (own.groups or 1):
        raise NotExpressibleError(f"deepseek_v3 needs two experts in each of the groups={own.groups or 1}")
    fields |= {"n_routed_experts": own.num_experts, "n_shared_experts": own.shared_expert // own.ffn_size}
    fields |= {"n_group": own.groups or 1, "topk_group": own.top_groups or 1}
    return fields | {"routed_scaling_factor": float(own.scale), "num_mtp_layers": 0}


def _places(config: Any, sparse: Sequence[int]) -> dict[str, Any]:
    family, dense = config.model_type, sorted(set(range(config.num_hidden_layers)) - set(sparse))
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
    """That of the MoE family which is the `dense` one but for its MLPs."""
    if (family := _UPCYCLED.get(dense.model_type)) is None:
        raise NotExpressibleError(
            f"{dense.model_type} has no MoE family, as {', '.join(_UPCYCLED)} have: use moe_comm.save_checkpoint"
        )
    kind = transformers.CONFIG_MAPPING[family]
    shared = {field.name for field in dataclasses.fields(kind)} & {field.name for field in dataclasses.fields(dense)}
    options = {name: copy.deepcopy(getattr(dense, name)) for name in (*shared, "head_dim") if hasattr(dense, name)}
    if family == "mixtral":
        del options["intermediate_size"]  # It is the experts' there.
        if getattr(dense, "attention_bias", False):
            raise NotExpressibleError("mixtral cannot express attention_bias=True: use moe_comm.save_checkpoint")
    if family == "qwen3_moe":
        if len(set(dense.layer_types)) > 1:
            raise NotExpressibleError("qwen3_moe cannot express mixed layer_types: use moe_comm.save_checkpoint")
        options["use_sliding_window"] = dense.layer_types[0] == "sliding_attention"
    return kind(**options)
