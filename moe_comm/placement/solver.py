"""Where experts should live: with an even load, redundant hot experts, and high affinity inside nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..profiling.cluster import TargetCluster
from ..profiling.opening import open_trace
from ..profiling.summary import Summary
from ..stored import FilePath
from .affinity import ExpertAffinity
from .expert_map import ExpertMap
from .placement import Placement

_TOLERANCE = 0.03  # How far over the mean a rank's load may be, to spare redundant experts or to save bytes.
_MOST_TOKENS = 16384


def place_experts(
    trace: FilePath,
    *,
    nodes: int | None = None,
    ranks_per_node: int | None = None,
    expert_parallel: int | None = None,
    spare_slots: int | None = None,
    steps: range | None = None,
) -> Placement:
    """Computes a placement that evens out a trace's load, and keeps experts that are chosen together on one node.

    Args:
        trace: The folder that `record_traffic` wrote, or one of Megatron-Core's router traces.
        nodes, ranks_per_node, expert_parallel: The cluster to place for. By default, the recorded one.
        spare_slots: The redundant experts that each rank has room for. By default, a layer gets the fewest that even
            out its load, up to half as many again as a rank's own experts.
        steps: The steps of the trace to go by. By default, all.

    Returns:
        A `Placement` with every layer of the trace.

    Raises:
        ValueError: If the trace cannot be read, or `expert_parallel` does not fit the cluster.
    """
    with open_trace(trace, steps) as opened:
        cluster = TargetCluster.for_trace(opened, nodes, ranks_per_node, expert_parallel)
        return place_layers(Summary(opened), cluster, spare_slots)


def place_layers(summary: Summary, cluster: TargetCluster, spare_slots: int | None) -> Placement:
    if spare_slots is not None and (not isinstance(spare_slots, int) or spare_slots < 0):
        raise ValueError(f"spare_slots must be 0 or more, not {spare_slots!r}")
    layers = {}
    for name, experts, load in zip(summary.names, summary.experts, summary.kept, strict=True):
        samples = [sample.ids for own in summary.trace.samples(name) for sample in own]
        same_k = [ids for ids in samples if ids.shape[1] == samples[0].shape[1]]
        routes = np.concatenate(same_k) if samples else np.empty((0, 1), int)
        layers[name] = place(
            load[:experts], routes[:: max(-(-len(routes) // _MOST_TOKENS), 1)], cluster.node_of_member, spare_slots
        )
    return Placement(layers)


def place(load: np.ndarray, routes: np.ndarray, node_of_rank: np.ndarray, spare_slots: int | None) -> ExpertMap:
    """A pure function of each expert's load and of some tokens' routes, `[tokens, k]`."""
    ranks, load = len(node_of_rank), load + 1e-9
    own = -(-len(load) // ranks)  # Any slots that are left over hold redundant experts.
    limit = (1 + _TOLERANCE) * load.sum() / ranks
    choices = range(-(-own // 2) + 1) if spare_slots is None else [spare_slots]
    best = None
    for spare in choices:
        physical = _PhysicalExperts(load, ranks, min(own + spare, len(load)))
        if best is None or physical.loads().max() < 0.99 * best.loads().max():
            best = physical
        if best.loads().max() <= limit:
            break
    assert best is not None
    limit = max(limit, best.loads().max())
    # On one node, experts that are chosen together still save rows by sharing a rank.
    home_of_rank = node_of_rank if node_of_rank[-1] else np.arange(ranks)
    before = best.rank.copy()
    best.group_by_affinity(routes, home_of_rank, limit)
    best.even_out(home_of_rank)
    best.even_out(np.zeros(ranks, int), enough=limit)
    rank = best.rank if best.loads().max() <= limit * (1 + 1e-9) else before
    return tuple(tuple(sorted(best.expert[rank == holder].tolist())) for holder in range(ranks))


class _PhysicalExperts:
    """Each one's logical expert, share of the load and rank. Swapping two keeps the ranks equally full."""

    def __init__(self, load: np.ndarray, ranks: int, per_rank: int) -> None:
        self._ranks, self._instances = ranks, np.ones(len(load), int)
        for _ in range(ranks * per_rank - len(load)):
            self._instances[np.where(self._instances < ranks, load / self._instances, -1).argmax()] += 1
        heaviest_first = np.argsort(-load / self._instances, kind="stable")
        self.expert = np.repeat(heaviest_first, self._instances[heaviest_first])
        self._share = (load / self._instances)[self.expert]
        # An expert's instances are neighbours, so dealing them round puts no two on one rank.
        self.rank = np.arange(len(self.expert)) % ranks
        self.even_out(np.zeros(ranks, int))

    def loads(self) -> np.ndarray:
        return np.bincount(self.rank, self._share, self._ranks)

    def _holds(self) -> np.ndarray:
        holds = np.zeros((self._ranks, len(self._instances)), bool)
        holds[self.rank, self.expert] = True
        return holds

    def even_out(self, home_of_rank: np.ndarray, enough: float = 0) -> None:
        """Swaps within each home while that lightens its busiest rank, and that rank has more than `enough`."""
        for home in np.unique(home_of_rank):
            members = np.flatnonzero(home_of_rank == home)
            while True:
                loads, holds = self.loads(), self._holds()
                busiest = members[loads[members].argmax()]
                ours, theirs = np.flatnonzero(self.rank == busiest), np.flatnonzero(home_of_rank[self.rank] == home)
                moved = self._share[ours, None] - self._share[theirs]
                peak = np.maximum(loads[busiest] - moved, loads[self.rank[theirs]] + moved)
                peak[holds[self.rank[theirs], self.expert[ours, None]] | holds[busiest, self.expert[theirs]]] = np.inf
                if loads[busiest] <= enough or peak.min() >= loads[busiest] * (1 - 1e-4):
                    break
                a, b = np.unravel_index(peak.argmin(), peak.shape)
                self._swap(ours[a], theirs[b])

    def _swap(self, a: Any, b: Any) -> None:
        self.rank[[a, b]] = self.rank[[b, a]]

    def group_by_affinity(self, routes: np.ndarray, home_of_rank: np.ndarray, limit: float) -> None:
        """Swaps between homes while that cuts the homes that tokens visit."""
        first = np.zeros(len(self._instances), int)
        first[self.expert[::-1]] = np.arange(len(self.expert))[::-1]
        physical = first[routes] + np.arange(len(routes))[:, None] % self._instances[routes]
        affinity = ExpertAffinity(np.where(routes >= 0, physical, -1), len(self.expert))
        # One swap rarely frees a token from a home, so counting visits alone would stop on a plateau.
        for gains in (affinity.pairs_joined, affinity.visits_saved):
            self._descend(gains, home_of_rank, limit)

    def _descend(self, gains: Callable[[np.ndarray], np.ndarray], home_of_rank: np.ndarray, limit: float) -> None:
        homes, is_single = int(home_of_rank[-1]) + 1, self._instances[self.expert] == 1  # Redundant ones stay put.
        # Half of the tolerance is kept for evening out the ranks inside a home.
        room = limit * len(home_of_rank) / homes * (1 - _TOLERANCE / 2 * (homes < len(home_of_rank)))
        for _ in range(2 * len(self.expert)):
            home = home_of_rank[self.rank]
            loads = np.bincount(home, self._share, homes)[home, None]
            fits = loads - self._share[:, None] + self._share <= np.maximum(loads, room)
            gain = gains(home) * (fits & fits.T & is_single & is_single[:, None] & (home[:, None] != home))
            if gain.max() < 0.5:
                return
            while gain.max() >= 0.5:  # Swaps between other homes do not change each other's gains.
                a, b = np.unravel_index(gain.argmax(), gain.shape)
                self._swap(a, b)
                touched = (home == home[a]) | (home == home[b])
                gain[touched], gain[:, touched] = 0, 0
