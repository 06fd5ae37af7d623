"""Packed stacks as the operands of grouped GEMMs, which get them decoded, one range of experts at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pricing.experts import MOST_DECODED_BYTES
from .expert_input import ExpertInput
from .gemms import Gemms
from .packing import Packing


class PackedWeights(NamedTuple):
    """Stands for weights `[experts, k, n]` that are packed."""

    stack: Tensor  # [experts, bytes]
    packing: Packing
    is_transposed: bool = False  # If not, k is the packing's rows and n is its columns.

    @property
    def mT(self) -> "PackedWeights":
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.stack.shape[0], self.packing.rows, self.packing.columns
        return (experts, columns, rows) if self.is_transposed else (experts, rows, columns)

    def ranges(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yields each range of experts, with the room `[experts, rows, columns]` to decode it into.

        All ranges share that room. None has more than half of the experts, unless there is only one.
        """
        experts, rows, columns = self.stack.shape[0], self.packing.rows, self.packing.columns
        most = max(min(MOST_DECODED_BYTES // (rows * columns * dtype.itemsize), experts // 2), 1)
        count = -(-experts // most)
        size = -(-experts // count)  # Ranges of even sizes leave no GEMM with too few tiles.
        scratch = self.stack.new_empty(size, rows, columns, dtype=dtype)
        for first in range(0, experts, size):
            end = min(first + size, experts)
            yield slice(first, end), scratch[: end - first]


def multiply_packed(gemms: Gemms, rows: ExpertInput, left: Tensor, weights: PackedWeights) -> Tensor:
    """Does what `gemms.multiply` does, and hands it only dense weights. `left` has a row for each expert row."""
    kernels = rows.kernels
    # Only Triton's `merge` leaves the rows beyond a range alone, and fp64 does not reach it.
    moves_on_device = kernels.NAME == "triton" and left.dtype != torch.float64
    multiply_range = _multiply_moved_rows if moves_on_device else _multiply_slice
    starts = F.pad(rows.offsets[:-1], (1, 0))
    out = None
    for experts, decoded in weights.ranges(left.dtype):
        kernels.decode(weights.stack[experts], weights.packing, decoded)
        matrices = decoded.mT if weights.is_transposed else decoded
        if out is None:  # The first range starts at row 0, so its result has room for the others'.
            out = gemms.multiply(left, matrices, rows.offsets[experts])
        else:
            start = starts[experts.start]
            multiply_range(gemms, rows, left, matrices, start, rows.offsets[experts] - start, out)
    assert out is not None
    return out


def _multiply_moved_rows(
    gemms: Gemms, rows: ExpertInput, left: Tensor, matrices: Tensor, start: Tensor, offsets: Tensor, out: Tensor
) -> None:
    """A `Gemms` starts at row 0, and the host does not know `start`. So the rows are copied there, and back."""
    # For `merge`, the earlier ranges and this one are two chunks of a single expert.
    lengths = torch.stack([start, offsets[-1]])[:, None]
    index = torch.arange(len(left), dtype=torch.int32, device=left.device).add_(start)
    moved = left.new_empty(left.shape)
    rows.kernels.merge(left, None, index, lengths[1:], 0, 1.0, moved)
    rows.kernels.merge(gemms.multiply(moved, matrices, offsets), None, None, lengths, 1, 1.0, out)


def _multiply_slice(
    gemms: Gemms, rows: ExpertInput, left: Tensor, matrices: Tensor, start: Tensor, offsets: Tensor, out: Tensor
) -> None:
    first, count = torch.stack([start, offsets[-1]]).tolist()
    out[first : first + count] = gemms.multiply(left[first : first + count], matrices, offsets)
