"""Starting a job on this machine, joining one that torchrun started, and describing it."""

import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._util.validation import require_positive_int
from ...comm.topology import Topology
from ...kernels import select_kernels

_MOST_LOCAL_RANKS = 64


@contextmanager
def joined_job(timeout_s: float) -> Iterator[Topology]:
    """Joins torchrun's job, by NCCL where there is CUDA and otherwise by gloo. Outside torchrun, it starts no group."""
    starts = "RANK" in os.environ and not dist.is_initialized()
    if starts and torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if local_rank >= torch.cuda.device_count():
            raise ValueError(
                f"local rank {local_rank} has no GPU, of {torch.cuda.device_count()}: use --nproc-per-node gpu"
            )
        torch.cuda.set_device(local_rank)
    if starts:
        _join(timeout_s)
    yield Topology()
    if starts:  # This is skipped after an error, when it could wait for ranks that are stuck.
        dist.destroy_process_group()


def run_on_ranks(ranks: int, timeout_s: float, function: Callable[..., int], *arguments: Any) -> int:
    """Calls `function` in each of `ranks` new processes, which form a job. Returns rank 0's exit status.

    If there are fewer GPUs than ranks, they share them. That is slow, but it is NCCL, with real streams.
    """
    require_positive_int(ranks=ranks)
    if "RANK" in os.environ or ranks > _MOST_LOCAL_RANKS:
        raise ValueError(f"--ranks starts up to {_MOST_LOCAL_RANKS} processes of its own: use it, or torchrun")
    status = torch.multiprocessing.get_context("spawn").Value("i", 1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_be_rank, (ranks, folder, timeout_s, status, function, arguments), ranks)
    return status.value


def _be_rank(rank: int, ranks: int, folder: str, timeout_s: float, status: Any, function: Any, arguments: Any) -> None:
    gpus = torch.cuda.device_count()
    os.environ.update(rank_environment(rank, ranks, gpus))
    torch.set_num_threads(1)
    if gpus:
        torch.cuda.set_device(rank % gpus)
    _join(timeout_s, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    result = function(*arguments)
    if rank == 0:
        status.value = result
    dist.barrier()
    dist.destroy_process_group()


def rank_environment(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    """Returns the variables that torchrun would set.

    NCCL refuses two ranks of one host on one GPU, so ranks that share a GPU pose as different hosts.
    """
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    posing = {"NCCL_HOSTID": f"moe_comm-{rank}", "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_IB_DISABLE": "1"}
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    return {name: str(value) for name, value in names.items()} | (posing | loopback if 0 < gpus < ranks else {})


def _join(timeout_s: float, **where: Any) -> None:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s), **where)


def describe(topology: Topology) -> dict[str, str]:
    device = topology.device
    if device.type == "cuda":
        name = "{} (sm{}{})".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
    else:
        name = f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    backend = dist.get_backend() if dist.is_initialized() else "no process group"
    if backend == "nccl":
        backend += " " + ".".join(map(str, torch.cuda.nccl.version()))
    versions = {
        "moe_comm": _installed_version("moe-comm"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "triton": _installed_version("triton"),
        "device": name,
        "kernels": select_kernels(None, device).NAME,
        "backend": backend,
    }
    gathered = topology.world.gather_objects(versions)
    found = {key: " | ".join(dict.fromkeys(theirs[key] for theirs in gathered)) for key in versions}
    sizes = topology.stage.node_sizes
    return {**found, "topology": f"ranks: {topology.world_size}, nodes: {len(sizes)}, ranks per node: {list(sizes)}"}


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
