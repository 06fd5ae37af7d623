"""FSDP under a Trainer: `parallelize` shards the model as its arguments say, and accelerate is kept out of it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy

from ..comm.topology import Topology
from ..parallel.parallelize import parallelize

_UNSUPPORTED = {
    "xla": "leave it out",
    "activation_checkpointing": "use the training argument activation_checkpointing, or gradient_checkpointing",
    "cpu_ram_efficient_loading": "leave it out, as from_pretrained reads only each rank's experts anyway",
    "min_num_params": "name the units in transformer_layer_cls_to_wrap",
}


@contextmanager
def hidden_from_accelerate(args: Any) -> Iterator[dict[str, Any] | None]:
    """Yields the FSDP settings, if there are any. accelerate's own FSDP would mix different ranks' experts."""
    if not getattr(args, "fsdp", None):
        yield None
        return
    fsdp = args.fsdp
    plugin = args.fsdp_plugin_args
    for name, remedy in _UNSUPPORTED.items():
        if str(args.fsdp_config.get(name, False)).lower() not in ("false", "0"):
            raise ValueError(f"fsdp_config[{name!r}] does not work with sharded experts: {remedy}")
    if plugin["fsdp_version"] != 2:
        raise ValueError("only FSDP2 works with sharded experts: set fsdp_config['version'] to 2")
    args.fsdp, args.fsdp_plugin_args = None, None
    try:
        yield plugin
    finally:
        args.fsdp, args.fsdp_plugin_args = fsdp, plugin


def apply_fsdp(model: nn.Module, topology: Topology, settings: dict[str, Any], mixed_precision: str) -> None:
    """Shards `model` by the `settings` that `hidden_from_accelerate` has yielded."""
    options: dict[str, Any] = {"reshard_after_forward": bool(settings["reshard_after_forward"])}
    if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision):
        options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for parameter in model.parameters():
            if parameter.requires_grad:  # accelerate too keeps master weights in fp32.
                parameter.data = parameter.data.float()
    if settings.get("cpu_offload"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=topology.device.type == "cuda")
    if names := settings.get("transformer_cls_names_to_wrap"):
        options["units"] = _classes_named(names.split(","), model)
    elif settings["auto_wrap_policy"] == "NO_WRAP":
        options["units"] = []
    parallelize(model, topology, data_parallel="fsdp", **options)


def _classes_named(names: list[str], model: nn.Module) -> list[type]:
    classes = {type(module).__name__: type(module) for module in model.modules()}
    for name in names:
        if name not in classes:
            raise ValueError(f"transformer_layer_cls_to_wrap names {name}, which the model does not have")
    return [classes[name] for name in names]


def prepare_without_ddp(accelerator: Any) -> None:
    """Has `accelerator` give a sharded model autocast and compilation, but neither move it nor wrap it in DDP."""
    prepare_model = accelerator.prepare_model

    def prepare(model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False) -> nn.Module:
        if isinstance(model, FSDPModule):
            return prepare_model(model, device_placement=False, evaluation_mode=True)
        return prepare_model(model, device_placement=device_placement, evaluation_mode=evaluation_mode)

    accelerator.prepare_model = prepare


def reshard(model: nn.Module) -> None:
    """A pass may have left units gathered, but an optimizer or a merge must get the sharded parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def split_groups_by_mesh(optimizer: torch.optim.Optimizer) -> None:
    """Gives each mesh its own parameter groups, since one fused update cannot take DTensors and plain tensors.

    transformers 5.27 does so itself, and 5.17 does not.
    """
    groups = []
    for group in optimizer.param_groups:
        by_mesh = defaultdict(list)
        for parameter in group["params"]:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        if len(by_mesh) > 1:
            groups += [group | {"params": parameters} for parameters in by_mesh.values()]
        else:
            groups.append(group)
    optimizer.param_groups[:] = groups
