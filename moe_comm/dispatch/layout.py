"""Where the experts are, and the legs that lead to them."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from ..kernels import Buckets
from ..links import LinkProfile
from ..topology import Team, Teams
from ..torch_state import group_named
from .config import DispatchConfig
from .defaults import wants_two_hops
from .holdings import Holdings, in_runs
from .meter import Activity, Meter, Stage
from .plan import Leg


@dataclass(frozen=True)
class Layout:
    """The settings that all ranks of an expert-parallel group share."""

    num_experts: int
    teams: Teams
    config: DispatchConfig
    name: str = "MoE"  # for errors
    holdings: Holdings | None = None  # None for a run of consecutive experts on each rank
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
        if self.config.hierarchical and len(set(self.teams.node_sizes)) > 1:
            raise ValueError(
                f"{self.name}: hierarchical=True needs as many ranks of the expert-parallel group on each node, "
                f"but they hold {list(self.teams.node_sizes)}: change expert_parallel, or use hierarchical=None"
            )
        teams = (self.teams.everyone, self.teams.across_nodes, self.teams.inside_node)
        members = [([g and g.group_name for g in (team.group, team.downward)], team.ranks, team.rank) for team in teams]
        links = self.teams.links and self.teams.links.as_dict()
        settings = [self.num_experts, members, self.teams.node_sizes, links, vars(self.config), self.holdings]
        object.__setattr__(self, "key", json.dumps(settings, default=str))

    @classmethod
    def from_key(cls, key: str) -> Self:
        num_experts, members, node_sizes, links, config, holdings = json.loads(key)

        def team(names: list[str | None], ranks: list[int], rank: int) -> Team:
            group, downward = (None if name is None else group_named(name) for name in names)
            return Team(group, tuple(ranks), rank, downward)

        everyone, across, inside = (team(*member) for member in members)
        config["wire_dtype"] = config["wire_dtype"] and getattr(torch, config["wire_dtype"].split(".")[1])
        teams = Teams(everyone, across, inside, tuple(node_sizes), links and LinkProfile.from_dict(links))
        return cls(num_experts, teams, DispatchConfig(**config), holdings=holdings and tuple(map(tuple, holdings)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is not part of the original's recording."""
        return {**vars(self), "meter": None}

    @property
    def ranks(self) -> int:
        return self.teams.everyone.size

    @property
    def experts_per_rank(self) -> int:
        return len(self.holdings[0]) if self.holdings else self.num_experts // self.ranks

    @property
    def slots(self) -> int:
        return self.ranks * self.experts_per_rank

    @property
    def has_copies(self) -> bool:
        return self.slots > self.num_experts

    @property
    def holders(self) -> Holdings:
        """`holdings`, also where they are the default."""
        return self.holdings or in_runs(self.num_experts, self.ranks)

    @property
    def local_experts(self) -> tuple[int, ...]:
        return self.holders[self.teams.everyone.rank]

    def stage(self, activity: Activity, leg: str = "") -> Stage:
        return Stage(self.name, activity, leg, self.meter)

    @property
    def own_experts(self) -> Buckets:
        return Buckets(self.teams.everyone.rank * self.experts_per_rank, 1, self.experts_per_rank)

    def legs(self, top_k: int) -> list[Leg]:
        if self.ranks == 1:
            return []
        teams, per_rank = self.teams, self.experts_per_rank
        wanted = wants_two_hops(teams, top_k) if self.config.hierarchical is None else self.config.hierarchical
        if not (wanted and teams.has_two_hops):
            return [Leg("between ranks", teams.everyone, Buckets(0, per_rank, self.ranks, teams.everyone.rank))]
        across, inside = teams.across_nodes, teams.inside_node
        per_node = per_rank * inside.size
        return [
            Leg("across nodes", across, Buckets(0, per_node, across.size, across.rank)),
            Leg("inside the node", inside, Buckets(across.rank * per_node, per_rank, inside.size, inside.rank)),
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
