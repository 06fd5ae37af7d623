"""Measures the time and the memory of a function, on any device."""

import ctypes
import platform
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..._compat.cuda import stall_gpu
from ..._compat.modes import TorchDispatchMode
from ..._compat.pytree import tree_leaves

Work = Callable[[], object]
Name = TypeVar("Name")

_CYCLES_PER_SECOND = 2e9  # of a GPU's clock, roughly


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory, as a GPU's allocator does. Page faults would otherwise decide a CPU race."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # These are M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h.
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def median_seconds(
    functions: Mapping[Name, Work], device: torch.device, rounds: int, warm_up: int = 2
) -> dict[Name, float]:
    """Returns each function's median time on the slowest rank. They take turns, so that noise falls on all alike."""
    seen: dict[Name, list[float]] = {name: [] for name in functions}
    for _ in range(warm_up + rounds):
        for name, work in functions.items():
            largest(0, device)  # The reduction serves as a barrier.
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seen[name].append(largest(time.perf_counter() - start, device))
    return {name: statistics.median(times[warm_up:]) for name, times in seen.items()}


def host_and_device_seconds(work: Work, device: torch.device, rounds: int) -> tuple[float, float]:
    """Returns the median times that the host takes to queue `work`, and that a GPU takes for it when it is queued.

    If `work` waits for the GPU, the first time includes that wait, and the second any time that the GPU then idles.
    """
    host, on_device = [], []
    for _ in range(rounds):
        largest(0, device)  # The reduction serves as a barrier, and empties the GPU's queue.
        start = time.perf_counter()
        work()
        host.append(largest(time.perf_counter() - start, device))

        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stall_gpu(int(2 * host[-1] * _CYCLES_PER_SECOND))  # Meanwhile the host gets ahead.
        before.record()
        work()
        after.record()
        after.synchronize()
        on_device.append(largest(before.elapsed_time(after) / 1e3, device))
    return statistics.median(host), statistics.median(on_device)


def largest(value: float, device: torch.device) -> float:
    """Returns the largest of the ranks' values."""
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def peak_bytes(work: Work, device: torch.device) -> int:
    """Returns the most memory that tensors made during `work` held at once, on the rank where that is largest."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return int(largest(torch.cuda.max_memory_allocated(device) - before, device))
    with LiveBytes() as live:
        work()
    return int(largest(live.peak, device))


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the storages that are made under it and still live. Torch has no such figure for a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: object) -> dict[int, torch.UntypedStorage]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
