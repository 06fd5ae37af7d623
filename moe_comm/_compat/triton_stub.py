"""Lets Triton go through all its steps for a launch on a machine that has no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

from .lookup import require
from .triton_launch import start_kernel

_compilable: dict[InterpretedFunction, JITFunction] = {}


@contextmanager
def launching_nothing() -> Iterator[None]:
    """Makes Triton bind each launch's arguments as for an H100, and neither compile nor run the kernel."""
    require("triton", driver, "_active")
    require("triton", JITFunction, "_do_compile")
    target = GPUTarget("cuda", 90, 32)
    # Tensors that are on no GPU have the device number -1, so the stubs stay out of the caches of real GPUs.
    gpu = SimpleNamespace(get_current_device=lambda: -1, get_current_stream=abs, get_current_target=lambda: target)
    stub = SimpleNamespace(run=lambda *_: None, launch_metadata=lambda *_: None, function=0, packed_metadata=None)
    with mock.patch.object(driver, "_active", gpu), mock.patch.object(JITFunction, "_do_compile", return_value=stub):
        yield


def start_interpreted(
    kernel: InterpretedFunction, programs: int, device: int, arguments: tuple, constants: dict
) -> None:
    """Starts the kernel that `triton.jit` would have made, had the interpreter been off."""
    if kernel not in _compilable:
        _compilable[kernel] = JITFunction(kernel.fn, **kernel.kwargs)
    start_kernel(_compilable[kernel], programs, device, arguments, constants)
