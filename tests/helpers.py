import importlib.util
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import topology

import moe_comm as mc
from moe_comm.comm.exchange import Exchange
from moe_comm.tools.diagnostics.parity import Trial

#: `make thorough` tries more cases than fit into the time that CI has.
THOROUGH = os.environ.get("THOROUGH") == "1"
FP8 = torch.float8_e4m3fn
HAS_CPP = importlib.util.find_spec("moe_comm._native") is not None
HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_cpp = pytest.mark.skipif(not HAS_CPP, reason="the C++ kernels are not built")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_interpreter = pytest.mark.skipif(
    not HAS_TRITON or torch.cuda.is_available(), reason="this runs Triton's interpreter, where there is no GPU"
)


class Noted(torch.nn.Module):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def thorough(*cases):
    """Cases that only `make thorough` runs, since others check the same kind of thing."""
    return cases if THOROUGH else ()


@contextmanager
def empty_means_nan():
    """Fills new memory with NaN, so that reading padding or an unwritten row shows."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_matches_reference(case, expert_parallel=None, ranks_per_node=None):
    with empty_means_nan():
        errors = Trial(case, topology(expert_parallel, ranks_per_node)).errors()
    assert max(errors.values()) <= case.tolerance, (errors, case, expert_parallel, ranks_per_node)


def small_layer(num_experts=8, top_k=2, hidden=16, shared=False, router=None, **dispatch):
    return mc.MoE(
        mc.TopKRouter(hidden, num_experts, top_k, **(router or {})),
        mc.Experts(hidden, 8, num_experts),
        mc.GatedMLP(hidden, 8) if shared else None,
        mc.DispatchConfig(**dispatch),
    )


def sharded_layer(ranks_per_node=None, **settings):
    return mc.parallelize(small_layer(**settings), topology(None, ranks_per_node), data_parallel=None)


def as_under_torchrun():
    """The environment by which transformers and accelerate recognise a rank."""
    environment = {"OMP_NUM_THREADS": "1"}
    if dist.is_initialized():
        environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size()))
    return mock.patch.dict("os.environ", environment)


def load_example(name="train_lm"):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def load_benchmark(name):
    """Imports a module of benchmarks/, which may import its neighbours."""
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[1] / "benchmarks"), *sys.path]):
        return importlib.import_module(name)


def own_tokens(*shape, seed=0, rank=None):
    rank = (dist.get_rank() if dist.is_initialized() else 0) if rank is None else rank
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1000 * seed + rank + 1))


@contextmanager
def exchange_log():
    """Yields a list that gets ("start", stage, send splits, bytes per row) and ("wait", stage) events."""
    events, begin, wait = [], Exchange.begin, Exchange.wait

    def logged_start(self, waits, buffers, send, size):
        events.append(("start", str(self._span), list(send), size))
        return begin(self, waits, buffers, send, size)

    def logged_wait(self):
        events.append(("wait", str(self._span)))
        return wait(self)

    with mock.patch.object(Exchange, "begin", logged_start), mock.patch.object(Exchange, "wait", logged_wait):
        yield events


def started(events, containing=""):
    return [event for event in events if event[0] == "start" and containing in event[1]]


def in_flight(events):
    return len(started(events)) - sum(event[0] == "wait" for event in events)


def passes_overlap(events):
    """Whether some backward exchange was waited for while a forward one was in flight, and the other way round."""
    flying, seen = [], set()
    for kind, name, *_ in events:
        flying.append(name) if kind == "start" else flying.remove(name)
        if kind == "wait" and any(other.split(":")[0] != name.split(":")[0] for other in flying):
            seen |= {"backward" in name for other in flying if ("backward" in other) != ("backward" in name)}
    return seen == {False, True}
