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
from ...pricing.dispatch import can_relay
from ...pricing.hardware import hardware_behind
from ..traces.summary import Summary
from ..traces.trace import Sample
from .calls import Overrides, asking_for, describe
from .cluster import TargetCluster
from .layer_cost import LayerCost, Prediction
from .lending_gain import LendingGain
from .sampling import SampledCalls

#: A function that takes the items of a long loop and a description of the work, and yields the items.
Progress = Callable[[Sequence[Any], str], Iterable[Any]]

_LEAST_GAIN = 0.02  # Padding is worth its limits only if it saves this share of the time.
_MOST_PADDING_BYTES = 10**9  # A recommendation adds at most this to a rank's buffers.


def silently(items: Sequence[Any], description: str) -> Iterable[Any]:
    return items


class Comparison(NamedTuple):
    """What `plan` shows.

    Attributes:
        settings: The prediction for each setting.
        lending: The gains of `rebalance=None` and `True`. It is empty if the experts' size is unknown.
        contiguous: The plain settings with contiguous experts. It is empty unless the others have a placement.
    """

    settings: list[Prediction]
    lending: list[LendingGain]
    contiguous: list[Prediction]


@dataclass
class Predictor:
    summary: Summary
    cluster: TargetCluster
    links: LinkProfile
    placement: Placement = field(default_factory=lambda: Placement({}))
    given: Overrides = field(default_factory=Overrides)
    progress: Progress = silently

    def __post_init__(self) -> None:
        names = self.summary.names
        for name in self.placement.layers:
            if name not in names:
                raise ValueError(f"the placement has the layer {name!r}, but the trace's are {names}")
        limits.require_count("the number of layers", len(names), limits.MOST_LAYERS)
        called = self.summary.totals["calls"].sum(1)
        self.calls = {name: describe(self.summary, n, self.given) for n, name in enumerate(names) if called[n]}
        if not self.calls:
            raise ValueError("no layer ran in these steps of the trace")
        #: The options that would supply what the trace does not say.
        self.unknown = list(dict.fromkeys(option for calls in self.calls.values() for option in calls.unknown))
        self.has_routes = bool(self.summary.totals["top_k"].any())
        self.is_training = any(calls.passes.backward for calls in self.calls.values())
        self.largest = max(self.calls.values(), key=lambda calls: calls.longest * calls.wire.hidden)
        self.hardware = hardware_behind(self.links).with_rates(tflops=self.given.tflops)
        self.tflops = self.hardware.flops(self.largest.wire.dtype.itemsize) / 1e12

    def sampled(self, name: str, samples: list[list[Sample]]) -> SampledCalls:
        return SampledCalls(samples, self.calls[name], self.cluster.expert_parallel)

    def cost(self, name: str, sampled: SampledCalls, expert_map: ExpertMap | None) -> LayerCost:
        layout = self.cluster.layout(0, self.summary.trace.layers[name], DispatchConfig(), self.links, expert_map)
        return LayerCost(sampled, self.calls[name], self.cluster, layout, self.hardware)

    def predict(self, settings: dict[str, DispatchConfig]) -> list[Prediction]:
        return self.compare(settings).settings

    def compare(self, settings: dict[str, DispatchConfig]) -> Comparison:
        needed = [option for option in self.unknown if option != "--ffn"]
        if needed:
            raise ValueError(f"this trace {asking_for(needed)}")
        trace, size = self.summary.trace, self.cluster.expert_parallel
        maps = {name: self.placement.expert_map(name, experts, size) for name, experts in trace.layers.items()}
        predictions = [Prediction(name, config) for name, config in settings.items()]
        gains = [LendingGain(rebalance=None), LendingGain(rebalance=True)] if size > 1 and not self.unknown else []
        contiguous = list(filter(_is_plain, predictions)) if self.placement.layers else []
        for name in self.progress([name for name, calls in self.calls.items() if calls.tokens], "Pricing layers"):
            samples = trace.samples(name)
            if not samples:
                raise ValueError(f"no routes of layer {name!r} were sampled in these steps: take more steps")
            sampled = self.sampled(name, samples)
            cost = self.cost(name, sampled, maps[name])
            without_placement = self.cost(name, sampled, None)
            predictions = [total + cost.predict(total.name, total.config) for total in predictions]
            contiguous = [total + without_placement.predict(total.name, total.config) for total in contiguous]
            gains = [total + cost.lending(total.rebalance) for total in gains]
        return Comparison(predictions, gains, contiguous)

    def settings(self, capacity_factor: float) -> dict[str, DispatchConfig]:
        """Returns the settings that are worth comparing, by name."""
        limits.require_within_limits(capacity_factor=capacity_factor)
        padded = DispatchConfig(padded=True, max_tokens=max(1, *(calls.longest for calls in self.calls.values())))
        variations = {"": DispatchConfig(), ", padded": padded}
        if any(calls.wire.dtype.itemsize > 2 for calls in self.calls.values()):
            variations[", bf16 wire"] = DispatchConfig(wire_dtype=torch.bfloat16)
        variations[", FP8 wire"] = DispatchConfig(wire_dtype=torch.float8_e4m3fn)
        if self.has_routes:  # A capacity applies to each rank's own tokens, of which summed loads say nothing.
            capacity = f"capacity {capacity_factor:g}"
            variations[f", {capacity}"] = DispatchConfig(capacity_factor=capacity_factor)
            variations[f", padded, {capacity}"] = dataclasses.replace(padded, capacity_factor=capacity_factor)
        routes = {"flat": False}
        if can_relay(self.cluster.node_sizes):
            routes["hierarchical"] = True
        return {
            route + variation: dataclasses.replace(config, hierarchical=hierarchical)
            for route, hierarchical in routes.items()
            for variation, config in variations.items()
        }

    def recommend(self, predictions: list[Prediction]) -> Prediction:
        """Returns the fastest setting that leaves the model's results as they are, with the layer's own chunks."""
        plain = fastest_plain(predictions)
        worth_padding = [
            prediction
            for prediction in predictions
            if prediction.is_exact
            and prediction.total_seconds < (1 - _LEAST_GAIN) * plain.total_seconds
            and prediction.buffer_bytes <= plain.buffer_bytes + _MOST_PADDING_BYTES
        ]
        best = min(worth_padding, key=lambda prediction: prediction.total_seconds, default=plain)
        name = next(name for name, calls in self.calls.items() if calls is self.largest)
        layout = self.cluster.layout(0, self.summary.trace.layers[name], best.config, self.links)
        device = torch.device("cpu" if self.hardware.is_cpu else "cuda")
        chunks = chunk_count(layout.hierarchy, layout.experts_per_rank, self.largest.wire, device, self.largest.longest)
        return dataclasses.replace(best, config=dataclasses.replace(best.config, chunks=chunks))


def fastest_plain(predictions: list[Prediction]) -> Prediction:
    return min(filter(_is_plain, predictions), key=lambda prediction: prediction.total_seconds)


def _is_plain(prediction: Prediction) -> bool:
    """Returns whether a setting has no padding, and leaves the model's results as they are."""
    return prediction.is_exact and not prediction.config.padded
