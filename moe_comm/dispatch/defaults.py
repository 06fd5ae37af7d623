"""What `hierarchical=None` and `chunks=None` stand for. All ranks work them out from the same figures."""

import dataclasses
from typing import NamedTuple

import torch

from ..comm.groups import HierarchicalGroup
from ..links import LinkProfile
from .wire import Wire


class _Processor(NamedTuple):
    least_rows: int  # With fewer for each expert, a GEMM is limited by reading the weights, which each chunk does.
    least_bytes: int  # in a chunk
    seconds_per_chunk: tuple[float, float]  # of calls and launches in one pass, with one hop and with two


# On a GPU, a chunk takes about 10 launches in a pass, or 15 with two hops, and two collectives for each hop.
_CPU, _GPU = _Processor(64, 512 << 10, (3e-3, 3e-3)), _Processor(512, 4 << 20, (1.5e-4, 3e-4))


def most_chunks(hierarchy: HierarchicalGroup) -> int:
    return 4 if hierarchy.links is None else 8


def wants_two_hops(hierarchy: HierarchicalGroup, top_k: int) -> bool:
    """With one expert per token, or with a network as fast as a node's own links, a second hop saves nothing."""
    if hierarchy.links is None or not hierarchy.has_two_hops:
        return top_k > 1
    return _seconds_per_byte(hierarchy, top_k, two_hops=True) < _seconds_per_byte(hierarchy, top_k, two_hops=False)


def chunk_count(
    hierarchy: HierarchicalGroup, experts_per_rank: int, wire: Wire, device: torch.device, longest: int
) -> int:
    """The largest power of two at which chunks still use links and processors well."""
    on_cpu, chunks = device.type == "cpu", most_chunks(hierarchy)
    if hierarchy.flat.size == 1 or (on_cpu and len(hierarchy.node_sizes) == 1):
        return 1  # Inside a node, a CPU moves rows with the cores that would compute.
    processor, batch_bytes = _CPU if on_cpu else _GPU, longest * wire.hidden * wire.dtype.itemsize
    limit = min(longest * wire.top_k / experts_per_rank / processor.least_rows, batch_bytes / processor.least_bytes)
    if hierarchy.links is None and not on_cpu:
        hierarchy = dataclasses.replace(hierarchy, links=LinkProfile.preset())
    if hierarchy.links is not None:
        two_hops = hierarchy.has_two_hops and wants_two_hops(hierarchy, wire.top_k)
        on_wire = longest * wire.from_experts().row_bytes * _seconds_per_byte(hierarchy, wire.top_k, two_hops)
        # Of c chunks, one's time on the wire is exposed, so c is worth more than c / 2 up to this.
        limit = min(limit, (2 * on_wire / processor.seconds_per_chunk[two_hops]) ** 0.5)
    while chunks > max(limit, 1):
        chunks //= 2
    return chunks


def _seconds_per_byte(hierarchy: HierarchicalGroup, top_k: int, two_hops: bool) -> float:
    """For each byte of every rank's batch, in one exchange under even routing."""
    assert hierarchy.links is not None
    ranks, nodes, per_node = hierarchy.flat.size, len(hierarchy.node_sizes), max(hierarchy.node_sizes)
    to_rank, to_node = (1 - (1 - 1 / count) ** top_k for count in (ranks, nodes))
    sharing = max(per_node / (hierarchy.links.ports_per_node or per_node), 1)
    across, inside = sharing / hierarchy.links.across_nodes.bandwidth, 1 / hierarchy.links.inside_node.bandwidth
    if two_hops:
        return (nodes - 1) * to_node * across + nodes * (per_node - 1) * to_rank * inside
    return to_rank * max((ranks - per_node) * across, (per_node - 1) * inside)
