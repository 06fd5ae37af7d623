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
from .equal_nodes import waves_on_equal_nodes
from .limits import MOST_GROUP_RANKS
from .steps import Nodes, node_of_each_rank, staggered

# This is the collective and the algorithm that gloo runs for each. Its reduce-scatter is a whole all-reduce.
_GLOO = {
    "broadcast": ("broadcast", "tree"),
    "reduce": ("reduce", "ring"),
    "all_reduce": ("all_reduce", "ring"),
    "all_gather": ("all_gather", "ring"),
    "reduce_scatter": ("all_reduce", "ring"),
    "all_to_all": ("all_to_all", "pairwise"),
}


class Loads(NamedTuple):
    """What the busiest link of each kind carries in its busier direction, with one entry for each wave of steps."""

    inside_messages: np.ndarray
    inside_bytes: np.ndarray
    across_messages: np.ndarray
    across_bytes: np.ndarray  # of the busiest rank
    node_bytes: np.ndarray  # of the busiest node

    def seconds(self, links: LinkProfile, scale: float | np.ndarray = 1.0, sharing: int = 1) -> np.ndarray:
        """Returns each wave's time, with `scale` times the bytes, and `sharing` such groups on each node's ports."""
        port_bytes = self.across_bytes
        if links.ports_per_node is not None:
            port_bytes = np.maximum(port_bytes, self.node_bytes * sharing / links.ports_per_node)

        def seconds_on(link: Link, messages: np.ndarray, size: np.ndarray) -> np.ndarray:
            alpha = messages * link.latency
            beta = size * scale / link.bandwidth
            return alpha + beta - links.overlap * np.minimum(alpha, beta)

        inside = seconds_on(links.inside_node, self.inside_messages, self.inside_bytes)
        across = seconds_on(links.across_nodes, self.across_messages, port_bytes)
        return np.maximum(inside, across)


class Totals(NamedTuple):
    """The three byte counts of a `Price`, in blocks. A block is one rank's share of the buffer."""

    per_rank: float
    through_busiest_rank: float
    per_node: float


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
    """Returns the predicted cost of one collective.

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
    sizes = tuple(nodes)

    def priced_as(modelled: str, by_algorithm: str) -> Price:
        segments = segments_of(modelled, by_algorithm, sizes, size, links.backend)
        loads, blocks = traffic_of(modelled, by_algorithm, sizes, segments)
        seconds = loads.seconds(links, size * factor, sharing)
        return Price(
            algorithm=algorithm,
            seconds=math.fsum(seconds),
            steps=len(seconds),
            bytes_per_rank=blocks.per_rank * size / sum(nodes),
            bytes_through_busiest_rank=blocks.through_busiest_rank * size / sum(nodes),
            bytes_per_node=blocks.per_node * size / sum(nodes),
        )

    if algorithm != "native":
        return priced_as(collective, algorithm)
    candidates = [priced_as(*model) for model in _native_models(collective, links.backend)]
    return min(candidates, key=lambda found: found.seconds)


def all_to_all_seconds(sent: np.ndarray, node_of_rank: Sequence[int], links: LinkProfile) -> float:
    """Returns the predicted time of one all-to-all with uneven splits.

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
    # The tally is summed along the matrix's axes, because listing its messages takes several times as long.
    crosses_nodes = node[:, None] != node
    is_message = np.stack([~crosses_nodes, crosses_nodes]) & (sent > 0)
    np.fill_diagonal(is_message[0], False)
    messages = [is_message.sum(2, dtype=np.int32), is_message.sum(1, dtype=np.int32)]
    sizes = np.multiply(is_message, sent, dtype=float)
    ones = np.ones(len(node))
    tally = np.array([messages, [sizes @ ones, ones @ sizes]])
    return float(peaks(tally, node).seconds(links))


def bus_factor(collective: str, ranks: int) -> float:
    """Returns the bus bandwidth over the algorithm bandwidth, as nccl-tests defines them."""
    if collective in ("broadcast", "reduce"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


@functools.lru_cache(maxsize=1024)
def traffic_of(collective: str, algorithm: str, nodes: Nodes, segments: int) -> tuple[Loads, Totals]:
    """Returns the loads for a buffer of one byte, and the totals."""
    waves = waves_on_equal_nodes(collective, algorithm, nodes, segments)
    if waves is None:
        waves, totals = _counted(collective, algorithm, nodes, segments)
    else:
        whole = Loads(*waves.sum(0))
        # In a ring, a rank sends one block in each step, on only one of its two links.
        sent = len(waves) if algorithm == "ring" else float(whole.inside_bytes + whole.across_bytes)
        totals = Totals(per_rank=sent, through_busiest_rank=2 * sent, per_node=float(whole.node_bytes))
    in_blocks = Loads(*waves.T)
    blocks = sum(nodes) * segments
    loads = in_blocks._replace(
        inside_bytes=in_blocks.inside_bytes / blocks,
        across_bytes=in_blocks.across_bytes / blocks,
        node_bytes=in_blocks.node_bytes / blocks,
    )
    return loads, Totals(*(float(total / segments) for total in totals))


def _counted(collective: str, algorithm: str, nodes: Nodes, segments: int) -> tuple[np.ndarray, Totals]:
    """Returns each wave's loads and the totals, in blocks of a segment, from the steps that the executor runs."""
    node = node_of_each_rank(nodes)
    steps = steps_of(collective, algorithm, nodes)

    @functools.lru_cache(maxsize=segments)
    def tally_of(number: int) -> np.ndarray:
        return _tally(steps[number].source, steps[number].target, steps[number].count, node)

    waves = []
    blocks = np.zeros((2, 2, len(node)))  # [sent or received, inside or across, rank]
    for wave in staggered(len(steps), segments):
        tally = functools.reduce(np.add, (tally_of(number) for _, number in wave))
        waves.append(peaks(tally, node))
        blocks += tally[1]
    sent_inside, sent_across = blocks[0]
    totals = Totals(
        per_rank=(sent_inside + sent_across).max(),
        through_busiest_rank=blocks.sum((0, 1)).max(),
        per_node=np.bincount(node, sent_across).max(),
    )
    return np.array(waves).reshape(-1, len(Loads._fields)), totals


def _native_models(collective: str, backend: str) -> list[tuple[str, str]]:
    """Returns the pairs of a collective and an algorithm that the back end may run.

    NCCL tunes itself to the topology, so it is credited with the best of the algorithms that scale.
    """
    if backend == "gloo" or collective == "all_to_all":
        return [_GLOO[collective]]
    return [(collective, algorithm) for algorithm in ("hierarchical", "ring", "tree")]


def _tally(source: np.ndarray, target: np.ndarray, sizes: np.ndarray, node: np.ndarray) -> np.ndarray:
    """Adds messages up, into `[messages or bytes, sent or received, inside or across, rank]`."""
    ranks = len(node)
    first_link = np.where(node[source] != node[target], ranks, 0)  # The links across nodes are numbered last.
    ends = first_link + source, first_link + target
    messages = [np.bincount(links, minlength=2 * ranks) for links in ends]
    total_sizes = [np.bincount(links, sizes, minlength=2 * ranks) for links in ends]
    return np.array([messages, total_sizes], dtype=float).reshape(2, 2, 2, ranks)


def peaks(tally: np.ndarray, node: np.ndarray) -> Loads:
    """Returns the busiest links of `[messages or bytes, sent or received, inside or across, rank]`."""
    (inside_messages, across_messages), (inside_bytes, across_bytes) = tally.max((1, 3), initial=0)
    node_bytes = max(np.bincount(node, across).max(initial=0) for _, across in tally[1])
    return Loads(inside_messages, inside_bytes, across_messages, across_bytes, node_bytes)
