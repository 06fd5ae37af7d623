"""The search for one layer's placement: its candidates are priced, and compared with contiguous experts."""

import math
from typing import NamedTuple

import numpy as np

from ...dispatch.placement.expert_map import ExpertMap
from ...pricing import limits
from ..traces.setups import setup_of
from .candidates import Candidates
from .groups import Groups, groups_of
from .layer_cost import Prediction
from .packing import TOLERANCE, busiest_share
from .prediction import Predictor
from .settings import Setting

LEAST_GAIN = 0.01  # Experts move only if that saves this share of the time.
_EVEN_NODES = 1.3  # Nodes count as even while the fullest one's load over the mean is at most this.
_MOST_TOKENS = 16384


class Rules(NamedTuple):
    """What every layer's placement must keep to."""

    within_nodes: bool
    groups: int | None  # as the user gave them
    may_be_redundant: bool
    for_sglang: bool


class Option(NamedTuple):
    expert_map: ExpertMap | None  # None stands for contiguous experts.
    cost: Prediction


def score(cost: Prediction, contiguous: Prediction, is_priced: bool) -> float:
    """Returns a placement's time over that of contiguous experts. The score is above 1 if it could be slower."""

    def ratio(figure: float, before: float) -> float:
        return figure / before if before else 1.0

    def overlapped(prediction: Prediction) -> float:
        """Where compute hides the exchanges, or they hide it, only the longer of the two counts."""
        wire = prediction.seconds - prediction.wire_saved
        return max(wire, prediction.compute_seconds - prediction.compute_saved)

    if is_priced:
        mean = ratio(cost.total_seconds, contiguous.total_seconds)
        worst = ratio(overlapped(cost), overlapped(contiguous))
    else:  # Without the sizes, compute cannot be traded for time on the wire.
        of_rows = ratio(cost.busiest_rows, contiguous.busiest_rows)
        of_wire = ratio(cost.seconds, contiguous.seconds)
        mean = (of_rows + of_wire) / 2
        worst = max(of_rows, of_wire)
    return max(mean, worst) if worst > 1 + 1e-9 else mean


class LayerSearch:
    """The packings of one layer, and their prices."""

    def __init__(self, predictor: Predictor, name: str, config: Setting, rules: Rules) -> None:
        summary = predictor.summary
        number = summary.names.index(name)
        self._predictor = predictor
        self._name = name
        self._config = config
        self._rules = rules
        self._load = summary.kept[number, : summary.experts[number]]
        self._nodes = len(predictor.cluster.node_sizes)
        self._ranks = predictor.cluster.expert_parallel
        self._least_slots = math.ceil(len(self._load) / self._ranks)
        self.is_priced = not predictor.unknown
        self.most_spare = 0
        if self.is_priced and rules.may_be_redundant:
            room = limits.MOST_PHYSICAL_EXPERTS // self._ranks - self._least_slots
            self.most_spare = min(math.ceil(self._least_slots / 2), room)
        self._sampled = None
        self._routes = np.empty((0, 1), int)
        if self._load.any():
            # If no call in the chosen steps happened to be sampled, their loads still say much.
            self._sampled = predictor.sampled(name, or_loads=True)
            if self._sampled.has_routes:
                routes = self._sampled.routes.reshape(-1, self._sampled.routes.shape[2])
                self._routes = routes[:: math.ceil(len(routes) / _MOST_TOKENS)]
        recorded = setup_of(summary.trace, name).get("groups")
        guesses = rules.within_nodes and rules.groups is None
        self._groups = groups_of(len(self._load), rules.groups or recorded, self._routes, guesses)
        self._candidates = Candidates(
            load=self._load,
            routes=self._routes,
            node_of_rank=predictor.cluster.node_of_member,
            groups=self._groups.count,
            may_be_redundant=rules.may_be_redundant,
            for_sglang=rules.for_sglang,
            quick=predictor.is_estimate,
        )
        self.contiguous = self._priced(None)

    def _priced(self, expert_map: ExpertMap | None) -> Option:
        if self._sampled is None:  # The layer had no tokens, so only its memory counts.
            redundant = len(expert_map[0]) - self._least_slots if expert_map else 0
            cost = Prediction("", self._config, own_experts=self._least_slots, redundant_experts=redundant)
        else:
            cost = self._predictor.cost(self._name, self._sampled, expert_map).predict("", self._config)
        return Option(expert_map, cost)

    def groups_moved(self, option: Option) -> Groups:
        """Returns the groups that could change nodes under `within_nodes`. There is 1 if every expert had to stay."""
        slots = len(option.expert_map[0]) if option.expert_map else self._least_slots
        return self._groups if self._candidates.moves_groups(slots) else Groups(1, self._groups.is_assumed)

    def is_even(self, option: Option) -> bool:
        return option.expert_map is not None and busiest_share(option.expert_map, self._load) <= 1 + TOLERANCE

    def _staying_may_win(self, moved: Option) -> bool:
        """Returns whether keeping experts on their nodes could beat `moved`, which may send more between nodes.

        Gradients cross the network if an expert's instances do. So do more tokens, if the router limits each of them
        to a few groups.
        """
        by_node = self._load.reshape(self._nodes, -1).sum(1)
        margin = 1 if by_node.max() <= _EVEN_NODES * by_node.mean() else 1.1  # Uneven nodes have more to make up for.
        return moved.cost.inter_node_bytes > margin * self.contiguous.cost.inter_node_bytes

    def best(self, spare: int) -> Option:
        """Returns the best packing with so many spare slots on each rank, or contiguous experts if it gains nothing."""
        candidates = self._candidates
        divides_evenly = len(self._load) % self._ranks == 0
        must_stay = self._rules.within_nodes and self._nodes > 1
        slots = min(self._least_slots + spare, candidates.most_slots(must_stay))
        options = [] if must_stay else list(map(self._priced, candidates.anywhere(slots)))
        can_stay = divides_evenly and slots <= candidates.most_slots(within_nodes=True)
        if can_stay and (must_stay or self._staying_may_win(options[0])):
            options += map(self._priced, candidates.within_nodes(slots))
        scores = [score(option.cost, self.contiguous.cost, self.is_priced) for option in options]
        may_stay_contiguous = slots == self._least_slots and (divides_evenly or not self._rules.for_sglang)
        if may_stay_contiguous and min(scores) > 1 - LEAST_GAIN:
            return self.contiguous
        return options[int(np.argmin(scores))]
