"""The layout of a row on the wire: its channels, then a few bytes that travel beside them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import RoutingMetadata, fp8
from ..pricing.rows import ID_BYTES, aligned, metadata_bytes, row_bytes


@dataclass(frozen=True)
class RowFormat:
    """One buffer holds both parts, so that one collective carries them. It has the channels' dtype, or else bytes."""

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

    @functools.cached_property
    def _buffer_dtype(self) -> torch.dtype:
        return torch.uint8 if self.dtype == torch.float8_e4m3fn else self.dtype

    @functools.cached_property
    def _tail_start(self) -> int:
        return aligned(self.payload_bytes)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        dtype = self._buffer_dtype
        return torch.empty(rows, self.row_bytes // dtype.itemsize, dtype=dtype, device=device)

    def payload(self, buffer: Tensor) -> Tensor:
        """Returns the channels alone."""
        if self.payload_bytes == self.row_bytes:
            return buffer
        return buffer[:, : self.payload_bytes // self._buffer_dtype.itemsize]

    def tail(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        values, start = buffer if buffer.dtype is dtype else buffer.view(dtype), self._tail_start // dtype.itemsize
        return values[:, start : start + self.tail_bytes // dtype.itemsize]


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
        return _row_format(self.narrow or self.dtype, self.hidden, self._metadata_bytes if with_metadata else 0)

    def metadata(self, rows: Tensor) -> RoutingMetadata:
        """Returns the tails of rows on their way to the experts, which hold gates and then ids."""
        gate_columns, id_columns = self._metadata_columns
        gates = rows if rows.dtype is self.gate_dtype else rows.view(self.gate_dtype)
        return RoutingMetadata(rows.view(torch.int32)[:, id_columns], gates[:, gate_columns])

    @functools.cached_property
    def _metadata_columns(self) -> tuple[slice, slice]:
        """The columns of the gates in a row of their dtype, and those of the ids in a row of theirs."""
        gate_bytes = self.gate_dtype.itemsize
        gates_at = aligned(self.to_experts(with_metadata=True).payload_bytes)
        first_gate, first_id = gates_at // gate_bytes, (gates_at + aligned(self.top_k * gate_bytes)) // ID_BYTES
        return slice(first_gate, first_gate + self.top_k), slice(first_id, first_id + self.top_k)

    @functools.cached_property
    def _metadata_bytes(self) -> int:
        return metadata_bytes(self.top_k, self.gate_dtype.itemsize)

    def from_experts(self, *, rows: bool = True, gates: bool = False) -> RowFormat:
        """Returns the format of results, or of the gradients of tokens and of gates."""
        dtype = torch.bfloat16 if self.narrow else self.dtype
        width = self.hidden if rows else 0
        tail = self.top_k * self.gate_dtype.itemsize if gates else 0
        return _row_format(dtype, width, tail)


#: Returns the same `Wire` for the same fields, so that it works out its columns only once.
wire_of = functools.lru_cache(1024)(Wire)
