"""One layer's price on a cluster: its busiest rank's compute, its exchanges by the alpha-beta model, and its memory."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ...dispatch.config import DispatchConfig
from ...dispatch.counts import CallInfo
from ...dispatch.layout import Layout
from ...dispatch.lending.decision import Compute
from ...dispatch.padded import padded_plan
from ...dispatch.plan import Needs
from ...kernels import Buckets, select_kernels
from ...links import LinkProfile
from ...pricing.alpha_beta import all_to_all_seconds
from .affinity import physical_routes
from .calls import Calls
from .cluster import TargetCluster
from .lending_gain import LendingGain, gain_in_a_call
from .sampling import SampledCalls

_GPU_MEMORY_RATE, _CPU_MEMORY_RATE = 3e12, 1e10  # bytes a second, at which the weights are read


@dataclass(frozen=True)
class Prediction:
    """For one step. Bytes sent are over the whole cluster, memory is on one rank, and no time is taken as hidden."""

    name: str
    config: DispatchConfig
    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0  # on the wire
    compute_seconds: float = 0  # of the busiest rank's experts, call by call
    compute_saved: float = 0  # of those seconds, by the lending of `rebalance=None`
    wire_saved: float = 0
    choices: float = 0
    dropped: float = 0
    busiest_rows: float = 0  # call by call
    busiest_rank: float = 0  # in the worst layer's mean call: its rows over the mean
    own_experts: float = 0  # on a rank, if none were redundant
    redundant_experts: float = 0
    redundant_bytes: float = 0  # of their weights
    saved_bytes: float = 0  # the received rows and the activations that wait for the backward pass
    passing_bytes: float = 0  # those of the largest layer, if it keeps none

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
        """Of two sets of layers."""
        pairs = {key: (value, getattr(other, key)) for key, value in list(vars(self).items())[2:]}
        sums: dict[str, Any] = {
            key: max(pair) if key in ("busiest_rank", "passing_bytes") else sum(pair) for key, pair in pairs.items()
        }
        return dataclasses.replace(self, **sums)


class _Rows(NamedTuple):
    """Those of a mean call, from each member of the group."""

    to_experts: np.ndarray  # [member, rank]: a row for each choice
    to_rank: np.ndarray  # [member, rank]: a row for each token
    to_node: np.ndarray  # [member, node]


def flops_of(dtype: torch.dtype, links: LinkProfile, tflops: float | None) -> float:
    """By default, what the layer assumes when it decides whether to lend."""
    return tflops * 1e12 if tflops else 2 / Compute(1, dtype, Needs(), links.backend == "gloo").seconds_per_row


class LayerCost:
    """On one expert-parallel group, under one expert map. All groups look alike."""

    def __init__(
        self,
        sampled: SampledCalls,
        calls: Calls,
        cluster: TargetCluster,
        layout: Layout,
        tflops: float | None,
    ) -> None:
        assert layout.hierarchy.links is not None
        self._sampled, self._calls, self._cluster, self._layout = sampled, calls, cluster, layout
        self._links = layout.hierarchy.links
        self._flops = flops_of(calls.wire.dtype, self._links, tflops)
        self._expert_of_slot = np.concatenate(layout.experts_by_rank).astype(int)
        self._known: dict[tuple, Any] = {}

    def _once(self, method: Any, *arguments: Any) -> Any:
        """Settings have much in common. A cache on the method would keep every layer's matrices alive."""
        if (key := (method.__name__, *arguments)) not in self._known:
            self._known[key] = method(*arguments)
        return self._known[key]

    def _by_slot(self, load: np.ndarray) -> np.ndarray:
        """From `[row, expert]` to `[row, physical expert]`. An expert's instances share its tokens equally."""
        shares = (load / np.bincount(self._expert_of_slot))[:, self._expert_of_slot]
        return np.pad(shares, [(0, 0), (0, self._layout.physical_experts - shares.shape[1])])  # for unused slots

    def _rows(self, factor: float | None) -> _Rows:
        layout, sampled, ids = self._layout, self._sampled, self._sampled.kept_routes(factor)
        sources, length, top_k = ids.shape
        ids = ids.reshape(-1, top_k)
        physical = torch.from_numpy(ids if layout.expert_map is None else physical_routes(self._expert_of_slot, ids))
        load, kernels = self._by_slot(sampled.mean_load(factor)), select_kernels(None, physical.device)

        def to_each(count: int) -> tuple[np.ndarray, np.ndarray]:
            buckets, choices = Buckets(0, layout.physical_experts // count, count), load.reshape(sources, count, -1)
            tokens, chosen = kernels.count(physical, buckets, length, sources).numpy().swapaxes(0, 1)
            deduplicated = choices.sum(2) * np.where(chosen, tokens / np.maximum(chosen, 1), 1)
            return choices.sum(2)[sampled.source_of_member], deduplicated[sampled.source_of_member]

        return _Rows(*to_each(layout.ranks), to_each(len(layout.hierarchy.node_sizes))[1])

    def _hops(self, factor: float | None, hops: int) -> list[np.ndarray]:
        rows = self._once(self._rows, factor)
        return self._between_members(rows.to_rank, rows.to_node, hops)

    def _between_members(self, to_rank: np.ndarray, to_node: np.ndarray, hops: int) -> list[np.ndarray]:
        """For each hop, the rows from member to member."""
        matrices = [to_rank.copy() for _ in range(hops)]
        if hops == 2:
            nodes, local = np.arange(to_node.shape[1]), np.arange(self._cluster.members_per_node)
            across, inside = np.zeros((2, len(nodes), len(local), len(nodes), len(local)))
            # A rank relays for those that have its own place in their nodes.
            across[:, local, :, local] = to_node.reshape(len(nodes), len(local), -1).swapaxes(0, 1)
            inside[nodes, :, nodes] = to_rank.reshape(across.shape).sum(0).swapaxes(0, 1)
            matrices = [across.reshape(to_rank.shape), inside.reshape(to_rank.shape)]
        for matrix in matrices:
            np.fill_diagonal(matrix, 0)
        return matrices

    def _padded_hops(self, splits: list[int]) -> list[np.ndarray]:
        size, nodes = self._layout.ranks, len(self._layout.hierarchy.node_sizes)
        hops = self._between_members(np.ones((size, size)), np.ones((size, nodes)), len(splits))
        return [(rows > 0) * float(split) for rows, split in zip(hops, splits, strict=True)]

    def _exchanges(self, config: DispatchConfig, hops: list[np.ndarray]) -> np.ndarray:
        """The bytes between nodes and inside them, and the seconds."""
        calls, layout, (forward, recomputed, backward, returning, scale) = self._calls, self._layout, self._calls.passes
        wire, scale = dataclasses.replace(calls.wire, narrow=config.wire_dtype), 1 if config.padded else scale
        passes = [
            (forward + scale * recomputed, wire.to_experts(with_metadata=True)),
            (forward + scale * recomputed, wire.from_experts()),
            (scale * backward, wire.to_experts(with_metadata=False)),
            (scale * returning, wire.from_experts(gates=True)),
            (scale * (backward - returning), wire.from_experts(rows=False, gates=True)),
        ]
        exchanges = sum(times for times, _ in passes)
        row_bytes = sum(times * form.row_bytes for times, form in passes) / exchanges
        total = np.zeros(3)
        for rows in hops:
            total += exchanges * _exchange(rows * row_bytes, self._cluster, self._links)
        if config.max_tokens is None:
            message = 4 * (len(CallInfo._fields) + 3 + self._cluster.members_per_node + layout.physical_experts)
            total += (forward + recomputed) * _exchange_of_counts(message, self._cluster, self._links)
        if layout.has_redundant_experts and calls.needs.experts:
            total += backward * self._once(self._exchange_of_gradients)
        return total

    def _exchange_of_gradients(self) -> np.ndarray:
        size, expert = self._layout.ranks, self._expert_of_slot
        holds = np.zeros((size, self._layout.num_experts), np.float32)
        holds[np.arange(len(expert)) // self._layout.experts_per_rank, expert] = 1
        shared = np.zeros((size, size))
        for held in expert.reshape(size, -1).T:
            shared += holds[:, held]
        np.fill_diagonal(shared, 0)
        return _exchange(shared * self._calls.gradient_bytes, self._cluster, self._links)

    def _group_loads(self, factor: float | None) -> np.ndarray:
        return self._by_slot(self._sampled.group_loads(factor))

    def _compute(self, factor: float | None) -> tuple[float, float]:
        """The busiest rank's rows and seconds."""
        calls, loads = self._calls, self._once(self._group_loads, factor)
        loads = loads.reshape(len(loads), self._layout.ranks, -1)
        rate = _CPU_MEMORY_RATE if self._links.backend == "gloo" else _GPU_MEMORY_RATE
        # With few rows, an expert takes as long as reading its weights does.
        reading = np.minimum(loads, 1) * calls.expert_bytes / rate
        seconds = np.maximum(loads * (2 * calls.expert_parameters / self._flops), reading)
        return loads.sum(2).max(1).mean() * calls.arithmetic, seconds.sum(2).max(1).mean() * calls.arithmetic

    def lending(self, rebalance: bool | None) -> LendingGain:
        return self._once(self._lending, rebalance, None)[0]

    def _lending(self, rebalance: bool | None, factor: float | None) -> tuple[LendingGain, np.ndarray]:
        calls, layout = self._calls, dataclasses.replace(self._layout, config=DispatchConfig(rebalance=rebalance))
        compute = Compute(calls.expert_parameters, calls.wire.dtype, calls.needs, self._links.backend == "gloo")
        speed = self._flops / flops_of(calls.wire.dtype, self._links, None)
        gain, moved = gain_in_a_call(layout, self._once(self._group_loads, factor), compute, calls.wire.top_k, speed)
        times = calls.arithmetic / (1 + any(calls.needs) + bool(calls.needs.experts))
        sent, saved = gain.lent_bytes * times * self._cluster.groups, gain.seconds_saved * times
        return dataclasses.replace(gain, lent_bytes=sent, seconds_saved=saved), moved

    def _hops_after_lending(self, rebalance: bool | None, factor: float | None, hops: int) -> list[np.ndarray]:
        """Tokens follow the copies. The rows change by as much as they would if choices were independent."""
        rows, moved = self._once(self._rows, factor), self._once(self._lending, rebalance, factor)[1]
        tokens, top_k, size = self._calls.tokens, self._calls.wire.top_k, self._layout.ranks

        def changed(before: np.ndarray) -> np.ndarray:
            choices = np.array([rows.to_experts.sum(0), rows.to_experts.sum(0) + moved])
            shares = choices.reshape(2, before.shape[1], -1).sum(2) / (size * tokens * top_k)
            missed = (1 - shares.clip(0, 1)) ** top_k
            return (before + tokens * (missed[0] - missed[1])).clip(0, tokens)

        return self._between_members(changed(rows.to_rank), changed(rows.to_node), hops)

    def _saved_by_lending(self, config: DispatchConfig, hops: int, seconds: float) -> tuple[float, float]:
        """Of the compute, and of the `seconds` on the wire."""
        gain, moved = self._once(self._lending, config.rebalance, config.capacity_factor)
        if not moved.any():
            return gain.seconds_saved, 0
        after = self._once(self._hops_after_lending, config.rebalance, config.capacity_factor, hops)
        return gain.seconds_saved, seconds - self._exchanges(config, after)[2]

    def predict(self, name: str, config: DispatchConfig) -> Prediction:
        calls, factor, stages = self._calls, config.capacity_factor, self._cluster.stages
        layout = dataclasses.replace(self._layout, config=config)
        expert_rows = work = self._once(self._rows, factor).to_experts.sum(0)
        if config.max_tokens is None:
            hops = self._once(self._hops, factor, len(layout.levels(calls.wire.top_k)))
        else:
            (chunk,) = padded_plan(layout, config.max_tokens, calls.wire.top_k, 1, Needs()).chunks
            hops, expert_rows = self._padded_hops([hop.spacing for hop in chunk.hops]), chunk.expert_rows
        across, inside, seconds = self._exchanges(config, hops)

        row = dataclasses.replace(calls.wire, narrow=config.wire_dtype).to_experts(with_metadata=True)
        activations = 2 / 3 * calls.expert_bytes / calls.wire.hidden  # of a gated expert's row
        buffers = np.max(sum(rows.sum(0) for rows in hops) * row.row_bytes + expert_rows * activations)
        is_saved = calls.passes.backward > calls.passes.recomputed
        own, choices = -(-layout.num_experts // layout.ranks), self._once(self._rows, None).to_experts.sum()
        busiest_rows, compute_seconds = self._once(self._compute, factor)
        may_lend = layout.may_lend and calls.expert_parameters
        saved = self._saved_by_lending(config, len(hops), seconds) if may_lend else (0, 0)
        return Prediction(
            name,
            config,
            inter_node_bytes=across,
            intra_node_bytes=inside,
            seconds=seconds,
            compute_seconds=compute_seconds,
            compute_saved=saved[0],
            wire_saved=saved[1],
            choices=choices * calls.passes.forward,
            dropped=max(choices - work.sum(), 0) * calls.passes.forward * (factor is not None),
            busiest_rows=busiest_rows,
            busiest_rank=work.max() / max(work.mean(), 1),
            own_experts=own / stages,
            redundant_experts=(layout.experts_per_rank - own) / stages,
            redundant_bytes=(layout.experts_per_rank - own) * calls.expert_bytes / stages,
            saved_bytes=buffers * is_saved / stages,
            passing_bytes=buffers * (not is_saved),
        )


def _exchange(sent: np.ndarray, cluster: TargetCluster, links: LinkProfile) -> np.ndarray:
    nodes, per_node = cluster.node_of_member, cluster.members_per_node
    between = sent.reshape(-1, per_node, len(sent)).sum(1).reshape(nodes[-1] + 1, -1, per_node).sum(2)
    inside = between.trace()
    np.fill_diagonal(between, 0)
    seconds = all_to_all_seconds(sent, nodes.tolist(), links)
    return np.array([between.sum() * cluster.groups, inside * cluster.groups, seconds])


@functools.lru_cache(16)
def _exchange_of_counts(message: int, cluster: TargetCluster, links: LinkProfile) -> np.ndarray:
    return _exchange(message * (1 - np.eye(cluster.expert_parallel)), cluster, links)
