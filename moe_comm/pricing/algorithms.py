"""Every algorithm, as steps.

Only reduce, reduce-scatter and all-to-all are written out. Broadcast and all-gather are the first two run backwards,
and all-reduce is one of them followed by its own reverse.
"""

from collections.abc import Callable, Iterator

import numpy as np

from .._util.option_values import ALGORITHMS_BY_COLLECTIVE
from .steps import Nodes, Step, backwards, node_of_each_rank

ALGORITHMS = ALGORITHMS_BY_COLLECTIVE
"""A dict from the name of each collective to the names of its algorithms."""


# A wave of steps costs some 100 us of Python, in which a GPU's links carry a hundred times what a CPU's do.
_SEGMENT_BYTES = {"gloo": 1 << 20, "nccl": 1 << 26}
_MOST_SEGMENTS = 12


def segments_of(collective: str, algorithm: str, nodes: Nodes, size: float, backend: str) -> int:
    """Returns how many segments a buffer is cut into.

    With several in flight, the links inside the nodes work while those between them do.
    """
    has_two_levels = algorithm == "hierarchical" and 1 < len(nodes) < sum(nodes)
    if not has_two_levels or collective not in ("broadcast", "reduce", "all_reduce"):
        return 1
    return min(max(int(size // _SEGMENT_BYTES[backend]), 1), _MOST_SEGMENTS)


def steps_of(collective: str, algorithm: str, nodes: Nodes, root: int = 0) -> list[Step]:
    if collective == "all_to_all":
        steps = list(_all_to_all(nodes if algorithm == "hierarchical" else (sum(nodes),)))
    elif collective in ("reduce", "broadcast") or (collective == "all_reduce" and algorithm in ("tree", "root")):
        steps = list(_REDUCE[algorithm](nodes, root))
    elif collective == "all_reduce" and algorithm == "hierarchical":
        steps = list(_hierarchical_reduce_scatter(nodes, in_rank_order=False))
    else:
        steps = list(_REDUCE_SCATTER[algorithm](nodes))
    steps = [step for step in steps if len(step.source)]
    if collective in ("broadcast", "all_gather"):
        return backwards(steps)
    return steps + backwards(steps) if collective == "all_reduce" else steps


# Reduce-scatter: rank r ends with the sum of block r.


def _ring_reduce_scatter(nodes: Nodes) -> Iterator[Step]:
    """Each block goes once round the ring, and takes up every rank's share on its way."""
    ranks = np.arange(sum(nodes), dtype=np.int32)
    right = np.roll(ranks, -1)
    for turn in range(1, len(ranks)):
        yield Step.of(ranks, right, np.roll(ranks, turn), 1, reduces=True)


def _halving_reduce_scatter(nodes: Nodes) -> Iterator[Step]:
    """Each run of ranks splits in two, and either half hands the other's blocks over, until all runs are single."""
    ranks = np.arange(sum(nodes))
    start, stop = np.zeros_like(ranks), np.full_like(ranks, len(ranks))
    while (stop - start).max() > 1:
        busy = stop - start > 1
        middle = (start + stop + 1) // 2
        is_low = ranks < middle
        other_start = np.where(is_low, middle, start)
        other_size = np.where(is_low, stop - middle, middle - start)
        start, stop = np.where(is_low, start, middle), np.where(is_low, middle, stop)
        partner = other_start + (ranks - start) % np.maximum(other_size, 1)
        yield Step.of(ranks[busy], partner[busy], other_start[busy], other_size[busy], reduces=True)


def _pairwise_reduce_scatter(nodes: Nodes) -> Iterator[Step]:
    """Each block goes straight to its owner."""
    source, target = _pairs(sum(nodes))
    yield Step.of(source, target, target, 1, reduces=True)


def _hierarchical_reduce_scatter(nodes: Nodes, in_rank_order: bool = True) -> Iterator[Step]:
    """Blocks are summed pairwise inside each node and then between nodes, so that a node sends each block once.

    An all-reduce does not mind who sums which block. It drops the rank order, and has contiguous messages for that.
    """
    if len(set(nodes)) > 1:
        yield from _reduce_scatter_by_leaders(nodes)
        return
    grid = _grid(nodes)
    if in_rank_order:
        block_of_rank = grid
        stride = nodes[0]
    else:
        block_of_rank = np.arange(grid.size).reshape(grid.T.shape).T
        stride = 1
    source, target = _pairs(nodes[0])
    yield Step.of(grid[:, source], grid[:, target], block_of_rank[0, target], len(nodes), stride=stride, reduces=True)
    source, target = _pairs(len(nodes))
    yield Step.of(grid[source], grid[target], block_of_rank[target], 1, reduces=True)


def _reduce_scatter_by_leaders(nodes: Nodes) -> Iterator[Step]:
    """Where nodes differ in size, their ranks do not pair off. One rank speaks for each node."""
    leaders = _leaders(nodes)
    members, their_leaders = _followers(nodes, leaders)
    source, target = _pairs(len(nodes))
    yield Step.of(members, their_leaders, 0, sum(nodes), reduces=True)
    yield Step.of(leaders[source], leaders[target], leaders[target], np.array(nodes)[target], reduces=True)
    yield Step.of(their_leaders, members, members, 1, reduces=False)


# Reduce: the root ends with the sum of every block.


def _ring_reduce(nodes: Nodes, root: int) -> Iterator[Step]:
    others = np.delete(np.arange(sum(nodes)), root)
    yield from _ring_reduce_scatter(nodes)
    yield Step.of(others, root, others, 1, reduces=False)


def _tree_reduce(nodes: Nodes, root: int) -> Iterator[Step]:
    yield from _binomial_tree(np.arange(sum(nodes)), root, 0, sum(nodes))


def _hierarchical_reduce(nodes: Nodes, root: int) -> Iterator[Step]:
    """Each rank sums a part for its node, and that goes up a tree of nodes."""
    home = node_of_each_rank(nodes)[root]
    if len(set(nodes)) > 1:
        leaders = _leaders(nodes)
        leaders[home] = root
        yield Step.of(*_followers(nodes, leaders), 0, sum(nodes), reduces=True)
        yield from _binomial_tree(leaders, home, 0, sum(nodes))
        return
    grid = _grid(nodes)
    parts = np.arange(nodes[0]) * len(nodes)
    source, target = _pairs(nodes[0])
    yield Step.of(grid[:, source], grid[:, target], parts[target], len(nodes), reduces=True)
    yield from _binomial_tree(grid, home, parts, len(nodes))
    others = grid[home] != root
    yield Step.of(grid[home, others], root, parts[others], len(nodes), reduces=False)


def _root_reduce(nodes: Nodes, root: int) -> Iterator[Step]:
    """Everything goes straight to the root. This algorithm is here only for comparison."""
    yield Step.of(np.delete(np.arange(sum(nodes)), root), root, 0, sum(nodes), reduces=True)


def _binomial_tree(members: np.ndarray, top: int, first: np.ndarray | int, count: int) -> Iterator[Step]:
    """Sums into `members[top]`. Each column of `members` is a tree of its own."""
    members = np.roll(members, -top, axis=0)
    distance = 1
    while distance < len(members):
        senders = np.arange(distance, len(members), 2 * distance)
        yield Step.of(members[senders], members[senders - distance], first, count, reduces=True)
        distance *= 2


def _all_to_all(nodes: Nodes) -> Iterator[Step]:
    """Blocks go to the local rank with their target's index, and then on in one message for each node.

    On one node that is pairwise exchange, which also has to serve where nodes differ in size.
    """
    grid = _grid(nodes if len(set(nodes)) == 1 else (sum(nodes),))
    count, size = grid.shape
    source, target = _pairs(size)
    yield Step.of(grid[:, source], grid[:, target], target, count, into=source, stride=size, reduces=False)
    source, target = _pairs(count)
    yield Step.of(grid[source], grid[target], grid[target, :1], size, into=grid[source, :1], reduces=False)


def _pairs(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns all ordered pairs. Each source starts with the next one up, so that no target is everyone's first."""
    source = np.arange(count, dtype=np.int32)[:, None]
    return source, (source + source.T[:, 1:]) % count


def _grid(nodes: Nodes) -> np.ndarray:
    """Returns the ranks as `[node, local index]`."""
    return np.arange(sum(nodes), dtype=np.int32).reshape(len(nodes), -1)


def _leaders(nodes: Nodes) -> np.ndarray:
    return np.cumsum(nodes) - nodes


def _followers(nodes: Nodes, leaders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ranks that do not lead, and the leader of each."""
    members = np.delete(np.arange(sum(nodes)), leaders)
    return members, leaders[node_of_each_rank(nodes)[members]]


_REDUCE_SCATTER: dict[str, Callable[[Nodes], Iterator[Step]]] = {
    "ring": _ring_reduce_scatter,
    "tree": _halving_reduce_scatter,
    "pairwise": _pairwise_reduce_scatter,
    "hierarchical": _hierarchical_reduce_scatter,
}
_REDUCE = {"ring": _ring_reduce, "tree": _tree_reduce, "hierarchical": _hierarchical_reduce, "root": _root_reduce}
