"""One layer's price on a cluster: its busiest rank's compute, its exchanges by the alpha-beta model, and its memory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar, TypeVarTuple, cast

import numpy as np
import torch

from ...dispatch.config import DispatchConfig
from ...dispatch.counts import CallInfo
from ...dispatch.hops import path_of
from ...dispatch.layout import Layout
from ...dispatch.lending.decision import Compute
from ...dispatch.padded import padded_plan
from ...dispatch.plan import Needs
from ...kernels import Buckets, select_kernels
from ...links import LinkProfile
from ...pricing.alpha_beta import all_to_all_seconds
from ...pricing.dispatch import share_choosing
from ...pricing.experts import ExpertWork
from ...pricing.hardware import Hardware
from .affinity import physical_routes
from .calls import Calls
from .cluster import TargetCluster
from .lending_gain import LendingGain, gain_in_a_call
from .sampling import SampledCalls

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
        busiest_rows: The rows of each call's busiest rank.
        busiest_rank: The busiest rank's rows over the mean, in the worst layer's mean call.
        own_experts: The experts that a rank would hold if none were redundant.
        redundant_experts, redundant_bytes: The further experts on a rank, and the size of their weights.
        saved_bytes: The received rows and the activations that a rank keeps for the backward pass.
        passing_bytes: The rows and activations of the largest layer that keeps none.
    """

    name: str
    config: DispatchConfig
    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0
    compute_seconds: float = 0
    compute_saved: float = 0
    wire_saved: float = 0
    choices: float = 0
    dropped: float = 0
    busiest_rows: float = 0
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
    def buffer_bytes(self) -> float:
        return self.saved_bytes + self.passing_bytes

    @property
    def redundant_share(self) -> float:
        return self.redundant_experts / max(self.own_experts, 1e-9)

    def __add__(self, other: Self) -> Self:
        """Returns the price of both sets of layers together."""
        figures = {}
        for key, value in vars(self).items():
            if key in ("busiest_rank", "passing_bytes"):
                figures[key] = max(value, getattr(other, key))
            elif key not in ("name", "config"):
                figures[key] = value + getattr(other, key)
        return dataclasses.replace(self, **figures)


class _Rows(NamedTuple):
    """The rows that each member of the group sends in a mean call."""

    to_experts: np.ndarray  # [member, rank], with a row for each choice
    to_rank: np.ndarray  # [member, rank], with a row for each token
    to_node: np.ndarray  # [member, node]


class _Traffic(NamedTuple):
    """The bytes that some exchanges send over the whole cluster, and their time."""

    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0

    def plus(self, times: float, other: "_Traffic") -> "_Traffic":
        return _Traffic(*(figure + times * added for figure, added in zip(self, other, strict=True)))


class LayerCost:
    """A layer's price on one expert-parallel group, under one expert map. All groups look alike.

    Throughout, `factor` is a capacity factor, or None.
    """

    def __init__(
        self, sampled: SampledCalls, calls: Calls, cluster: TargetCluster, layout: Layout, hardware: Hardware
    ) -> None:
        assert layout.hierarchy.links is not None
        self._sampled = sampled
        self._calls = calls
        self._cluster = cluster
        self._layout = layout
        self._hardware = hardware
        self._links = layout.hierarchy.links
        self._expert_of_slot = np.concatenate(layout.experts_by_rank).astype(int)
        self._known: dict[tuple, object] = {}

    def predict(self, name: str, config: DispatchConfig) -> Prediction:
        calls, factor, stages = self._calls, config.capacity_factor, self._cluster.stages
        layout = dataclasses.replace(self._layout, config=config)
        rows_by_rank = self._once(self._rows, factor).to_experts.sum(0)
        if config.max_tokens is None:
            hops = self._once(self._hops, factor, len(layout.levels(calls.wire.top_k)))
            expert_rows = rows_by_rank
        else:
            (chunk,) = padded_plan(layout, config.max_tokens, calls.wire.top_k, 1, Needs()).chunks
            path = path_of(chunk, layout.levels(calls.wire.top_k))
            hops = self._padded_hops([hop.spacing for hop in path.hops])
            expert_rows = chunk.expert_rows
        traffic = self._traffic(config, hops)
        busiest_rows, compute_seconds = self._once(self._compute, factor)

        compute_saved = wire_saved = 0.0
        if layout.may_lend and calls.expert_parameters:
            compute_saved, wire_saved = self._saved_by_lending(config, len(hops), traffic.seconds)

        row = dataclasses.replace(calls.wire, narrow=config.wire_dtype).to_experts(with_metadata=True)
        activation_bytes = (
            2 / 3 * calls.expert_bytes / calls.wire.hidden
        )  # A gated expert's row has two of ffn's width.
        received_rows = sum(rows.sum(0) for rows in hops)
        buffers = np.max(received_rows * row.row_bytes + expert_rows * activation_bytes)
        keeps_buffers = calls.passes.backward > calls.passes.recomputed

        choices = self._once(self._rows, None).to_experts.sum()
        dropped = 0 if factor is None else max(choices - rows_by_rank.sum(), 0)
        own_experts = math.ceil(layout.num_experts / layout.ranks)
        redundant_experts = layout.experts_per_rank - own_experts
        return Prediction(
            name,
            config,
            inter_node_bytes=traffic.inter_node_bytes,
            intra_node_bytes=traffic.intra_node_bytes,
            seconds=traffic.seconds,
            compute_seconds=compute_seconds,
            compute_saved=compute_saved,
            wire_saved=wire_saved,
            choices=choices * calls.passes.forward,
            dropped=dropped * calls.passes.forward,
            busiest_rows=busiest_rows,
            busiest_rank=rows_by_rank.max() / max(rows_by_rank.mean(), 1),
            own_experts=own_experts / stages,
            redundant_experts=redundant_experts / stages,
            redundant_bytes=redundant_experts * calls.expert_bytes / stages,
            saved_bytes=buffers / stages if keeps_buffers else 0,
            passing_bytes=0 if keeps_buffers else buffers,
        )

    def lending(self, rebalance: bool | None) -> LendingGain:
        gain, _ = self._once(self._lending, rebalance, None)
        return gain

    def _once(self, method: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Returns the method's result, which is computed only the first time, since settings have much in common.

        `functools.cache` on the method would keep every layer's matrices alive.
        """
        key = (method.__name__, *arguments)
        if key not in self._known:
            self._known[key] = method(*arguments)
        return cast(_Result, self._known[key])

    def _by_slot(self, load: np.ndarray) -> np.ndarray:
        """Turns `[row, expert]` into `[row, physical expert]`. An expert's instances share its tokens equally."""
        shares = (load / np.bincount(self._expert_of_slot))[:, self._expert_of_slot]
        unused_slots = self._layout.physical_experts - shares.shape[1]
        return np.pad(shares, [(0, 0), (0, unused_slots)])

    def _rows(self, factor: float | None) -> _Rows:
        layout, sampled = self._layout, self._sampled
        routes = sampled.kept_routes(factor)
        sources, length, top_k = routes.shape
        routes = routes.reshape(-1, top_k)
        if layout.expert_map is not None:
            routes = physical_routes(self._expert_of_slot, routes)
        ids = torch.from_numpy(routes)
        kernels = select_kernels(None, ids.device)
        load = self._by_slot(sampled.mean_load(factor))

        def choices_for(places: int) -> np.ndarray:
            return load.reshape(sources, places, -1).sum(2)

        def deduplicated(places: int) -> np.ndarray:
            """The loads give the choices for each place, and the routes say how many tokens make so many choices."""
            buckets = Buckets(0, layout.physical_experts // places, places)
            tokens, choices = kernels.count(ids, buckets, length, sources).numpy().swapaxes(0, 1)
            return choices_for(places) * np.where(choices, tokens / np.maximum(choices, 1), 1)

        members = sampled.source_of_member
        return _Rows(
            to_experts=choices_for(layout.ranks)[members],
            to_rank=deduplicated(layout.ranks)[members],
            to_node=deduplicated(len(layout.hierarchy.node_sizes))[members],
        )

    def _hops(self, factor: float | None, hops: int) -> list[np.ndarray]:
        rows = self._once(self._rows, factor)
        return self._between_members(rows.to_rank, rows.to_node, hops)

    def _between_members(self, to_rank: np.ndarray, to_node: np.ndarray, hops: int) -> list[np.ndarray]:
        """Returns the rows from member to member, as a matrix for each of 0, 1 or 2 hops."""
        if hops == 0:
            return []
        if hops == 1:
            matrices = [to_rank.copy()]
        else:
            nodes, local = np.arange(to_node.shape[1]), np.arange(self._cluster.members_per_node)
            across, inside = np.zeros((2, len(nodes), len(local), len(nodes), len(local)))
            # A rank relays for the ranks that have its local index in their nodes.
            across[:, local, :, local] = to_node.reshape(len(nodes), len(local), -1).swapaxes(0, 1)
            inside[nodes, :, nodes] = to_rank.reshape(across.shape).sum(0).swapaxes(0, 1)
            matrices = [across.reshape(to_rank.shape), inside.reshape(to_rank.shape)]
        for matrix in matrices:
            np.fill_diagonal(matrix, 0)
        return matrices

    def _padded_hops(self, splits: list[int]) -> list[np.ndarray]:
        """Returns the matrices in which every pair that a hop joins exchanges that hop's split."""
        ranks, nodes = self._layout.ranks, len(self._layout.hierarchy.node_sizes)
        hops = self._between_members(np.ones((ranks, ranks)), np.ones((ranks, nodes)), len(splits))
        return [np.where(rows > 0, float(split), 0.0) for rows, split in zip(hops, splits, strict=True)]

    def _traffic(self, config: DispatchConfig, hops: list[np.ndarray]) -> _Traffic:
        """Returns the traffic of a step, in which the tokens of a mean call travel as `hops` says."""
        layout, passes = self._layout, self._calls.passes
        wire = dataclasses.replace(self._calls.wire, narrow=config.wire_dtype)
        size = 1 if config.padded else passes.training_size
        forward = passes.forward + size * passes.recomputed
        times_and_formats = [
            (forward, wire.to_experts(with_metadata=True)),
            (forward, wire.from_experts()),
            (size * passes.backward, wire.to_experts(with_metadata=False)),
            (size * passes.returning, wire.from_experts(gates=True)),
            (size * (passes.backward - passes.returning), wire.from_experts(rows=False, gates=True)),
        ]
        exchanges = sum(times for times, _ in times_and_formats)
        mean_row_bytes = sum(times * form.row_bytes for times, form in times_and_formats) / exchanges
        total = _Traffic()
        for rows in hops:
            total = total.plus(exchanges, _exchange(rows * mean_row_bytes, self._cluster, self._links))
        if config.max_tokens is None:
            numbers = len(CallInfo._fields) + 3 + self._cluster.members_per_node + layout.physical_experts
            counts = _exchange_of_counts(4 * numbers, self._cluster, self._links)
            total = total.plus(passes.forward + passes.recomputed, counts)
        if layout.has_redundant_experts and self._calls.needs.experts:
            total = total.plus(passes.backward, self._once(self._exchange_of_gradients))
        return total

    def _exchange_of_gradients(self) -> _Traffic:
        """Returns the traffic of the instances of redundant experts, which send each other their gradients."""
        ranks, expert_of_slot = self._layout.ranks, self._expert_of_slot
        holds = np.zeros((ranks, self._layout.num_experts), np.float32)
        holds[np.arange(len(expert_of_slot)) // self._layout.experts_per_rank, expert_of_slot] = 1
        in_common = np.zeros((ranks, ranks))
        for held in expert_of_slot.reshape(ranks, -1).T:
            in_common += holds[:, held]
        np.fill_diagonal(in_common, 0)
        return _exchange(in_common * self._calls.gradient_bytes, self._cluster, self._links)

    def _group_loads(self, factor: float | None) -> np.ndarray:
        return self._by_slot(self._sampled.group_loads(factor))

    def _compute(self, factor: float | None) -> tuple[float, float]:
        """Returns the rows and the seconds of each call's busiest rank, over a step."""
        calls = self._calls
        loads = self._once(self._group_loads, factor)
        loads = loads.reshape(len(loads), self._layout.ranks, -1)
        sweep = ExpertWork(calls.expert_parameters, calls.wire.dtype.itemsize)
        computing = loads * sweep.row_seconds(self._hardware)
        reading = np.minimum(loads, 1) * sweep.least_seconds(self._hardware)
        seconds = np.maximum(computing, reading)
        return loads.sum(2).max(1).mean() * calls.sweeps, seconds.sum(2).max(1).mean() * calls.sweeps

    def _lending(self, rebalance: bool | None, factor: float | None) -> tuple[LendingGain, np.ndarray]:
        """Returns the gain over a step, and the rows that each rank gains in a mean call."""
        calls = self._calls
        layout = dataclasses.replace(self._layout, config=DispatchConfig(rebalance=rebalance))
        cpu_threads = 1 if self._hardware.is_cpu else 0
        compute = Compute(calls.expert_parameters, calls.wire.dtype, calls.needs, cpu_threads)
        loads = self._once(self._group_loads, factor)
        gain, moved = gain_in_a_call(layout, loads, compute, calls.wire.top_k, self._hardware)
        times = calls.sweeps / compute.work.sweeps
        lent_bytes = gain.lent_bytes * times * self._cluster.groups
        return dataclasses.replace(gain, lent_bytes=lent_bytes, seconds_saved=gain.seconds_saved * times), moved

    def _hops_after_lending(self, rebalance: bool | None, factor: float | None, hops: int) -> list[np.ndarray]:
        """Returns the rows once tokens follow the copies. They change as they would if choices were independent."""
        rows = self._once(self._rows, factor)
        _, moved = self._once(self._lending, rebalance, factor)
        tokens, top_k = self._calls.tokens, self._calls.wire.top_k
        by_rank = rows.to_experts.sum(0)

        def reaching(choices_by_rank: np.ndarray, places: int) -> np.ndarray:
            shares = choices_by_rank.reshape(places, -1).sum(1) / (self._layout.ranks * tokens * top_k)
            return share_choosing(shares.clip(0, 1), top_k)

        def changed(before: np.ndarray) -> np.ndarray:
            places = before.shape[1]
            added = reaching(by_rank + moved, places) - reaching(by_rank, places)
            return (before + tokens * added).clip(0, tokens)

        return self._between_members(changed(rows.to_rank), changed(rows.to_node), hops)

    def _saved_by_lending(self, config: DispatchConfig, hops: int, wire_seconds: float) -> tuple[float, float]:
        """Returns the seconds that lending saves of the compute, and of `wire_seconds`."""
        gain, moved = self._once(self._lending, config.rebalance, config.capacity_factor)
        if not moved.any():
            return gain.seconds_saved, 0
        after = self._once(self._hops_after_lending, config.rebalance, config.capacity_factor, hops)
        return gain.seconds_saved, wire_seconds - self._traffic(config, after).seconds


def _exchange(sent: np.ndarray, cluster: TargetCluster, links: LinkProfile) -> _Traffic:
    """Returns the traffic of one all-to-all in every group. `sent` holds the bytes from member to member."""
    node_of_member, per_node = cluster.node_of_member, cluster.members_per_node
    from_nodes = sent.reshape(-1, per_node, len(sent)).sum(1)
    between_nodes = from_nodes.reshape(len(from_nodes), -1, per_node).sum(2)
    inside = between_nodes.trace()
    np.fill_diagonal(between_nodes, 0)
    return _Traffic(
        inter_node_bytes=between_nodes.sum() * cluster.groups,
        intra_node_bytes=inside * cluster.groups,
        seconds=all_to_all_seconds(sent, node_of_member.tolist(), links),
    )


@functools.lru_cache(16)
def _exchange_of_counts(message_bytes: int, cluster: TargetCluster, links: LinkProfile) -> _Traffic:
    return _exchange(message_bytes * (1 - np.eye(cluster.expert_parallel)), cluster, links)
