"""Adding LoRA to sharded experts. PEFT draws it for all experts, as in one process, and each rank keeps its own."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..experts.stores.lora import keep_local_matrices, peft_wrappers
from ..experts.stores.stack import refuse_copying_wrapper, require_experts_on_all_ranks
from ..layer.base import ExpertLayer


@functools.cache
def watch_peft() -> None:
    """Hooks each module that gains a child, since PEFT tells the experts nothing before it draws their adapters."""
    register_module_module_registration_hook(_on_new_child)


def fit_wrapper(wrapper: Any, layer: ExpertLayer) -> None:
    """Tells PEFT's `wrapper` of the experts how many this rank has."""
    wrapper.num_experts = layer.layout.held_experts
    # PEFT takes a single expert for a plain Linear, whose matrix may lie the other way round.
    wrapper.fan_in_fan_out = wrapper.num_experts == 1 and wrapper.get_base_layer().is_transposed
    wrapper.update_layer = functools.partial(_add_adapter, wrapper, layer)


def _add_adapter(wrapper: Any, layer: ExpertLayer, adapter_name: str, *args: object, **kwargs: object) -> None:
    """Stands in for the wrapper's `update_layer`, which PEFT calls for each adapter after the first."""
    layer.store.of(wrapper.get_param()).check_new_adapter()
    wrapper.num_experts = layer.num_experts
    try:
        type(wrapper).update_layer(wrapper, adapter_name, *args, **kwargs)
        if layer.spread_over is not None:
            keep_local_matrices(layer, wrapper, adapter_name)
    finally:
        fit_wrapper(wrapper, layer)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Follows a wrapper of PEFT's, which takes the experts as its child, draws, and takes their place in the block."""
    is_copied = name == "original_module"
    is_wrapped = name == "base_layer" and hasattr(parent, "parameter_name")
    if child is None or not (is_copied or is_wrapped or hasattr(child, "parameter_name")):
        return
    layer = _spread_layer_in(child)
    if layer is None:
        return
    if is_copied:
        refuse_copying_wrapper(parent)
    elif is_wrapped:
        _before_drawing(parent, child, layer)
    else:
        _after_drawing(child, layer)


def _before_drawing(wrapper: Any, wrapped: nn.Module, layer: ExpertLayer) -> None:
    stack = getattr(_innermost(wrapped), wrapper.parameter_name)
    layer.store.of(stack).check_new_adapter()
    require_experts_on_all_ranks(layer.layout, "LoRA on the experts")
    if stack.dim() == 3:
        stack.ds_shape = (layer.num_experts, *stack.shape[1:])  # PEFT looks here for the shape of a sharded weight.


def _after_drawing(wrapper: Any, layer: ExpertLayer) -> None:
    whole_shape = vars(wrapper.get_param()).pop("ds_shape", None)
    if whole_shape is not None and wrapper.num_experts == layer.num_experts:
        keep_local_matrices(layer, wrapper)
        fit_wrapper(wrapper, layer)


def _innermost(module: nn.Module) -> nn.Module:
    wrappers = peft_wrappers(module)
    return wrappers[-1].base_layer if wrappers else module


def _spread_layer_in(module: nn.Module) -> ExpertLayer | None:
    """Returns the layer that `convert` has put into `module`, if `parallelize` has spread its experts."""
    layer = getattr(_innermost(module), "moe_comm", None)
    if isinstance(layer, ExpertLayer) and layer.peft_may_wrap and layer.spread_over is not None:
        return layer
    return None
