"""Checks of what passing on gloo cannot show: host synchronisations, CUDA graphs and races between streams."""

import random
import time
import warnings
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..._compat.cuda import stall_gpu
from ..._compat.modes import TorchDispatchMode
from .parity import Trial

_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty}


def count_host_syncs(trial: Trial) -> int:
    """Counts how often a forward and a backward pass make the host wait for the GPU."""
    trial.run()  # Compiling kernels and connecting communicators both synchronise.
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("warn")
    wait = torch.cuda.Event.synchronize
    try:
        # Torch's debug mode does not see a wait for an event.
        events = mock.patch.object(torch.cuda.Event, "synchronize", autospec=True, side_effect=wait)
        with warnings.catch_warnings(record=True) as seen, events as waits:
            warnings.simplefilter("always")
            trial.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return waits.call_count + sum("called a synchronizing" in str(warning.message) for warning in seen)


def graph_replays_exactly(trial: Trial) -> bool:
    """Captures both passes in a CUDA graph, and replays them on tokens that take other routes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Gradient accumulators stay on the stream that first used them.
        for _ in range(3):
            trial.run()
        # NCCL's watchdog thread queries events meanwhile, which the default mode would call an error.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            captured = trial.run()
        trial.x.detach().normal_()
        graph.replay()
        same = _same_bits(captured, trial.run())
    torch.cuda.synchronize()
    graph.reset()  # A live graph would keep its communicators from being destroyed.
    return same


def survives_delays(trial: Trial, repeats: int = 5) -> bool:
    """Repeats a run with random stalls and poisoned allocations. A race then changes the result."""
    undisturbed, on_gpu = trial.run(), trial.device.type == "cuda"
    runs = []
    for repeat in range(repeats):
        if on_gpu:
            torch.cuda.synchronize()
        # Every other run is on a side stream, where work that strays onto the default one is not waited for.
        stream = torch.cuda.stream(torch.cuda.Stream()) if on_gpu and repeat % 2 else nullcontext()
        with stream, warnings.catch_warnings(), _Disturbance(f"{trial.topology.rank}/{repeat}", on_gpu):
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            runs.append(trial.run())
    if on_gpu:
        torch.cuda.synchronize()
    return all(_same_bits(undisturbed, run) for run in runs)


class _Disturbance(TorchDispatchMode):
    """A stall delays this rank's own kernels, and through them the collectives on its peers' streams."""

    def __init__(self, seed: str, on_gpu: bool) -> None:
        super().__init__()
        self._random, self._on_gpu = random.Random(seed), on_gpu

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operation.is_view and self._random.random() < 0.03:
            if self._on_gpu:
                stall_gpu(5_000_000)
            else:
                time.sleep(0.002)
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in _ALLOCATIONS and result.dtype != torch.bool:
            result.fill_(torch.nan if result.is_floating_point() else torch.iinfo(result.dtype).max)
        return result


def _same_bits(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return all(torch.equal(first[name], second[name]) for name in first)
