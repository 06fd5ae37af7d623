"""The state of `torch.compile`."""

import torch

from .lookup import private

_tracing_context = private("torch._guards:TracingContext.try_get")


def is_being_traced() -> bool:
    """Whether the compiler is calling this code to build a graph, as it does with a checkpoint's `context_fn`."""
    return _tracing_context() is not None


def uses_cuda_graph_trees(device: torch.device) -> bool:
    """Whether `torch.compile` has begun to record CUDA graphs on `device`, as `mode="reduce-overhead"` does."""
    if device.type != "cuda":
        return False
    get_manager = private("torch._inductor.cudagraph_trees:get_manager")  # Its module takes seconds to import.
    try:
        return get_manager(device.index, False) is not None
    except AssertionError:  # Before torch 2.13, a thread that has recorded no graph is refused.
        return False
