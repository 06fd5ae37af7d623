"""What a trace's routes would cost on another cluster under each setting, and which of them to take."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from ...dispatch.placement.placement import Placement
from ...links import LinkProfile
from ...pricing import limits
from ...pricing.dispatch import can_relay, chunk_rule, prefers_two_hops
from ...pricing.hardware import hardware_behind
from ..traces.samples import Sample
from ..traces.totals import Totals
from .calls import Overrides, asking_for, describe
from .cluster import TargetCluster
from .layer_cost import LayerCost, Prediction
from .lending_gain import LendingGain
from .sampling import MOST_TOKENS, SampledCalls
from .settings import BF16, FP8, Setting

#: A function that takes the items of a long loop and a description of the work, and yields the items.
Progress = Callable[[Sequence[Any], str], Iterable[Any]]

_LEAST_GAIN = 0.02  # Padding is worth its limits only if it saves this share of the time.
_MOST_PADDING_BYTES = 10**9  # A recommendation adds at most this to a rank's buffers.
_MOST_KEPT_LAYERS = 16  # The samples of so many layers stay in memory, at a few MB each.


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
    summary: Totals
    cluster: TargetCluster
    links: LinkProfile
    placement: Placement = field(default_factory=lambda: Placement({}))
    given: Overrides = field(default_factory=Overrides)
    progress: Progress = silently

    def __post_init__(self) -> None:
        names = self.summary.names
        self.placement = self.placement.for_layers(names)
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
        self.tflops = self.hardware.flops(self.largest.wire.item_bytes) / 1e12
        #: The layers that predictions cover.
        self.layers = list(names)
        #: Whether those are a few that stand for all. They need no exact routes, and their placements no long search.
        self.is_estimate = False
        self._sampled: dict[str, SampledCalls] = {}

    def on(
        self, cluster: TargetCluster, *, layers: Sequence[str] | None = None, placement: Placement | None = None
    ) -> Self:
        """Returns a predictor for another cluster, which shares the samples that have been read.

        It covers only `layers`, if they are given, and has contiguous experts unless `placement` is.
        """
        other = copy.copy(self)
        other.cluster = cluster
        other.placement = (placement or Placement({})).for_layers(self.summary.names)
        if layers is not None:
            other.layers = list(layers)
            other.is_estimate = True
            other.progress = silently
        return other

    def sampled(self, name: str, *, or_loads: bool = False) -> SampledCalls:
        """Returns a layer's sampled calls. If these steps have none, `or_loads` lets their summed loads stand in."""
        if name in self._sampled:
            return self._sampled[name]
        samples = self.summary.trace.samples(name, MOST_TOKENS)
        if not samples and or_loads:
            load = self.summary.kept[self.summary.names.index(name), : self.summary.trace.layers[name]]
            return SampledCalls([[Sample(np.empty((0, 1), int), 0, load)]], self.calls[name])
        if not samples:
            raise ValueError(f"no routes of layer {name!r} were sampled in these steps: take more steps")
        sampled = SampledCalls(samples, self.calls[name])
        if len(self._sampled) < _MOST_KEPT_LAYERS:
            self._sampled[name] = sampled
        return sampled

    def cost(self, name: str, sampled: SampledCalls, expert_map: ExpertMap | None) -> LayerCost:
        experts = self.summary.trace.layers[name]
        return LayerCost(sampled, self.calls[name], experts, expert_map, self.cluster, self.links, self.hardware)

    def _each_layer(self) -> Iterator[tuple[str, SampledCalls, ExpertMap | None]]:
        needed = [option for option in self.unknown if option != "--ffn"]
        if needed:
            raise ValueError(f"this trace {asking_for(needed)}")
        trace, size = self.summary.trace, self.cluster.expert_parallel
        maps = {name: self.placement.expert_map(name, experts, size) for name, experts in trace.layers.items()}
        busy = [name for name in self.layers if name in self.calls and self.calls[name].tokens]
        for name in self.progress(busy, "Pricing layers"):
            yield name, self.sampled(name, or_loads=self.is_estimate), maps[name]

    def predict(self, settings: dict[str, Setting]) -> list[Prediction]:
        totals = [Prediction(name, config) for name, config in settings.items()]
        for layer in self._each_layer():
            totals = _with_layer(totals, self.cost(*layer))
        return [total.at_its_best() for total in totals]

    def compare(self, settings: dict[str, Setting]) -> Comparison:
        totals = [Prediction(name, config) for name, config in settings.items()]
        plain = list(filter(_is_plain, totals))
        contiguous = plain if self.placement.layers else []
        # The default lends by what the tokens' route costs, so each plain setting has a gain of its own.
        by_default = {total.name: LendingGain(rebalance=None) for total in plain}
        forced = LendingGain(rebalance=True)
        for name, sampled, expert_map in self._each_layer():
            cost = self.cost(name, sampled, expert_map)
            totals = _with_layer(totals, cost)
            contiguous = _with_layer(contiguous, self.cost(name, sampled, None))
            by_default = {setting: gain + cost.lending(settings[setting]) for setting, gain in by_default.items()}
            forced += cost.lending(Setting(rebalance=True))
        predictions = [total.at_its_best() for total in totals]
        gains = []
        if plain and self.cluster.expert_parallel > 1 and not self.unknown:
            gains = [by_default[fastest_plain(predictions).name], forced]
        return Comparison(predictions, gains, [total.at_its_best() for total in contiguous])

    def settings(self, capacity_factor: float) -> dict[str, Setting]:
        """Returns the settings that are worth comparing, by name."""
        limits.require_within_limits(capacity_factor=capacity_factor)
        padded = Setting(padded=True, max_tokens=max(1, *(calls.longest for calls in self.calls.values())))
        variations = {"": Setting(), ", padded": padded}
        if any(calls.wire.item_bytes > 2 for calls in self.calls.values()):
            variations[", bf16 wire"] = Setting(wire_dtype=BF16)
        variations[", FP8 wire"] = Setting(wire_dtype=FP8)
        if self.has_routes:  # A capacity applies to each rank's own tokens, of which summed loads say nothing.
            capacity = f"capacity {capacity_factor:g}"
            variations[f", {capacity}"] = Setting(capacity_factor=capacity_factor)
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
        return dataclasses.replace(best, config=dataclasses.replace(best.config, chunks=self._chunks(best.config)))

    def _chunks(self, config: Setting) -> int:
        """Returns the chunks that the layer with the largest calls would choose."""
        name = next(name for name, calls in self.calls.items() if calls is self.largest)
        wire, nodes = self.largest.wire, self.cluster.node_sizes
        rule = chunk_rule(
            hardware_behind(self.links),
            nodes,
            self.links,
            two_hops=can_relay(nodes) and prefers_two_hops(nodes, self.links, wire.top_k),
            top_k=wire.top_k,
            experts_per_rank=math.ceil(self.summary.trace.layers[name] / self.cluster.expert_parallel),
            token_bytes=wire.hidden * wire.item_bytes,
            combine_row_bytes=wire.rows(config.wire_dtype).combine,
        )
        return rule.chunks_for(self.largest.longest)


def _with_layer(totals: list[Prediction], cost: LayerCost) -> list[Prediction]:
    return [total + cost.predict(total.name, total.config) for total in totals]


def fastest_plain(predictions: list[Prediction]) -> Prediction:
    return min(filter(_is_plain, predictions), key=lambda prediction: prediction.total_seconds)


def _is_plain(prediction: Prediction) -> bool:
    """Returns whether a setting has no padding, and leaves the model's results as they are."""
    return prediction.is_exact and not prediction.config.padded
