"""What `hierarchical=None` and `chunks=None` stand for, by the rules in `pricing/dispatch.py`.

These functions run in every call of a layer, so they cache whatever does not depend on the number of tokens.
"""

import functools

import torch

from ..comm.groups import HierarchicalGroup
from ..links import LinkProfile
from ..pricing import dispatch as rules
from ..pricing.hardware import CPU, GPU
from ..pricing.steps import Nodes
from .wire import Wire


def most_chunks(hierarchy: HierarchicalGroup) -> int:
    return rules.most_chunks(hierarchy.links is not None)


def wants_two_hops(hierarchy: HierarchicalGroup, top_k: int) -> bool:
    """Returns whether two hops are the better route. The caller checks that `hierarchy` has them."""
    nodes = hierarchy.node_sizes
    return len(nodes) > 1 and rules.prefers_two_hops(nodes, hierarchy.links, int(top_k))


def chunk_count(
    hierarchy: HierarchicalGroup, experts_per_rank: int, wire: Wire, device: torch.device, longest: int
) -> int:
    """Returns the number of chunks for a call in which no rank has more than `longest` tokens."""
    # Under torch.compile, sizes can be symbols, which a cache cannot take as keys.
    rule = _chunk_rule(
        nodes=hierarchy.node_sizes,
        profile=hierarchy.links,
        relaying_ranks=len(hierarchy.inside_node.ranks),
        device_type=device.type,
        experts_per_rank=experts_per_rank,
        hidden=int(wire.hidden),
        top_k=int(wire.top_k),
        dtype=wire.dtype,
        narrow=wire.narrow,
    )
    return rule.chunks_for(longest)


@functools.lru_cache(maxsize=1024)
def _chunk_rule(
    *,
    nodes: Nodes,
    profile: LinkProfile | None,
    relaying_ranks: int,
    device_type: str,
    experts_per_rank: int,
    hidden: int,
    top_k: int,
    dtype: torch.dtype,
    narrow: torch.dtype | None,
) -> rules.ChunkRule:
    wire = Wire(dtype=dtype, hidden=hidden, top_k=top_k, gate_dtype=torch.float32, narrow=narrow)
    return rules.chunk_rule(
        CPU if device_type == "cpu" else GPU,
        nodes,
        profile,
        two_hops=relaying_ranks > 1 and rules.prefers_two_hops(nodes, profile, top_k),
        top_k=top_k,
        experts_per_rank=experts_per_rank,
        token_bytes=hidden * dtype.itemsize,
        combine_row_bytes=wire.from_experts().row_bytes,
    )
