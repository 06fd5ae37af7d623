"""Making a transformers model's experts run through moe_comm."""

import copy
from typing import Any, TypeVar

from torch import nn
from torch.distributed.tensor import DTensor

from .._compat.transformers import use_experts_implementation
from ..dispatch.config import DispatchConfig
from ..parallel.discovery import convertible_experts, has_experts_interface, refuse_if_back_end
from .adapter import IMPLEMENTATION, ExpertsAdapter, weight_names
from .blocks import overlap_shared_expert, warn_of_no_overlap
from .ernie_vl import route_by_modality
from .llama4 import convert_llama4, describe_llama4
from .methods import adapt_methods
from .padding import pass_masks_down
from .peft_model import adapt_merging

M = TypeVar("M", bound=nn.Module)


def convert(model: M, dispatch: DispatchConfig = DispatchConfig()) -> M:
    """Prepares a transformers MoE model for `parallelize`. The model keeps its routers, losses and parameter names.

    Args:
        model: A model, or a block of one, whose experts use transformers' experts interface, or a Llama 4.
        dispatch: The dispatch options, as a `DispatchConfig`.

    Returns:
        `model`, changed in place.

    Raises:
        ValueError: If the model has no such experts, is quantised, has adapters, or has been converted already.
    """
    refuse_if_back_end(model, "leave convert out")
    experts = experts_in(model)
    problem = _problem_of_model(model, experts)
    if problem is not None:
        raise ValueError(f"{type(model).__name__} cannot be converted: {problem}")

    without_hub_kernels(model)
    for name, module in experts.items():
        path, _, attribute = name.rpartition(".")
        make_layer = _through_interface if has_experts_interface(module) else convert_llama4
        layer = make_layer(model.get_submodule(path), attribute, dispatch)
        layer.label = name
        module.add_module(IMPLEMENTATION, layer.train(module.training))
    route_by_modality(model)
    for name, reader in pass_masks_down(model, experts).items():
        getattr(experts[name], IMPLEMENTATION).real_tokens = reader
    adapt_methods(model)
    if (tuner := dict(model.named_children()).get("base_model")) is not None:  # PEFT has adapted dense modules already.
        adapt_merging(model, tuner)
    return model


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules of experts that `convert` takes, by name. All can then be given to `weight_names`."""
    experts = convertible_experts(model.named_modules())
    for module in experts.values():
        if not has_experts_interface(module):
            describe_llama4(module)
    return experts


def _through_interface(block: nn.Module, attribute: str, dispatch: DispatchConfig) -> ExpertsAdapter:
    """Returns a layer for the experts in `block`'s `attribute`, and makes moe_comm their implementation."""
    layer = ExpertsAdapter(block, attribute, dispatch)
    module = layer.unwrapped
    # With a config of its own, the module is out of reach of `generate`, which switches implementations as it goes.
    module.config = copy.deepcopy(module.config)
    use_experts_implementation(module.config, IMPLEMENTATION)
    if not overlap_shared_expert(block, layer.hidden_size or 0):
        warn_of_no_overlap(type(block).__name__)
    return layer


def _problem_of_model(model: nn.Module, experts: dict[str, nn.Module]) -> str | None:
    """Says why `model` cannot be converted, if it cannot."""
    if getattr(model, "is_quantized", False):
        return "it is quantised: load it dequantised, as moe_comm.hf.from_pretrained does"
    if (problem := problem_with_experts(model, experts)) or experts:
        return problem
    return "it has no experts at all. To turn a dense model into an MoE model, see moe_comm.hf.upcycle"


def problem_with_experts(model: nn.Module, experts: dict[str, nn.Module]) -> str | None:
    """Says why some experts of `model` cannot be converted. A dense model has no such problem."""
    if not experts:
        return _experts_without_interface(model)
    for name, module in experts.items():
        if problem := _problem_of_experts(name, module):
            return problem
    return None


def _experts_without_interface(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        kind = type(module).__name__
        # A family's dense classes may carry "Moe" in their names too, so a name counts only where it ends so.
        if name.endswith("experts") or kind.lower().endswith(("experts", "moe", "moeblock")):
            return (
                f"its {kind} is not behind transformers' experts interface (use_experts_implementation). To shard it, "
                "replace each of its MoE blocks by a moe_comm.MoE"
            )
    return None


def _problem_of_experts(name: str, module: nn.Module) -> str | None:
    parameters = dict(module.named_parameters())
    if hasattr(module, IMPLEMENTATION):
        return "it has been converted already"
    if not name:
        return "convert the block or the model around the experts"
    if name.endswith("base_layer"):
        return f"{name} has adapters: convert the model first, and add them afterwards"
    if getattr(module, "has_post_expert_norm", False):
        return f"{name} normalises each expert's output, but moe_comm sums the experts' outputs before they travel back"
    if set(parameters) != set(weight_names(module)):
        return f"{name} holds {sorted(parameters)}, where {sorted(weight_names(module))} are expected"
    if any(isinstance(parameter, DTensor) for parameter in parameters.values()):
        return f"{name} is sharded already: load the model without a distributed_config"
    if any(not parameter.is_floating_point() or parameter.itemsize < 2 for parameter in parameters.values()):
        return f"{name} is quantised: load it dequantised, as moe_comm.hf.from_pretrained does"
    return None


def without_hub_kernels(model: Any) -> None:
    """Turns hub kernels off. One may replace a whole MoE block, and read sharded experts as if all were there."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False
