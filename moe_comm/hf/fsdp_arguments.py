"""What `TrainingArguments.fsdp` and `fsdp_config` mean for `parallelize`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, register_fsdp_forward_method

from ..comm.topology import Topology
from ..parallel.parallelize import parallelize

_UNSUPPORTED = {
    "xla": "leave it out",
    "activation_checkpointing": "use the training argument activation_checkpointing",
    "cpu_ram_efficient_loading": "leave it out, as from_pretrained reads only each rank's experts anyway",
    "min_num_params": "name the units in transformer_layer_cls_to_wrap",
}


@contextmanager
def hidden_from_accelerate(args: Any) -> Iterator[dict[str, Any] | None]:
    """Yields the FSDP settings, if there are any. accelerate's own FSDP would mix different ranks' experts."""
    if not getattr(args, "fsdp", None):
        yield None
        return
    config, fsdp, plugin = args.fsdp_config, args.fsdp, args.fsdp_plugin_args
    for name, remedy in _UNSUPPORTED.items():
        if str(config.get(name, False)).lower() not in ("false", "0"):
            raise ValueError(f"fsdp_config[{name!r}] does not work with sharded experts: {remedy}")
    if plugin["fsdp_version"] != 2:
        raise ValueError("only FSDP2 works with sharded experts: set fsdp_config['version'] to 2")
    args.fsdp, args.fsdp_plugin_args = None, None
    try:
        yield plugin
    finally:
        args.fsdp, args.fsdp_plugin_args = fsdp, plugin


def apply_fsdp(model: nn.Module, topology: Topology, settings: dict[str, Any], mixed_precision: str) -> None:
    options: dict[str, Any] = {"reshard_after_forward": bool(settings["reshard_after_forward"])}
    if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision):
        options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for parameter in model.parameters():
            if parameter.requires_grad:  # Master weights, as accelerate makes them.
                parameter.data = parameter.data.float()
    if settings.get("cpu_offload"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=topology.device.type == "cuda")
    if names := settings.get("transformer_cls_names_to_wrap"):
        kinds = {type(module).__name__: type(module) for module in model.modules()}
        if unknown := [name for name in names.split(",") if name not in kinds]:
            raise ValueError(f"transformer_layer_cls_to_wrap names {unknown[0]}, which the model does not have")
        options["units"] = [kinds[name] for name in names.split(",")]
    elif settings["auto_wrap_policy"] == "NO_WRAP":
        options["units"] = []
    parallelize(model, topology, data_parallel="fsdp", **options)
    if hasattr(model, "peft_config") and hasattr(model, "generate"):  # It calls the model inside, not itself.
        register_fsdp_forward_method(model, "generate")
