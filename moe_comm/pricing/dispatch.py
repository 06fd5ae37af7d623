"""How tokens travel by default: in one hop or two, and in how many chunks.

The layer follows these rules, and the commands predict by them. They depend only on what all ranks have in common.
Throughout, `profile` is the link profile that the layer was given, or None, and routing is taken to be even.
"""

import functools
import math
from typing import NamedTuple

from ..links import LinkProfile
from .hardware import Hardware, ranks_per_port
from .steps import Nodes


def capacity(factor: float, tokens: int, top_k: int, num_experts: int) -> int:
    """Returns how many of one rank's tokens an expert accepts."""
    return min(math.ceil(factor * tokens * top_k / num_experts), tokens)


def share_reaching(places: int, top_k: int, experts: int | None = None) -> float:
    """Returns the rows that a token sends to one of so many ranks or nodes, after deduplication.

    That is the chance that it chooses an expert there. With the number of `experts`, the chance is exact for the
    fullest place. Without it, the choices count as independent, which is the limit for many experts.
    """
    if experts is None:
        return 1 - (1 - 1 / places) ** top_k
    elsewhere = experts - math.ceil(experts / places)
    if top_k > elsewhere:
        return 1.0
    return -math.expm1(_log_orderings(elsewhere, top_k) - _log_orderings(experts, top_k))


def _log_orderings(experts: int, top_k: int) -> float:
    """Returns the logarithm of the number of ways to choose `top_k` of the experts in order."""
    return math.lgamma(experts + 1) - math.lgamma(experts - top_k + 1)


def can_relay(nodes: Nodes) -> bool:
    """Returns whether two hops are possible: that takes several nodes, with the same several ranks on each."""
    return len(nodes) > 1 and len(set(nodes)) == 1 and nodes[0] > 1


@functools.lru_cache(maxsize=1024)
def prefers_two_hops(nodes: Nodes, profile: LinkProfile | None, top_k: int) -> bool:
    """Returns whether a group that can relay should do so.

    A second hop saves nothing with one expert for each token, or with a network as fast as a node's own links.
    """
    if profile is None:
        return top_k > 1
    relayed = seconds_per_byte(nodes, profile, top_k, two_hops=True)
    return relayed < seconds_per_byte(nodes, profile, top_k, two_hops=False)


def seconds_per_byte(nodes: Nodes, links: LinkProfile, top_k: int, *, two_hops: bool) -> float:
    """Returns the time of one exchange, without its latency, for each byte of a rank's batch."""
    ranks, per_node = sum(nodes), max(nodes)
    to_rank = share_reaching(ranks, top_k)
    across = ranks_per_port(links, per_node) / links.across_nodes.bandwidth
    inside = 1 / links.inside_node.bandwidth
    if two_hops:
        to_node = share_reaching(len(nodes), top_k)
        return (len(nodes) - 1) * to_node * across + len(nodes) * (per_node - 1) * to_rank * inside
    return to_rank * max((ranks - per_node) * across, (per_node - 1) * inside)


@functools.cache
def most_chunks(has_profile: bool) -> int:
    return 8 if has_profile else 4


class ChunkRule(NamedTuple):
    """All that decides a layer's number of chunks, except for the number of tokens, which differs between calls."""

    hardware: Hardware
    most: int
    top_k: int
    experts_per_rank: int
    token_bytes: int
    combine_row_bytes: int
    seconds_per_byte: float  # This is infinite if the network is unknown.
    chunk_seconds: float

    def chunks_for(self, tokens: int) -> int:
        """Returns the largest power of two at which chunks still use the links and the processors well."""
        if self.most == 1 or tokens == 0:
            return 1
        by_rows = tokens * self.top_k / self.experts_per_rank / self.hardware.least_chunk_rows
        by_bytes = tokens * self.token_bytes / self.hardware.least_chunk_bytes
        exchange_seconds = tokens * self.combine_row_bytes * self.seconds_per_byte
        # One chunk's time on the wire is always exposed. Going from c / 2 chunks to c hides a further 1 / c of an
        # exchange, and costs c / 2 more overheads, which pays up to this c.
        by_overhead = (2 * exchange_seconds / self.chunk_seconds) ** 0.5
        limit = max(min(by_rows, by_bytes, by_overhead), 1)
        chunks = self.most
        while chunks > limit:
            chunks //= 2
        return chunks


def chunk_rule(
    hardware: Hardware,
    nodes: Nodes,
    profile: LinkProfile | None,
    *,
    two_hops: bool,
    top_k: int,
    experts_per_rank: int,
    token_bytes: int,
    combine_row_bytes: int,
) -> ChunkRule:
    """Returns the rule for a layer whose expert-parallel group has so many ranks on each of `nodes`."""
    most = most_chunks(profile is not None)
    if sum(nodes) == 1 or not can_hide_exchanges(hardware, crosses_nodes=len(nodes) > 1):
        most = 1
    if profile is None and hardware.is_cpu:
        per_byte = math.inf  # The networks between CPUs differ too much for a guess to rule chunks out.
    else:
        per_byte = seconds_per_byte(nodes, profile or hardware.links, top_k, two_hops=two_hops)
    return ChunkRule(
        hardware=hardware,
        most=most,
        top_k=top_k,
        experts_per_rank=experts_per_rank,
        token_bytes=token_bytes,
        combine_row_bytes=combine_row_bytes,
        seconds_per_byte=per_byte,
        chunk_seconds=hardware.two_hop_chunk_seconds if two_hops else hardware.one_hop_chunk_seconds,
    )


def can_hide_exchanges(hardware: Hardware, *, crosses_nodes: bool) -> bool:
    """Returns whether data can travel behind compute. Inside a node, a CPU moves it with the cores that compute."""
    return crosses_nodes or not hardware.is_cpu
