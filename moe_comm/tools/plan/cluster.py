"""A cluster that exists only on paper, with the layouts that its ranks would have."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ..._util.validation import require_positive_int
from ...dispatch.placement.expert_map import ExpertMap
from ...links import LinkProfile
from ...pricing.dispatch import can_relay
from ...pricing.hardware import CPU, GPU
from ...pricing.limits import MOST_PLANNED_RANKS, require_count
from ...pricing.steps import Nodes
from ..traces.trace import Trace

if TYPE_CHECKING:
    from ...dispatch.config import DispatchConfig
    from ...dispatch.layout import Layout


@dataclass(frozen=True)
class TargetCluster:
    """The cluster that a prediction is for. All its groups look alike, and each is priced as if it were alone.

    Attributes:
        stride: The distance between the ranks of an expert-parallel group, which a mesh may make more than 1.
        stages: The number of pipeline stages.
    """

    nodes: int
    ranks_per_node: int
    expert_parallel: int
    stride: int = 1
    stages: int = 1

    @classmethod
    def for_trace(
        cls, trace: Trace, nodes: int | None, ranks_per_node: int | None, expert_parallel: int | None
    ) -> Self:
        """Returns the cluster that the arguments describe. What they leave open is as recorded.

        On another cluster than the recorded one, the experts spread over the most ranks that divide them.
        """
        if (nodes, ranks_per_node, expert_parallel) == (None, None, None) and len(trace.headers[0].group) > 1:
            return cls._as_recorded(trace)
        recorded_nodes, recorded_per_node = _recorded_size(trace)
        nodes = recorded_nodes if nodes is None else nodes
        per_node = recorded_per_node if ranks_per_node is None else ranks_per_node
        require_positive_int(nodes=nodes, ranks_per_node=per_node, expert_parallel=expert_parallel or 1)
        ranks = nodes * per_node
        if ranks > MOST_PLANNED_RANKS:
            raise ValueError(
                f"with a trace, a cluster may have up to {MOST_PLANNED_RANKS:,} ranks, not {nodes} x {per_node}: give "
                "fewer nodes, or run `cost step` without the trace"
            )
        sizes = cls(nodes=nodes, ranks_per_node=per_node, expert_parallel=1).sizes
        if expert_parallel is None:
            experts = math.gcd(*trace.layers.values())
            expert_parallel = max(size for size in sizes if experts % size == 0)
        elif expert_parallel not in sizes:
            raise ValueError(
                f"expert_parallel={expert_parallel} must divide the {ranks} ranks, and divide or fill nodes: "
                f"use one of {sizes}"
            )
        return cls(nodes=nodes, ranks_per_node=per_node, expert_parallel=expert_parallel)

    @classmethod
    def _as_recorded(cls, trace: Trace) -> Self:
        group = trace.headers[0].group
        members = [len(list(run)) for _, run in itertools.groupby(group, trace.node_of_rank.__getitem__)]
        if len(set(members)) > 1:
            raise ValueError(f"the recorded group has {members} ranks on its nodes: give the nodes and their size")
        require_count("the ranks of an expert-parallel group", len(group), MOST_PLANNED_RANKS)
        nodes, per_node = _recorded_size(trace)
        return cls(
            nodes=nodes,
            ranks_per_node=per_node,
            expert_parallel=len(group),
            stride=per_node // members[0],
            stages=len({tuple(header.layers) for header in trace.headers}),
        )

    @property
    def sizes(self) -> list[int]:
        """The expert-parallel sizes that divide the ranks, and divide or fill nodes."""
        ranks, per_node = self.nodes * self.ranks_per_node, self.ranks_per_node
        return [n for n in range(1, ranks + 1) if ranks % n == 0 and (n % per_node == 0 or per_node % n == 0)]

    @property
    def groups(self) -> int:
        """How many expert-parallel groups hold any one layer."""
        return self.nodes * self.ranks_per_node // (self.expert_parallel * self.stages)

    @property
    def members_per_node(self) -> int:
        return min(self.ranks_per_node // self.stride, self.expert_parallel)

    @property
    def node_sizes(self) -> Nodes:
        """How many members of one expert-parallel group each of its nodes holds."""
        return (self.members_per_node,) * (self.expert_parallel // self.members_per_node)

    @property
    def node_of_member(self) -> np.ndarray:
        """The node of each member of one expert-parallel group."""
        return np.arange(self.expert_parallel) // self.members_per_node

    def layout(
        self,
        member: int,
        experts: int,
        config: "DispatchConfig",
        links: LinkProfile,
        expert_map: ExpertMap | None = None,
    ) -> "Layout":
        """Returns the layout that a layer would have on one member of a group. Unlike a prediction, it needs torch."""
        from ...comm.groups import Group, HierarchicalGroup
        from ...dispatch.layout import Layout

        size, per_node = self.expert_parallel, self.members_per_node
        node, local = divmod(member, per_node)
        flat = Group(tuple(range(size)), member)
        if can_relay(self.node_sizes):
            across = Group(tuple(range(local, size, per_node)), node)
            inside = Group(tuple(range(node * per_node, (node + 1) * per_node)), local)
        else:
            across = flat
            inside = Group(ranks=(member,))
        hierarchy = HierarchicalGroup(flat, across, inside, self.node_sizes, links)
        return Layout(experts, hierarchy, config, expert_map=expert_map)


def default_links(trace: Trace, cluster: TargetCluster) -> LinkProfile:
    """Returns the recorded job's profile, or else the links that the layer itself would assume."""
    header = trace.headers[0]
    if header.links is not None:
        if not isinstance(header.links, dict):
            raise ValueError(f"the trace is damaged: its links are {header.links!r}")
        return LinkProfile.from_dict(header.links)
    is_recorded = (cluster.nodes, cluster.ranks_per_node) == _recorded_size(trace)
    if header.device == "cpu" and len(header.group) > 1 and is_recorded:
        return CPU.links
    return GPU.links


def _recorded_size(trace: Trace) -> tuple[int, int]:
    """Returns the recorded job's number of nodes, and the ranks on its first node."""
    return trace.node_of_rank[-1] + 1, trace.node_of_rank.count(0)
