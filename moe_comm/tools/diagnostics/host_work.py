"""What a step costs the host: the Python functions that it enters, and its blocking exchanges with other hosts."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ..._compat.modes import TorchDispatchMode
from ..._compat.process_groups import finished_work
from ...comm import lockstep

_WARM_UP_STEPS = 2  # The first steps fill caches.

_compilable: dict[object, Any] = {}  # by interpreted kernel


class HostWork(NamedTuple):
    calls: Counter[CodeType]  # by function
    rounds: int


def host_work(step: Callable[[], None], on_read: Callable[[], Tensor]) -> HostWork:
    """Counts one warm run of `step`. `on_read` gives the values of what is copied from the meta device to the host."""
    with _triton_without_gpu(), _counting_rounds() as rounds, _CallCounter(on_read) as counter:
        for _ in range(_WARM_UP_STEPS):
            step()
        rounds.clear()
        calls = counter.count(step)
    del calls[_start_interpreted.__code__]
    return HostWork(calls, len(rounds))


class _CallCounter(TorchDispatchMode):
    """Counts Python calls, but for those inside torch's operations, which are C++ on a GPU and Python on `meta`."""

    def __init__(self, on_read: Callable[[], Tensor]) -> None:
        super().__init__()
        self._on_read = on_read
        self._operations = 0

    def count(self, step: Callable[[], None]) -> Counter[CodeType]:
        way_in = _profile(torch.empty(0, device="meta").t)  # Every operation comes to this mode by these calls.
        self._operations = 0
        calls = _profile(step)
        return calls - Counter({code: times * self._operations for code, times in way_in.items()})

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)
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
            sys.setprofile(profiler)


def _profile(function: Callable[[], object]) -> Counter[CodeType]:
    entered: list[CodeType] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            entered.append(frame.f_code)

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(previous)
    return Counter(entered)


@contextmanager
def _triton_without_gpu() -> Iterator[None]:
    """Lets Triton bind each launch's arguments as for an H100, and then launch nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    from ...kernels.triton_kernels import launching

    def compile_nothing(*_: object) -> object:
        return SimpleNamespace(run=lambda *_: None, launch_metadata=lambda *_: None, function=0, packed_metadata=None)

    target = GPUTarget("cuda", 90, 32)
    # Meta tensors have the device number -1, so the stubs stay out of the caches of real GPUs.
    gpu = SimpleNamespace(get_current_device=lambda: -1, get_current_stream=abs, get_current_target=lambda: target)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "_active", gpu))
        stack.enter_context(mock.patch.object(JITFunction, "_do_compile", compile_nothing))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_meta", False))
        if launching.INTERPRETED:
            stack.enter_context(mock.patch.multiple(launching, INTERPRETED=False, start_kernel=_start_interpreted))
        yield


def _start_interpreted(kernel: Any, *arguments: Any) -> None:
    """Starts the kernel that `triton.jit` would have made, had the interpreter been off."""
    from triton.runtime.jit import JITFunction

    from ..._compat.triton_launch import start_kernel

    if kernel not in _compilable:
        _compilable[kernel] = JITFunction(kernel.fn, **kernel.kwargs)
    start_kernel(_compilable[kernel], *arguments)


@contextmanager
def _counting_rounds() -> Iterator[list[None]]:
    """Turns on the check that ranks are in step, and yields a list that grows with each round that it waits for."""
    rounds: list[None] = []

    def swap(check: lockstep.Lockstep, group: object, targets: list[int], sources: list[int]) -> None:
        rounds.append(None)
        outgoing, incoming = check._bytes
        incoming[sources] = outgoing[targets]

    with (
        mock.patch.object(lockstep.Lockstep, "is_on", property(lambda _: True, lambda *_: None), create=True),
        mock.patch.object(lockstep.Lockstep, "_swap", swap),
    ):
        yield rounds
