"""`moe-comm plan` and `moe-comm place`."""

import argparse
import json
from typing import Any

from ..dispatch.config import DispatchConfig
from ..links import LinkProfile
from ..placement.placement import Placement, as_placement
from ..placement.solver import place_layers
from ..profiling.cluster import TargetCluster
from ..profiling.lending_gain import LendingGain
from ..profiling.prediction import Prediction, Predictor
from ..profiling.summary import Summary
from ..profiling.trace import Trace
from ..units import format_rate, format_size, format_time
from .common import console, table
from .link_options import links_of
from .torch_values import DTYPES
from .trace_options import print_gaps, trace_of


def cluster_of(options: argparse.Namespace, trace: Trace) -> TargetCluster:
    return TargetCluster.for_trace(trace, options.nodes, options.ranks_per_node, options.expert_parallel)


def _recorded_links(trace: Trace) -> LinkProfile | None:
    links = trace.headers[0].links
    return None if links is None else LinkProfile.from_dict(links)


def run_plan(options: argparse.Namespace) -> int:
    with trace_of(options) as trace:
        cluster, links = cluster_of(options, trace), links_of(options, _recorded_links(trace))
        sizes = options.tokens, options.hidden, DTYPES.get(options.dtype), options.ffn
        predictor = Predictor(
            Summary(trace), cluster, links, as_placement(options.placement), options.capacity_factor, *sizes
        )
        predictions, gains = predictor.predict(), predictor.lending_gains()
    recommended, out = predictor.recommend(predictions), console()
    if options.json:
        result = {
            "partial": bool(trace.gaps or trace.remarks),
            **vars(cluster),
            "steps": int(predictor.summary.steps.max()),
            "links": links.as_dict(),
            "settings": [_as_dict(prediction) for prediction in predictions],
            "rebalance": list(map(vars, gains)),
            "recommended": _arguments(recommended),
        }
        print(json.dumps(result, default=str))
        return 0
    print_gaps(trace)
    out.print(
        f"Predicted for a step on {cluster.nodes} x {cluster.ranks_per_node} ranks, expert_parallel="
        f"{cluster.expert_parallel}, at {format_rate(links.inside_node.bandwidth)} inside a node and "
        f"{format_rate(links.across_nodes.bandwidth)} a port:\n",
        soft_wrap=True,
    )
    out.print(_table({prediction.name + " *" * (not prediction.is_exact): prediction for prediction in predictions}))
    arguments = ", ".join(f"{key}={value}" for key, value in _arguments(recommended).items())
    out.print("\n* changes the model's results. Times are on the wire, before any is hidden.")
    if gains:
        out.print("\nThose rows lend no experts. Call by call, lending would give:\n", _lending_table(gains), "")
    elif cluster.expert_parallel > 1:
        out.print("This trace does not say how large an expert is. Give --ffn to see what rebalance would gain.")
    out.print(f"Recommended: DispatchConfig({arguments})")
    return 0


def run_place(options: argparse.Namespace) -> int:
    with trace_of(options) as trace:
        cluster, summary = cluster_of(options, trace), Summary(trace)
        placement = place_layers(summary, cluster, options.spare_slots)
        placement.save(options.output)
        print_gaps(trace)
        redundant = sum(sum(map(len, held)) - trace.layers[name] for name, held in placement.layers.items())
        console().print(f"Wrote {options.output}, for expert_parallel={cluster.expert_parallel}.")
        if redundant:
            console().print(
                f"Its {redundant} redundant experts exchange their gradients in every backward pass. "
                "--spare-slots 0 forbids them."
            )
        if summary.totals["hidden"].any():
            links, outcomes = _recorded_links(trace) or LinkProfile.preset(), {}
            for name, tried in (("contiguous", Placement({})), ("placed", placement)):
                outcomes[name] = Predictor(summary, cluster, links, tried).predict({name: DispatchConfig()})[0]
            console().print("\nPredicted for a step, on the routes that it was computed from:", _table(outcomes))
    return 0


def _table(predictions: dict[str, Prediction]) -> Any:
    rows = [
        [
            name,
            *map(format_size, (p.inter_node_bytes, p.intra_node_bytes)),
            format_time(p.seconds),
            f"{p.dropped / max(p.choices, 1):.1%}",
            f"{p.busiest_rank:.2f}x",
        ]
        for name, p in predictions.items()
    ]
    return table(["", "between nodes", "inside nodes", "time", "dropped", "top rank"], rows)


def _lending_table(gains: list[LendingGain]) -> Any:
    rows = [
        [
            f"rebalance={gain.rebalance}",
            *(f"{busiest:.2f}x" for busiest in (gain.busiest_rank_before, gain.busiest_rank)),
            format_size(gain.lent_bytes),
            f"{format_time(abs(gain.seconds_saved))} {'more' if gain.seconds_saved < 0 else 'less'}",
        ]
        for gain in gains
    ]
    return table(["", "top rank before", "after", "weights sent", "time"], rows)


def _arguments(config: DispatchConfig) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if value != getattr(DispatchConfig(), key)}


def _as_dict(prediction: Prediction) -> dict[str, Any]:
    figures = {key: value for key, value in vars(prediction).items() if key not in ("choices", "dropped")}
    return {
        **figures,
        "config": _arguments(prediction.config),
        "dropped_share": prediction.dropped / max(prediction.choices, 1),
    }
