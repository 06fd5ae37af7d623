"""Giving values to a model that was built on the meta device."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


def materialize(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Allocates this rank's part of each meta tensor, and fills it by its module's `reset_parameters`.

    One module at a time is drawn whole, so one seed gives the same model under every layout.
    """
    pending = [(name, module) for name, module in _children_first(model) if _meta_tensors(module)]
    for name, module in pending:
        if _initializer(module) is None:
            raise ValueError(
                f"{'.'.join(filter(None, (name, next(iter(_meta_tensors(module))))))} is on the meta device, but "
                f"{type(module).__name__} has no reset_parameters() to give it values: add one, or build it on "
                "a real device"
            )
    tensors = {module: _meta_tensors(module) for _, module in pending}  # Before tied ones get values.
    with torch.no_grad():
        for module, own in tensors.items():
            _fill(module, own, torch.device(device))
    return model


def _children_first(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    for child_name, child in module.named_children():
        yield from _children_first(child, f"{name}.{child_name}".lstrip("."))
    yield name, module


def _meta_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if tensor.is_meta}


def _initializer(module: nn.Module) -> object:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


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
    _initializer(module)()  # type: ignore[operator]
    for name, tensor in sharded.items():
        whole = getattr(module, name).detach()
        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
        setattr(module, name, tensor)
