"""Starting a kernel on its tensors' device."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from ..._compat.tensors import FakeTensor
from ..._compat.triton_launch import start_kernel

INTERPRETED: bool = triton.knobs.runtime.interpret

#: A listener gets each launch's kernel, programs and arguments by name, since torch's dispatch modes see no launch.
listeners: list[Callable[[Any, int, dict[str, Any]], None]] = []


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the current stream. The grid has one dimension, the only one that reaches 2^31.

    With no programs, the kernel is only compiled. So a first call with no rows leaves nothing to compile later.
    """
    first = None
    for argument in arguments:
        if isinstance(argument, Tensor):
            if first is None:
                first, device = argument, argument.device
            elif argument.device != device:
                raise ValueError(f"{kernel.__name__} got tensors on {sorted(map(str, (device, argument.device)))}")
    assert first is not None
    for listener in listeners:
        listener(kernel, programs, dict(zip(kernel.arg_names, arguments, strict=False), **constants))
    if first.is_meta or isinstance(first, FakeTensor):
        return
    if not INTERPRETED:
        start_kernel(kernel, programs, first.get_device(), arguments, constants)
    elif programs:
        kernel[(programs,)](*arguments, **constants)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int, most: int = 1 << 20) -> int:
    """Returns the smallest power of two that covers `size`, kept within the two bounds."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def groups_block(groups: int) -> int:
    """Returns a block that is wide enough for any number of borrowed experts, so that lending compiles nothing."""
    return power_of_two(groups, 64)


def row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)


def row_strides(matrices: Sequence[Tensor | None]) -> tuple[int, ...]:
    """Returns the `row_stride` of each matrix, without a Python call for each."""
    return tuple([0 if matrix is None else matrix.stride(0) for matrix in matrices])
