"""Tries every transformers family that has the experts interface, shrunk, against itself unconverted.

A family is tried as a whole model where its shrunk config runs on text, and otherwise as its MoE block alone.
"""

import copy
import sys
from pathlib import Path

import torch.distributed as dist
import transformers
from common import benchmark, report
from shrinking import candidates, outputs

import moe_comm as mc
from moe_comm.parallel.discovery import layers


def verdict(family, topology):
    original, kind = candidates(family)
    if original is None:
        return "not tried: no small config of it runs"
    try:
        ours = mc.parallelize(mc.hf.convert(copy.deepcopy(original)), topology, data_parallel=None)
    except ValueError as error:
        return f"refused: {error}"
    results = [outputs(module, kind, topology.rank) for module in (ours, original)]
    for result in results:
        result.sin().sum().backward()
    pairs, experts = [results], set(mc.expert_parameters(ours))
    for mine, theirs in zip(ours.parameters(), original.parameters(), strict=True):
        if theirs.grad is not None and mine in experts:
            dist.all_reduce(theirs.grad)
            pairs.append((mine.grad, theirs.grad.chunk(topology.world_size)[topology.rank] / topology.world_size))
        elif theirs.grad is not None:
            pairs.append((mine.grad, theirs.grad))
    error = max(((a - b).norm() / b.norm().clamp(min=1e-2)).nan_to_num(1).item() for a, b in pairs)
    error = max(topology.world.gather_objects(error))
    overlap = ", overlapped" if any("forward" in vars(layer.block) for layer in layers(ours)) else ""
    return f"{kind} passes{overlap}" if error < 1e-3 else f"FAILS by {error:.1e}"


transformers.logging.set_verbosity_error()
sources = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
families = sys.argv[1:] or [s.parent.name for s in sources if "\n@use_experts_implementation" in s.read_text()]
with benchmark() as job:
    for name in families:
        report(family=name, result=verdict(name, job))
