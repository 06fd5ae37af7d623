"""The state of `torch.compile`."""

from contextlib import suppress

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
    with suppress(AssertionError):  # Before torch 2.13, it refuses a thread that has recorded none.
        return private("torch._inductor.cudagraph_trees:get_manager")(device.index, False) is not None
    return False
