"""The split sizes of the all-to-all transport, for each level of the network that a chunk crosses."""

from dataclasses import dataclass
from typing import NamedTuple

from ..kernels.interface import NODE_ROWS, RANK_ROWS
from .plan import Chunk, Level, RowCounts


class Hop(NamedTuple):
    """The exchange on one level. A rank's own rows stay put, so its own splits are 0."""

    level: Level
    send: list[int]
    receive: list[int]
    spacing: int = 0  # the size of every split, if they are padded


@dataclass(frozen=True, slots=True)
class Path:
    """The hops of one chunk. Autograd's tree of saved tensors takes a dataclass as one leaf, which saves calls."""

    hops: list[Hop]
    received_rows: int


def path_of(chunk: Chunk, levels: list[Level]) -> Path:
    hops = _padded_hops(chunk, levels) if chunk.counts is None else _exact_hops(chunk.counts, levels)
    received_rows = 0
    for hop in hops:
        hop.send[hop.level.group.rank] = hop.receive[hop.level.group.rank] = 0
        received_rows += sum(hop.receive)
    return Path(hops, received_rows)


def _exact_hops(counts: RowCounts, levels: list[Level]) -> list[Hop]:
    if len(levels) == 1:
        return [Hop(levels[0], *counts.between_ranks())]
    across, inside = levels
    relayed = counts.received[:, counts.local_rank]  # This rank relays for the ranks that have its local index.
    for_this_rank = counts.received[:, :, RANK_ROWS + counts.local_rank]
    return [
        Hop(across, counts.sent[:, 0, NODE_ROWS].tolist(), relayed[:, NODE_ROWS].tolist()),
        Hop(inside, relayed[:, RANK_ROWS:].sum(0).tolist(), for_this_rank.sum(0).tolist()),
    ]


def _padded_hops(chunk: Chunk, levels: list[Level]) -> list[Hop]:
    hops, sources = [], 1  # A rank that relays holds the rows of several sources.
    for level in levels:
        split = sources * min(chunk.most_tokens, chunk.most_per_expert * level.buckets.width)
        hops.append(Hop(level, [split] * level.group.size, [split] * level.group.size, split))
        sources *= level.group.size
    return hops
