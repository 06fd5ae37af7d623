"""Where the experts are, and the levels that lead to them."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from ..distributed.topology import Group, HierarchicalGroup
from ..kernels import Buckets
from ..links import LinkProfile
from ..placement.expert_map import ExpertMap, contiguous_map
from ..torch_compat import group_named
from .config import DispatchConfig
from .defaults import wants_two_hops
from .meter import Activity, Meter, Span
from .plan import Level


@dataclass(frozen=True)
class Layout:
    """The settings that all ranks of an expert-parallel group share."""

    num_experts: int
    hierarchy: HierarchicalGroup
    config: DispatchConfig
    name: str = "MoE"  # for errors
    expert_map: ExpertMap | None = None  # None for a run of consecutive experts on each rank
    meter: Meter | None = None
    #: All but name and meter as text, which is how a compiled graph can hold it. Layers that are alike share a graph.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.num_experts % self.ranks:
            divisors = [n for n in range(1, self.ranks) if self.num_experts % n == 0 == self.ranks % n]
            raise ValueError(
                f"{self.name}: {self.num_experts} experts do not divide among {self.ranks} ranks: "
                f"use a multiple of {self.ranks} experts, or Topology(expert_parallel={divisors[-1]})"
            )
        if self.config.hierarchical and len(set(self.hierarchy.node_sizes)) > 1:
            raise ValueError(
                f"{self.name}: hierarchical=True needs as many ranks of the expert-parallel group on each node, "
                f"but they hold {list(self.hierarchy.node_sizes)}: change expert_parallel, or use hierarchical=None"
            )
        hierarchy = (self.hierarchy.flat, self.hierarchy.across_nodes, self.hierarchy.inside_node)
        members = [
            ([g and g.group_name for g in (group.process_group, group.downward)], group.ranks, group.rank)
            for group in hierarchy
        ]
        links = self.hierarchy.links and self.hierarchy.links.as_dict()
        settings = [self.num_experts, members, self.hierarchy.node_sizes, links, vars(self.config), self.expert_map]
        object.__setattr__(self, "key", json.dumps(settings, default=str))

    @classmethod
    def from_key(cls, key: str) -> Self:
        num_experts, members, node_sizes, links, config, expert_map = json.loads(key)

        def group(names: list[str | None], ranks: list[int], rank: int) -> Group:
            group, downward = (None if name is None else group_named(name) for name in names)
            return Group(group, tuple(ranks), rank, downward)

        everyone, across, inside = (group(*member) for member in members)
        config["wire_dtype"] = config["wire_dtype"] and getattr(torch, config["wire_dtype"].split(".")[1])
        hierarchy = HierarchicalGroup(
            everyone, across, inside, tuple(node_sizes), links and LinkProfile.from_dict(links)
        )
        return cls(
            num_experts, hierarchy, DispatchConfig(**config), expert_map=expert_map and tuple(map(tuple, expert_map))
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is not part of the original's recording."""
        return {**vars(self), "meter": None}

    @property
    def ranks(self) -> int:
        return self.hierarchy.flat.size

    @property
    def experts_per_rank(self) -> int:
        return len(self.expert_map[0]) if self.expert_map else self.num_experts // self.ranks

    @property
    def physical_experts(self) -> int:
        return self.ranks * self.experts_per_rank

    @property
    def has_redundant_experts(self) -> bool:
        return self.physical_experts > self.num_experts

    @property
    def experts_by_rank(self) -> ExpertMap:
        """`expert_map`, also where they are the default."""
        return self.expert_map or contiguous_map(self.num_experts, self.ranks)

    @property
    def local_experts(self) -> tuple[int, ...]:
        return self.experts_by_rank[self.hierarchy.flat.rank]

    def span(self, activity: Activity, level: str = "") -> Span:
        return Span(self.name, activity, level, self.meter)

    @property
    def own_experts(self) -> Buckets:
        return Buckets(self.hierarchy.flat.rank * self.experts_per_rank, 1, self.experts_per_rank)

    def levels(self, top_k: int) -> list[Level]:
        if self.ranks == 1:
            return []
        hierarchy, per_rank = self.hierarchy, self.experts_per_rank
        wanted = wants_two_hops(hierarchy, top_k) if self.config.hierarchical is None else self.config.hierarchical
        if not (wanted and hierarchy.has_two_hops):
            return [Level("between ranks", hierarchy.flat, Buckets(0, per_rank, self.ranks, hierarchy.flat.rank))]
        across, inside = hierarchy.across_nodes, hierarchy.inside_node
        per_node = per_rank * inside.size
        return [
            Level("across nodes", across, Buckets(0, per_node, across.size, across.rank)),
            Level("inside the node", inside, Buckets(across.rank * per_node, per_rank, inside.size, inside.rank)),
        ]

    def most_rows_per_position(self, top_k: int) -> int:
        """The expert rows that one token from every rank can give one rank. No round can be smaller."""
        rows = self.ranks * min(top_k, self.experts_per_rank)
        if self.config.max_rows is not None and self.config.max_rows < rows:
            raise ValueError(
                f"{self.name}: max_rows={self.config.max_rows} is less than the {rows} rows that one token "
                f"from each of {self.ranks} ranks can bring: set it to at least {rows}"
            )
        return rows
