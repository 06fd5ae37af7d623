"""A cluster that exists only on paper, with the layouts that its ranks would have."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..._util.validation import require_positive_int
from ...comm.groups import Group, HierarchicalGroup
from ...dispatch.config import DispatchConfig
from ...dispatch.layout import Layout
from ...dispatch.lending.decision import CPU_LINKS
from ...dispatch.placement.expert_map import ExpertMap
from ...links import LinkProfile
from ...pricing.limits import MOST_PLANNED_RANKS, require_count
from ..traces.trace import Trace


@dataclass(frozen=True)
class TargetCluster:
    nodes: int
    ranks_per_node: int
    expert_parallel: int
    stride: int = 1  # between the ranks of a group, which a mesh may make more than 1
    stages: int = 1

    @classmethod
    def for_trace(
        cls, trace: Trace, nodes: int | None, ranks_per_node: int | None, expert_parallel: int | None
    ) -> Self:
        """What is not given is as recorded. On another cluster, experts spread over the most ranks that divide them."""
        recorded, group = trace.node_of_rank, trace.headers[0].group
        if (nodes, ranks_per_node, expert_parallel) == (None, None, None) and len(group) > 1:
            sizes = [len(list(run)) for _, run in itertools.groupby(group, recorded.__getitem__)]
            if len(set(sizes)) > 1:
                raise ValueError(f"the recorded group has {sizes} ranks on its nodes: give the nodes and their size")
            require_count("the ranks of an expert-parallel group", len(group), MOST_PLANNED_RANKS)
            stages = len({tuple(header.layers) for header in trace.headers})
            return cls(recorded[-1] + 1, recorded.count(0), len(group), recorded.count(0) // sizes[0], stages)
        nodes = recorded[-1] + 1 if nodes is None else nodes
        per_node = recorded.count(0) if ranks_per_node is None else ranks_per_node
        require_positive_int(nodes=nodes, ranks_per_node=per_node, expert_parallel=expert_parallel or 1)
        if nodes * per_node > MOST_PLANNED_RANKS:
            raise ValueError(
                f"a cluster may have up to {MOST_PLANNED_RANKS:,} ranks, not {nodes} x {per_node}: give the nodes of "
                "one expert-parallel group, as all groups look alike"
            )
        ranks = nodes * per_node
        sizes = [n for n in range(1, ranks + 1) if ranks % n == 0 and (n % per_node == 0 or per_node % n == 0)]
        if expert_parallel is not None and expert_parallel not in sizes:
            raise ValueError(
                f"expert_parallel={expert_parallel} must divide the {ranks} ranks, and divide or fill nodes: "
                f"use one of {sizes}"
            )
        divisors = [n for n in sizes if math.gcd(*trace.layers.values()) % n == 0]
        return cls(nodes, per_node, expert_parallel or divisors[-1])

    @property
    def groups(self) -> int:
        """That hold any one layer."""
        return self.nodes * self.ranks_per_node // (self.expert_parallel * self.stages)

    @property
    def members_per_node(self) -> int:
        return min(self.ranks_per_node // self.stride, self.expert_parallel)

    @property
    def node_of_member(self) -> np.ndarray:
        """In one expert-parallel group. All groups look alike, and each is priced as if it had the network alone."""
        return np.arange(self.expert_parallel) // self.members_per_node

    def layout(
        self, member: int, experts: int, config: DispatchConfig, links: LinkProfile, expert_map: ExpertMap | None = None
    ) -> Layout:
        size = self.expert_parallel
        per_node = self.members_per_node
        flat, (node, local) = Group(tuple(range(size)), member), divmod(member, per_node)
        across, inside = flat, Group(ranks=(member,))
        if 1 < per_node < size:
            across = Group(tuple(range(local, size, per_node)), node)
            inside = Group(tuple(range(member - local, member - local + per_node)), local)
        hierarchy = HierarchicalGroup(flat, across, inside, (per_node,) * (size // per_node), links)
        return Layout(experts, hierarchy, config, expert_map=expert_map)


def default_links(trace: Trace, cluster: TargetCluster) -> LinkProfile:
    """The recorded job's profile, or else what the layer itself would assume."""
    header, recorded = trace.headers[0], trace.node_of_rank
    if header.links is not None:
        if not isinstance(header.links, dict):
            raise ValueError(f"the trace is damaged: its links are {header.links!r}")
        return LinkProfile.from_dict(header.links)
    is_recorded = (cluster.nodes, cluster.ranks_per_node) == (recorded[-1] + 1, recorded.count(0))
    if header.device == "cpu" and len(header.group) > 1 and is_recorded:
        return dataclasses.replace(CPU_LINKS, backend="gloo")
    return LinkProfile.preset()
