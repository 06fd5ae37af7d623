"""Packing one layer's experts into the ranks' slots: with an even load, and with high affinity inside nodes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Self

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from .affinity import ExpertAffinity, physical_routes
from .groups import dealt_by_load, improved_by_swaps

#: How far over the mean a rank's load may be, to spare redundant experts or to save bytes.
TOLERANCE = 0.03
# A swap must save so many visits for each token. A smaller gain is likely to be the sample's chance.
_LEAST_GAIN = 0.001
# A quick search counts so many choices, and weighs so many swaps. That takes about 10 ms.
_QUICK_CHOICES, _QUICK_PAIRS = 2**15, 2**20
_FEW_SLOTS = 3  # on a rank, with which it pays to try other numbers of instances
_MOST_TRIED = 8  # experts that may give up a spare slot, and experts that may take it
_IDLE_LOAD = 1e-9  # An idle expert must have a share too.


def pack(load: np.ndarray, routes: np.ndarray, node_of_rank: np.ndarray, slots: int, quick: bool = False) -> ExpertMap:
    """Returns a map with `slots` experts on each rank, from each expert's load and some routes, `[tokens, k]`.

    A `quick` map is as even, but the search for experts that are chosen together stops after a fixed amount of work.
    """
    ranks = len(node_of_rank)
    load = load + _IDLE_LOAD
    physical = _PhysicalExperts.filling(load, ranks, ranks * slots)
    limit = max((1 + TOLERANCE) * load.sum() / ranks, physical.loads().max())
    # On one node, experts that are chosen together still save rows by sharing a rank.
    home_of_rank = node_of_rank if node_of_rank[-1] else np.arange(ranks)
    by_load_alone = physical.expert_map()
    if not len(routes):
        return by_load_alone
    physical.group_by_affinity(routes, home_of_rank, limit, quick)
    physical.even_out(home_of_rank)
    physical.even_out(np.zeros(ranks, int), enough=limit)
    if physical.loads().max() > limit * (1 + 1e-9):
        return by_load_alone
    return physical.expert_map()


def pack_unevenly(load: np.ndarray, ranks: int) -> ExpertMap:
    """Returns a map with no redundant expert for experts that do not divide, so the last ranks hold fewer."""
    return _PhysicalExperts.filling(load + _IDLE_LOAD, ranks, len(load)).expert_map()


def pack_within_nodes(load: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Returns a map in which every expert stays on its default node."""
    by_node = np.arange(len(load)).reshape(node_of_rank[-1] + 1, -1)
    return _pack_homes(load, list(by_node), len(node_of_rank), slots)


def pack_groups(load: np.ndarray, node_of_rank: np.ndarray, slots: int, groups: int) -> ExpertMap:
    """Returns a map in which each of a router's `groups` is whole on one home, with its redundant experts.

    A home is a node. If there are more nodes than groups, it is as many nodes as a group has by default.
    """
    homes = min(int(node_of_rank[-1]) + 1, groups)
    ranks = len(node_of_rank) // homes
    by_group = np.arange(len(load)).reshape(groups, -1)

    @functools.cache
    def peak(held: tuple[int, ...]) -> float:
        return _least_peak(load[by_group[list(held)].ravel()] + _IDLE_LOAD, ranks, slots)

    dealt = dealt_by_load(load[by_group].sum(1), homes)
    swapped = improved_by_swaps(dealt, peak)
    # The swaps go by a bound, which the packing inside a home may miss.
    maps = [
        _pack_homes(load, [by_group[held].ravel() for held in by_home], len(node_of_rank), slots)
        for by_home in ([dealt] if swapped == dealt else [swapped, dealt])
    ]
    return min(maps, key=lambda expert_map: busiest_share(expert_map, load))


def pack_instances_together(load: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Returns a map in which all instances of an expert are on one node."""
    dealt = dealt_by_load(load, int(node_of_rank[-1]) + 1)
    return _pack_homes(load, [np.array(held) for held in dealt], len(node_of_rank), slots)


def pack_instances_apart(load: np.ndarray, node_of_rank: np.ndarray, slots: int) -> ExpertMap:
    """Returns a map in which no two instances of an expert share a node."""
    ranks = len(node_of_rank)
    per_node = ranks // (int(node_of_rank[-1]) + 1)
    return _PhysicalExperts.filling(load + _IDLE_LOAD, ranks, ranks * slots, per_node).expert_map()


def busiest_share(expert_map: ExpertMap, load: np.ndarray) -> float:
    """Returns the busiest rank's load over the mean."""
    experts = np.concatenate(expert_map).astype(int)
    rank_of_slot = np.repeat(np.arange(len(expert_map)), [len(held) for held in expert_map])
    by_rank = np.bincount(rank_of_slot, (load / np.bincount(experts))[experts])
    return float(by_rank.max() * len(expert_map) / max(load.sum(), _IDLE_LOAD))


def _pack_homes(load: np.ndarray, by_home: list[np.ndarray], ranks: int, slots: int) -> ExpertMap:
    """Packs each home's experts, whose numbers must rise, into its equal share of the ranks."""
    per_home = ranks // len(by_home)
    loads = [load[experts] + _IDLE_LOAD for experts in by_home]
    homes = [_PhysicalExperts.filling(home_load, per_home, per_home * slots) for home_load in loads]
    while slots <= _FEW_SLOTS:
        worst = max(range(len(homes)), key=lambda home: homes[home].loads().max())
        better = _with_a_slot_passed_on(homes[worst], loads[worst], per_home)
        if better is None:
            break
        homes[worst] = better
    return tuple(
        tuple(experts[list(held)].tolist())
        for experts, home in zip(by_home, homes, strict=True)
        for held in home.expert_map()
    )


def _with_a_slot_passed_on(packed: "_PhysicalExperts", load: np.ndarray, ranks: int) -> "_PhysicalExperts | None":
    """Returns a more even packing in which one spare slot has gone to another expert, if it finds one.

    With few slots on a rank, the smallest instances need not add up most evenly.
    """
    peak = packed.loads().max()
    if peak <= (1 + TOLERANCE) * load.sum() / ranks:
        return None
    heaviest_first = np.argsort(-load / packed.instances, kind="stable")
    givers = heaviest_first[packed.instances[heaviest_first] > 1][-_MOST_TRIED:]
    takers = heaviest_first[packed.instances[heaviest_first] < ranks][::-1][:_MOST_TRIED]
    for giver, taker in itertools.product(givers[::-1], takers):
        instances = packed.instances.copy()
        instances[giver] -= 1
        instances[taker] += 1
        if giver != taker and (other := _PhysicalExperts(load, instances, ranks)).loads().max() < peak * (1 - 1e-3):
            return other
    return None


def _least_peak(load: np.ndarray, ranks: int, slots: int) -> float:
    """Returns a bound on the busiest rank's load: the mean, or a heavy instance with the lightest for company."""
    instances = _instances(load, ranks * slots - len(load), ranks)
    shares = np.sort(np.repeat(load / instances, instances))
    # Of the ranks with the n heaviest instances, one has at least the mean of those and of the lightest others.
    counts = np.arange(1, ranks + 1)
    lightest = np.append(0, shares.cumsum())[counts * (slots - 1)]
    return float(((shares[::-1].cumsum()[:ranks] + lightest) / counts).max())


def _instances(load: np.ndarray, spare: int, most: int) -> np.ndarray:
    """Returns each expert's instances, up to `most`. Each spare slot goes to the one whose instances have the most."""
    shares = load[:, None] / np.arange(1, min(most, spare + 1))
    threshold = np.partition(shares, -spare, None)[-spare] if spare else np.inf
    wanted = np.flatnonzero(shares >= threshold)
    taken = wanted[np.argsort(-shares.ravel()[wanted], kind="stable")[:spare]]
    return 1 + np.bincount(taken // max(shares.shape[1], 1), minlength=len(load))


class _PhysicalExperts:
    """Each physical expert's logical expert, share of the load and rank. A swap keeps each rank as full as it is.

    A zone is a run of `zone_size` ranks, and holds at most one instance of an expert.
    """

    def __init__(self, load: np.ndarray, instances: np.ndarray, ranks: int, zone_size: int = 1) -> None:
        self._ranks = ranks
        self._zone_of_rank = np.arange(ranks) // zone_size
        zones = ranks // zone_size
        self.instances = instances
        count = int(instances.sum())
        heaviest_first = np.argsort(-load / self.instances, kind="stable")
        self._expert = np.repeat(heaviest_first, self.instances[heaviest_first])
        self._share = (load / self.instances)[self._expert]
        # An expert's instances are neighbours, so dealing them round the zones puts no two in one.
        per_rank = math.ceil(count / ranks)
        slots = np.arange(ranks * per_rank).reshape(zones, zone_size, per_rank).T.ravel()
        self._rank = slots[slots < count] // per_rank
        self._holds = np.zeros((zones, len(load)), bool)
        self._holds[self._zone_of_rank[self._rank], self._expert] = True
        self.even_out(np.zeros(ranks, int))

    @classmethod
    def filling(cls, load: np.ndarray, ranks: int, count: int, zone_size: int = 1) -> Self:
        """Returns `count` physical experts, of which the heaviest is as light as it can be."""
        return cls(load, _instances(load, count - len(load), ranks // zone_size), ranks, zone_size)

    def expert_map(self) -> ExpertMap:
        in_order = self._expert[np.lexsort((self._expert, self._rank))].tolist()
        per_rank = math.ceil(len(in_order) / self._ranks)
        return tuple(tuple(in_order[rank * per_rank : (rank + 1) * per_rank]) for rank in range(self._ranks))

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
                zones, own_zone = self._zone_of_rank[ranks], self._zone_of_rank[busiest]
                would_hold_twice = self._holds[zones, self._expert[on_busiest, None]] | self._holds[own_zone, experts]
                peak[would_hold_twice & (zones != own_zone)] = np.inf
                a, b = divmod(int(peak.argmin()), len(in_home))
                if loads[busiest] <= enough or peak[a, b] >= loads[busiest] * (1 - 1e-4):
                    break
                self._swap(on_busiest[a], in_home[b])

    def _swap(self, a: int, b: int) -> None:
        rank, expert, holds = self._rank, self._expert, self._holds
        zone_a, zone_b = self._zone_of_rank[rank[a]], self._zone_of_rank[rank[b]]
        holds[zone_a, expert[a]] = holds[zone_b, expert[b]] = False
        holds[zone_b, expert[a]] = holds[zone_a, expert[b]] = True
        rank[a], rank[b] = rank[b], rank[a]

    def group_by_affinity(self, routes: np.ndarray, home_of_rank: np.ndarray, limit: float, quick: bool) -> None:
        """Swaps between homes while that cuts the homes that tokens visit. Redundant experts stay put."""
        movable = np.flatnonzero(self.instances[self._expert] == 1)
        if not (len(movable) and home_of_rank[-1]):
            return
        rounds = 2 * len(self._expert)
        if quick:
            routes = routes[:: math.ceil(routes.size / _QUICK_CHOICES)]
            rounds = min(rounds, _QUICK_PAIRS // len(movable) ** 2)
        if not rounds:
            return
        affinity = ExpertAffinity(physical_routes(self._expert, routes), len(self._expert), movable)
        # One swap rarely frees a token from a home, so counting visits alone would stop on a plateau.
        self._descend(affinity.pairs_joined, 0.5, rounds, movable, home_of_rank, limit)
        if not quick:
            least = max(_LEAST_GAIN * len(routes), 0.5)
            self._descend(affinity.visits_saved, least, rounds, movable, home_of_rank, limit)

    def _descend(
        self,
        gains: Callable[[np.ndarray], np.ndarray],
        least: float,
        rounds: int,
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
        for _ in range(rounds):
            every_home = home_of_rank[self._rank]
            home = every_home[movable].astype(np.int16)
            slack = np.maximum(room - np.bincount(every_home, self._share, homes), 0)[home]
            gain = gains(every_home)
            gain *= (added <= slack[:, None]) & (added >= -slack) & (home[:, None] != home)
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
