"""The packings of one layer that are worth pricing, under the rules of the job that is to run them."""

import math
from dataclasses import dataclass

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from . import packing


@dataclass(frozen=True)
class Candidates:
    """Makes the expert maps of one layer, with so many `slots` on each rank.

    Attributes:
        routes: A sample of `[tokens, k]`, which has no tokens if only the loads are known.
        groups: The router's groups of experts, or 1.
        may_be_redundant: Whether redundant experts may fill the slots that are left if the experts do not divide.
        for_sglang: SGLang sends a token to the nearest instance of an expert. The instances get equal shares of the
            load only if they are all on one node, or all on different ones.
        quick: Whether the maps only serve to estimate what a placement would save.
    """

    load: np.ndarray
    routes: np.ndarray
    node_of_rank: np.ndarray
    groups: int
    may_be_redundant: bool
    for_sglang: bool
    quick: bool = False

    @property
    def nodes(self) -> int:
        return int(self.node_of_rank[-1]) + 1

    @property
    def least_slots(self) -> int:
        return math.ceil(len(self.load) / len(self.node_of_rank))

    def most_slots(self, within_nodes: bool) -> int:
        """Returns the slots beyond which a rank would have to hold some expert twice, or break a rule."""
        if within_nodes:
            return self._most_slots_together
        if self.for_sglang and self.nodes > 1:
            return max(self._most_slots_together, self._most_slots_apart, self.least_slots)
        return len(self.load)

    @property
    def _most_slots_together(self) -> int:
        return len(self.load) // self.nodes

    @property
    def _most_slots_apart(self) -> int:
        return len(self.load) * self.nodes // len(self.node_of_rank)

    def _has_redundant(self, slots: int) -> bool:
        return slots * len(self.node_of_rank) > len(self.load)

    def anywhere(self, slots: int) -> list[ExpertMap]:
        """Returns maps in which any expert may be on any node."""
        maps = []
        if self._has_redundant(slots) and not self.may_be_redundant:
            maps.append(packing.pack_unevenly(self.load, len(self.node_of_rank)))
        elif self._has_redundant(slots) and self.for_sglang and self.nodes > 1:
            if slots <= self._most_slots_together:
                maps.append(packing.pack_instances_together(self.load, self.node_of_rank, slots))
            if slots <= self._most_slots_apart:
                maps.append(packing.pack_instances_apart(self.load, self.node_of_rank, slots))
        return maps or [packing.pack(self.load, self.routes, self.node_of_rank, slots, self.quick)]

    def moves_groups(self, slots: int) -> bool:
        """Returns whether the groups leave more room than keeping every expert on its node does."""
        if self.groups in (1, self.nodes) or self.nodes == 1:
            return False
        if self.nodes % self.groups == 0:  # A group then spans several nodes, as its experts' instances would.
            return not (self.for_sglang and self._has_redundant(slots))
        return self.groups % self.nodes == 0

    def within_nodes(self, slots: int) -> list[ExpertMap]:
        """Returns maps that spread no group over more nodes than it has by default. The experts must divide."""
        maps = []
        if self.moves_groups(slots):
            maps.append(packing.pack_groups(self.load, self.node_of_rank, slots, self.groups))
        # Only routes can show that the groups which share a node by default are chosen together.
        if not maps or len(self.routes):
            maps.append(packing.pack_within_nodes(self.load, self.node_of_rank, slots))
        return maps
