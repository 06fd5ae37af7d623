"""Where the experts are, and the levels of the network that lead to them."""

import json
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import Tensor

from ..comm.activity import Activity
from ..comm.groups import Group, HierarchicalGroup
from ..kernels import Buckets
from ..links import LinkProfile
from .config import DispatchConfig
from .defaults import wants_two_hops
from .meter import Meter, Span
from .placement.expert_map import ExpertMap, contiguous_map
from .plan import Level
from .wire import Wire


@dataclass(frozen=True)
class Layout:
    """The settings that all ranks of an expert-parallel group share."""

    num_experts: int
    hierarchy: HierarchicalGroup
    config: DispatchConfig
    name: str = "MoE"  # for errors
    expert_map: ExpertMap | None = None  # None if each rank's experts are contiguous
    meter: Meter | None = None
    borrowed_slots: int = 0  # on each rank, in a call that lends
    sums_gradients: bool = False  # Whether a host divides the experts' gradients by the ranks.
    #: The settings as text, which is how a compiled graph can hold it. Layers that are alike share a graph.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.config.hierarchical and len(set(self.hierarchy.node_sizes)) > 1:
            raise ValueError(
                f"{self.name}: hierarchical=True needs as many ranks of the expert-parallel group on each node, "
                f"but they hold {list(self.hierarchy.node_sizes)}: change expert_parallel, or use hierarchical=None"
            )
        hierarchy = self.hierarchy
        groups = [_fields(group) for group in (hierarchy.flat, hierarchy.across_nodes, hierarchy.inside_node)]
        links = hierarchy.links and hierarchy.links.as_dict()
        settings = [self.num_experts, groups, hierarchy.node_sizes, links, self.config.settings(), self.expert_map]
        object.__setattr__(self, "key", json.dumps([*settings, self.sums_gradients], default=str))

    @classmethod
    def from_key(cls, key: str) -> Self:
        num_experts, groups, node_sizes, links, config, expert_map, *sums = json.loads(key)
        flat, across, inside = (Group(*_as_tuples(group)) for group in groups)
        hierarchy = HierarchicalGroup(flat, across, inside, tuple(node_sizes), links and LinkProfile.from_dict(links))
        config["wire_dtype"] = config["wire_dtype"] and getattr(torch, config["wire_dtype"].split(".")[1])
        return cls(
            num_experts,
            hierarchy,
            DispatchConfig(**config),
            expert_map=_as_tuples(expert_map),
            sums_gradients=any(sums),
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is not part of the original's recording."""
        return {**vars(self), "meter": None}

    @property
    def ranks(self) -> int:
        return self.hierarchy.flat.size

    @property
    def experts_per_rank(self) -> int:
        """The most on any rank. Where the experts do not divide evenly, the last ranks' slots are not all used."""
        return len(self.expert_map[0]) if self.expert_map else -(-self.num_experts // self.ranks)

    @property
    def held_experts(self) -> int:
        """This rank's, which may be none."""
        most = self.experts_per_rank
        return most if self.expert_map else max(min(most, self.num_experts - self.hierarchy.flat.rank * most), 0)

    @property
    def physical_experts(self) -> int:
        return self.ranks * self.experts_per_rank

    @property
    def slots_per_rank(self) -> int:
        """Dispatch takes id i to slot `i % slots_per_rank` of rank `i // slots_per_rank`."""
        return self.experts_per_rank + self.borrowed_slots

    @property
    def may_lend(self) -> bool:
        """By default not with padding, which lending would enlarge."""
        return self.ranks > 1 and bool(
            not self.config.padded if self.config.rebalance is None else self.config.rebalance
        )

    @property
    def has_redundant_experts(self) -> bool:
        return self.expert_map is not None and self.physical_experts > self.num_experts

    @property
    def experts_by_rank(self) -> ExpertMap:
        """`expert_map`, also where it is the default."""
        return self.expert_map or contiguous_map(self.num_experts, self.ranks)

    @property
    def local_experts(self) -> tuple[int, ...]:
        return self.experts_by_rank[self.hierarchy.flat.rank]

    def span(self, activity: Activity, level: str = "") -> Span:
        return Span(self.name, activity, level, self.meter)

    def wire(self, tokens: Tensor, gates: Tensor) -> Wire:
        return Wire(tokens.dtype, tokens.shape[1], gates.shape[1], gates.dtype, self.config.wire_dtype)

    @property
    def own_experts(self) -> Buckets:
        """Kernels need at least one. On a rank that holds none, it gets no rows."""
        return Buckets(self.hierarchy.flat.rank * self.slots_per_rank, 1, max(self.held_experts, 1))

    @property
    def borrowed_experts(self) -> Buckets:
        return Buckets(self.own_experts.first + self.experts_per_rank, 1, self.borrowed_slots)

    def levels(self, top_k: int) -> list[Level]:
        if self.ranks == 1:
            return []
        hierarchy, per_rank = self.hierarchy, self.slots_per_rank
        wanted = wants_two_hops(hierarchy, top_k) if self.config.hierarchical is None else self.config.hierarchical
        if not (wanted and hierarchy.has_two_hops):
            buckets = Buckets(0, per_rank, self.ranks, hierarchy.flat.rank)
            return [Level("between ranks", hierarchy.flat, buckets, len(hierarchy.node_sizes) > 1)]
        across, inside = hierarchy.across_nodes, hierarchy.inside_node
        per_node = per_rank * inside.size
        return [
            Level("across nodes", across, Buckets(0, per_node, across.size, across.rank), True),
            Level(
                "inside the node", inside, Buckets(across.rank * per_node, per_rank, inside.size, inside.rank), False
            ),
        ]

    def least_round_rows(self, top_k: int) -> int:
        """The expert rows that one token from every rank can give one rank. No round can be smaller."""
        rows = self.ranks * min(top_k, self.slots_per_rank)
        if self.config.max_rows is not None and self.config.max_rows < rows:
            raise ValueError(
                f"{self.name}: max_rows={self.config.max_rows} is less than the {rows} rows that one token "
                f"from each of {self.ranks} ranks can bring: set it to at least {rows}"
            )
        return rows


def _fields(group: Group) -> list[Any]:
    return [getattr(group, field.name) for field in fields(group)]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
