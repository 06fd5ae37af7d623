"""Real processes in a gloo group that stay up and run one function after another."""

import functools
import gc
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import moe_comm as mc

# Forked from a server that has imported torch once, ranks start in a fraction of a second. The server passes over any
# of these that it cannot import.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["moe_comm.public", "pytest", "hypothesis", "torch._inductor.compile_fx", "moe_comm.hf", "peft", "tests.preloaded"]
)


@functools.cache
def topology(expert_parallel=None, ranks_per_node=None):
    """Building one takes a few collectives, so the cases that run in one rank share them."""
    return mc.Topology(expert_parallel, ranks_per_node)


def _serve(rank, size, store, timeout, pipe):
    gc.freeze()  # A full collection would walk, and so copy, all that the server has imported.
    if hasattr(os, "SCHED_BATCH"):  # With more ranks than cores, gloo's threads would preempt them at each message.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="triton")
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    while True:
        function, args, kwargs = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, timeout=120):
        self.size, self._timeout, self._processes = size, timeout, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        store, self._pipes = os.path.join(self._folder.name, "store"), []
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, self.size, store, self._timeout, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def run(self, function, *args, limit=180, may_die=(), **kwargs):
        """Each rank's result of `function(*args, **kwargs)`. A failure, a death or a hang fails the test."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + limit
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                self._fail(f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hung")
            rank = self._pipes.index(ready[0])
            try:
                succeeded, results[rank] = ready[0].recv()
            except EOFError:
                succeeded, results[rank] = rank in may_die, "the process died"
            if not succeeded:
                self._fail(f"on rank {rank}: {results[rank]}")
        return [results[rank] for rank in range(self.size)]

    def _fail(self, message):
        self.stop()  # The others may be stuck in a collective. The next test starts afresh.
        pytest.fail(message, pytrace=False)
