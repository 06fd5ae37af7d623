"""Packing one layer's experts into the ranks' slots: with an even load, and with high affinity inside nodes."""

from collections.abc import Callable

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from .affinity import ExpertAffinity, physical_routes

#: How far over the mean a rank's load may be, to spare redundant experts or to save bytes.
TOLERANCE = 0.03
# A swap must save so many visits for each token. A smaller gain is likely to be the sample's chance.
_LEAST_GAIN = 0.001


def pack(load: np.ndarray, routes: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Returns a map with `slots` experts on each rank, from each expert's load and some routes, `[tokens, k]`."""
    ranks = len(node_of_rank)
    load = load + 1e-9  # An idle expert must have a share too.
    physical = _PhysicalExperts(load, ranks, slots)
    limit = max((1 + TOLERANCE) * load.sum() / ranks, physical.loads().max())
    # On one node, experts that are chosen together still save rows by sharing a rank.
    home_of_rank = node_of_rank if node_of_rank[-1] else np.arange(ranks)
    by_load_alone = physical.expert_map()
    if not len(routes):
        return by_load_alone
    physical.group_by_affinity(routes, home_of_rank, limit)
    physical.even_out(home_of_rank)
    physical.even_out(np.zeros(ranks, int), enough=limit)
    if physical.loads().max() > limit * (1 + 1e-9):
        return by_load_alone
    return physical.expert_map()


def pack_within_nodes(load: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Returns a map in which every expert stays on its default node, so that no more bytes cross the network."""
    by_node = load.reshape(node_of_rank[-1] + 1, -1) + 1e-9
    nodes, per_node = by_node.shape
    expert_map = []
    for node, node_load in enumerate(by_node):
        for held in _PhysicalExperts(node_load, len(node_of_rank) // nodes, slots).expert_map():
            expert_map.append(tuple(node * per_node + expert for expert in held))
    return tuple(expert_map)


def busiest_share(expert_map: ExpertMap, load: np.ndarray) -> float:
    """Returns the busiest rank's load over the mean."""
    experts = np.array(expert_map)
    by_rank = (load / np.bincount(experts.ravel()))[experts].sum(1)
    return float(by_rank.max() * len(experts) / max(load.sum(), 1e-9))


class _PhysicalExperts:
    """Each physical expert's logical expert, share of the load and rank. A swap keeps the ranks equally full."""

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
        if len(self._expert) <= self._ranks:  # With one expert on each rank, a swap changes nothing.
            return
        for home in range(home_of_rank[-1] + 1):
            members = np.flatnonzero(home_of_rank == home)
            in_home = np.flatnonzero(home_of_rank[self._rank] == home)
            experts, shares = self._expert[in_home], self._share[in_home]
            while True:
                loads, ranks = self.loads(), self._rank[in_home]
                busiest = members[loads[members].argmax()]
                on_busiest = in_home[ranks == busiest]
                moved = self._share[on_busiest, None] - shares
                peak = np.maximum(loads[busiest] - moved, loads[ranks] + moved)
                would_hold_twice = self._holds[ranks, self._expert[on_busiest, None]] | self._holds[busiest, experts]
                peak[would_hold_twice] = np.inf
                a, b = divmod(int(peak.argmin()), len(in_home))
                if loads[busiest] <= enough or peak[a, b] >= loads[busiest] * (1 - 1e-4):
                    break
                self._swap(on_busiest[a], in_home[b])

    def _swap(self, a: int, b: int) -> None:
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
        """Makes the swaps that `gains` favours and that keep the load under `limit`, until none gains `least`."""
        homes = int(home_of_rank[-1]) + 1
        added = self._share[movable] - self._share[movable, None]
        room = limit * len(home_of_rank) / homes
        if homes < len(home_of_rank):  # Half of the tolerance is kept for evening out the ranks inside a home.
            room *= 1 - TOLERANCE / 2
        for _ in range(2 * len(self._expert)):
            every_home = home_of_rank[self._rank]
            home = every_home[movable]
            fits = added <= np.maximum(room - np.bincount(every_home, self._share, homes), 0)[home, None]
            gain = gains(every_home) * (fits & fits.T & (home[:, None] != home))
            if gain.max() < least:
                return
            while True:
                a, b = divmod(int(gain.argmax()), len(home))
                if gain[a, b] < 0.5:
                    break
                self._swap(movable[a], movable[b])
                # The swap changes the gains of these two homes, and leaves those between all others as they are.
                touched = np.flatnonzero((home == home[a]) | (home == home[b]))
                gain[touched] = gain[:, touched] = 0
