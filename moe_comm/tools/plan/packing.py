"""Packing one layer's experts into the ranks' slots: with an even load, and with high affinity inside nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from .affinity import ExpertAffinity, physical_routes

TOLERANCE = 0.03  # How far over the mean a rank's load may be, to spare redundant experts or to save bytes.
_LEAST_GAIN = 0.001  # visits for each token. Below it, another search would fit the sample's chance.


def pack(load: np.ndarray, routes: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """A pure function of each expert's load and of some tokens' routes, `[tokens, k]`. Each rank has `slots`."""
    ranks, load = len(node_of_rank), load + 1e-9
    physical = _PhysicalExperts(load, ranks, slots)
    limit = max((1 + TOLERANCE) * load.sum() / ranks, physical.loads().max())
    # On one node, experts that are chosen together still save rows by sharing a rank.
    home_of_rank = node_of_rank if node_of_rank[-1] else np.arange(ranks)
    before = physical.expert_map()
    if not len(routes):
        return before
    physical.group_by_affinity(routes, home_of_rank, limit)
    physical.even_out(home_of_rank)
    physical.even_out(np.zeros(ranks, int), enough=limit)
    return physical.expert_map() if physical.loads().max() <= limit * (1 + 1e-9) else before


def pack_within_nodes(load: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Every expert stays on the node that contiguous experts give it, so no more bytes cross the network."""
    nodes = load.reshape(node_of_rank[-1] + 1, -1) + 1e-9
    maps = (_PhysicalExperts(own, len(node_of_rank) // len(nodes), slots).expert_map() for own in nodes)
    return tuple(
        tuple(node * nodes.shape[1] + expert for expert in held) for node, own in enumerate(maps) for held in own
    )


def busiest_share(expert_map: ExpertMap, load: np.ndarray) -> float:
    """The busiest rank's load over the mean."""
    experts = np.array(expert_map)
    return float((load / np.bincount(experts.ravel()))[experts].sum(1).max() * len(experts) / max(load.sum(), 1e-9))


class _PhysicalExperts:
    """Each one's logical expert, share of the load and rank. Swapping two keeps the ranks equally full."""

    def __init__(self, load: np.ndarray, ranks: int, per_rank: int) -> None:
        self._ranks = ranks
        # Each spare slot goes to the expert whose instances have the most, and no expert needs more than all ranks.
        spare = ranks * per_rank - len(load)
        shares = load[:, None] / np.arange(1, min(ranks, spare + 1))
        threshold = np.partition(shares, -spare, None)[-spare] if spare else np.inf
        wanted = np.flatnonzero(shares >= threshold)
        taken = wanted[np.argsort(-shares.ravel()[wanted], kind="stable")[:spare]]
        self._instances = 1 + np.bincount(taken // max(shares.shape[1], 1), minlength=len(load))
        heaviest_first = np.argsort(-load / self._instances, kind="stable")
        self._expert = np.repeat(heaviest_first, self._instances[heaviest_first])
        self._share = (load / self._instances)[self._expert]
        # An expert's instances are neighbours, so dealing them round puts no two on one rank.
        self._rank = np.arange(len(self._expert)) % ranks
        self._holds = np.zeros((ranks, len(load)), bool)
        self._holds[self._rank, self._expert] = True
        self.even_out(np.zeros(ranks, int))

    def expert_map(self) -> ExpertMap:
        by_rank = self._expert[np.lexsort((self._expert, self._rank))].reshape(self._ranks, -1)
        return tuple(map(tuple, by_rank.tolist()))

    def loads(self) -> np.ndarray:
        return np.bincount(self._rank, self._share, self._ranks)

    def even_out(self, home_of_rank: np.ndarray, enough: float = 0) -> None:
        """Swaps within each home while that lightens its busiest rank, and that rank has more than `enough`."""
        for home in range(home_of_rank[-1] + 1) if len(self._expert) > self._ranks else ():
            members, theirs = np.flatnonzero(home_of_rank == home), np.flatnonzero(home_of_rank[self._rank] == home)
            experts, shares = self._expert[theirs], self._share[theirs]
            while True:
                loads, ranks = self.loads(), self._rank[theirs]
                busiest = members[loads[members].argmax()]
                ours = theirs[ranks == busiest]
                moved = self._share[ours, None] - shares
                peak = np.maximum(loads[busiest] - moved, loads[ranks] + moved)
                peak[self._holds[ranks, self._expert[ours, None]] | self._holds[busiest, experts]] = np.inf
                a, b = divmod(int(peak.argmin()), len(theirs))
                if loads[busiest] <= enough or peak[a, b] >= loads[busiest] * (1 - 1e-4):
                    break
                self._swap(ours[a], theirs[b])

    def _swap(self, a: Any, b: Any) -> None:
        rank, expert, holds = self._rank, self._expert, self._holds
        holds[rank[a], expert[a]] = holds[rank[b], expert[b]] = False
        rank[a], rank[b] = rank[b], rank[a]
        holds[rank[a], expert[a]] = holds[rank[b], expert[b]] = True

    def group_by_affinity(self, routes: np.ndarray, home_of_rank: np.ndarray, limit: float) -> None:
        """Swaps between homes while that cuts the homes that tokens visit. Redundant experts stay put."""
        movable = np.flatnonzero(self._instances[self._expert] == 1)
        if len(movable) and home_of_rank[-1]:
            affinity = ExpertAffinity(physical_routes(self._expert, routes), len(self._expert), movable)
            # One swap rarely frees a token from a home, so counting visits alone would stop on a plateau.
            self._descend(affinity.pairs_joined, 0.5, movable, home_of_rank, limit)
            self._descend(affinity.visits_saved, max(_LEAST_GAIN * len(routes), 0.5), movable, home_of_rank, limit)

    def _descend(
        self,
        gains: Callable[[np.ndarray], np.ndarray],
        least: float,
        movable: np.ndarray,
        home_of_rank: np.ndarray,
        limit: float,
    ) -> None:
        homes, added = int(home_of_rank[-1]) + 1, self._share[movable] - self._share[movable, None]
        # Half of the tolerance is kept for evening out the ranks inside a home.
        room = limit * len(home_of_rank) / homes * (1 - TOLERANCE / 2 * (homes < len(home_of_rank)))
        for _ in range(2 * len(self._expert)):
            every_home = home_of_rank[self._rank]
            home = every_home[movable]
            fits = added <= np.maximum(room - np.bincount(every_home, self._share, homes), 0)[home, None]
            gain = gains(every_home) * (fits & fits.T & (home[:, None] != home))
            if gain.max() < least:
                return
            while gain.flat[best := int(gain.argmax())] >= 0.5:  # Swaps between other homes leave these gains alone.
                a, b = divmod(best, len(home))
                self._swap(movable[a], movable[b])
                touched = np.flatnonzero((home == home[a]) | (home == home[b]))
                gain[touched], gain[:, touched] = 0, 0
