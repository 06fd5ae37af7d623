"""`moe-comm report`."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..profiling.exports import write_alltoallv, write_csv
from ..profiling.findings import findings
from ..profiling.summary import Summary
from ..stored import resolved
from ..units import format_size, format_time
from .common import console, printable, table
from .trace_options import add_trace, print_gaps, trace_of

_LAYERS_SHOWN = 12
_TIMES = ("compute", "transfer", "waiting")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="say where a trace's tokens went, and what held them up")
    add_trace(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with totals over the recording")
    parser.add_argument("--html", type=resolved, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--csv", type=resolved, metavar="FILE", help="write each layer's bytes from rank to rank")
    parser.add_argument("--alltoallv", type=resolved, metavar="FILE", help="write a mean dispatch, for nccl-tests")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with trace_of(options) as trace:
        summary = Summary(trace)
    files = [(options.html, _write_page), (options.csv, write_csv), (options.alltoallv, write_alltoallv)]
    for path, write in files:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(summary, path)
    result = {**summary.as_dict(), "findings": findings(summary)}
    if options.json:
        print(json.dumps(result))
        return 0
    print_gaps(trace)
    _print_summary(result)
    for path in (path for path, _ in files if path is not None):
        console().print(f"Wrote {path}")
    return 0


def _write_page(summary: Summary, path: Path) -> None:
    from ..profiling.page import write_page  # Every other command runs without plotly.

    write_page(summary, path)


def _print_summary(result: dict[str, Any]) -> None:
    out, steps, layers = console(), result["steps"], result["by_layer"]
    between, inside = (format_size(result[f"{hop}_node_bytes"] / steps) for hop in ("inter", "intra"))
    out.print(f"Steps: {steps:,}. Layers: {len(layers)}. Ranks: {result['ranks']}. Nodes: {result['nodes']}.")
    out.print(f"A step sends {between} between nodes and {inside} inside them.\n")
    if len(layers) > _LAYERS_SHOWN:
        out.print(f"The {_LAYERS_SHOWN} slowest layers; --json and --html have all.")
        slowest = sorted(
            layers, key=lambda layer: (sum(layer[f"{t}_seconds"] for t in _TIMES), layer["busiest_expert"])
        )
        layers = slowest[::-1][:_LAYERS_SHOWN]
    busiest = {"busiest_expert": "top expert", "busiest_rank": "top rank"}
    if result["lent_bytes"]:
        busiest["busiest_rank_before"] = "before lending"
    rows = [
        [
            printable(layer["name"] or "MoE"),
            *(f"{layer[of]:.2f}x" for of in busiest),
            f"{layer['dropped'] / max(sum(layer['load']), 1):.1%}",
            format_size((layer["inter_node_bytes"] + layer["intra_node_bytes"]) / steps),
            *(format_time(layer[f"{time}_seconds"] / steps) for time in _TIMES),
        ]
        for layer in layers
    ]
    out.print(table(["in a step", *busiest.values(), "dropped", "sent", "experts", "transfer", "waiting"], rows))
    out.print()
    for finding in result["findings"]:
        out.print(f"- {finding}", soft_wrap=True)
