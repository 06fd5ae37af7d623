"""Fits a link profile as `moe-comm bench collectives` does, and tries it on sizes that it was not fitted on."""

import statistics

import torch
from common import benchmark, report

from moe_comm.collectives import ALGORITHMS
from moe_comm.tools.diagnostics.collective_bench import fitted_links, sizes_between, sweep, sweep_inside_nodes

CASES = [(name, algorithm) for name in ALGORITHMS for algorithm in ALGORITHMS[name] if algorithm != "root"]
FITTED, HELD_OUT = sizes_between(2**12, 2**24, 4), (1_000_000, 2_000_000, 8_000_000)

with benchmark() as topology:
    how = torch.float32, 3
    results = [*sweep(topology, CASES, FITTED, *how), *sweep_inside_nodes(topology, FITTED, *how)]
    links = fitted_links(results, topology)
    report(**links.as_dict())
    for size in HELD_OUT:
        timings = [result.timing for result in sweep(topology, CASES, [size], *how)]
        errors = {f"{t.collective}.{t.algorithm}": t.predicted(links) / t.seconds - 1 for t in timings}
        misses = {case: round(error, 2) for case, error in errors.items() if abs(error) > 0.15}
        sizes = [abs(error) for error in errors.values()]
        report(size=size, cases=len(errors), median=statistics.median(sizes), worst=max(sizes), over_15_percent=misses)
