"""`python benchmarks/launch_order.py` times a step of four two-hop chunks with and without NCCL_LAUNCH_ORDER_IMPLICIT.

NCCL reads the setting once, so each value gets a job of its own. The ranks pose as two nodes. If there are fewer than
four GPUs, the ranks share them, and the times then say little about a cluster.
"""

import json
import os
import tempfile
from pathlib import Path

import torch

import moe_comm as mc
from moe_comm.pricing.presets import PRESETS, Shape
from moe_comm.tools.diagnostics.job import run_on_ranks
from moe_comm.tools.diagnostics.layer_bench import build_layer, training_step
from moe_comm.tools.diagnostics.measure import median_seconds

GPUS = torch.cuda.device_count()
RANKS = max(GPUS // 2 * 2, 4)
if GPUS == 0:
    SHAPE = Shape(tokens=16, hidden=16, ffn=16, experts=8, top_k=2)
else:
    SHAPE = PRESETS["qwen3-moe"]._replace(tokens=4096 if GPUS >= RANKS else 512)


def time_step(result: Path) -> int:
    topology, dtype = mc.Topology(ranks_per_node=RANKS // 2), torch.bfloat16 if GPUS else torch.float32
    layer = build_layer(SHAPE, dtype, mc.DispatchConfig(hierarchical=True, chunks=4), topology)
    x = torch.randn(SHAPE.tokens, SHAPE.hidden, dtype=dtype, device=topology.device)
    seconds = median_seconds({"step": training_step(layer, layer, x)}, topology.device, rounds=9)
    if topology.rank == 0:
        result.write_text(str(1e3 * seconds["step"]))
    return 0


def main() -> None:
    figures = {"ranks": RANKS, "gpus": GPUS}
    with tempfile.TemporaryDirectory() as folder:
        for name, value in (("with_implicit_order_ms", "1"), ("without_ms", "0")):
            os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = value
            run_on_ranks(RANKS, 120, time_step, Path(folder, name))
            figures[name] = float(Path(folder, name).read_text())
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
