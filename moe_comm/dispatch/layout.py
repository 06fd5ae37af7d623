"""Where the experts are, and the levels of the network that lead to them."""

import functools
import json
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..comm.activity import Activity
from ..comm.groups import Group, HierarchicalGroup
from ..comm.span import Span
from ..comm.traffic import Traffic
from ..kernels import Buckets, select_kernels
from ..links import LinkProfile
from .all_to_all import AllToAllTransport
from .config import DispatchConfig
from .defaults import wants_two_hops
from .local import LocalTransport
from .meter import Meter
from .network import Network, Reply
from .placement.expert_map import ExpertMap, contiguous_map
from .plan import Level
from .plug_in import PlugInTransport
from .transport import Transport
from .wire import Wire, wire_of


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
    sums_gradients: bool = False  # A framework that owns the model divides the experts' gradients by the ranks itself.
    #: A user's transport is made with a layer's first layout, and `dataclasses.replace` hands it on to the later ones.
    transport: Transport = field(default=LocalTransport(), repr=False, compare=False)
    #: It is made with a layout, and `dataclasses.replace` hands it on too.
    traffic: Traffic = field(default=Traffic(HierarchicalGroup()), repr=False, compare=False)
    #: The settings as text, which is how a compiled graph can hold them. Layers that are alike share a graph.
    key: str = field(init=False, repr=False, compare=False)
    ranks: int = field(init=False, repr=False, compare=False)
    #: The most on any rank. Where the experts do not divide evenly, the last ranks' slots are not all used.
    experts_per_rank: int = field(init=False, repr=False, compare=False)
    #: The number on this rank, which may be 0.
    held_experts: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.config.hierarchical and len(set(self.hierarchy.node_sizes)) > 1:
            raise ValueError(
                f"{self.name}: hierarchical=True needs as many ranks of the expert-parallel group on each node, "
                f"but they hold {list(self.hierarchy.node_sizes)}: change expert_parallel, or use hierarchical=None"
            )
        ranks, rank = self.hierarchy.flat.size, self.hierarchy.flat.rank
        if self.expert_map is None:
            per_rank = -(-self.num_experts // ranks)
            held = max(min(per_rank, self.num_experts - rank * per_rank), 0)
        else:
            per_rank, held = len(self.expert_map[0]), len(self.expert_map[rank])
        vars(self).update(key=self._as_text(), ranks=ranks, experts_per_rank=per_rank, held_experts=held)
        if self.traffic.hierarchy is not self.hierarchy:
            vars(self)["traffic"] = Traffic(self.hierarchy)
        self._make_transport()

    def _make_transport(self) -> None:
        made, users_kind = vars(self).get("transport"), self.config.transport
        if self.ranks == 1:
            made = LocalTransport()
        elif users_kind is None:
            made = AllToAllTransport()
        elif not (isinstance(made, PlugInTransport) and type(made.users) is users_kind):
            made = PlugInTransport(users_kind)
        vars(self)["transport"] = made

    def _as_text(self) -> str:
        hierarchy = self.hierarchy
        groups = [_fields(group) for group in (hierarchy.flat, hierarchy.across_nodes, hierarchy.inside_node)]
        links = None if hierarchy.links is None else hierarchy.links.as_dict()
        config = self.config.settings()
        settings = [self.num_experts, groups, hierarchy.node_sizes, links, config, self.expert_map, self.sums_gradients]
        return json.dumps(settings, default=str)

    @classmethod
    def from_key(cls, key: str) -> Self:
        num_experts, groups, node_sizes, links, config, expert_map, sums_gradients = json.loads(key)
        flat, across, inside = (Group(*_as_tuples(group)) for group in groups)
        profile = None if links is None else LinkProfile.from_dict(links)
        if config["wire_dtype"] is not None:
            config["wire_dtype"] = getattr(torch, config["wire_dtype"].removeprefix("torch."))
        return cls(
            num_experts,
            HierarchicalGroup(flat, across, inside, tuple(node_sizes), profile),
            DispatchConfig(**config),
            expert_map=_as_tuples(expert_map),
            sums_gradients=sums_gradients,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model is not part of the original's recording, and does not share its transport's buffers."""
        state: dict[str, Any] = {**vars(self), "meter": None, "transport": None, "_by_borrowed_slots": {}}
        del state["traffic"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # It makes a transport, and derived fields that an earlier release's pickle lacks.

    @functools.cached_property
    def physical_experts(self) -> int:
        return self.ranks * self.experts_per_rank

    @functools.cached_property
    def used_slots(self) -> int:
        """The number of experts that the ranks hold between them, with each instance of a redundant one."""
        return self.num_experts if self.expert_map is None else sum(map(len, self.expert_map))

    @functools.cached_property
    def slots_per_rank(self) -> int:
        """Dispatch takes id i to slot `i % slots_per_rank` of rank `i // slots_per_rank`."""
        return self.experts_per_rank + self.borrowed_slots

    @functools.cached_property
    def may_lend(self) -> bool:
        if self.config.rebalance is None:  # Lending would enlarge the padding.
            return self.transport.supports_lending and not self.config.padded
        return self.transport.supports_lending and self.config.rebalance

    @functools.cached_property
    def row_alignment(self) -> int:
        return self.config.row_alignment

    @functools.cached_property
    def has_redundant_experts(self) -> bool:
        return self.used_slots > self.num_experts

    @property
    def experts_by_rank(self) -> ExpertMap:
        """The expert map, also where it is the default."""
        return self.expert_map or contiguous_map(self.num_experts, self.ranks)

    @property
    def local_experts(self) -> tuple[int, ...]:
        return self.experts_by_rank[self.hierarchy.flat.rank]

    def span(self, activity: Activity, level: str = "") -> Span:
        return Span(self.name, activity, level, self.meter, self.traffic)

    def wire(self, tokens: Tensor, gates: Tensor) -> Wire:
        # Under torch.compile, sizes can be symbols, which a cache cannot take as keys.
        return wire_of(tokens.dtype, int(tokens.shape[1]), int(gates.shape[1]), gates.dtype, self.config.wire_dtype)

    def network(
        self, wire: Wire, device: torch.device, tag: int, activity: Activity, reply: Reply | None = None
    ) -> Network:
        return Network(
            hierarchy=self.hierarchy,
            levels=self.levels(wire.top_k),
            experts_per_rank=self.slots_per_rank,
            kernels=select_kernels(self.config.kernels, device),
            wire=wire,
            layer=self.name,
            meter=self.meter,
            traffic=self.traffic,
            tag=tag,
            activity=activity,
            reply=reply,
        )

    @functools.cached_property
    def own_experts(self) -> Buckets:
        """Kernels need at least one bucket. On a rank that holds no expert, that bucket gets no rows."""
        return Buckets(self.hierarchy.flat.rank * self.slots_per_rank, 1, max(self.held_experts, 1))

    @functools.cached_property
    def borrowed_experts(self) -> Buckets:
        return Buckets(self.own_experts.first + self.experts_per_rank, 1, self.borrowed_slots)

    @functools.cached_property
    def _by_borrowed_slots(self) -> dict[int, "Layout"]:
        return {}

    def with_borrowed_slots(self, slots: int) -> "Layout":
        """Returns the layout of a call that lends. It is made once, since that takes long in a large group."""
        if slots not in self._by_borrowed_slots:
            self._by_borrowed_slots[slots] = replace(self, borrowed_slots=slots)
        return self._by_borrowed_slots[slots]

    @functools.cached_property
    def _levels_by_top_k(self) -> dict[int, list[Level]]:
        return {}

    def levels(self, top_k: int) -> list[Level]:
        """Returns the levels of the network that the built-in transport crosses, from the slowest on."""
        if top_k not in self._levels_by_top_k:
            self._levels_by_top_k[top_k] = self._choose_levels(top_k)
        return self._levels_by_top_k[top_k]

    def _choose_levels(self, top_k: int) -> list[Level]:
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
        """Returns the expert rows that one token from every rank can give one rank. No round can be smaller."""
        rows = self.ranks * min(top_k, self.slots_per_rank)
        if self.config.max_rows is not None and self.config.max_rows < rows:
            raise ValueError(
                f"{self.name}: max_rows={self.config.max_rows} is less than the {rows} rows that one token "
                f"from each of {self.ranks} ranks can bring: set it to at least {rows}"
            )
        return rows


def _fields(group: Group) -> list[Any]:
    return [getattr(group, field.name) for field in fields(group) if field.init]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
