"""What a trace's routes would cost on another cluster, by the planner that runs and the alpha-beta model."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..collectives import all_to_all_seconds
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import EXPERT_ROWS, CallInfo, Counts, count_table
from ..dispatch.layout import Layout
from ..dispatch.padded import padded_plan
from ..dispatch.plan import Hop, Needs
from ..dispatch.planner import chunk_count
from ..dispatch.rebalancing import Compute
from ..dispatch.wire import Wire
from ..kernels import select_kernels
from ..links import LinkProfile
from ..placement.expert_map import to_physical
from ..placement.placement import Placement
from ..routing.capacity import capacity
from .cluster import TargetCluster
from .figures import training_size
from .lending_gain import LendingGain, loads_by_call
from .summary import Summary
from .trace import Sample

_CPU = torch.device("cpu")
_LEAST_GAIN = 0.02  # Below this, the simpler setting wins.


@dataclass
class Prediction:
    """For one step, over the whole cluster. `seconds` is time on the wire, before any is hidden."""

    name: str
    config: DispatchConfig
    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0
    choices: float = 0
    dropped: float = 0
    busiest_rank: float = 0  # in the worst layer: its rows over the mean

    @property
    def is_exact(self) -> bool:
        return self.config.capacity_factor is None and self.config.wire_dtype is None


class _Calls(NamedTuple):
    """What one rank's calls of a layer look like."""

    wire: Wire
    tokens: int  # in a call
    longest: int
    expert_bytes: int
    expert_parameters: int
    training_size: float  # a trained call's tokens over `tokens`
    #: In a step: forward passes, recomputations, backward passes, and those that return the tokens' gradients.
    forward: float
    recomputed: float
    backward: float
    returning: float


@dataclass
class Predictor:
    summary: Summary
    cluster: TargetCluster
    links: LinkProfile
    placement: Placement
    capacity_factor: float = 1.25
    tokens: int | None = None
    hidden: int | None = None
    dtype: torch.dtype | None = None
    ffn: int | None = None

    def __post_init__(self) -> None:
        if unknown := [name for name in self.placement.layers if name not in self.summary.names]:
            raise ValueError(f"the placement has the layer {unknown[0]!r}, but the trace's are {self.summary.names}")
        called = self.summary.totals["calls"].sum(1)
        self._calls = {name: self._describe(n) for n, name in enumerate(self.summary.names) if called[n]}
        if not self._calls:
            raise ValueError("no layer ran in these steps of the trace")

    def _describe(self, layer: int) -> _Calls:
        totals = {name: values[layer] for name, values in self.summary.totals.items()}
        hidden, steps = self.hidden or int(totals["hidden"].max()), self.summary.steps[totals["calls"] > 0].sum()
        if not hidden:
            raise ValueError("this trace does not say how wide a token is: give --hidden")
        dtype = self.dtype or {4: torch.float32, 8: torch.float64}.get(int(totals["itemsize"].max()), torch.bfloat16)
        name = self.summary.names[layer]
        header = next(header for header in self.summary.trace.headers if name in header.layers)
        number, unknown = list(header.layers).index(name), [0] * len(header.layers)
        recorded = (header.expert_parameters or unknown)[number] * hidden // (int(totals["hidden"].max()) or hidden)
        return _Calls(
            Wire(dtype, hidden, int(totals["top_k"].max()), torch.promote_types(dtype, torch.float32)),
            self.tokens or round(totals["tokens"].sum() / totals["calls"].sum()),
            self.tokens or int(totals["longest"].max()),
            (header.expert_bytes or unknown)[number],
            3 * hidden * self.ffn if self.ffn else recorded,
            1.0 if self.tokens else float(training_size({key: values.sum() for key, values in totals.items()})),
            *(totals[key].sum() / steps for key in ("calls", "recomputed", "trained", "returned")),
        )

    def predict(self, settings: dict[str, DispatchConfig] | None = None) -> list[Prediction]:
        """By default, for the settings that are worth comparing."""
        predictions = [Prediction(*setting) for setting in (settings or self._settings()).items()]
        for name, calls in self._calls.items():
            samples = self.summary.trace.samples(name)
            if not samples and calls.tokens:
                raise ValueError(f"no routes of layer {name!r} were sampled in these steps: take more steps")
            layer = _Layer(self, name, calls, samples)
            for prediction in predictions if samples else ():
                layer.add_to(prediction)
        return predictions

    def lending_gains(self) -> list[LendingGain]:
        """For `rebalance=None` and `True`. There are none if the experts' size is unknown."""
        if self.cluster.expert_parallel == 1 or not all(calls.expert_parameters for calls in self._calls.values()):
            return []
        gains, trace, threads = [LendingGain(None), LendingGain(True)], self.summary.trace, self.links.backend == "gloo"
        for name, calls in self._calls.items():
            if samples := trace.samples(name):
                expert_map = self.placement.expert_map(name, trace.layers[name], self.cluster.expert_parallel)
                layout = self.cluster.layout(0, trace.layers[name], DispatchConfig(), self.links, expert_map)
                needs = Needs(calls.backward > 0, False, calls.backward * calls.expert_bytes > 0)
                compute = Compute(calls.expert_parameters, calls.wire.dtype, needs, threads)
                loads = loads_by_call(layout, samples, self.tokens)
                for gain in gains:
                    gain.add_layer(layout, loads, compute, calls.wire.top_k, calls.forward, self.cluster.groups)
        return gains

    def _settings(self) -> dict[str, DispatchConfig]:
        static = {"padded": True, "max_tokens": max(1, *(calls.longest for calls in self._calls.values()))}
        limited = {"capacity_factor": self.capacity_factor}
        variations: dict[str, dict[str, Any]] = {
            "": {},
            "padded": static,
            "bf16 wire": {"wire_dtype": torch.bfloat16},
            "FP8 wire": {"wire_dtype": torch.float8_e4m3fn},
            f"capacity {self.capacity_factor:g}": limited,
            f"padded, capacity {self.capacity_factor:g}": static | limited,
        }
        if all(calls.wire.dtype.itemsize == 2 for calls in self._calls.values()):
            del variations["bf16 wire"]
        has_two_hops = 1 < self.cluster.members_per_node < self.cluster.expert_parallel
        return {
            f"{route}, {name}".rstrip(", "): DispatchConfig(hierarchical=route != "flat", **settings)
            for route in ("flat", "hierarchical")[: 1 + has_two_hops]
            for name, settings in variations.items()
        }

    def recommend(self, predictions: list[Prediction]) -> DispatchConfig:
        """The fastest setting that leaves the model's results as they are."""
        exact = [prediction for prediction in predictions if prediction.is_exact]
        exact.sort(key=lambda prediction: prediction.config.padded)
        best = next(p for p in exact if p.seconds <= (1 + _LEAST_GAIN) * min(p.seconds for p in exact)).config
        name, calls = max(self._calls.items(), key=lambda item: item[1].longest * item[1].wire.hidden)
        layout = self.cluster.layout(0, self.summary.trace.layers[name], best, self.links)
        device = _CPU if self.links.backend == "gloo" else torch.device("cuda")
        return dataclasses.replace(best, chunks=chunk_count(layout, calls.wire, device, calls.longest))


class _Layer:
    """One layer on one expert-parallel group. Its members take the recorded ranks' routes in turn."""

    def __init__(self, predictor: Predictor, name: str, calls: _Calls, samples: list[list[Sample]]) -> None:
        self._cluster, self._links, self._calls = predictor.cluster, predictor.links, calls
        self._experts, size = predictor.summary.trace.layers[name], predictor.cluster.expert_parallel
        expert_map = predictor.placement.expert_map(name, self._experts, size)
        self._layout = self._cluster.layout(0, self._experts, DispatchConfig(), self._links, expert_map)
        self._sources = [[s for own in samples[first::size] for s in own] for first in range(min(size, len(samples)))]
        self._tables = functools.cache(self._count)

    def _count(self, factor: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Each member's table of counts for a mean call, `[source, destination, 1, column]`, and its drops."""
        layout, kernels, luck = self._layout, select_kernels(None, _CPU), np.random.default_rng(0)
        tables, drops = [], []
        for source, samples in enumerate(self._sources):
            table, dropped = np.zeros(()), np.zeros(2)
            for sample in samples:
                limit = (
                    np.inf if factor is None else capacity(factor, sample.tokens, sample.ids.shape[1], self._experts)
                )
                # The whole call's load says how many are dropped. Which of them, a sample without weights cannot.
                survival = np.minimum(limit / np.maximum(sample.load, 1), 1)
                ids = (
                    sample.ids
                    if factor is None
                    else np.where(luck.random(sample.ids.shape) < survival[sample.ids], sample.ids, -1)
                )
                physical = torch.from_numpy(ids.astype(np.int32))
                physical = physical if layout.expert_map is None else to_physical(layout.expert_map, physical, source)
                table = table + count_table(layout, kernels, physical, len(physical), 1)[:, 0].numpy() * (
                    sample.tokens / len(physical)
                )
                dropped += [sample.load.sum(), (sample.load * (1 - survival)).sum()]
            scale = self._calls.tokens / sum(sample.tokens for sample in samples)
            tables.append(table * scale)
            drops.append(dropped * scale)
        turns = np.arange(layout.ranks) % len(tables)
        return np.array(tables)[turns][:, :, None], np.array(drops)[turns].sum(0)

    def _hops(self, config: DispatchConfig, tables: np.ndarray) -> list[list[Hop]]:
        """For each member."""
        top_k, hops = self._calls.wire.top_k, []
        layouts = _layouts(self._cluster, self._layout.physical_experts, config.hierarchical, self._links)
        if config.max_tokens is None:
            for member, layout in enumerate(layouts):
                counts = Counts(layout, 0, Needs(), 0, tables[member], tables[:, member])
                hops.append(counts.hops(layout.levels(top_k), slice(None)))
            return hops
        plan = padded_plan(dataclasses.replace(self._layout, config=config), config.max_tokens, top_k, 1, Needs())
        splits = [hop.spacing for hop in plan.chunks[0].hops]
        return [list(map(Hop.padded, layout.levels(top_k), splits)) for layout in layouts]

    def add_to(self, prediction: Prediction) -> None:
        config, calls, size = prediction.config, self._calls, self._cluster.expert_parallel
        tables, (choices, dropped) = self._tables(config.capacity_factor)
        work = tables[:, :, 0, EXPERT_ROWS].sum(0)
        prediction.busiest_rank = max(prediction.busiest_rank, work.max() / max(work.mean(), 1))
        prediction.choices += choices * calls.forward
        prediction.dropped += dropped * calls.forward

        wire = dataclasses.replace(calls.wire, narrow=config.wire_dtype)
        scale = 1 if config.padded else calls.training_size
        passes = [
            (calls.forward + scale * calls.recomputed, wire.to_experts(with_metadata=True)),
            (calls.forward + scale * calls.recomputed, wire.from_experts()),
            (scale * calls.backward, wire.to_experts(with_metadata=False)),
            (scale * calls.returning, wire.from_experts(gates=True)),
            (scale * (calls.backward - calls.returning), wire.from_experts(rows=False, gates=True)),
        ]
        exchanges = sum(times for times, _ in passes)
        row_bytes = sum(times * form.row_bytes for times, form in passes) / exchanges
        for hops in zip(*self._hops(config, tables), strict=True):
            rows = np.zeros((size, size))
            for member, hop in enumerate(hops):
                rows[member, list(hop.level.group.ranks)] = hop.send
            self._add_exchanges(prediction, exchanges, rows * row_bytes)
        if config.max_tokens is None:
            message = 4 * (len(CallInfo._fields) + tables.shape[3] + self._layout.physical_experts)
            self._add_exchanges(prediction, calls.forward + calls.recomputed, message * (1 - np.eye(size)))
        if self._layout.has_redundant_experts:
            holds = np.array(
                [np.bincount(held, minlength=self._experts) for held in self._layout.experts_by_rank], float
            )
            self._add_exchanges(prediction, calls.backward, holds @ holds.T * (1 - np.eye(size)) * calls.expert_bytes)

    def _add_exchanges(self, prediction: Prediction, times: float, sent: np.ndarray) -> None:
        nodes = self._cluster.node_of_member
        across = sent[nodes[:, None] != nodes].sum()
        prediction.inter_node_bytes += times * across * self._cluster.groups
        prediction.intra_node_bytes += times * (sent.sum() - across) * self._cluster.groups
        prediction.seconds += times * all_to_all_seconds(sent, nodes.tolist(), self._links)


@functools.lru_cache(4)
def _layouts(cluster: TargetCluster, physical: int, hierarchical: bool | None, links: LinkProfile) -> list[Layout]:
    config = DispatchConfig(hierarchical=hierarchical)
    return [cluster.layout(member, physical, config, links) for member in range(cluster.expert_parallel)]
