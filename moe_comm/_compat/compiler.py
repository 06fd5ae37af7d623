"""The state of `torch.compile`."""

import functools
import sys

import torch

from .lookup import private

_tracing_context = private("torch._guards:TracingContext.try_get")
_GRAPH_TREES = "torch._inductor.cudagraph_trees"  # It takes seconds to import, and records no graph until it has been.
_found_once = functools.cache(private)


def is_being_traced() -> bool:
    """Whether the compiler is calling this code to build a graph, as it does with a checkpoint's `context_fn`."""
    return _tracing_context() is not None


def is_capturing(device: torch.device) -> bool:
    """Whether this thread is capturing a CUDA graph on `device`. The graph's replays run no Python."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def uses_cuda_graphs(device: torch.device) -> bool:
    """Whether this thread is capturing a CUDA graph, or `torch.compile` records them on `device`."""
    return is_capturing(device) or uses_cuda_graph_trees(device)


def uses_cuda_graph_trees(device: torch.device) -> bool:
    """Whether `torch.compile` has begun to record CUDA graphs on `device`, as `mode="reduce-overhead"` does."""
    if device.type != "cuda" or _GRAPH_TREES not in sys.modules:
        return False
    get_manager = _found_once(f"{_GRAPH_TREES}:get_manager")
    try:
        return get_manager(device.index, False) is not None
    except AssertionError:  # Before torch 2.13, a thread that has recorded no graph is refused.
        return False
