"""Decoding a layer's packed experts in place, under any layout."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from ..experts.stores.fsdp import FsdpStore
from ..experts.stores.packed import decoded, unpack
from ..experts.stores.sharded import held_experts
from ..experts.stores.stack import StackStore
from ..layer.base import ExpertLayer


def unpack_experts(layer: ExpertLayer, dtype: torch.dtype) -> None:
    """Replaces the packed stacks with frozen floats. Under FSDP, every rank calls it, while the layer is sharded."""
    units, topology = layer.order.fsdp, layer.spread_over
    if units is None or topology is None or layer.packings is None:
        unpack(layer, dtype)
        return
    unit, replicas = layer.store.fsdp_unit, topology.replicas.flat.size
    packed = {name: stack for name, stack in unit.named_parameters(recurse=False) if stack.dtype == torch.uint8}
    stand_in = nn.Module()
    store = StackStore(layer, stand_in)
    for name, packing in zip(packed, layer.packings, strict=True):
        no_bytes = torch.empty(layer.layout.held_experts, 0, device="meta")
        stand_in.register_parameter(name, nn.Parameter(decoded(no_bytes, packing, dtype)))
    store.check_fsdp(layer.layout, replicas)  # Nothing has changed yet if FSDP could not cut the floats.

    for name, stack in packed.items():
        unit.register_parameter(name, nn.Parameter(held_experts(stack, layer.layout.ranks), requires_grad=False))
    unpack(layer, dtype)
    for name in packed:
        stand_in.register_parameter(name, unit.get_parameter(name))

    # FSDP cannot change a parameter's shape or dtype. So it shards the floats anew, and the unit then takes those over.
    mesh = topology.expert_mesh(next(stand_in.parameters()).device.type)
    store.prepare_for_fsdp(mesh["expert"])

    def placement(stack: nn.Parameter) -> Shard:
        return Shard(FsdpStore(layer, stand_in).fsdp_dimension(stack, replicas))

    fully_shard(stand_in, mesh=mesh["replica"], shard_placement_fn=placement, **units.policies())
    units.take_over(stand_in)
    if not layer.layout.held_experts:
        units.mend_empty_shards()
