"""What a recorded layer would choose if an option were left to it.

`moe-comm plan` goes by the same rules, so the report does not advise undoing a setting that `plan` has printed.
"""

import math
from collections import Counter
from typing import NamedTuple

from ...links import LinkProfile
from ...pricing.dispatch import can_relay, chunk_rule, prefers_two_hops
from ...pricing.hardware import CPU, GPU
from ..traces.summary import Summary


class Defaults(NamedTuple):
    hierarchical: bool
    chunks: int


def defaults_of(summary: Summary, layer: int) -> Defaults:
    name = summary.names[layer]
    header = summary.trace.header_of(name)
    nodes = tuple(Counter(summary.nodes[header.group].tolist()).values())
    profile = LinkProfile.from_dict(header.links) if isinstance(header.links, dict) else None
    top_k, hidden, item_bytes, longest = (
        max(int(summary.totals[figure][layer].max()), 1) for figure in ("top_k", "hidden", "itemsize", "longest")
    )
    two_hops = can_relay(nodes) and prefers_two_hops(nodes, profile, top_k)
    rule = chunk_rule(
        GPU if header.device == "cuda" else CPU,
        nodes,
        profile,
        two_hops=two_hops,
        top_k=top_k,
        experts_per_rank=math.ceil(header.layers[name] / len(header.group)),
        token_bytes=hidden * item_bytes,
        combine_row_bytes=hidden * item_bytes,
    )
    return Defaults(hierarchical=two_hops, chunks=rule.chunks_for(longest))
