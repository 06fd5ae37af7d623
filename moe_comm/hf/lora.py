"""Following PEFT as it adds LoRA to a converted model, so that the adapters of the experts become factors."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..experts.stores.lora import PROJECTIONS, peft_wrappers, require_stack
from ..experts.stores.stack import refuse_copying_wrapper
from ..layer.base import ExpertLayer
from ..parallel.discovery import layers, parallelism_of
from .peft_model import adapt_merging


@functools.cache
def watch_peft() -> None:
    """Hooks each module that gains a child, since PEFT tells the experts nothing before it draws their adapters."""
    register_module_module_registration_hook(_on_new_child)


def fit_wrappers(layer: ExpertLayer) -> None:
    """Tells PEFT's wrappers of the experts how many this rank has."""
    for wrapper in peft_wrappers(layer.experts):
        if wrapper.parameter_name in PROJECTIONS:
            wrapper.follow_layout()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if name == "original_module" and (layer := _layer_in(child)) is not None:
        if layer.spread_over is not None:
            refuse_copying_wrapper(parent)
    elif name == "base_layer" and (layer := _layer_in(child)) is not None:
        _on_new_wrapper(parent, _innermost(child), layer)
    elif name == "base_model" and hasattr(child, "peft_config") and layers(child):
        adapt_merging(parent, child)
    elif "parameter_name" in vars(child) and (layer := _layer_in(child)) is not None:
        layer.follow_wrapper(parent, name)


def _on_new_wrapper(wrapper: Any, experts: nn.Module, layer: ExpertLayer) -> None:
    """A wrapper takes the experts as its child, then draws its matrices, and then takes their place in the block."""
    from .peft_wrapper import adopt

    name = getattr(wrapper, "parameter_name", None)
    if name is None or name in PROJECTIONS:
        adopt(wrapper, experts, layer)
    elif parallelism_of(layer) is not None:  # Otherwise, PEFT itself adds to a bias.
        require_stack(name)


def _innermost(module: nn.Module) -> nn.Module:
    wrappers = peft_wrappers(module)
    return wrappers[-1].base_layer if wrappers else module


def _layer_in(module: nn.Module) -> ExpertLayer | None:
    """Returns the layer that `convert` has put into `module`."""
    layer = getattr(_innermost(module), "moe_comm", None)
    return layer if isinstance(layer, ExpertLayer) and layer.peft_may_wrap else None
