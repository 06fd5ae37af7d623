"""Finding the store for the form that a layer's expert weights have now."""

from torch import nn

from .base import ExpertStore, Owner
from .lora import LoraStore
from .module_list import ModuleListStore


def store_of(layer: Owner) -> ExpertStore:
    module = layer.experts
    if isinstance(module, nn.ModuleList):
        return ModuleListStore(layer, module)
    if layer.peft_may_wrap and hasattr(module, "base_layer"):
        return LoraStore(layer, module)
    return layer.store_type(layer, module)
