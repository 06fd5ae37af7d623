"""LoRA on sharded experts. PEFT draws it for all experts, as in one process, and each rank keeps its own."""

import functools
from typing import Any

from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..parallel.discovery import parallelism_of
from ..parallel.sharding import replace_data, require_experts_on_all_ranks
from ..parallel.shards import ExpertShards


def fit_wrapper(wrapper: Any, layer: Any) -> None:
    """Tells PEFT's wrapper of the experts how many this rank has."""
    wrapper.num_experts = layer.layout.held_experts
    # PEFT takes a single expert for a plain Linear, whose matrix may lie the other way round.
    wrapper.fan_in_fan_out = wrapper.num_experts == 1 and layer.host.is_transposed
    wrapper.update_layer = functools.partial(_add_adapter, wrapper, layer)


def _add_adapter(wrapper: Any, layer: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """For each adapter after the first."""
    _refuse_fsdp(wrapper.get_param())
    wrapper.num_experts = layer.num_experts
    try:
        type(wrapper).update_layer(wrapper, adapter_name, *args, **kwargs)
        _keep_own_experts(wrapper, layer, adapter_name)
    finally:
        fit_wrapper(wrapper, layer)


def _keep_own_experts(wrapper: Any, layer: Any, adapter_name: str) -> None:
    if (mark := parallelism_of(layer)) is None:
        return
    for linears, interleaved in ((wrapper.lora_A, False), (wrapper.lora_B, True)):
        weight = linears[adapter_name].weight
        replace_data(weight, ExpertShards(mark.topology, layer.layout, interleaved).local(weight.detach()))


def _refuse_fsdp(weight: Any) -> None:
    if isinstance(weight, DTensor):
        raise ValueError("these experts are under FSDP already: add adapters before parallelize, or before Trainer")


def _sharded_layer(module: Any) -> Any:
    while (inner := getattr(module, "base_layer", None)) is not None:
        module = inner
    layer = getattr(module, "moe_comm", None)
    mark = parallelism_of(layer) if layer is not None and hasattr(layer, "host") else None
    return layer if mark is not None and mark.data_parallel != "host" else None


def _on_new_child(parent: Any, name: str, child: Any) -> None:
    """PEFT's wrapper first takes the experts as its child, then draws, and then takes their place in the block."""
    if name == "original_module" and (layer := _sharded_layer(child)) is not None:
        layer.check_wrapper(parent)
    elif name == "base_layer" and hasattr(parent, "parameter_name") and (layer := _sharded_layer(child)) is not None:
        _refuse_fsdp(weight := getattr(layer.host, parent.parameter_name))
        require_experts_on_all_ranks(layer.layout, "LoRA on the experts")
        if weight.dim() == 3:
            weight.ds_shape = (layer.num_experts, *weight.shape[1:])  # Where PEFT looks for a sharded weight's shape.
    elif hasattr(child, "parameter_name") and (layer := _sharded_layer(child)) is not None:
        drew_for_all = vars(child.get_param()).pop("ds_shape", None) and child.num_experts == layer.num_experts
        if drew_for_all:
            for adapter_name in child.lora_A:
                _keep_own_experts(child, layer, adapter_name)
            fit_wrapper(child, layer)


register_module_module_registration_hook(_on_new_child)
