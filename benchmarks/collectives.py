"""An all-reduce by each algorithm: bytes on a node's link over the tensor's bytes, and speed over native."""

import argparse
import functools

import torch
from common import benchmark, link_bytes, report

from moe_comm._util.units import parse_size
from moe_comm.collectives import all_reduce
from moe_comm.tools.diagnostics.measure import median_seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=parse_size, default="25MiB", help="default: a gradient bucket")
parser.add_argument("--interface", default="eth0", help="the network interface between nodes")
options = parser.parse_args()

with benchmark() as topology:
    if topology.num_nodes < 2:
        parser.error("this needs at least two nodes")
    tensor = torch.zeros(options.size // 4, device=topology.device)
    run = functools.partial(all_reduce, tensor, topology)
    steps = {name: functools.partial(run, algorithm=name) for name in ("native", "ring", "hierarchical")}
    steps["bf16 wire"] = functools.partial(run, wire_dtype=torch.bfloat16)
    seconds = median_seconds(steps, topology.device, rounds=3, warm_up=1)
    for name, step in steps.items():
        sent = link_bytes(step, topology, options.interface) / topology.num_nodes
        speed_up = seconds["native"] / seconds[name]
        report(algorithm=name, link_bytes=sent / tensor.nbytes, ms=1e3 * seconds[name], speed_up=speed_up)
