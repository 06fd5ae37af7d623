"""Giving values to a model that was built on the meta device."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..torch_compat import initialiser_of
from .discovery import layers, parallelism_of
from .sharding import equalise


def materialize(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Allocates this rank's part of each meta tensor, and fills it by its module's `reset_parameters`.

    One module at a time is drawn whole, so one seed gives the same model under every layout. Every rank calls it.

    Args:
        model: Built on the meta device, and usually parallelized since.
        device: Where its tensors are to be.

    Returns:
        `model`, changed in place.

    Raises:
        ValueError: Before anything is changed, if a module has a meta tensor but no `reset_parameters`.
    """
    pending: dict[nn.Module, dict[str, Tensor]] = {}  # Found before tied tensors get values.
    for name, module in model.named_modules():
        if tensors := _meta_tensors(module):
            if initialiser_of(module) is None:
                raise ValueError(
                    f"{'.'.join(filter(None, (name, next(iter(tensors)))))} is on the meta device, but "
                    f"{type(module).__name__} has no reset_parameters() to give it values: add one, or build it on "
                    "a real device"
                )
            pending[module] = tensors
    device = torch.device(device)

    def lacks_values(module: nn.Module) -> bool:
        return any(part in pending for part in module.modules())

    drawn = [layer for layer in layers(model) if lacks_values(layer.experts)]
    expert_lists = {layer.experts for layer in drawn if isinstance(layer.experts, nn.ModuleList)}

    def fill(module: nn.Module) -> None:
        if module in expert_lists and lacks_values(module):
            # A rank has its own experts only, so one stream of numbers would give all ranks the same ones.
            seed = int(torch.randint(2**30, (), device="cpu"))
            for number, expert in module.named_children():
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    torch.manual_seed(seed + int(number))
                    fill(expert)
        else:
            for child in module.children():
                fill(child)
        if module in pending:
            _fill(module, pending.pop(module), device)

    with torch.no_grad():
        fill(model)
    for layer in drawn:
        parallelism = parallelism_of(layer)
        if parallelism is not None and parallelism.averager is not None:
            equalise(layer, parallelism.topology)
            parallelism.averager.watch(layer)
    return model


def _meta_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if tensor.is_meta}


def _fill(module: nn.Module, tensors: dict[str, Tensor], device: torch.device) -> None:
    for tensor in tensors.values():
        if tensor.is_meta:  # In place, so that ties between modules hold, and FSDP still knows its parameters.
            real = torch.empty_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)
    draws_whole = not hasattr(module, "local_experts")  # Experts draw their own, and only those.
    sharded = {name: t for name, t in tensors.items() if draws_whole and isinstance(t, DTensor)}
    for name, tensor in sharded.items():
        setattr(module, name, nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device=device)))
    initialiser_of(module)()  # type: ignore[misc]
    for name, tensor in sharded.items():
        whole = getattr(module, name).detach()
        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
        setattr(module, name, tensor)
