"""What a trace's routes would cost on another cluster under each setting, and which of them to take."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...dispatch.config import DispatchConfig
from ...dispatch.defaults import chunk_count
from ...dispatch.placement.expert_map import ExpertMap
from ...dispatch.placement.placement import Placement
from ...links import LinkProfile
from ...pricing import limits
from ..traces.summary import Summary
from ..traces.trace import Sample
from .calls import Overrides, asking_for, describe
from .cluster import TargetCluster
from .layer_cost import LayerCost, Prediction, flops_of
from .lending_gain import LendingGain
from .sampling import SampledCalls

#: Takes the items of a long loop and what is done with them, and yields the items.
Progress = Callable[[Sequence[Any], str], Iterable[Any]]

_LEAST_GAIN = 0.02  # for which padding is worth its limits
MOST_PADDING_BYTES = 10**9  # on a rank, that a recommendation adds


def silently(items: Sequence[Any], description: str) -> Iterable[Any]:
    return items


class Comparison(NamedTuple):
    settings: list[Prediction]
    lending: list[LendingGain]  # for `rebalance=None` and `True`, or empty if the experts' size is unknown
    contiguous: list[Prediction]  # the settings without options, if the others are under a placement


@dataclass
class Predictor:
    summary: Summary
    cluster: TargetCluster
    links: LinkProfile
    placement: Placement = field(default_factory=lambda: Placement({}))
    given: Overrides = field(default_factory=Overrides)
    progress: Progress = silently

    def __post_init__(self) -> None:
        names, called = self.summary.names, self.summary.totals["calls"].sum(1)
        if unknown := [name for name in self.placement.layers if name not in names]:
            raise ValueError(f"the placement has the layer {unknown[0]!r}, but the trace's are {names}")
        limits.require_count("the number of layers", len(names), limits.MOST_LAYERS)
        self.calls = {name: describe(self.summary, n, self.given) for n, name in enumerate(names) if called[n]}
        if not self.calls:
            raise ValueError("no layer ran in these steps of the trace")
        #: The options that would supply what the trace does not say.
        self.unknown = list(dict.fromkeys(option for calls in self.calls.values() for option in calls.unknown))
        self.has_routes = bool(self.summary.totals["top_k"].any())
        self.is_training = any(calls.passes.backward for calls in self.calls.values())
        self.largest = max(self.calls.values(), key=lambda calls: calls.longest * calls.wire.hidden)
        self.flops = flops_of(self.largest.wire.dtype, self.links, self.given.tflops)

    def sampled(self, name: str, samples: list[list[Sample]]) -> SampledCalls:
        return SampledCalls(samples, self.calls[name], self.cluster.expert_parallel)

    def cost(self, name: str, sampled: SampledCalls, expert_map: ExpertMap | None) -> LayerCost:
        layout = self.cluster.layout(0, self.summary.trace.layers[name], DispatchConfig(), self.links, expert_map)
        return LayerCost(sampled, self.calls[name], self.cluster, layout, self.given.tflops)

    def predict(self, settings: dict[str, DispatchConfig]) -> list[Prediction]:
        return self.compare(settings).settings

    def compare(self, settings: dict[str, DispatchConfig]) -> Comparison:
        if needed := [option for option in self.unknown if option != "--ffn"]:
            raise ValueError(f"this trace {asking_for(needed)}")
        trace, size = self.summary.trace, self.cluster.expert_parallel
        maps = {name: self.placement.expert_map(name, experts, size) for name, experts in trace.layers.items()}
        predictions = [Prediction(*setting) for setting in settings.items()]
        gains = [LendingGain(None), LendingGain(True)] if size > 1 and not self.unknown else []
        contiguous = [plain for plain in predictions if _is_plain(plain) and self.placement.layers]
        for name in self.progress([name for name, calls in self.calls.items() if calls.tokens], "Pricing layers"):
            if not (samples := trace.samples(name)):
                raise ValueError(f"no routes of layer {name!r} were sampled in these steps: take more steps")
            sampled = self.sampled(name, samples)
            cost, without = self.cost(name, sampled, maps[name]), self.cost(name, sampled, None)
            predictions = [total + cost.predict(total.name, total.config) for total in predictions]
            contiguous = [total + without.predict(total.name, total.config) for total in contiguous]
            gains = [total + cost.lending(total.rebalance) for total in gains]
        return Comparison(predictions, gains, contiguous)

    def settings(self, capacity_factor: float) -> dict[str, DispatchConfig]:
        """Those that are worth comparing."""
        limits.require_within_limits(capacity_factor=capacity_factor)
        static = {"padded": True, "max_tokens": max(1, *(calls.longest for calls in self.calls.values()))}
        variations: dict[str, dict[str, Any]] = {"": {}, "padded": static}
        if any(calls.wire.dtype.itemsize > 2 for calls in self.calls.values()):
            variations["bf16 wire"] = {"wire_dtype": torch.bfloat16}
        variations["FP8 wire"] = {"wire_dtype": torch.float8_e4m3fn}
        if self.has_routes:  # A capacity applies to each rank's own tokens, of which summed loads say nothing.
            variations[f"capacity {capacity_factor:g}"] = limited = {"capacity_factor": capacity_factor}
            variations[f"padded, capacity {capacity_factor:g}"] = static | limited
        has_two_hops = 1 < self.cluster.members_per_node < self.cluster.expert_parallel
        return {
            f"{route}, {name}".rstrip(", "): DispatchConfig(hierarchical=route != "flat", **settings)
            for route in ("flat", "hierarchical")[: 1 + has_two_hops]
            for name, settings in variations.items()
        }

    def recommend(self, predictions: list[Prediction]) -> Prediction:
        """The fastest setting that leaves the model's results as they are. The default is one of the plain ones."""
        plain = fastest_plain(predictions)
        padded = [
            p
            for p in predictions
            if p.is_exact
            and p.total_seconds < (1 - _LEAST_GAIN) * plain.total_seconds
            and p.buffer_bytes <= plain.buffer_bytes + MOST_PADDING_BYTES
        ]
        best = min(padded, key=lambda p: p.total_seconds, default=plain)
        name = next(name for name, calls in self.calls.items() if calls is self.largest)
        layout = self.cluster.layout(0, self.summary.trace.layers[name], best.config, self.links)
        device = torch.device("cpu" if self.links.backend == "gloo" else "cuda")
        chunks = chunk_count(layout.hierarchy, layout.experts_per_rank, self.largest.wire, device, self.largest.longest)
        return dataclasses.replace(best, config=dataclasses.replace(best.config, chunks=chunks))


def fastest_plain(predictions: list[Prediction]) -> Prediction:
    return min(filter(_is_plain, predictions), key=lambda prediction: prediction.total_seconds)


def _is_plain(prediction: Prediction) -> bool:
    return prediction.is_exact and not prediction.config.padded
