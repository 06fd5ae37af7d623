"""The layout of a row on the wire: its channels, then a few bytes that travel beside them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import RoutingMetadata, fp8

ALIGNMENT = 16  # Both parts of every row start where a GPU's widest load can.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class RowFormat:
    """Buffers are bytes, so that one collective carries both parts, and every back end takes any dtype."""

    dtype: torch.dtype
    width: int
    tail_bytes: int = 0

    @property
    def payload_bytes(self) -> int:
        is_fp8 = self.dtype == torch.float8_e4m3fn
        return fp8.row_bytes(self.width) if is_fp8 else self.width * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return aligned(self.payload_bytes) + aligned(self.tail_bytes)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.row_bytes, dtype=torch.uint8, device=device)

    def payload(self, buffer: Tensor) -> Tensor:
        """The channels, as the kernels take them: FP8 stays bytes."""
        part = buffer[:, : self.payload_bytes]
        return part if self.dtype == torch.float8_e4m3fn else part.view(self.dtype)

    def tail(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        start = aligned(self.payload_bytes)
        return buffer[:, start : start + self.tail_bytes].view(dtype)


@dataclass(frozen=True)
class Wire:
    """The row formats of one call."""

    dtype: torch.dtype  # of the tokens
    hidden: int
    top_k: int
    gate_dtype: torch.dtype
    narrow: torch.dtype | None = None  # DispatchConfig.wire_dtype

    def to_experts(self, *, with_metadata: bool) -> RowFormat:
        """Towards the experts: tokens with their routing metadata, or output gradients without."""
        tail = aligned(self.top_k * self.gate_dtype.itemsize) + aligned(4 * self.top_k) if with_metadata else 0
        return RowFormat(self.narrow or self.dtype, self.hidden, tail)

    def metadata(self, rows: Tensor) -> RoutingMetadata:
        """The tails of rows on their way to the experts: gates, and then ids."""
        gate_bytes = self.top_k * self.gate_dtype.itemsize
        ids_at = rows.shape[1] - aligned(4 * self.top_k)
        gates_at = ids_at - aligned(gate_bytes)
        ids = rows[:, ids_at : ids_at + 4 * self.top_k].view(torch.int32)
        return RoutingMetadata(ids, rows[:, gates_at : gates_at + gate_bytes].view(self.gate_dtype))

    def from_experts(self, *, rows: bool = True, gates: bool = False) -> RowFormat:
        """Back from the experts: results, or the gradients of tokens and of gates."""
        dtype = torch.bfloat16 if self.narrow else self.dtype
        return RowFormat(dtype, self.hidden * rows, self.top_k * self.gate_dtype.itemsize * gates)
