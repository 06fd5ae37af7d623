"""Checks tensors' shapes and types, and describes them as the C++ code takes them."""

import torch
from torch import Tensor

from . import fp8

# The instruction set follows torch's choice, which ATEN_CPU_CAPABILITY can lower.
AVX2, AVX512 = 1, 2
INSTRUCTION_SET = {"AVX2": AVX2, "AVX512": AVX512}.get(torch.backends.cpu.get_cpu_capability(), 0)

#: The fields of the C++ `Matrix`: its address, its rows, the bytes from one row to the next, and its format.
Matrix = tuple[int, int, int, int]
ROW_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}
_ABSENT = (0, 0, 0, 0)


def cpu() -> tuple[int, int]:
    """Returns the fields of the C++ `Cpu`."""
    return torch.get_num_threads(), INSTRUCTION_SET


def supported(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110 (A generator would cost a Python call for each tensor.)
        if tensor is not None and tensor.dtype not in ROW_FORMATS:
            return False
    return True


def matrix(tensor: Tensor | None, width: int, rows: int | None = None) -> Matrix:
    """Checks that `tensor` has dense rows of `width` channels, and returns the fields of the C++ `Matrix`."""
    if tensor is None:
        return _ABSENT
    height, columns = tensor.shape
    stride, column_stride = tensor.stride()
    dtype = tensor.dtype
    needed = fp8.row_bytes(width) if dtype is torch.uint8 else width
    scattered = column_stride != 1 and columns > 1 and height > 0
    if not tensor.is_cpu or columns != needed or scattered or rows not in (None, height):
        raise ValueError(
            f"expected a CPU matrix of {height if rows is None else rows} dense rows of {needed}, "
            f"got shape {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr(), height, stride * dtype.itemsize, ROW_FORMATS.get(dtype, 0)


def address_of(tensor: Tensor, dtype: torch.dtype, rows: int) -> int:
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and tensor.shape[0] == rows):
        raise ValueError(
            f"expected {rows} contiguous rows of {dtype} on the CPU, "
            f"got shape {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()
