"""How long a save pauses training, in the background and not, and what verifying adds to a load.

torchrun --nproc-per-node 2 benchmarks/checkpoints.py FOLDER
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import moe_comm as mc
from moe_comm.checkpoint.reading import Checkpoint

ROUNDS = 7


def seconds(action: Callable[[], object]) -> float:
    """Of the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    action()
    return max(topology.world.gather_objects(time.perf_counter() - start))


def measure(ffn: int, path: Path) -> str:
    layers = [mc.MoE(mc.TopKRouter(512, 16, 2), mc.Experts(512, ffn, 16)) for _ in range(4)]
    model = mc.parallelize(torch.nn.Sequential(*layers).to(topology.device), topology)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(64, 512, device=topology.device)).sum().backward()
    optimizer.step()
    save, load = (partial(verb, path, model, optimizer) for verb in (mc.save_checkpoint, mc.load_checkpoint))
    times = defaultdict(list)
    for _ in range(ROUNDS):
        times["ordinary save"].append(seconds(save))
        times["pause of a background save"].append(seconds(partial(save, background=True)))
        mc.wait_for_checkpoint()
        times["load"].append(seconds(load))
        with mock.patch.object(Checkpoint, "_verify"):
            times["load without verifying"].append(seconds(load))
    size = sum(file.stat().st_size for file in path.rglob("*.distcp"))
    return f"{size / 1e9:.2f} GB: " + ", ".join(f"{name} {statistics.median(own):.3f} s" for name, own in times.items())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    topology = mc.Topology()
    for width in (85, 850):
        line = measure(width, Path(sys.argv[1] if sys.argv[1:] else "build/checkpoint"))
        if topology.rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()
