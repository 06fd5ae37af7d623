"""Joining the job that torchrun started, and describing it."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..distributed.topology import Topology
from ..kernels import select_kernels


@contextmanager
def joined_job(timeout_s: float) -> Iterator[Topology]:
    """NCCL where there is CUDA and gloo otherwise, or no process group at all outside torchrun."""
    starts = "RANK" in os.environ and not dist.is_initialized()
    if starts and torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if local_rank >= torch.cuda.device_count():
            raise ValueError(
                f"local rank {local_rank} has no GPU, of {torch.cuda.device_count()}: use --nproc-per-node gpu"
            )
        torch.cuda.set_device(local_rank)
    if starts:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(seconds=timeout_s))
    yield Topology()
    if starts:  # Not after an error, when it could wait for ranks that are stuck.
        dist.destroy_process_group()


def describe(topology: Topology) -> dict[str, str]:
    device = topology.device
    if device.type == "cuda":
        name = "{} (sm{}{})".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
    else:
        name = f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    backend = dist.get_backend() if dist.is_initialized() else "no process group"
    if backend == "nccl":
        backend += " " + ".".join(map(str, torch.cuda.nccl.version()))
    own = {
        "moe_comm": _installed_version("moe-comm"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "triton": _installed_version("triton"),
        "device": name,
        "kernels": select_kernels(None, device).NAME,
        "backend": backend,
    }
    gathered = topology.world.gather_objects(own)
    found = {key: " | ".join(dict.fromkeys(theirs[key] for theirs in gathered)) for key in own}
    sizes = topology.stage.node_sizes
    return {**found, "topology": f"ranks: {topology.world_size}, nodes: {len(sizes)}, ranks per node: {list(sizes)}"}


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
