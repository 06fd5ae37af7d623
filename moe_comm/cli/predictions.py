"""What `plan` and `place` share: the predictor that their options describe, and how its results are shown."""

import argparse
from collections.abc import Sequence
from typing import Any

from .._util.option_values import DTYPES
from .._util.units import format_rate, format_size, format_time
from ..dispatch.placement.placement import Placement
from ..pricing.hardware import GPU
from ..tools.plan.calls import Overrides
from ..tools.plan.cluster import TargetCluster, default_links
from ..tools.plan.layer_cost import Prediction
from ..tools.plan.prediction import Predictor
from ..tools.traces.totals import Totals
from ..tools.traces.trace import Trace
from .common import console, given, table
from .link_options import links_of
from .progress import with_progress

_INDEPENDENT = (
    "The bytes and the time on the wire assume that a token chooses its experts independently. If the router limits a "
    "token to a few groups of experts, as DeepSeek-V3's does, contiguous experts send fewer bytes between nodes."
)


def overrides_of(options: argparse.Namespace) -> Overrides:
    plain = given(options, "tokens", "hidden", "ffn", "top_k", "training", "tflops")
    return Overrides(**plain, dtype=DTYPES.get(options.dtype))


def cluster_of(options: argparse.Namespace, trace: Trace) -> TargetCluster:
    return TargetCluster.for_trace(trace, options.nodes, options.ranks_per_node, options.expert_parallel)


def predictor_of(options: argparse.Namespace, trace: Trace, overrides: Overrides, placement: Placement) -> Predictor:
    cluster = cluster_of(options, trace)
    # The presets of links are those of GPUs, so naming one turns a trace from CPUs into a prediction for GPUs.
    means_gpus = (options.inside or options.across) and trace.headers[0].links is None
    links = links_of(options, GPU.links if means_gpus else default_links(trace, cluster))
    predictor = Predictor(Totals(trace), cluster, links, placement, overrides, with_progress)
    if not predictor.has_routes and "--top-k" not in predictor.unknown:
        trace.caveats.append(_INDEPENDENT)
    return predictor


def say(*paragraphs: str, style: str | None = None) -> None:
    for paragraph in paragraphs:
        console().print(paragraph, style=style, soft_wrap=True)


def warn(warnings: Sequence[str]) -> None:
    say(*(f"Warning: {warning}" for warning in warnings), style="yellow")


def assumptions(predictor: Predictor) -> str:
    cluster, links, calls = predictor.cluster, predictor.links, predictor.largest
    text = (
        f"Predicted for a step of {'training' if predictor.is_training else 'inference'} on {cluster.nodes} x "
        f"{cluster.ranks_per_node} ranks, with expert_parallel={cluster.expert_parallel} and {calls.tokens:,} tokens "
        f"in {calls.wire.dtype} on each rank.\nA rank is taken to compute "
        f"{predictor.tflops:g} TFLOPS, with links of {format_rate(links.inside_node.bandwidth)} inside a node "
        f"and {format_rate(links.across_nodes.bandwidth)} a port."
    )
    if not predictor.is_training and predictor.given.training is None:
        text += "\nThis trace has no backward passes. To predict training from it, add --training."
    return text


def common_fields(predictor: Predictor) -> dict[str, Any]:
    trace = predictor.summary.trace
    return {
        "partial": bool(trace.gaps or trace.remarks),
        "gaps": [*trace.gaps, *trace.remarks],
        "caveats": trace.caveats,
        **vars(predictor.cluster),
        "steps": int(predictor.summary.steps.max()),
        "training": predictor.is_training,
        "tokens": None if "--tokens" in predictor.unknown else predictor.largest.tokens,
        "tflops": predictor.tflops,
        "links": predictor.links.as_dict(),
    }


def fields_of(prediction: Prediction, predictor: Predictor) -> dict[str, Any]:
    """Returns a prediction as JSON has it. A figure is None if the trace and the options do not determine it."""
    on_wire = "inter_node_bytes", "intra_node_bytes", "seconds"
    of_experts = "compute_seconds", "lending_seconds_saved", "total_seconds", "buffer_bytes", "redundant_bytes"
    knows_wire = predictor.unknown in ([], ["--ffn"])
    return {
        "name": prediction.name,
        "config": prediction.config.arguments,
        **{key: float(getattr(prediction, key)) if knows_wire else None for key in on_wire},
        **{key: None if predictor.unknown else float(getattr(prediction, key)) for key in of_experts},
        "busiest_rank": float(prediction.busiest_rank),
        "dropped_share": float(prediction.dropped / max(prediction.choices, 1)),
        "redundant_share": prediction.redundant_share,
    }


_COLUMNS = {
    "busiest_rank": ("busiest\nrank", "{:.2f}x".format),
    "seconds": ("wire", format_time),
    "compute_seconds": ("experts", format_time),
    "lending_seconds_saved": ("lending\nsaves", format_time),
    "total_seconds": ("total", format_time),
    "inter_node_bytes": ("between\nnodes", format_size),
    "intra_node_bytes": ("inside\nnodes", format_size),
    "buffer_bytes": ("buffers", format_size),
    "dropped_share": ("dropped", "{:.1%}".format),
}
_COLUMN_WIDTH = 10
_NAME_WIDTH = 30  # A longer name may wrap.


def print_table(predictions: Sequence[Prediction], predictor: Predictor) -> None:
    """Prints the columns that have something to say. Those that do not fit the terminal go into a further table."""
    rows = {}
    for prediction in predictions:
        name = prediction.name if prediction.is_exact else f"{prediction.name} *"
        rows[name] = fields_of(prediction, predictor)
    keys = [key for key in _COLUMNS if any(row[key] for row in rows.values())]
    out = console()
    name_width = min(max(map(len, rows)), _NAME_WIDTH)
    columns_that_fit = max((out.width - name_width) // _COLUMN_WIDTH, 1)
    for start in range(0, len(keys), columns_that_fit):
        header = [""]
        cells = [[name] for name in rows]
        for key in keys[start : start + columns_that_fit]:
            title, show = _COLUMNS[key]
            header.append(title)
            for line, row in zip(cells, rows.values(), strict=True):
                line.append(show(row[key]))
        out.print("", table(header, cells))


def added_memory(prediction: Prediction, predictor: Predictor) -> str:
    text = "Redundant experts add "
    if not predictor.unknown:
        text += f"{format_size(prediction.redundant_bytes)} of weights to each rank, which is "
    text += f"{prediction.redundant_share:.0%} more memory for experts."
    if any(calls.trains_experts for calls in predictor.calls.values()):
        text += (
            " Their gradients and optimizer state grow as much, and the gradients are exchanged in each backward pass."
        )
    return text
