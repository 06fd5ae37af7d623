"""Giving every rank the values of its stage's first rank, as DDP does, so that weights may be loaded there alone."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from .._compat.modules import is_persistent
from ..comm.topology import Topology
from ..routing.base import LinearRouter
from .discovery import layers, named, parallelism_of

_PIECE_BYTES = 2**28  # A model in host memory passes through the device in pieces of this size.


class _Summary(NamedTuple):
    """What the ranks tell each other of a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device_type: str
    digest: int | None  # This is None for a tensor whose values may differ between ranks.


@torch.no_grad()
def copy_from_first_rank(model: nn.Module, topology: Topology, dense: Collection[Tensor] = ()) -> None:
    """Copies the first rank's whole experts, routers' biases and `dense` tensors to the other ranks of its stage.

    Any other tensor is copied to the ranks on which it is a meta tensor. Only tensors that differ travel.
    """
    stage = topology.stage.flat
    if stage.size == 1:
        return
    whole, sharded = _expert_tensors(model)
    biases = {bias for _, router in named(model, LinearRouter) for bias in _persistent_buffers(router)}
    must_agree = {*whole, *biases, *dense}
    tensors = {
        name: tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor not in sharded
    }
    by_rank = stage.gather_objects({name: _summary(tensor, tensor in must_agree) for name, tensor in tensors.items()})
    for name, first in by_rank[0].items():
        summaries = [theirs.get(name) for theirs in by_rank]
        is_alike = all(each and (each.shape, each.dtype) == (first.shape, first.dtype) for each in summaries)
        if first.device_type == "meta" or not is_alike:
            continue
        lacking = [each.device_type == "meta" or each.digest != first.digest for each in summaries]
        if any(lacking):
            if tensors[name].is_meta:
                _allocate(tensors[name], torch.device(first.device_type))
            _broadcast(tensors[name], topology, receives=lacking[stage.rank])


def dense_for_fsdp(model: nn.Module, topology: Topology, options: dict[str, Any]) -> set[Tensor]:
    """Returns the tensors that FSDP takes to be equal on all ranks. Unlike DDP, it does not make them so."""
    if topology.tensor_parallel > 1 or options.get("mesh") is not None:  # The caller may have cut tensors by hand.
        return set()
    return dense_tensors(model) - set(options.get("ignored_params") or ())


def dense_tensors(model: nn.Module) -> set[Tensor]:
    """Returns the tensors of a state dict. `copy_from_first_rank` passes over the sharded experts among them."""
    return {*model.parameters(), *_persistent_buffers(model)}


def _persistent_buffers(model: nn.Module) -> list[Tensor]:
    """Returns the buffers that a state dict holds, without the collectives that asking for one may take."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    ]


def _expert_tensors(model: nn.Module) -> tuple[set[Tensor], set[Tensor]]:
    """Returns the tensors of the experts that each rank still holds all of, and those of the other experts."""
    whole: set[Tensor] = set()
    sharded: set[Tensor] = set()
    for layer in layers(model):
        is_whole = layer.layout.ranks == 1 and parallelism_of(layer) is None
        (whole if is_whole else sharded).update(layer.store.plain_tensors())
    return whole, sharded


def _summary(tensor: Tensor, must_agree: bool) -> _Summary:
    digest = None
    if must_agree and not tensor.is_meta:
        running = xxhash.xxh3_64()
        for piece in _pieces(tensor.detach().contiguous()):
            running.update(piece.cpu().numpy().data)
        digest = running.intdigest()
    return _Summary(tensor.shape, tensor.dtype, tensor.device.type, digest)


def _pieces(contiguous: Tensor) -> tuple[Tensor, ...]:
    if contiguous.numel() == 0:
        return ()
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).split(_PIECE_BYTES)


def _allocate(tensor: Tensor, device: torch.device) -> None:
    real = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, real)  # A swap keeps the ties between modules.


def _broadcast(tensor: Tensor, topology: Topology, *, receives: bool) -> None:
    values = tensor.detach().contiguous()
    for piece in _pieces(values):
        travelling = piece.to(topology.device, copy=True)
        dist.broadcast(travelling, group=topology.stage.flat.process_group, group_src=0)
        if receives:
            piece.copy_(travelling)
    if receives and not tensor.is_contiguous():
        tensor.copy_(values)
