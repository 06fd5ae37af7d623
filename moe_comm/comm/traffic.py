"""Counts the bytes that one layer sends in training. The host knows every split, so this launches nothing."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from .._compat.autograd import backward_id
from .groups import Group, HierarchicalGroup


class Traffic:
    """The bytes that this rank has sent to the other ranks of `hierarchy`."""

    def __init__(self, hierarchy: HierarchicalGroup) -> None:
        self.hierarchy = hierarchy
        self.intra_node_bytes = self.inter_node_bytes = 0
        # The layer sets these at each call, so that evaluation is left out.
        self.counts_forward = self.counts_backward = False

    def add(self, group: Group, send: Sequence[int], row_bytes: int) -> None:
        """Notes that `send[i]` rows travel to member i of `group`."""
        if self.counts_forward if backward_id() == -1 else self.counts_backward:
            first, last = self._ends_of_node
            on_node = sum(send[bisect_left(group.ranks, first) : bisect_right(group.ranks, last)])
            self.intra_node_bytes += int(on_node - send[group.rank]) * row_bytes
            self.inter_node_bytes += int(sum(send) - on_node) * row_bytes

    def take_over(self, earlier: "Traffic") -> None:
        """Goes on from the counts of the layer's earlier layout."""
        self.intra_node_bytes, self.inter_node_bytes = earlier.intra_node_bytes, earlier.inter_node_bytes

    @functools.cached_property
    def _ends_of_node(self) -> tuple[int, int]:
        """The first and the last member on this rank's node. Ranks are numbered node by node."""
        flat, nodes = self.hierarchy.flat, self.hierarchy.node_of_member
        on_node = [rank for rank, node in zip(flat.ranks, nodes, strict=True) if node == nodes[flat.rank]]
        return on_node[0], on_node[-1]
