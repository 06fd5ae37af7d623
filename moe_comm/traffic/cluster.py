"""A cluster that exists only on paper, with the layouts that its ranks would have."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..dispatch.config import DispatchConfig
from ..dispatch.holdings import Holdings
from ..dispatch.layout import Layout
from ..links import LinkProfile
from ..topology import Team, Teams
from ..validation import require_positive_int
from .trace import Trace

MOST_RANKS = 1024


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks_per_node: int
    expert_parallel: int

    @classmethod
    def for_trace(
        cls, trace: Trace, nodes: int | None, ranks_per_node: int | None, expert_parallel: int | None
    ) -> Self:
        """What is not given is as recorded. On another cluster, experts spread over as many ranks as they can."""
        recorded, group = trace.node_of_rank, trace.headers[0].group
        if (nodes, ranks_per_node, expert_parallel) == (None, None, None) and len(group) > 1:
            expert_parallel = len(group)
        nodes = recorded[-1] + 1 if nodes is None else nodes
        per_node = recorded.count(0) if ranks_per_node is None else ranks_per_node
        require_positive_int(nodes=nodes, ranks_per_node=per_node)
        if nodes * per_node > MOST_RANKS:
            raise ValueError(f"a cluster may have up to {MOST_RANKS:,} ranks, not {nodes} x {per_node}")
        common = math.gcd(nodes * per_node, *trace.layers.values())
        sizes = [n for n in range(1, common + 1) if common % n == 0 and (n % per_node == 0 or per_node % n == 0)]
        if expert_parallel is not None and expert_parallel not in sizes:
            raise ValueError(
                f"expert_parallel={expert_parallel} must divide the {nodes * per_node} ranks and the "
                f"{max(trace.layers.values())} experts, and divide or fill nodes: use one of {sizes}"
            )
        return cls(nodes, per_node, expert_parallel or sizes[-1])

    @property
    def groups(self) -> int:
        return self.nodes * self.ranks_per_node // self.expert_parallel

    @property
    def node_of_member(self) -> np.ndarray:
        """In one expert-parallel group. All groups look alike, and none shares a node's network with another."""
        return np.arange(self.expert_parallel) // self.ranks_per_node

    def layout(
        self, member: int, experts: int, config: DispatchConfig, links: LinkProfile, holdings: Holdings | None = None
    ) -> Layout:
        size = self.expert_parallel
        per_node = min(self.ranks_per_node, size)
        everyone, (node, local) = Team(None, tuple(range(size)), member), divmod(member, per_node)
        across, inside = everyone, Team(ranks=(member,))
        if 1 < per_node < size:
            across = Team(None, tuple(range(local, size, per_node)), node)
            inside = Team(None, tuple(range(member - local, member - local + per_node)), local)
        teams = Teams(everyone, across, inside, (per_node,) * (size // per_node), links)
        return Layout(experts, teams, config, holdings=holdings)
