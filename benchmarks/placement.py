"""A step under Zipf-skewed routing, with contiguous experts and with a placement from a trace of other tokens."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import FINE, benchmark, layer_and_tokens, report, step_of

import moe_comm as mc
from moe_comm.tools.diagnostics.measure import median_seconds
from moe_comm.tools.traces.summary import Summary
from moe_comm.tools.traces.trace import Trace

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/placement")


def zipf_step(layer, x, seed):
    odds = (1 / torch.arange(1.0, FINE.experts + 1)).expand(FINE.tokens, -1)
    ids = odds.multinomial(FINE.top_k, generator=torch.Generator().manual_seed(100 * seed + dist.get_rank()))
    return step_of(layer, x, routing=mc.Routing(ids.to(x.device), x.new_full(ids.shape, 1 / FINE.top_k)))


def busiest_rank(layer, step, name):
    with mc.record_traffic(layer, folder / name):
        step()
    dist.barrier()
    return Summary(Trace(folder / name)).imbalance("busiest_rank").item()


with benchmark() as topology:
    (contiguous, x), (placed, _) = (layer_and_tokens(topology, rebalance=False) for _ in range(2))
    busiest_rank(placed, zipf_step(placed, x, seed=0), "seen")
    mc.move_experts(placed, mc.place_experts(folder / "seen"), optimizer=None)
    layers = {"contiguous": contiguous, "placed": placed}
    steps = {name: zipf_step(layer, x, seed=1) for name, layer in layers.items()}
    seconds = median_seconds(steps, topology.device, rounds=5, warm_up=1)
    for name, layer in layers.items():
        busiest = busiest_rank(layer, steps[name], name)
        report(
            experts=name, ms=1e3 * seconds[name], busiest_rank=busiest, physical_experts=layer.layout.physical_experts
        )
