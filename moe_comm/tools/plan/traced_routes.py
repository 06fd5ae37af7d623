"""A trace's routes at each expert-parallel size, as the choice of a layout asks for them."""

import dataclasses
import math

import numpy as np

from ...dispatch.placement.placement import Placement
from ...pricing import limits
from ...pricing.dispatch import can_relay
from ..cost.routes import Skew
from ..traces.setups import setup_of
from .calls import Passes
from .cluster import TargetCluster
from .layer_cost import Prediction
from .prediction import Predictor
from .settings import Setting
from .solver import Outcome, Search

# Sizes are compared on a few layers, which are fewer where a layer has many experts and so takes long to place.
_LEAST_LAYERS, _MOST_LAYERS = 3, 8
_MOST_EXPERTS = 768  # in those layers together


class TracedRoutes:
    """Prices one micro-batch of `tokens` on each rank, in some typical layers of the predictor's trace."""

    def __init__(self, predictor: Predictor, *, tokens: int, trains: bool) -> None:
        passes = Passes(forward=1, backward=1, returning=1) if trains else Passes(forward=1)
        given = dataclasses.replace(predictor.given, tokens=tokens, passes=passes)
        self._predictor = dataclasses.replace(predictor, given=given)
        self._layers = _typical_layers(predictor)
        self._exchanges = len(self._layers) * (4 if trains else 2)
        self._contiguous: dict[int, Prediction] = {}
        self._outcomes: dict[tuple[int, bool], Outcome] = {}
        self.expert_sizes = predictor.cluster.sizes

    def skew(self, expert: int) -> Skew:
        return self._skew(expert, self._fastest(expert), is_placed=bool(self._predictor.placement.layers))

    def placed(self, expert: int, *, redundant: bool) -> Skew | None:
        if max(self._predictor.summary.trace.layers.values()) > limits.MOST_PLACED_EXPERTS:
            return None
        if (expert, redundant) not in self._outcomes:
            self._outcomes[expert, redundant] = self.search(expert, redundant=redundant).run(self._on(expert))
        outcome = self._outcomes[expert, redundant]
        return self._skew(expert, outcome.placed, is_placed=True) if outcome.moved_layers else None

    def under(self, placement: Placement, expert: int) -> Skew:
        """Returns the skew under a placement that has been found already."""
        (found,) = self._on(expert, placement).predict({"placed": self.setting(expert)})
        return self._skew(expert, found, is_placed=True)

    def search(self, expert: int, *, redundant: bool) -> Search:
        """Returns the search for a placement that goes with the dispatch options which were priced for this size."""
        return Search(dispatch=self.setting(expert), redundant=redundant)

    def setting(self, expert: int) -> Setting:
        return self._fastest(expert).config

    def _on(self, expert: int, placement: Placement | None = None) -> Predictor:
        """Returns the predictor for one expert-parallel group of this size, since all groups look alike."""
        per_node = min(self._predictor.cluster.ranks_per_node, expert)
        group = TargetCluster(nodes=expert // per_node, ranks_per_node=per_node, expert_parallel=expert)
        return self._predictor.on(group, layers=self._layers, placement=placement or self._predictor.placement)

    def _fastest(self, expert: int) -> Prediction:
        if expert not in self._contiguous:
            predictor = self._on(expert)
            # Experts that are a list of modules cannot be lent.
            rebalance = None if setup_of(predictor.summary.trace).get("stacked", True) else False
            settings = {"flat": Setting(hierarchical=False, rebalance=rebalance)}
            if can_relay(predictor.cluster.node_sizes):
                settings["hierarchical"] = Setting(hierarchical=True, rebalance=rebalance)
            self._contiguous[expert] = min(predictor.predict(settings), key=lambda found: found.total_seconds)
        return self._contiguous[expert]

    def _skew(self, expert: int, found: Prediction, *, is_placed: bool) -> Skew:
        nodes = math.ceil(expert / self._predictor.cluster.ranks_per_node)
        return Skew(
            busiest_rank=float(found.skew),
            two_hops=bool(found.config.hierarchical),
            exchange_seconds=float(found.seconds - found.wire_saved) / self._exchanges,
            bytes_per_rank=float(found.inter_node_bytes + found.intra_node_bytes) / expert / self._exchanges,
            bytes_per_node=float(found.inter_node_bytes) / nodes / self._exchanges,
            is_placed=is_placed,
            redundant_share=float(found.redundant_share),
        )


def _typical_layers(predictor: Predictor) -> list[str]:
    """Returns layers that stand for equal shares of all, from the most even to the most skewed."""
    summary = predictor.summary
    names = [name for name, calls in predictor.calls.items() if calls.tokens]

    def unevenness(name: str) -> float:
        number = summary.names.index(name)
        load = summary.load[number, : summary.experts[number]]
        return float(load.std() / max(load.mean(), 1))

    count = min(max(_MOST_EXPERTS // int(summary.experts.max()), _LEAST_LAYERS), _MOST_LAYERS, len(names))
    ordered = sorted(names, key=unevenness)
    return [ordered[int(place)] for place in (np.arange(count) + 0.5) * len(names) / count]
