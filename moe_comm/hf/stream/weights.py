"""The tensors of a model, each of which knows its whole shape, and how to collect its values from the ranks."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._util.dtensors import gathered, local_shard
from ...comm.groups import world_group
from ...comm.names import all_gather_single
from ...dispatch.placement.expert_map import contiguous_map
from ...experts.stores.sharded import held_experts
from ...experts.weights import Projection
from ...kernels import select_kernels
from ...layer.base import ExpertLayer


class Destination(NamedTuple):
    """Where whole tensors go."""

    device: torch.device
    rank: int | None = None  # The one rank that receives them, in the default group's numbering. With None, all do.

    @property
    def is_here(self) -> bool:
        return self.rank in (None, world_group().rank)

    def deliver(self, whole: Tensor) -> Tensor | None:
        return whole.to(self.device) if self.is_here else None


@dataclass(kw_only=True, eq=False)
class Weight:
    """One entry of the state dict that the model would have in a single process, with its adapters merged."""

    shape: torch.Size
    dtype: torch.dtype
    #: Two weights of one model have equal identities if they are tied.
    identity: Hashable = field(default_factory=object)
    #: Whether it keeps its dtype where the others are cast, as a router's correction bias must.
    keeps_dtype: bool = False
    is_stack: bool = False

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        """Returns the whole in new memory, or None if it goes elsewhere. Every rank of its stage calls it."""
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class Dense(Weight):
    """A tensor that each rank holds whole, or whose type shows how it is sharded."""

    tensor: Tensor

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        return to.deliver(whole_copy(self.tensor, dtype))


@dataclass(kw_only=True, eq=False)
class ExpertBias(Weight):
    """A small parameter of a layer's experts."""

    layer: ExpertLayer
    parameter: Tensor

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        return all_experts(held_experts(self.parameter.detach()).to(dtype, copy=True), self.layer, to)


@dataclass(kw_only=True, eq=False)
class Stack(Weight):
    """One projection of all of a layer's experts, decoded and with their adapters merged."""

    layer: ExpertLayer
    parameter: Tensor
    projection: Projection
    is_stack: bool = True

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        whole = all_experts(self._merged(dtype), self.layer, to)
        return None if whole is None else _apart_from(self.parameter, whole)

    def _merged(self, dtype: torch.dtype) -> Tensor:
        """Returns this rank's experts. Each is decoded and merged in at least fp32, and rounded once."""
        held = held_experts(self.parameter.detach())
        precise = torch.promote_types(self.dtype, torch.float32)
        factors = self.layer.store.factors(self.projection, precise)
        if factors is None and self.layer.packings is None:
            return held.to(dtype).contiguous()
        merged = held.new_empty(len(held), *self.shape[1:], dtype=dtype)
        for expert, matrix in enumerate(self._outputs_first(merged)):
            values = self._base(held, expert, precise)
            if factors is not None:
                values.addmm_(factors.b[expert].T.to(held.device), factors.a[expert].to(held.device))
            matrix.copy_(values)
        return merged

    def _base(self, held: Tensor, expert: int, dtype: torch.dtype) -> Tensor:
        """Returns a copy of one expert's matrix `[outputs, inputs]`, without its adapters."""
        if self.layer.packings is None:
            return self._outputs_first(held)[expert].to(dtype, copy=True)
        packing = getattr(self.layer.packings, self.projection)
        values = held.new_empty(1, packing.rows, packing.columns, dtype=torch.float32)
        select_kernels(None, held.device).decode(held[expert : expert + 1], packing, values)
        return values[0].to(dtype)

    def _outputs_first(self, stack: Tensor) -> Tensor:
        return stack.mT if self.layer.is_transposed else stack


def whole_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns all of `tensor` in memory that it does not share. For a DTensor, this is a collective."""
    return _apart_from(tensor, gathered(tensor.detach().to(dtype)))


def _apart_from(live: Tensor, whole: Tensor) -> Tensor:
    is_shared = whole.untyped_storage().data_ptr() == local_shard(live).untyped_storage().data_ptr()
    return whole.clone(memory_format=torch.contiguous_format) if is_shared else whole


def all_experts(local: Tensor, layer: ExpertLayer, to: Destination) -> Tensor | None:
    """Returns the stack of all experts, given this rank's. Every rank of the layer's expert-parallel group calls it.

    A stack that goes to the host arrives one rank's experts at a time, and never lies whole on a device.
    """
    layout = layer.layout
    group, experts = layout.hierarchy.flat, layout.num_experts
    if group.size == 1:
        return to.deliver(local)
    if to.rank is not None and to.rank not in group.ranks:
        return None
    whole = local.new_empty(experts, *local.shape[1:], device=to.device) if to.is_here else None
    is_even = experts % group.size == 0 and layout.experts_by_rank == contiguous_map(experts, group.size)
    if is_even and to == Destination(local.device):
        all_gather_single(whole, local, group.process_group)
        return whole
    missing = set(range(experts))
    for source, held in enumerate(layout.experts_by_rank):
        if missing.isdisjoint(held):
            continue
        missing.difference_update(held)
        part = local if source == group.rank else local.new_empty(len(held), *local.shape[1:])
        dist.broadcast(part, group=group.process_group, group_src=source)
        if whole is not None:
            whole[list(held)] = part.to(whole.device)
        del part  # The next one would otherwise be allocated beside it.
    return whole
