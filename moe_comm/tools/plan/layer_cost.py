"""One layer's price on a cluster: its busiest rank's compute, its exchanges by the alpha-beta model, and its memory."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar, TypeVarTuple, cast

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from ...links import LinkProfile
from ...pricing.dispatch import can_relay, capacity, prefers_two_hops
from ...pricing.experts import ExpertWork
from ...pricing.hardware import Hardware
from .calls import Calls
from .cluster import TargetCluster
from .exchanges import Hop, Traffic, equal_hops, flat_hop, relayed_hops, traffic_of
from .lending_gain import LendingGain, LendingPlans, TokensFollowing
from .sampling import SampledCalls, rows_per_choice
from .settings import Setting

_NUMBERS_BESIDE_COUNTS = 17  # A message of counts also describes the call.

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Prediction:
    """The price of some layers in one step, with no time taken as hidden.

    Attributes:
        inter_node_bytes, intra_node_bytes: What the whole cluster sends.
        seconds: The time on the wire.
        compute_seconds: The time of each call's busiest rank in its experts.
        compute_saved, wire_saved: The parts of those two times that lending saves.
        choices, dropped: The pairs of a token and an expert in one group, and those that a capacity drops.
        busiest_rows, mean_rows: The rows of each call's busiest rank, and those of the mean rank.
        rows_saved: `compute_saved`, in rows.
        busiest_rank: The busiest rank's rows over the mean, in the worst layer's mean call.
        own_experts: The experts that a rank would hold if none were redundant.
        redundant_experts, redundant_bytes: The further experts on a rank, and the size of their weights.
        saved_bytes: The received rows and the activations that a rank keeps for the backward pass.
        passing_bytes: The rows and activations of the largest layer that keeps none.
    """

    name: str
    config: Setting
    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0
    compute_seconds: float = 0
    compute_saved: float = 0
    wire_saved: float = 0
    choices: float = 0
    dropped: float = 0
    busiest_rows: float = 0
    mean_rows: float = 0
    rows_saved: float = 0
    busiest_rank: float = 0
    own_experts: float = 0
    redundant_experts: float = 0
    redundant_bytes: float = 0
    saved_bytes: float = 0
    passing_bytes: float = 0

    @property
    def is_exact(self) -> bool:
        return self.config.capacity_factor is None and self.config.wire_dtype is None

    @property
    def lending_seconds_saved(self) -> float:
        return self.compute_saved + self.wire_saved

    @property
    def total_seconds(self) -> float:
        return self.compute_seconds - self.lending_seconds_saved + self.seconds

    @property
    def skew(self) -> float:
        """The time of each call's busiest rank over the mean rank's, in rows, after lending and with its copies."""
        return (self.busiest_rows - self.rows_saved) / self.mean_rows if self.mean_rows else 1.0

    @property
    def buffer_bytes(self) -> float:
        return self.saved_bytes + self.passing_bytes

    @property
    def redundant_share(self) -> float:
        return self.redundant_experts / max(self.own_experts, 1e-9)

    def at_its_best(self) -> Self:
        """Returns this prediction, or that of `rebalance=False` if the default would lose time.

        The layer cannot know of a rate that the user gives. Ranks that compute faster than it assumes gain less from
        the same copies.
        """
        if self.lending_seconds_saved >= 0 or self.config.rebalance:
            return self
        config = dataclasses.replace(self.config, rebalance=False)
        return dataclasses.replace(self, config=config, compute_saved=0, wire_saved=0, rows_saved=0)

    def __add__(self, other: Self) -> Self:
        """Returns the price of both sets of layers together."""
        figures = {}
        for key, value in vars(self).items():
            if key in ("busiest_rank", "passing_bytes"):
                figures[key] = max(value, getattr(other, key))
            elif key not in ("name", "config"):
                figures[key] = value + getattr(other, key)
        return dataclasses.replace(self, **figures)


class LayerCost:
    """A layer's price on one expert-parallel group, under one expert map. All groups look alike.

    Throughout, `factor` is a capacity factor, or None.
    """

    def __init__(
        self,
        sampled: SampledCalls,
        calls: Calls,
        experts: int,
        expert_map: ExpertMap | None,
        cluster: TargetCluster,
        links: LinkProfile,
        hardware: Hardware,
    ) -> None:
        self._sampled = sampled
        self._calls = calls
        self._experts = experts
        self._cluster = cluster
        self._links = links
        self._hardware = hardware
        self._ranks = cluster.expert_parallel
        self._own_experts = math.ceil(experts / self._ranks)
        self._per_rank = len(expert_map[0]) if expert_map else self._own_experts
        self._expert_of_slot = np.concatenate(expert_map).astype(int) if expert_map else None
        self._source_of_member = sampled.source_of_member(self._ranks)
        self._known: dict[tuple, object] = {}

    def predict(self, name: str, config: Setting) -> Prediction:
        calls, factor, stages = self._calls, config.capacity_factor, self._cluster.stages
        rows_by_rank = self._once(self._rows_by_rank, factor)
        if config.max_tokens is None:
            hops, expert_rows = self._once(self._hops, factor, self._takes_two_hops(config)), rows_by_rank
        else:
            hops, expert_rows = self._padded(config, config.max_tokens)
        of_tokens = self._traffic_of_tokens(config, hops)
        traffic = of_tokens.plus(1, self._once(self._other_traffic, config.max_tokens is None))
        busiest_rows, mean_rows, compute_seconds = self._once(self._compute, factor)

        gain, following = self._lending(config)
        wire_saved = 0 - following.seconds_added
        if following.share_left < 1:
            wire_saved = of_tokens.seconds - self._traffic_of_tokens(config, hops, following.share_left).seconds
        row_seconds = ExpertWork(calls.expert_parameters, calls.wire.item_bytes).row_seconds(self._hardware)

        activation_bytes = 2 / 3 * calls.expert_bytes / calls.wire.hidden  # A gated expert has two of ffn's width.
        received_rows = sum(hop.received for hop in hops)
        buffers = np.max(received_rows * calls.wire.rows(config.wire_dtype).dispatch + expert_rows * activation_bytes)
        keeps_buffers = calls.passes.backward > calls.passes.recomputed

        choices = self._once(self._rows_by_rank, None).sum()
        dropped = 0 if factor is None else max(choices - rows_by_rank.sum(), 0)
        redundant_experts = self._per_rank - self._own_experts
        return Prediction(
            name,
            config,
            inter_node_bytes=traffic.inter_node_bytes,
            intra_node_bytes=traffic.intra_node_bytes,
            seconds=traffic.seconds,
            compute_seconds=compute_seconds,
            compute_saved=gain.seconds_saved,
            wire_saved=wire_saved,
            choices=choices * calls.passes.forward,
            dropped=dropped * calls.passes.forward,
            busiest_rows=busiest_rows,
            mean_rows=mean_rows,
            rows_saved=gain.seconds_saved / row_seconds if row_seconds else 0,
            busiest_rank=rows_by_rank.max() / max(rows_by_rank.mean(), 1),
            own_experts=self._own_experts / stages,
            redundant_experts=redundant_experts / stages,
            redundant_bytes=redundant_experts * calls.expert_bytes / stages,
            saved_bytes=buffers / stages if keeps_buffers else 0,
            passing_bytes=0 if keeps_buffers else buffers,
        )

    def lending(self, config: Setting) -> LendingGain:
        gain, _ = self._lending(config)
        return gain

    def _once(self, method: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Returns the method's result, which is computed only the first time, since settings have much in common.

        `functools.cache` on the method would keep every layer's matrices alive.
        """
        key = (method.__name__, *arguments)
        if key not in self._known:
            self._known[key] = method(*arguments)
        return cast(_Result, self._known[key])

    def _takes_two_hops(self, config: Setting) -> bool:
        nodes = self._cluster.node_sizes
        if config.hierarchical is None:
            return can_relay(nodes) and prefers_two_hops(nodes, self._links, self._calls.wire.top_k)
        return can_relay(nodes) and config.hierarchical

    def _by_slot(self, load: np.ndarray) -> np.ndarray:
        """Turns `[row, expert]` into `[row, physical expert]`. An expert's instances share its tokens equally."""
        if self._expert_of_slot is not None:
            load = (load / np.bincount(self._expert_of_slot))[:, self._expert_of_slot]
        by_slot = np.zeros((len(load), self._ranks * self._per_rank))  # The last slots may be unused.
        by_slot[:, : load.shape[1]] = load
        return by_slot

    def _choices(self, factor: float | None) -> np.ndarray:
        """Returns the choices of a mean call, as `[source, rank]`."""
        return _sums(self._by_slot(self._sampled.mean_load(factor, self._ranks)), self._per_rank)

    def _rows_by_rank(self, factor: float | None) -> np.ndarray:
        """Returns each rank's expert rows in a mean call."""
        return np.bincount(self._source_of_member) @ self._once(self._choices, factor)

    def _rows(self, factor: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of a mean call, as `[source, rank]` and as `[source, node]`.

        The loads give the choices for each place, and the routes say how many tokens make so many choices.
        """
        routes, per_node = self._sampled.kept_routes(factor, self._expert_of_slot), self._cluster.members_per_node
        to_rank, to_node = rows_per_choice(routes, self._per_rank, per_node, self._ranks)
        choices = self._once(self._choices, factor)
        return choices * to_rank, _sums(choices, per_node) * to_node

    def _hops(self, factor: float | None, two_hops: bool) -> list[Hop]:
        if self._ranks == 1:
            return []
        to_rank, to_node = self._once(self._rows, factor)
        if two_hops:
            return relayed_hops(self._cluster, to_rank, to_node, self._source_of_member)
        return [flat_hop(self._cluster, to_rank, self._source_of_member)]

    def _padded(self, config: Setting, longest: int) -> tuple[list[Hop], np.ndarray]:
        """Returns the hops and each rank's expert rows, which are sized for the worst routing of `longest` tokens."""
        factor, top_k, per_rank = config.capacity_factor, self._calls.wire.top_k, self._per_rank
        per_expert = longest if factor is None else capacity(factor, longest, top_k, self._experts)
        expert_rows = self._ranks * min(longest * min(top_k, per_rank), per_expert * per_rank)
        to_rank = min(longest, per_expert * per_rank)
        to_node = min(longest, per_expert * per_rank * self._cluster.members_per_node)
        hops = equal_hops(self._cluster, to_rank, to_node if self._takes_two_hops(config) else None)
        return hops, np.full(self._ranks, float(expert_rows))

    def _traffic_of_tokens(self, config: Setting, hops: list[Hop], share: float = 1) -> Traffic:
        """Returns the traffic of a step, in which a mean call sends `share` of the rows in `hops`."""
        passes, rows = self._calls.passes, self._calls.wire.rows(config.wire_dtype)
        size = 1 if config.padded else passes.training_size
        forward = passes.forward + size * passes.recomputed
        times_and_bytes = [
            (forward, rows.dispatch),
            (forward, rows.combine),
            (size * passes.backward, rows.combine_backward),
            (size * passes.returning, rows.dispatch_backward),
            (size * (passes.backward - passes.returning), rows.dispatch_backward - rows.combine),  # the gates alone
        ]
        exchanges = sum(times for times, _ in times_and_bytes)
        mean_row_bytes = sum(times * row_bytes for times, row_bytes in times_and_bytes) / exchanges
        return Traffic().plus(exchanges, traffic_of(hops, share * mean_row_bytes, self._links))

    def _other_traffic(self, exchanges_counts: bool) -> Traffic:
        """Returns a step's exchanges of counts, and those of the gradients of redundant experts."""
        passes, cluster, total = self._calls.passes, self._cluster, Traffic()
        if exchanges_counts:
            numbers = _NUMBERS_BESIDE_COUNTS + cluster.members_per_node + self._ranks * self._per_rank
            counts = traffic_of(equal_hops(cluster, 1), 4 * numbers, self._links)
            total = total.plus(passes.forward + passes.recomputed, counts)
        slots = self._expert_of_slot
        if slots is not None and len(slots) > self._experts and self._calls.trains_experts:
            hop = self._once(self._hop_of_gradients)
            total = total.plus(passes.backward, traffic_of([hop], self._calls.gradient_bytes, self._links))
        return total

    def _hop_of_gradients(self) -> Hop:
        """Returns the hop in which the instances of redundant experts send each other their gradients."""
        ranks, expert_of_slot = self._ranks, self._expert_of_slot
        assert expert_of_slot is not None
        holds = np.zeros((ranks, self._experts), np.float32)
        holds[np.arange(len(expert_of_slot)) // self._per_rank, expert_of_slot] = 1
        in_common = np.zeros((ranks, ranks))
        for held in expert_of_slot.reshape(ranks, -1).T:
            in_common += holds[:, held]
        return flat_hop(self._cluster, in_common, np.arange(ranks))

    def _group_loads(self, factor: float | None) -> np.ndarray:
        return self._by_slot(self._sampled.group_loads(factor, self._ranks))

    def _compute(self, factor: float | None) -> tuple[float, float, float]:
        """Returns the rows of each call's busiest rank, those of its mean rank, and the former's seconds in a step."""
        calls = self._calls
        loads = self._once(self._group_loads, factor)
        sweep = ExpertWork(calls.expert_parameters, calls.wire.item_bytes)
        computing = loads * sweep.row_seconds(self._hardware)
        reading = np.minimum(loads, 1) * sweep.least_seconds(self._hardware)
        rows, seconds = (_sums(of, self._per_rank) * calls.sweeps for of in (loads, np.maximum(computing, reading)))
        return rows.max(1).mean(), rows.mean(), seconds.max(1).mean()

    def _lending_plans(self, rebalance: bool | None, factor: float | None) -> LendingPlans:
        loads = self._once(self._group_loads, factor)
        return LendingPlans(loads, self._calls, self._cluster, self._links, self._hardware, rebalance)

    def _lending(self, config: Setting) -> tuple[LendingGain, TokensFollowing]:
        may_lend = not config.padded if config.rebalance is None else config.rebalance
        if not (may_lend and self._ranks > 1 and self._calls.expert_parameters):
            return LendingGain(config.rebalance), TokensFollowing()
        rows = self._calls.wire.rows(config.wire_dtype)
        plans = self._once(self._lending_plans, config.rebalance, config.capacity_factor)
        return plans.outcome(
            self._takes_two_hops(config), (rows.dispatch + rows.combine) * self._calls.passes_of_a_call
        )


def _sums(values: np.ndarray, width: int) -> np.ndarray:
    """Adds up each `width` columns. A product does that far faster than a sum over a short axis."""
    return (values.reshape(-1, width) @ np.ones(width)).reshape(len(values), -1)
