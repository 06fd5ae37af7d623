"""The default settings, given a link profile, beside every setting by hand that keeps the results."""

import argparse

import torch
from common import FINE, benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.pricing.presets import Shape
from moe_comm.tools.diagnostics.collective_bench import fitted_links, sizes_between, sweep, sweep_inside_nodes
from moe_comm.tools.diagnostics.measure import median_seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="*", default=[",".join(map(str, FINE))], help="TOKENS,HIDDEN,FFN,EXPERTS,TOP_K")
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()

with benchmark() as job:
    how = sizes_between(2**12, 2**22, 4), torch.float32, 3
    links = fitted_links([*sweep(job, [("all_to_all", "pairwise")], *how), *sweep_inside_nodes(job, *how)], job)
    topology = mc.Topology(links=links)
    report(inside_mb_per_s=links.inside_node.bandwidth / 1e6, across_mb_per_s=links.across_nodes.bandwidth / 1e6)
    settings = {"default": {}} | {
        f"{'two hops' if hierarchical else 'flat'}, {chunks}": {"hierarchical": hierarchical, "chunks": chunks}
        for hierarchical in (False, True)[: 1 + topology.experts.has_two_hops]
        for chunks in (1, 2, 4, 8)
    }
    for text in options.shapes:
        shape = Shape(*map(int, text.split(",")))
        steps = {name: step_of(*layer_and_tokens(topology, shape, **own)) for name, own in settings.items()}
        seconds = median_seconds(steps, topology.device, options.rounds, warm_up=1)
        default = seconds.pop("default")
        report(
            shape=text,
            default_over_best=default / min(seconds.values()),
            ms={k: round(1e3 * v) for k, v in seconds.items()},
        )
