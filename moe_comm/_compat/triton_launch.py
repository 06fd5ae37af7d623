"""Starts a compiled Triton kernel without the work that Triton repeats for each launch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .lookup import private

#: A release whose launcher has not been compared with `start_kernel` launches its kernels by itself.
_IS_KNOWN_RELEASE = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])

_current_device = private("torch._C:_accelerator_getDeviceIndex")


class _Loaded(NamedTuple):
    compiled: CompiledKernel  # Triton unloads the machine code once this object is freed.
    run: Callable[..., None]
    current_stream: Callable[[int], int]


_loaded: dict[tuple, _Loaded] = {}


def start_kernel(kernel: JITFunction, programs: int, device: int, arguments: tuple, constants: dict) -> None:
    """Does what `kernel[(programs,)](*arguments, **constants)` does, on the current stream of GPU number `device`."""
    if device >= 0 and device != _current_device():
        # Triton launches on the current device, whatever its arguments are on.
        with torch.cuda.device(device):
            start_kernel(kernel, programs, device, arguments, constants)
        return

    runtime = knobs.runtime
    # A hook is a chain with a list of calls, unless a tool has replaced it by a function or by None.
    is_watched = (
        getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook)
        or getattr(runtime.launch_exit_hook, "calls", runtime.launch_exit_hook)
        or kernel.pre_run_hooks
        or runtime.add_stages_inspection_hook
        or runtime.debug
        or knobs.compilation.instrumentation_mode
    )
    if is_watched or not _IS_KNOWN_RELEASE:
        kernel[(programs,)](*arguments, **constants)
        return

    # Triton's own binder says what the arguments specialise on, so this key is as fine as Triton's. The binder belongs
    # to one kernel on one device, and is replaced when Triton's caches are cleared.
    bind = kernel.device_caches[device][-1]
    bound, specialisation, options = bind(*arguments, **constants)
    key = (bind, *specialisation, *options.items())
    loaded = _loaded.get(key)
    if loaded is None:
        compiled = kernel[(programs,)](*arguments, **constants)
        if compiled is not None:  # A compilation hook may have cancelled the launch.
            _loaded[key] = _Loaded(compiled, compiled.run, driver.active.get_current_stream)
    elif programs:
        compiled, run, current_stream = loaded
        stream = current_stream(device)
        # The three Nones stand for the two launch hooks, which are empty, and for the description that they would get.
        run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *bound.values())


def rebased(descriptor: TensorDescriptor, base: torch.Tensor) -> TensorDescriptor:
    """Returns a copy of `descriptor` for another tensor of the same layout, without validating that layout again."""
    copy = object.__new__(TensorDescriptor)
    vars(copy).update(vars(descriptor), base=base)
    return copy
