"""What lending does to the time of a call's exchanges, since tokens follow the copies.

A token travels once to a rank, however many of its experts are there. If one of them is lent, the token travels to the
borrower too. That relieves the lender's link, but adds rows to a network port that both ranks share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..links import LinkProfile
from .hardware import ranks_per_port
from .steps import Nodes

#: One copy of an expert: the expert, the rank that borrows it, and the rows that it takes off the expert's own rank.
Move = tuple[int, int, int]


class TokenSeconds(NamedTuple):
    """The time of one exchange without its latency, for each byte of a row, before lending and after."""

    before: float
    after: float

    def outweigh(self, seconds_saved: float, row_bytes: float) -> bool:
        """Returns whether the tokens lose all that the experts save. `row_bytes` is summed over a call's exchanges."""
        return (self.after - self.before) * row_bytes >= seconds_saved


def token_seconds(
    by_expert: np.ndarray, moves: Sequence[Move], nodes: Nodes, links: LinkProfile, top_k: int, *, two_hops: bool
) -> TokenSeconds:
    """Prices a call from its physical experts' loads alone, as if all ranks routed alike.

    The busiest link is then one that receives, so only the busiest rank and the busiest node count.
    """
    ranks, per_node = sum(nodes), max(nodes)
    to_rank = tokens_reaching(by_expert, moves, ranks, ranks, top_k)
    busiest_rank = np.maximum.reduce(to_rank, 1)
    from_other_nodes = 1 - min(nodes) / ranks
    if two_hops:
        to_node = tokens_reaching(by_expert, moves, ranks, len(nodes), top_k)
        through_port = np.maximum.reduce(to_node, 1) / per_node * ranks_per_port(links, per_node)
        across = through_port * from_other_nodes / links.across_nodes.bandwidth
        inside = busiest_rank * (per_node - 1) / per_node / links.inside_node.bandwidth
        return TokenSeconds(*(across + inside).tolist())
    through_port = busiest_rank
    if links.ports_per_node is not None:
        to_node = np.add.reduceat(to_rank, np.add.accumulate(nodes) - nodes, 1)
        through_port = np.maximum(through_port, np.maximum.reduce(to_node, 1) / links.ports_per_node)
    across = through_port * from_other_nodes / links.across_nodes.bandwidth
    inside = busiest_rank * (per_node - 1) / ranks / links.inside_node.bandwidth
    return TokenSeconds(*np.maximum(across, inside).tolist())


def tokens_reaching(by_expert: np.ndarray, moves: Sequence[Move], ranks: int, places: int, top_k: int) -> np.ndarray:
    """Returns the tokens that go to each of so many ranks or nodes, as `[before or after the moves, place]`.

    A token's choices count as independent, except that it never chooses an expert twice. That is exact for one choice,
    and for one expert in each place.
    """
    experts = len(by_expert)
    per_place = experts // places
    tokens = max(np.add.reduce(by_expert) / top_k, np.maximum.reduce(by_expert), 1)
    copies: dict[tuple[int, int], int] = {}  # Several copies of an expert in one node are one instance there.
    for expert, target, rows in moves:
        place = target * places // ranks
        if place != expert // per_place:
            copies[place, expert] = copies.get((place, expert), 0) + rows

    # The experts come before the moves and after them, and then the copies.
    choices = np.empty(2 * experts + len(copies))
    choices[:experts] = choices[experts : 2 * experts] = by_expert
    place_of = np.arange(len(choices)) // per_place
    for number, ((place, expert), rows) in enumerate(copies.items(), 2 * experts):
        choices[experts + expert] -= rows
        choices[number] = rows
        place_of[number] = places + place
    odds = np.minimum(choices / tokens, 1 - 1e-12)
    share_of_choices, correction = np.zeros((2, 2 * places))
    np.add.at(share_of_choices, place_of, odds / top_k)
    # This replaces an expert's chance of being missed by independent choices with its real one.
    np.add.at(correction, place_of, np.log1p(-odds) - top_k * np.log1p(-odds / top_k))
    missing = np.maximum(1 - share_of_choices, 0) ** top_k * np.exp(correction)
    # The result is rounded, because all ranks must decide alike, and processors differ in a logarithm's last bit.
    return np.rint(tokens * (1 - missing)).reshape(2, places)
