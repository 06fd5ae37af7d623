"""`moe-comm bench collectives`."""

import argparse
import json
from typing import Any

from .._util.units import format_rate, format_size, format_time
from ..collectives import ALGORITHMS
from ..comm.topology import agreed_links
from ..links import LinkProfile
from ..pricing.alpha_beta import bus_factor
from ..tools.diagnostics.collective_bench import (
    Result,
    fitted_links,
    save_on_every_node,
    sizes_between,
    sweep,
    sweep_inside_nodes,
)
from ..tools.diagnostics.job import describe, joined_job
from ..tools.diagnostics.measure import reuse_freed_memory
from .cluster_options import describe_link
from .common import console, table
from .torch_values import DTYPES


def run(options: argparse.Namespace) -> int:
    wanted = options.algorithms or set(ALGORITHMS["all_reduce"]) - {"root"}
    names = [name.replace("-", "_") for name in options.collectives]
    cases = [(name, algorithm) for name in names for algorithm in ALGORITHMS[name] if algorithm in wanted]
    if not cases:
        raise ValueError(f"{', '.join(names)} has no algorithm {', '.join(wanted)}")
    reuse_freed_memory()
    with joined_job(options.timeout) as topology:
        dtype = DTYPES[options.dtype]
        links = agreed_links(topology.world, options.links)
        largest = options.max_size
        if largest is None:
            largest = 2**30 if topology.device.type == "cuda" else 2**24
        sizes = sizes_between(options.min_size, largest, options.factor)
        has_known_steps = any(algorithm != "native" for _, algorithm in cases)
        fits_links = links is None and topology.world_size > 1 and len(sizes) > 1 and has_known_steps
        if options.save and not fits_links:
            raise ValueError("--save needs 2 or more ranks (use torchrun) and sizes, and an algorithm beside native")
        job = describe(topology)
        results = list(sweep(topology, cases, sizes, dtype, options.rounds))
        if fits_links:
            results += sweep_inside_nodes(topology, sizes, dtype, options.rounds)
            links = fitted_links(results, topology)
        is_correct = all(result.is_correct for result in results)
        if options.save and links and is_correct:
            save_on_every_node(links, options.save, topology)

    out = console(topology.rank)
    rows = [_figures(result, links) for result in results]
    if options.json:
        out.print(
            json.dumps({"results": rows, "links": links.as_dict() if links else None, "job": job}), soft_wrap=True
        )
        return 0 if is_correct else 1
    out.print(f"{job['device']}; {job['backend']}; {job['topology']}\n")
    header = ["collective", "algorithm", "ranks", "size", "time", "algbw", "busbw", "result", "model"]
    out.print(table(header, map(_cells, rows), left=2))
    if links and fits_links:
        unmeasured = "not measured, and taken to be like the other tier"
        inside = describe_link(links.inside_node) if max(topology.all_ranks.node_sizes) > 1 else unmeasured
        across = describe_link(links.across_nodes) if topology.num_nodes > 1 else unmeasured
        out.print(f"\ninside a node: {inside}")
        out.print(f"between nodes (ports per node: {links.ports_per_node}): {across}")
    if options.save:
        out.print(f"Saved to {options.save}." if is_correct else "Nothing is saved, as some results were wrong.")
    return 0 if is_correct else 1


def _figures(result: Result, links: LinkProfile | None) -> dict[str, Any]:
    timing = result.timing
    ranks = sum(timing.nodes)
    return {
        **timing._asdict(),
        "ranks": ranks,
        "algorithm_bandwidth": timing.size / timing.seconds,
        "bus_bandwidth": timing.size / timing.seconds * bus_factor(timing.collective, ranks),
        "correct": result.is_correct,
        "predicted_seconds": timing.predicted(links) if links else None,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["collective"],
        row["algorithm"],
        str(row["ranks"]),
        format_size(row["size"]),
        format_time(row["seconds"]),
        format_rate(row["algorithm_bandwidth"]),
        format_rate(row["bus_bandwidth"]),
        "ok" if row["correct"] else "WRONG",
        f"{row['predicted_seconds'] / row['seconds'] - 1:+.0%}" if row["predicted_seconds"] else "",
    ]
