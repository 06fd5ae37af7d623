"""What recording costs, and how its bytes compare with the kernel's count and with a one-node trace's prediction."""

import argparse
from pathlib import Path

import torch.distributed as dist
from common import FINE, benchmark, layer_and_tokens, link_bytes, report, step_of

import moe_comm as mc
from moe_comm.tools.diagnostics.measure import median_seconds
from moe_comm.tools.plan.cluster import TargetCluster
from moe_comm.tools.plan.prediction import Predictor
from moe_comm.tools.plan.settings import Setting
from moe_comm.tools.traces.summary import Summary
from moe_comm.tools.traces.trace import Trace


def overhead(topology, folder, tokens, rounds):
    (plain, x), (recorded, _) = (layer_and_tokens(topology, FINE._replace(tokens=tokens)) for _ in range(2))
    recorded.experts, step = plain.experts, step_of(recorded, x)  # The same memory, so that only recording differs.
    with mc.record_traffic(recorded, folder) as recorder:
        steps = {"plain": step_of(plain, x), "recorded": lambda: (step(), recorder.step())}
        seconds = median_seconds(steps, topology.device, rounds)
    report(tokens=tokens, ms=1e3 * seconds["plain"], overhead=seconds["recorded"] / seconds["plain"] - 1)


def accuracy(topology, folder, interface):
    counted = {}
    for name, layout in {"real": topology, "one node": mc.Topology(ranks_per_node=topology.world_size)}.items():
        layer, x = layer_and_tokens(layout)
        with mc.record_traffic(layer, folder / name):
            counted[name] = link_bytes(step_of(layer, x), topology, interface)
    dist.barrier()
    cluster = TargetCluster(topology.num_nodes, topology.ranks_per_node, topology.world_size)
    predictor = Predictor(Summary(Trace(folder / "one node")), cluster, mc.LinkProfile.preset(), mc.Placement({}))
    predicted = predictor.predict({"default": Setting()})[0].inter_node_bytes
    reported = Summary(Trace(folder / "real")).as_dict()["inter_node_bytes"]
    report(reported_over_counted=reported / counted["real"], predicted_over_counted=predicted / counted["real"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the traces; all ranks must share it")
parser.add_argument("--interface", default="eth0", help="the network interface between nodes")
options = parser.parse_args()
with benchmark() as job:
    if job.num_nodes > 1:
        accuracy(job, options.folder, options.interface)
    else:
        overhead(job, options.folder, FINE.tokens, rounds=100)
        overhead(job, options.folder, 256, rounds=300)
