"""Where experts should live. A few packings of each layer are priced, and none is taken that loses to the default."""

import functools
import math
import operator
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._util.files import FilePath
from ...dispatch.placement.expert_map import ExpertMap, contiguous_map
from ...dispatch.placement.placement import Placement
from ...links import LinkProfile
from ...pricing import limits
from ...pricing.dispatch import prefers_two_hops
from ..traces.opening import open_trace
from ..traces.totals import Totals
from ..traces.trace import Trace
from .calls import Overrides
from .cluster import TargetCluster, default_links
from .layer_cost import Prediction
from .packing import TOLERANCE, busiest_share, pack, pack_within_nodes
from .prediction import Predictor, Progress, silently
from .settings import Setting

if TYPE_CHECKING:
    import torch

_LEAST_GAIN = 0.01  # Experts move only if that saves this share of the time.
_PRICE_OF_MEMORY = 0.1  # To double its experts' memory, a layer must save this share of its time.
_EVEN_NODES = 1.3  # Nodes count as even while the fullest one's load over the mean is at most this.
_MOST_TOKENS = 16384


def place_experts(
    trace: FilePath,
    *,
    nodes: int | None = None,
    ranks_per_node: int | None = None,
    expert_parallel: int | None = None,
    spare_slots: int | None = None,
    steps: range | None = None,
    within_nodes: bool = False,
    links: LinkProfile | None = None,
    training: bool | None = None,
    tokens: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    top_k: int | None = None,
    experts: int | None = None,
    dtype: "torch.dtype | None" = None,
    tflops: float | None = None,
) -> Placement:
    """Computes a placement that evens out a trace's load, and keeps experts that are chosen together on one node.

    A layer keeps contiguous experts unless another placement is predicted to be faster, counting the busiest rank's
    compute and the time on the wire. `moe-comm place` does the same, and prints the prediction.

    Args:
        trace: The folder that `record_traffic` wrote, Megatron-Core's router traces, SGLang's dump of expert loads,
            or vLLM's routes as `.npy` files.
        nodes, ranks_per_node, expert_parallel: The cluster to place for. The default is the recorded one.
        spare_slots: The number of redundant experts on each rank. It is obeyed, with a warning if the result is
            predicted to be slower. By default, a layer gets as many as pay for their memory, which are none if the
            experts' size is unknown.
        steps: The steps of the trace to go by. The default is all of them.
        within_nodes: Keeps every expert on the node that it has by default.
        links: The cluster's links. The default is the recorded job's profile, or else a guess.
        training: Whether to price training or inference. The default is what was recorded.
        tokens, hidden, ffn, dtype: A rank's tokens in one call, their width, the inner width of a gated expert, and
            the tokens' dtype. The default is what was recorded. Other programs' files do not hold these.
        top_k: The number of experts that a token chooses, for SGLang's dumps.
        experts: The number of experts, for files of routes. The default is one more than the highest id.
        tflops: The rate at which a rank computes. The default is a guess for a recent GPU, or for a CPU core.

    Returns:
        A `Placement` with every layer of the trace, except one that keeps contiguous experts which do not divide
        evenly among the ranks.

    Raises:
        ValueError: If the trace cannot be read, `expert_parallel` does not fit the cluster, or a size is out of range.
    """
    given = Overrides(tokens=tokens, hidden=hidden, ffn=ffn, top_k=top_k, dtype=dtype, training=training, tflops=tflops)
    if not isinstance(links, LinkProfile | None):
        raise ValueError(f"links must be a LinkProfile, not {links!r}: use LinkProfile.load for a file")
    if links is not None:
        limits.require_usable_links(links)
    with open_trace(trace, steps, experts) as opened:
        cluster = TargetCluster.for_trace(opened, nodes, ranks_per_node, expert_parallel)
        search = Search(spare_slots, within_nodes)
        search.check(opened, cluster)
        predictor = Predictor(Totals(opened), cluster, links or default_links(opened, cluster), given=given)
        outcome = search.run(predictor)
    if outcome.is_slower:
        warnings.warn(f"spare_slots={spare_slots} is predicted to be slower than contiguous experts", stacklevel=2)
    return outcome.placement


class Outcome(NamedTuple):
    placement: Placement
    contiguous: Prediction
    placed: Prediction
    moved_layers: int
    is_slower: bool  # A placement can be slower only if the user asked for redundant experts.


class _Option(NamedTuple):
    expert_map: ExpertMap | None  # None stands for contiguous experts.
    cost: Prediction


@dataclass(frozen=True)
class Search:
    spare_slots: int | None = None
    within_nodes: bool = False
    for_sglang: bool = False  # SGLang gives every layer equally many slots, and lends no experts.

    def check(self, trace: Trace, cluster: TargetCluster) -> None:
        """Raises `ValueError` if the trace cannot be placed as asked. It is quick, so it runs before the search."""
        spare, ranks = self.spare_slots, cluster.expert_parallel
        if spare is not None and (not isinstance(spare, int) or spare < 0):
            raise ValueError(f"spare_slots must be 0 or more, not {spare!r}")
        if spare and not (self.for_sglang or _are_stacked(trace)):
            raise ValueError(
                "the recorded experts are a list of modules, which cannot be redundant: leave spare slots out"
            )
        for experts in set(trace.layers.values()):
            limits.require_count("the number of experts to place in a layer", experts, limits.MOST_PLACED_EXPERTS)
            slots = ranks * min(math.ceil(experts / ranks) + (spare or 0), experts)
            limits.require_count("a layer's experts with the redundant ones", slots, limits.MOST_PHYSICAL_EXPERTS)
            if self.within_nodes and experts % ranks:
                raise ValueError(f"to stay within their nodes, {experts} experts must divide among the {ranks} ranks")
        if self.for_sglang and len(set(trace.layers.values())) > 1:
            raise ValueError("SGLang needs equally many experts in every layer, but this trace's layers differ")

    def run(self, predictor: Predictor) -> Outcome:
        trace, ranks = predictor.summary.trace, predictor.cluster.expert_parallel
        config = self._config(predictor)
        names = predictor.layers
        if self.for_sglang:
            layers = [_Layer(predictor, name, config, self) for name in names]
            chosen = self._choose(layers, predictor.progress)
            contiguous = [layer.contiguous for layer in layers]
        else:
            chosen, contiguous = [], []
            for name in predictor.progress(names, "Placing layers"):
                layer = _Layer(predictor, name, config, self)
                chosen += self._choose([layer], silently)
                contiguous.append(layer.contiguous)
        maps = {
            name: option.expert_map or contiguous_map(trace.layers[name], ranks)
            for name, option in zip(names, chosen, strict=True)
            if option.expert_map or trace.layers[name] % ranks == 0
        }
        before, after = _total(contiguous).at_its_best(), _total(chosen).at_its_best()
        figures = ("busiest_rows", "seconds") if predictor.unknown else ("total_seconds",)
        is_slower = any(getattr(after, figure) > getattr(before, figure) * (1 + 1e-9) for figure in figures)
        return Outcome(
            placement=Placement(maps),
            contiguous=before,
            placed=after,
            moved_layers=len([option for option in chosen if option.expert_map]),
            is_slower=is_slower,
        )

    def _config(self, predictor: Predictor) -> Setting:
        """Returns the recorded job's route, and whether it lends experts. A job that lends needs less help."""
        trace = predictor.summary.trace
        recorded = setup_of(trace).get("dispatch")  # It has the options that are not defaults, as text.
        if not isinstance(recorded, dict):
            recorded = {}
        hierarchical: bool | None = None
        if "hierarchical" in recorded:
            hierarchical = recorded["hierarchical"] == "True"
        elif not trace.headers[0].links:
            # The layouts of a prediction have a profile, so they must be told what a job without one chooses.
            hierarchical = prefers_two_hops(predictor.cluster.node_sizes, None, predictor.largest.wire.top_k)
        lends = recorded["rebalance"] == "True" if "rebalance" in recorded else "padded" not in recorded
        if lends and _are_stacked(trace) and not self.for_sglang:
            return Setting(hierarchical=hierarchical)
        return Setting(hierarchical=hierarchical, rebalance=False)

    def _choose(self, layers: list["_Layer"], progress: Progress) -> list[_Option]:
        """Returns the best option for each of `layers`, which all get equally many spare slots."""
        first = layers[0]
        contiguous = _total(layer.contiguous for layer in layers)
        best: list[_Option] = []
        least = np.inf
        spare_counts = range(first.most_spare + 1) if self.spare_slots is None else [self.spare_slots]
        for spare in spare_counts:
            tried = [layer.best(spare) for layer in progress(layers, f"Placing layers with {spare} spare slots")]
            cost = _total(tried)
            score = _score(cost, contiguous, first.is_priced) * (1 + _PRICE_OF_MEMORY * cost.redundant_share)
            if best and score > least * (1 - _LEAST_GAIN):
                break
            best = tried
            least = score
            if all(layer.is_even(option) for layer, option in zip(layers, tried, strict=True)):
                break
        return best


def setup_of(trace: Trace) -> dict[str, Any]:
    """Returns how the first layer was set up, if the trace says."""
    return (trace.headers[0].setups or [{}])[0]


def _are_stacked(trace: Trace) -> bool:
    """Returns whether the experts are stacked. A list of modules can be neither lent nor redundant."""
    return bool(setup_of(trace).get("stacked", True))


def _total(options: Iterable[_Option]) -> Prediction:
    return functools.reduce(operator.add, (option.cost for option in options))


def _score(cost: Prediction, contiguous: Prediction, is_priced: bool) -> float:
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


class _Layer:
    """The packings of one layer, and their prices."""

    def __init__(self, predictor: Predictor, name: str, config: Setting, search: Search) -> None:
        summary = predictor.summary
        number = summary.names.index(name)
        self._predictor = predictor
        self._name = name
        self._config = config
        self._search = search
        self._load = summary.kept[number, : summary.experts[number]]
        self._node_of_rank = predictor.cluster.node_of_member
        self._nodes = len(predictor.cluster.node_sizes)
        self._ranks = predictor.cluster.expert_parallel
        self._least_slots = math.ceil(len(self._load) / self._ranks)
        self.is_priced = not predictor.unknown
        self.most_spare = 0
        if self.is_priced and _are_stacked(summary.trace):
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
        self.contiguous = self._priced(None)

    def _priced(self, expert_map: ExpertMap | None) -> _Option:
        if self._sampled is None:  # The layer had no tokens, so only its memory counts.
            redundant = len(expert_map[0]) - self._least_slots if expert_map else 0
            cost = Prediction("", self._config, own_experts=self._least_slots, redundant_experts=redundant)
        else:
            cost = self._predictor.cost(self._name, self._sampled, expert_map).predict("", self._config)
        return _Option(expert_map, cost)

    def is_even(self, option: _Option) -> bool:
        return option.expert_map is not None and busiest_share(option.expert_map, self._load) <= 1 + TOLERANCE

    def _staying_may_win(self, moved: _Option) -> bool:
        """Returns whether keeping experts on their nodes could beat `moved`, which may send more between nodes.

        Gradients cross the network if an expert's instances do. So do more tokens, if the router limits each of them
        to a few groups.
        """
        by_node = self._load.reshape(self._nodes, -1).sum(1)
        margin = 1 if by_node.max() <= _EVEN_NODES * by_node.mean() else 1.1  # Uneven nodes have more to make up for.
        return moved.cost.inter_node_bytes > margin * self.contiguous.cost.inter_node_bytes

    def best(self, spare: int) -> _Option:
        """Returns the best packing with so many spare slots on each rank, or contiguous experts if it gains nothing."""
        experts = len(self._load)
        per_node = experts // self._nodes
        divides_evenly = experts % self._ranks == 0
        must_stay = self._search.within_nodes and self._nodes > 1
        slots = min(self._least_slots + spare, per_node if must_stay else experts)
        options = []
        if not must_stay:
            options.append(self._priced(pack(self._load, self._routes, self._node_of_rank, slots)))
        if divides_evenly and slots <= per_node and (must_stay or self._staying_may_win(options[0])):
            options.append(self._priced(pack_within_nodes(self._load, self._node_of_rank, slots)))
        scores = [_score(option.cost, self.contiguous.cost, self.is_priced) for option in options]
        may_stay_contiguous = slots == self._least_slots and (divides_evenly or not self._search.for_sglang)
        if may_stay_contiguous and min(scores) > 1 - _LEAST_GAIN:
            return self.contiguous
        return options[int(np.argmin(scores))]
