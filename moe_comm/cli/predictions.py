"""How `plan` and `place` show the predictions for a trace's MoE layers."""

from collections.abc import Sequence
from typing import Any

from .._util.rounding import adding_up
from .._util.units import format_rate, format_size, format_time
from ..tools.plan.layer_cost import Prediction
from ..tools.plan.prediction import Predictor
from .common import SHOWN_DIGITS, console, table


def assumptions(predictor: Predictor) -> str:
    cluster, links, calls = predictor.cluster, predictor.links, predictor.largest
    return (
        f"Predicted for a step of {'training' if predictor.is_training else 'inference'} on {cluster.nodes} x "
        f"{cluster.ranks_per_node} ranks, with expert_parallel={cluster.expert_parallel} and {calls.tokens:,} tokens "
        f"in {calls.wire.dtype} on each rank.\nA rank is taken to compute "
        f"{predictor.tflops:g} TFLOPS, with links of {format_rate(links.inside_node.bandwidth)} inside a node "
        f"and {format_rate(links.across_nodes.bandwidth)} a port."
    )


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
        rows[name] = _rounded(fields_of(prediction, predictor))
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


def _rounded(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields with the times rounded, so that they add up to the total as they are shown."""
    if fields["total_seconds"] is None:
        return fields
    terms = [fields["seconds"], fields["compute_seconds"], -fields["lending_seconds_saved"]]
    wire, experts, lending = adding_up(terms, SHOWN_DIGITS)
    times = {"seconds": wire, "compute_seconds": experts, "lending_seconds_saved": 0 - lending}
    return fields | times | {"total_seconds": wire + experts + lending}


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
