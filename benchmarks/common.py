"""What the benchmarks share."""

import ctypes
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import moe_comm as mc
from moe_comm.pricing.presets import PRESETS
from moe_comm.tools.diagnostics.job import joined_job
from moe_comm.tools.diagnostics.layer_bench import build_layer, training_step
from moe_comm.tools.diagnostics.measure import largest, reuse_freed_memory

FINE = PRESETS["small"]


@contextmanager
def benchmark() -> Iterator[mc.Topology]:
    reuse_freed_memory()
    with joined_job(timeout_s=600) as topology:
        yield topology


def layer_and_tokens(topology, shape=FINE, dtype=torch.float32, **dispatch):
    layer = build_layer(shape, dtype, mc.DispatchConfig(**dispatch), topology)
    return layer, torch.randn(shape.tokens, shape.hidden, dtype=dtype, device=topology.device)


def step_of(layer, x, **arguments):
    return training_step(layer, lambda x: layer(x, **arguments), x)


def link_bytes(action, topology, interface):
    """The bytes that the kernel counts on all nodes' `interface` while `action` runs, headers included."""
    counter = Path("/sys/class/net", interface, "statistics/tx_bytes")
    dist.barrier()
    before = int(counter.read_text())
    dist.barrier()
    action()
    dist.barrier()
    sent = topology.world.gather_objects(int(counter.read_text()) - before)
    return sum(dict(zip(topology.node_of_rank, sent, strict=True)).values())


def show_freed_memory():
    """Has the process's resident memory follow that of its tensors, as a GPU's allocated memory does."""
    ctypes.CDLL("libc.so.6").mallopt(-3, 1 << 16)  # Large blocks then go back to the kernel when they are freed.
    # oneDNN would keep a CPU kernel for every number of rows that an expert has had, which GPUs do not.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")


def peak_host_mib(action, device):
    """The growth of the process's own memory, sampled. Pages of mapped files are the kernel's to drop."""

    def now():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    seen, done = [now()], threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(now())

    threading.Thread(target=watch, daemon=True).start()
    result = action()
    done.set()
    return result, largest(max(seen) - seen[0], device)


def report(**figures):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps({key: round(v, 3) if isinstance(v, float) else v for key, v in figures.items()}), flush=True)
