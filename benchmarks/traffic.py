"""Bytes between nodes in a training step, over the fewest possible in fp32: one row per token and remote node."""

import argparse

import torch
from common import FINE, benchmark, layer_and_tokens, link_bytes, report, step_of

from moe_comm.tools.diagnostics.baseline import plain_forward
from moe_comm.tools.diagnostics.layer_bench import training_step

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--interface", default="eth0", help="the network interface between nodes")
interface = parser.parse_args().interface

with benchmark() as topology:
    if topology.num_nodes < 2:
        parser.error("this needs at least two nodes")
    layer, x = layer_and_tokens(topology)
    nodes = layer.router(x).expert_ids // (FINE.experts // topology.num_nodes)
    remote = set(range(topology.num_nodes)) - {topology.node_of_rank[topology.rank]}
    rows = sum(int((nodes == node).any(1).sum()) for node in remote)
    fewest = 4 * sum(topology.world.gather_objects(rows)) * FINE.hidden * 4

    plain = training_step(layer, lambda x: plain_forward(layer, x), x)
    report(mode="once per expert", over_fewest=link_bytes(plain, topology, interface) / fewest)
    for mode, options in {
        "flat": {"hierarchical": False},
        "default": {},
        "bf16 wire": {"wire_dtype": torch.bfloat16},
        "fp8 wire": {"wire_dtype": torch.float8_e4m3fn},
    }.items():
        variant, _ = layer_and_tokens(topology, **options)
        sent = link_bytes(step_of(variant, x), topology, interface)
        with torch.no_grad():
            error = ((variant(x) - layer(x)).norm() / layer(x).norm()).item()
        report(mode=mode, over_fewest=sent / fewest, output_error=error)
