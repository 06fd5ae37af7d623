"""The alpha-beta model: a step lasts as long as its busiest link, and steps follow one another."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._util.validation import require_non_negative, require_one_of, require_positive_int
from ..links import Link, LinkProfile
from .algorithms import ALGORITHMS, segments_of, steps_of
from .equal_nodes import rounds_on_equal_nodes
from .limits import MOST_GROUP_RANKS
from .steps import Nodes, node_of_each_rank, staggered

# What gloo runs. Its reduce-scatter is a whole all-reduce.
_GLOO = {
    "broadcast": ("broadcast", "tree"),
    "reduce": ("reduce", "ring"),
    "all_reduce": ("all_reduce", "ring"),
    "all_gather": ("all_gather", "ring"),
    "reduce_scatter": ("all_reduce", "ring"),
    "all_to_all": ("all_to_all", "pairwise"),
}


class Loads(NamedTuple):
    """What the busiest link of each kind carries in its busier direction, with one entry for each round of steps."""

    inside_messages: np.ndarray
    inside_bytes: np.ndarray
    across_messages: np.ndarray
    across_bytes: np.ndarray  # of a rank
    node_bytes: np.ndarray

    def seconds(self, links: LinkProfile, scale: float | np.ndarray = 1.0, sharing: int = 1) -> np.ndarray:
        """With `scale` times the bytes, and `sharing` groups like this one on each node's ports."""
        inside, across, port_bytes = links.inside_node, links.across_nodes, self.across_bytes
        if links.ports_per_node is not None:
            port_bytes = np.maximum(port_bytes, self.node_bytes * sharing / links.ports_per_node)

        def on(link: Link, messages: np.ndarray, size: np.ndarray) -> np.ndarray:
            alpha, beta = messages * link.latency, size * scale / link.bandwidth
            return alpha + beta - links.overlap * np.minimum(alpha, beta)

        return np.maximum(
            on(inside, self.inside_messages, self.inside_bytes), on(across, self.across_messages, port_bytes)
        )


@dataclass(frozen=True)
class Price:
    """The predicted cost of one collective, from `price`.

    Attributes:
        algorithm: Its name.
        seconds: From the first rank's start to the last one's end.
        steps: The rounds of messages.
        bytes_per_rank: The most that a rank sends.
        bytes_through_busiest_rank: The most that a rank sends and receives.
        bytes_per_node: The most that a node sends to other nodes.
    """

    algorithm: str
    seconds: float
    steps: int
    bytes_per_rank: float
    bytes_through_busiest_rank: float
    bytes_per_node: float


def price(
    collective: str, algorithm: str, size: float, nodes: Sequence[int], links: LinkProfile, *, sharing: int = 1
) -> Price:
    """The predicted cost of one collective.

    Args:
        collective, algorithm: A key of `ALGORITHMS`, and one of its names.
        size: Bytes of the whole buffer, as nccl-tests counts: an all-gather's output, and otherwise one rank's input.
        nodes: How many of the ranks each node holds.
        links: The links' latency and bandwidth.
        sharing: How many such groups use each node's ports at the same time.

    Returns:
        A `Price`.

    Raises:
        ValueError: If a name is unknown, a number is out of range, or there are too many ranks to price.
    """
    require_one_of("collective", collective, ALGORITHMS)
    require_one_of(f"the algorithm of {collective}", algorithm, ALGORITHMS[collective])
    require_non_negative(size=size)
    require_positive_int(**{"the number of nodes": len(nodes), "each node's rank count": min(nodes, default=1)})
    if sum(nodes) > MOST_GROUP_RANKS:
        raise ValueError(f"the cost model takes groups of up to {MOST_GROUP_RANKS} ranks, not {sum(nodes)}")
    factor = links.factor(collective, algorithm, nodes) or 1.0

    def priced(model: tuple[str, str]) -> Price:
        loads, totals = traffic_of(*model, tuple(nodes), segments_of(*model, tuple(nodes), size, links.backend))
        seconds = loads.seconds(links, size * factor, sharing)
        return Price(algorithm, math.fsum(seconds), len(seconds), *(total * size / sum(nodes) for total in totals))

    models = _native_models(collective, links.backend) if algorithm == "native" else [(collective, algorithm)]
    return min(map(priced, models), key=lambda found: found.seconds)


def all_to_all_seconds(sent: np.ndarray, node_of_rank: Sequence[int], links: LinkProfile) -> float:
    """The predicted time of one all-to-all with uneven splits.

    Args:
        sent: `[ranks, ranks]`, the bytes that rank i sends to rank j. The diagonal is free.
        node_of_rank: `[ranks]`, each rank's node.
        links: The links' latency and bandwidth.

    Returns:
        Seconds.

    Raises:
        ValueError: If the shapes differ, or a number of bytes is negative or not finite.
    """
    sent, node = np.asarray(sent), np.asarray(node_of_rank)
    if sent.shape != (len(node), len(node)):
        raise ValueError(f"sent must be [{len(node)}, {len(node)}], as node_of_rank is long, not {list(sent.shape)}")
    if not 0 <= sent.min(initial=0) <= sent.max(initial=0) < np.inf:
        raise ValueError("sent must hold finite numbers of bytes, 0 or more")
    # Sums along the matrix's axes, as listing its messages takes several times as long.
    leaves = node[:, None] != node
    tiers = np.stack([~leaves, leaves]) & (sent > 0)
    np.fill_diagonal(tiers[0], False)
    messages = [tiers.sum(axis, dtype=np.int32) for axis in (2, 1)]
    sizes = np.multiply(tiers, sent, dtype=float)
    ones = np.ones(len(node))
    return float(_peaks(np.array([messages, [sizes @ ones, ones @ sizes]]), node).seconds(links))


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them."""
    if collective in ("broadcast", "reduce"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


@functools.lru_cache(maxsize=1024)
def traffic_of(collective: str, algorithm: str, nodes: Nodes, segments: int) -> tuple[Loads, tuple[float, ...]]:
    """The loads for a buffer of one byte, and the three byte counts of a `Price` in blocks."""
    totals: tuple[float, ...]
    if (rounds := rounds_on_equal_nodes(collective, algorithm, nodes, segments)) is None:
        rounds, totals = _counted(collective, algorithm, nodes, segments)
    else:
        _, inside, _, across, by_node = rounds.sum(0)
        sent = len(rounds) if algorithm == "ring" else inside + across  # In a ring, a rank uses one tier only.
        totals = sent, 2 * sent, by_node
    parts = sum(nodes) * segments
    return Loads(*(rounds / (1, parts, 1, parts, parts)).T), tuple(float(total / segments) for total in totals)


def _counted(collective: str, algorithm: str, nodes: Nodes, segments: int) -> tuple[np.ndarray, tuple[float, ...]]:
    """Each round's loads and the byte counts, in blocks of a segment, from the steps that the executor runs."""
    node, steps, peaks = node_of_each_rank(nodes), steps_of(collective, algorithm, nodes), []
    blocks = np.zeros((2, 2, len(node)))

    @functools.lru_cache(maxsize=segments)
    def tally_of(number: int) -> np.ndarray:
        return _tally(steps[number].source, steps[number].target, steps[number].count, node)

    for together in staggered(len(steps), segments):
        tally = functools.reduce(np.add, (tally_of(number) for _, number in together))
        peaks.append(_peaks(tally, node))
        blocks += tally[1]
    totals = blocks[0].sum(0).max(), blocks.sum((0, 1)).max(), np.bincount(node, blocks[0, 1]).max()
    return np.array(peaks).reshape(-1, len(Loads._fields)), totals


def _native_models(collective: str, backend: str) -> list[tuple[str, str]]:
    """NCCL tunes itself to the topology, so it is credited with the best of the algorithms that scale."""
    if backend == "gloo" or collective == "all_to_all":
        return [_GLOO[collective]]
    return [(collective, algorithm) for algorithm in ("hierarchical", "ring", "tree")]


def _tally(source: np.ndarray, target: np.ndarray, sizes: np.ndarray, node: np.ndarray) -> np.ndarray:
    """[messages or bytes, sent or received, inside or across, rank]."""
    tier = (node[source] != node[target]) * len(node)
    links = tier + source, tier + target
    counts = [[np.bincount(link, weights, 2 * len(node)) for link in links] for weights in (None, sizes)]
    return np.array(counts, dtype=float).reshape(2, 2, 2, len(node))


def _peaks(tally: np.ndarray, node: np.ndarray) -> Loads:
    (inside_messages, across_messages), (inside_bytes, across_bytes) = tally.max((1, 3), initial=0)
    node_bytes = max(np.bincount(node, direction[1]).max(initial=0) for direction in tally[1])
    return Loads(inside_messages, inside_bytes, across_messages, across_bytes, node_bytes)
