"""The experts' weights. Each rank decodes, merges and packs its own, and the ranks then exchange a stack at a time."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from ...comm.failures import raising_together
from ...comm.groups import Group
from ...comm.names import all_gather_single
from ...dispatch.placement.expert_map import contiguous_map
from ...experts.stores.packed import decoded
from ...experts.stores.sharded import held_experts
from ...experts.weights import Factors, Projection
from ...kernels import select_kernels
from ...kernels.packing import Packing
from ...kernels.quantising import quantise
from ...layer.base import ExpertLayer
from .weights import Destination, Packer, Weight, apart_from


@dataclass(kw_only=True, eq=False)
class ExpertBias(Weight):
    """A small parameter of a layer's experts."""

    layer: ExpertLayer
    parameter: Tensor

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        return all_experts(_held(self.parameter, self.layer).to(dtype, copy=True), self.layer, to)


@dataclass(kw_only=True, eq=False)
class Stack(Weight):
    """One projection of all of a layer's experts, decoded and with their adapters merged."""

    layer: ExpertLayer
    parameter: Tensor
    projection: Projection
    is_stack: bool = True
    merges: bool = True

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        whole = all_experts(self._merged(dtype), self.layer, to)
        return None if whole is None else apart_from(self.parameter, whole)

    def read_packed(self, packer: Packer, to: Destination) -> Tensor | None:
        held, topology = _held(self.parameter, self.layer), self.layer.spread_over
        packed = held.new_empty(len(held), packer.packing.nbytes, dtype=torch.uint8)
        with raising_together(Group() if topology is None else topology.stage.flat, ValueError, OSError):
            if _sends(self.layer, to):
                self._pack(held, packer, packed)
        del held
        return all_experts(packed, self.layer, to)

    def unmerged(self) -> Weight | None:
        return None if self._factors() is None else replace(self, merges=False)

    @property
    def _packing(self) -> Packing | None:
        return getattr(self.layer.packings, self.projection, None)

    @property
    def _precise(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @torch.no_grad()
    def _factors(self) -> Factors | None:
        return self.layer.store.factors(self.projection, self._precise) if self.merges else None

    def _merged(self, dtype: torch.dtype) -> Tensor:
        """Returns this rank's experts. Each is decoded and merged in at least fp32, and rounded once."""
        held, factors = _held(self.parameter, self.layer), self._factors()
        if factors is None and self._packing is None:
            return held.to(dtype).contiguous()
        merged = held.new_empty(len(held), *self.shape[1:], dtype=dtype)
        for row, matrix in enumerate(self._outputs_first(merged)):
            base = self._base(held, row)
            matrix.copy_(base if factors is None else _with_change(base, factors, row))
        return merged

    def _pack(self, held: Tensor, packer: Packer, packed: Tensor) -> None:
        """Fills `packed`. An expert that no adapter changes keeps the bytes that it has, here or in the source."""
        layout, factors = self.layer.layout, self._factors()
        changed = [False] * len(held)
        if factors is not None:
            changed = (factors.a.any(2) & factors.b.any(2)).any(1).tolist()
        untouched = [row for row in range(len(held)) if not changed[row]]
        if self._packing == packer.packing:
            packed.copy_(held)
        elif untouched:
            values = held.new_empty(len(untouched), packer.packing.rows, packer.packing.columns, dtype=self.dtype)
            for matrix, row in zip(values, untouched, strict=True):
                matrix.copy_(self._base(held, row))
            packed[untouched] = packer.pack_base([layout.local_experts[row] for row in untouched], values)
        on_earlier_ranks = set().union(*layout.experts_by_rank[: layout.hierarchy.flat.rank])
        for row, expert in enumerate(layout.local_experts):
            if factors is None or not changed[row]:
                continue
            base = self._base(held, row)
            merged = _with_change(base, factors, row)
            try:
                packed[row] = quantise(merged[None], packer.packing)[0]
            except ValueError as error:
                raise ValueError(f"in expert {expert} of {packer.name}, {error}") from error
            if packer.tally is not None and expert not in on_earlier_ranks:
                packer.tally.add(base, merged, decoded(packed[row : row + 1], packer.packing, merged.dtype)[0])

    def _base(self, held: Tensor, row: int) -> Tensor:
        """Returns one expert's matrix `[outputs, inputs]`, without its adapters."""
        packing = self._packing
        if packing is None:
            return self._outputs_first(held)[row].to(self._precise)
        values = held.new_empty(1, packing.rows, packing.columns, dtype=torch.float32)
        select_kernels(None, held.device).decode(held[row : row + 1], packing, values)
        return values[0].to(self._precise)

    def _outputs_first(self, stack: Tensor) -> Tensor:
        return stack.mT if self.layer.is_transposed else stack


def _held(parameter: Tensor, layer: ExpertLayer) -> Tensor:
    return held_experts(parameter.detach(), layer.layout.ranks)


def _with_change(base: Tensor, factors: Factors, row: int) -> Tensor:
    return base.addmm(factors.b[row].T.to(base.device), factors.a[row].to(base.device))


def _sends(layer: ExpertLayer, to: Destination) -> bool:
    """Returns whether this rank's experts are needed, and not only those of their replicas."""
    group = layer.layout.hierarchy.flat
    return to.is_here or (group.size > 1 and to.rank in group.ranks)


def all_experts(local: Tensor, layer: ExpertLayer, to: Destination) -> Tensor | None:
    """Returns the stack of all experts, given this rank's. Every rank of the layer's expert-parallel group calls it.

    A stack that goes to the host arrives one rank's experts at a time, and never lies whole on a device.
    """
    layout = layer.layout
    group, experts = layout.hierarchy.flat, layout.num_experts
    if group.size == 1:
        return to.deliver(local)
    if not _sends(layer, to):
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
