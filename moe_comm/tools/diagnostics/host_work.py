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
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def compile_nothing(kernel: Any, key: str, signature: object, device: int, *_: object) -> object:
        stub = SimpleNamespace(run=lambda *_: None, launch_metadata=lambda *_: None, function=0, packed_metadata=None)
        kernel.device_caches[device][0][key] = stub
        return stub

    def compiled_twin(kernel: Any, grid: tuple[int]) -> Callable[..., object]:
        if kernel not in twins:
            twins[kernel] = JITFunction(kernel.fn, **kernel.kwargs)
        return twins[kernel][grid]

    twins: dict[object, Any] = {}
    target = GPUTarget("cuda", 90, 32)
    gpu = SimpleNamespace(
        get_current_device=lambda: -1, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "_active", gpu))
        stack.enter_context(mock.patch.object(JITFunction, "_do_compile", compile_nothing))
        stack.enter_context(mock.patch.object(InterpretedFunction, "__getitem__", compiled_twin))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_meta", False))
        yield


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
