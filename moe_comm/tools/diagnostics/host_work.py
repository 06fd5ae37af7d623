"""What a step costs the host: the Python functions that it enters, and its blocking exchanges with other hosts."""

import cProfile
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ..._compat.modes import TorchDispatchMode
from ..._compat.process_groups import finished_work
from ...comm.claims import host_rounds

_WARM_UP_STEPS = 2  # The first steps fill caches.


class HostWork(NamedTuple):
    calls: Counter[CodeType]  # by function
    rounds: int


def host_work(step: Callable[[], None], on_read: Callable[[], Tensor]) -> HostWork:
    """Counts one warm run of `step`. `on_read` gives the values of what is copied from the meta device to the host."""
    from ..._compat.triton_stub import launching_nothing, start_interpreted
    from ...kernels.triton_kernels import launching

    start_kernel = start_interpreted if launching.INTERPRETED else launching.start_kernel
    with (
        launching_nothing(),
        mock.patch.multiple(launching, INTERPRETED=False, start_kernel=start_kernel),
        mock.patch.object(torch.Tensor, "is_meta", False),  # A launch would leave at once.
        _CallCounter(on_read) as counter,
    ):
        for _ in range(_WARM_UP_STEPS):
            step()
        earlier_rounds = host_rounds()
        calls = counter.count(step)
    del calls[start_interpreted.__code__]
    return HostWork(calls, host_rounds() - earlier_rounds)


class _CallCounter(TorchDispatchMode):
    """Counts Python calls, but for those inside torch's operations, which are C++ on a GPU and Python on `meta`."""

    def __init__(self, on_read: Callable[[], Tensor]) -> None:
        super().__init__()
        self._on_read = on_read
        self._operations = 0
        self._profiler: cProfile.Profile | None = None

    def count(self, step: Callable[[], None]) -> Counter[CodeType]:
        way_in = self._profile(torch.empty(0, device="meta").t)  # Every operation comes to this mode by these calls.
        calls = self._profile(step)
        return calls - Counter({code: times * self._operations for code, times in way_in.items()})

    def _profile(self, function: Callable[[], object]) -> Counter[CodeType]:
        profiler = cProfile.Profile(builtins=False)
        self._operations, self._profiler = 0, profiler
        try:
            profiler.runcall(function)
        finally:
            self._profiler = None
        calls = Counter[CodeType]()
        for entry in profiler.getstats():
            if isinstance(entry.code, CodeType):
                calls[entry.code] += entry.callcount
        return calls

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._profiler is not None:
            self._profiler.disable()
        try:
            self._operations += 1
            if operation is torch.ops.aten.copy_.default and args[0].is_cpu and args[1].device.type == "meta":
                return args[0].copy_(self._on_read())
            if operation is torch.ops.c10d.alltoall_base_.default:
                return finished_work()
            if operation is torch.ops.aten.new_empty.default:  # No kernel runs, and garbage would be no valid index.
                operation = torch.ops.aten.new_zeros.default
            return operation(*args, **(kwargs or {}))
        finally:
            if self._profiler is not None:
                self._profiler.enable(builtins=False)
