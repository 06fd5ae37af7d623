"""What lending does to the time of a call's exchanges, since tokens follow the copies.

A token travels once to a rank, however many of its experts are there. If one of them is lent, the token travels to the
borrower too. That relieves the lender's link, but adds rows to a network port that both ranks share.
"""

import itertools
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
    loads: np.ndarray, moves: Sequence[Sequence[Move]], nodes: Nodes, links: LinkProfile, top_k: int, *, two_hops: bool
) -> list[TokenSeconds]:
    """Prices calls from their loads alone, as if all ranks routed alike. `loads` is `[call, physical expert]`.

    The busiest link is then one that receives, so only the busiest rank and the busiest node count.
    """
    ranks, per_node = sum(nodes), max(nodes)
    to_rank = tokens_reaching(loads, moves, ranks, ranks, top_k)
    busiest_rank = np.maximum.reduce(to_rank, 2)
    across_seconds = (1 - min(nodes) / ranks) / links.across_nodes.bandwidth  # A node's own tokens do not cross.
    if two_hops:
        to_node = tokens_reaching(loads, moves, ranks, len(nodes), top_k)
        through_port = np.maximum.reduce(to_node, 2) * (ranks_per_port(links, per_node) / per_node)
        inside = busiest_rank * ((per_node - 1) / per_node / links.inside_node.bandwidth)
        seconds = through_port * across_seconds + inside
    else:
        through_port = busiest_rank
        if links.ports_per_node is not None:
            to_node = np.add.reduceat(to_rank, list(itertools.accumulate(nodes[:-1], initial=0)), 2)
            through_port = np.maximum(through_port, np.maximum.reduce(to_node, 2) / links.ports_per_node)
        inside = busiest_rank * ((per_node - 1) / ranks / links.inside_node.bandwidth)
        seconds = np.maximum(through_port * across_seconds, inside)
    return list(map(TokenSeconds, *seconds.tolist()))


def tokens_reaching(
    loads: np.ndarray, moves: Sequence[Sequence[Move]], ranks: int, places: int, top_k: int
) -> np.ndarray:
    """Returns the tokens that go to each of so many ranks or nodes, as `[before or after the moves, call, place]`.

    A token's choices count as independent, except that it never chooses an expert twice. That is exact for one choice,
    and for one expert in each place.
    """
    calls, experts = loads.shape
    per_place = experts // places
    copies: dict[tuple[int, int, int], int] = {}  # Several copies of an expert in one node are one instance there.
    for call, of_call in enumerate(moves):
        for expert, target, rows in of_call:
            place = target * places // ranks
            if place != expert // per_place:
                copies[call, place, expert] = copies.get((call, place, expert), 0) + rows

    # The experts come before the moves and after them, and then the copies.
    tokens = np.maximum(np.add.reduce(loads, 1) / top_k, np.maximum.reduce(loads, 1, initial=1))[:, None]
    odds = np.empty(2 * loads.size + len(copies))
    of_experts, of_copies = odds[: 2 * loads.size].reshape(2, calls, experts), odds[2 * loads.size :]
    of_experts[:] = loads / tokens
    place_of = np.arange(len(odds)) // per_place
    if copies:
        in_call, borrower, lent = np.array(list(copies)).T
        of_copies[:] = list(copies.values()) / tokens[in_call, 0]
        np.subtract.at(of_experts[1], (in_call, lent), of_copies)
        place_of[2 * loads.size :] = (calls + in_call) * places + borrower
    odds = np.minimum(odds, 1 - 1e-12)

    share_of_choices, correction = np.zeros((2, 2 * calls * places))
    np.add.at(share_of_choices, place_of, odds / top_k)
    # This replaces an expert's chance of being missed by independent choices with its real one.
    np.add.at(correction, place_of, np.log1p(-odds) - top_k * np.log1p(-odds / top_k))
    missing = np.maximum(1 - share_of_choices, 0) ** top_k * np.exp(correction)
    # The result is rounded, because all ranks must decide alike, and processors differ in a logarithm's last bit.
    return np.rint(tokens * (1 - missing.reshape(2, calls, places)))
