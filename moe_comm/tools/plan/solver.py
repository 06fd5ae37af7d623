"""Where experts should live. A few packings of each layer are priced, and none is taken that loses to the default."""

import functools
import math
import operator
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._util.files import FilePath
from ...dispatch.placement.expert_map import contiguous_map
from ...dispatch.placement.placement import Placement
from ...links import LinkProfile
from ...pricing import limits
from ...pricing.dispatch import prefers_two_hops
from ..traces.opening import open_trace
from ..traces.setups import setup_of
from ..traces.totals import Totals
from ..traces.trace import Trace
from .calls import Overrides
from .cluster import TargetCluster, default_links
from .groups import Groups
from .layer_cost import Prediction
from .layer_search import LEAST_GAIN, LayerSearch, Option, Rules, score
from .prediction import Predictor, Progress, silently
from .settings import Setting

if TYPE_CHECKING:
    import torch

_PRICE_OF_MEMORY = 0.1  # To double its experts' memory, a layer must save this share of its time.


def place_experts(
    trace: FilePath,
    *,
    nodes: int | None = None,
    ranks_per_node: int | None = None,
    expert_parallel: int | None = None,
    spare_slots: int | None = None,
    steps: range | None = None,
    within_nodes: bool = False,
    groups: int | None = None,
    links: LinkProfile | None = None,
    training: bool | None = None,
    tokens: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    top_k: int | None = None,
    experts: int | None = None,
    recorded_stages: int | None = None,
    dtype: "torch.dtype | None" = None,
    tflops: float | None = None,
) -> Placement:
    """Computes a placement that evens out a trace's load, and keeps experts that are chosen together on one node.

    A layer keeps contiguous experts unless another placement is predicted to be faster, counting the busiest rank's
    compute and the time on the wire. `moe-comm place` also prints the prediction.

    Args:
        trace: The folder that `record_traffic` wrote, Megatron-Core's router traces, SGLang's dump of expert loads,
            or vLLM's routes as `.npy` files.
        nodes, ranks_per_node, expert_parallel: The cluster to place for. The default is the recorded one.
        spare_slots: The number of redundant experts on each rank. It is obeyed, with a warning if the result is
            predicted to be slower. By default, a layer gets as many as pay for their memory, which are none if the
            experts' size is unknown or the recorded job used FSDP, to which `move_experts` cannot add them.
        steps: The steps of the trace to go by. The default is all of them.
        within_nodes: Keeps each of the router's groups of experts whole on a node, and moves only whole groups between
            nodes. If the router has no groups, every expert stays on the node that it has by default.
        groups: The router's number of groups, which also turns `within_nodes` on. The default is what the recorded
            router or its routes show, or else 8 for a layer of 64 experts or more.
        links: The cluster's links. The default is the recorded job's profile, or else a guess.
        training: Whether to price training or inference. The default is what was recorded.
        tokens, hidden, ffn, dtype: A rank's tokens in one call, their width, the inner width of a gated expert, and
            the tokens' dtype. The default is what was recorded. Other programs' files do not hold these.
        top_k: The number of experts that a token chooses, for SGLang's dumps.
        experts: The number of experts, for files of routes. The default is one more than the highest id.
        recorded_stages: The pipeline stages of Megatron-Core's job. The default is as many as its routes show.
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
    with open_trace(trace, steps, experts, recorded_stages) as opened:
        cluster = TargetCluster.for_trace(opened, nodes, ranks_per_node, expert_parallel)
        search = Search(spare_slots, within_nodes, groups=groups)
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
    stops_lending: bool  # Lending would lose time, so the placement is priced with `rebalance=False`.
    groups: Groups | None  # that were kept whole, or None if experts were free to change nodes


@dataclass(frozen=True)
class Search:
    spare_slots: int | None = None
    within_nodes: bool = False
    for_sglang: bool = False  # SGLang gives every layer equally many slots, and lends no experts.
    groups: int | None = None  # The router's groups of experts. To give them is to ask for `within_nodes`.
    redundant: bool | None = None  # whether experts may be redundant, unless `spare_slots` says
    dispatch: Setting | None = None  # The default is the recorded job's.

    @property
    def _keeps_groups(self) -> bool:
        return self.within_nodes or self.groups is not None

    def _rules(self, trace: Trace) -> Rules:
        if self.spare_slots is not None:
            may_be_redundant = self.spare_slots > 0
        elif self.redundant is not None:
            may_be_redundant = self.redundant and _are_stacked(trace)
        else:  # `move_experts` cannot add redundant experts to a running FSDP job.
            may_be_redundant = _are_stacked(trace) and setup_of(trace).get("data_parallel") != "fsdp"
        return Rules(self._keeps_groups, self.groups, may_be_redundant or self.for_sglang, self.for_sglang)

    def check(self, trace: Trace, cluster: TargetCluster) -> None:
        """Raises `ValueError` if the trace cannot be placed as asked. It is quick, so it runs before the search."""
        spare, ranks = self.spare_slots, cluster.expert_parallel
        if spare is not None and (not isinstance(spare, int) or spare < 0):
            raise ValueError(f"spare_slots must be 0 or more, not {spare!r}")
        if spare and not (self.for_sglang or _are_stacked(trace)):
            raise ValueError(
                "the recorded experts are a list of modules, which cannot be redundant: leave spare slots out"
            )
        limits.require_count("groups", self.groups, limits.MOST_PLACED_EXPERTS)
        for experts in set(trace.layers.values()):
            limits.require_count("the number of experts to place in a layer", experts, limits.MOST_PLACED_EXPERTS)
            slots = ranks * min(math.ceil(experts / ranks) + (spare or 0), experts)
            limits.require_count("a layer's experts with the redundant ones", slots, limits.MOST_PHYSICAL_EXPERTS)
            if experts % (self.groups or 1):
                raise ValueError(f"{experts} experts do not make {self.groups} equal groups")
            if self._keeps_groups and experts % ranks:
                raise ValueError(f"to stay within their nodes, {experts} experts must divide among the {ranks} ranks")
        if self.for_sglang and len(set(trace.layers.values())) > 1:
            raise ValueError("SGLang needs equally many experts in every layer, but this trace's layers differ")

    def run(self, predictor: Predictor) -> Outcome:
        trace, ranks = predictor.summary.trace, predictor.cluster.expert_parallel
        config = self.dispatch or self._config(predictor)
        rules = self._rules(trace)
        names = predictor.layers
        chosen: list[Option] = []
        contiguous: list[Option] = []
        groups: list[Groups] = []
        # SGLang's layers are placed together, and all others one at a time.
        batches = [names] if self.for_sglang else predictor.progress([[name] for name in names], "Placing layers")
        for batch in batches:
            layers = [LayerSearch(predictor, name, config, rules) for name in batch]
            best = self._choose(layers, predictor.progress if self.for_sglang else silently)
            chosen += best
            contiguous += [layer.contiguous for layer in layers]
            groups += [layer.groups_moved(option) for layer, option in zip(layers, best, strict=True)]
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
            stops_lending=after.config.rebalance != config.rebalance,
            groups=max(groups) if rules.within_nodes and len(predictor.cluster.node_sizes) > 1 else None,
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
        if "transport" in recorded:
            lends = lends and "supports_lending" in setup_of(trace).get("transport_supports", ())
        if lends and _are_stacked(trace) and not self.for_sglang:
            return Setting(hierarchical=hierarchical)
        return Setting(hierarchical=hierarchical, rebalance=False)

    def _choose(self, layers: list[LayerSearch], progress: Progress) -> list[Option]:
        """Returns the best option for each of `layers`, which all get equally many spare slots."""
        first = layers[0]
        contiguous = _total(layer.contiguous for layer in layers)
        best: list[Option] = []
        least = np.inf
        spare_counts = range(first.most_spare + 1) if self.spare_slots is None else [self.spare_slots]
        for spare in spare_counts:
            tried = [layer.best(spare) for layer in progress(layers, f"Placing layers with {spare} spare slots")]
            cost = _total(tried)
            priced = score(cost, contiguous, first.is_priced) * (1 + _PRICE_OF_MEMORY * cost.redundant_share)
            if best and priced > least * (1 - LEAST_GAIN):
                break
            best = tried
            least = priced
            if all(layer.is_even(option) for layer, option in zip(layers, tried, strict=True)):
                break
        return best


def _are_stacked(trace: Trace) -> bool:
    """Returns whether the experts are stacked. A list of modules can be neither lent nor redundant."""
    return bool(setup_of(trace).get("stacked", True))


def _total(options: Iterable[Option]) -> Prediction:
    return functools.reduce(operator.add, (option.cost for option in options))
