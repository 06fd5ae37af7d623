"""The layout of a row on the wire: its channels, then a few bytes that travel beside them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import RoutingMetadata, fp8
from ..pricing.rows import aligned, metadata_bytes, row_bytes


@dataclass(frozen=True)
class RowFormat:
    """Buffers are bytes, so that one collective carries both parts, and every back end takes any dtype."""

    dtype: torch.dtype
    width: int
    tail_bytes: int = 0

    @functools.cached_property
    def payload_bytes(self) -> int:
        is_fp8 = self.dtype == torch.float8_e4m3fn
        return fp8.row_bytes(self.width) if is_fp8 else self.width * self.dtype.itemsize

    @functools.cached_property
    def row_bytes(self) -> int:
        return row_bytes(self.payload_bytes, self.tail_bytes)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.row_bytes, dtype=torch.uint8, device=device)

    def whole_rows(self, buffer: Tensor) -> Tensor:
        """Returns `buffer` in the dtype that the kernels take its channels in. FP8 stays bytes."""
        return buffer if self.dtype == torch.float8_e4m3fn else buffer.view(self.dtype)

    def payload(self, buffer: Tensor) -> Tensor:
        """Returns the channels alone, in that dtype."""
        part = buffer[:, : self.payload_bytes]
        return part if self.dtype == torch.float8_e4m3fn else part.view(self.dtype)

    def tail(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        start = aligned(self.payload_bytes)
        return buffer[:, start : start + self.tail_bytes].view(dtype)


#: Every call of a layer has the same few formats, so each works out its sizes only once.
_row_format = functools.cache(RowFormat)


@dataclass(frozen=True)
class Wire:
    """The row formats of one call."""

    dtype: torch.dtype  # of the tokens
    hidden: int
    top_k: int
    gate_dtype: torch.dtype
    narrow: torch.dtype | None = None  # DispatchConfig.wire_dtype

    def to_experts(self, *, with_metadata: bool) -> RowFormat:
        """Returns the format of tokens with their routing metadata, or of output gradients without."""
        tail = metadata_bytes(self.top_k, self.gate_dtype.itemsize) if with_metadata else 0
        return _row_format(self.narrow or self.dtype, self.hidden, tail)

    def metadata(self, rows: Tensor) -> RoutingMetadata:
        """Returns the tails of rows on their way to the experts, which hold gates and then ids."""
        gate_bytes = self.top_k * self.gate_dtype.itemsize
        ids_at = rows.shape[1] - aligned(4 * self.top_k)
        gates_at = ids_at - aligned(gate_bytes)
        ids = rows[:, ids_at : ids_at + 4 * self.top_k].view(torch.int32)
        return RoutingMetadata(ids, rows[:, gates_at : gates_at + gate_bytes].view(self.gate_dtype))

    def from_experts(self, *, rows: bool = True, gates: bool = False) -> RowFormat:
        """Returns the format of results, or of the gradients of tokens and of gates."""
        dtype = torch.bfloat16 if self.narrow else self.dtype
        width = self.hidden if rows else 0
        tail = self.top_k * self.gate_dtype.itemsize if gates else 0
        return _row_format(dtype, width, tail)
