"""The tensors in safetensors files, of which only the parts that are asked for are read."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class StoredTensor(NamedTuple):
    """A tensor as the header of a file describes it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} ({str(self.dtype).removeprefix('torch.')} {list(self.shape)})"


def main_dtype(tensors: Iterable[StoredTensor]) -> torch.dtype:
    """Returns the dtype of 16 bits or more that most of the floats in `tensors` have, apart from scales."""
    sizes: Counter[torch.dtype] = Counter()
    for name, dtype, shape in tensors:
        if dtype.is_floating_point and dtype.itemsize > 1 and "scale" not in name:
            sizes[dtype] += math.prod(shape)
    return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)


class Files:
    """Open safetensors files, as a context manager."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = tuple(paths)
        self.tensors: dict[str, StoredTensor] = {}
        self.file_of: dict[str, Path] = {}
        #: A handle on each tensor, which reads the part that it is indexed with.
        self.handles: dict[str, Any] = {}
        with ExitStack() as opened:
            for path in self.paths:
                self._add(path, opened)
            self._opened = opened.pop_all()

    def _add(self, path: Path, opened: ExitStack) -> None:
        try:
            reader = opened.enter_context(safe_open(path, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        for name in reader.keys():  # noqa: SIM118
            handle = self.handles[name] = reader.get_slice(name)
            self.file_of[name] = path
            if handle.get_dtype() not in _DTYPES:
                raise ValueError(f"{name} in {path} has the dtype {handle.get_dtype()}, which cannot be read")
            self.tensors[name] = StoredTensor(name, _DTYPES[handle.get_dtype()], tuple(handle.get_shape()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.handles.clear()
        self._opened.close()

    def read(self, name: str, index: int | None = None) -> Tensor:
        """Returns a tensor, or what it has at `index` of its first dimension. The result may be a view of the file."""
        handle = self.handles[name]
        return handle[...] if index is None else handle[index : index + 1][0]
