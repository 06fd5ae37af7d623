"""The layout of a row on the wire: its channels, then a few bytes that travel beside them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import fp8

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


class RoutingMetadata:
    """The expert ids and gates of the rows that a rank holds. They travel in those rows' tails."""

    WORD = torch.int64  # Copied in wide words, whatever they hold.

    def __init__(self, ids: Tensor, gates: Tensor, rows: int) -> None:
        own, top_k = ids.shape
        form = self.row_format(top_k, gates.dtype)
        # Filled with -1, and one row longer: index -1 then gives a padding row the metadata of no expert.
        table = form.empty(rows + 1, ids.device).fill_(0xFF)
        self.words = table.view(self.WORD)
        self.gates, self.ids = form.payload(table)[:rows], form.tail(table, torch.int32)[:rows]
        self.gates[:own], self.ids[:own] = gates, ids

    @staticmethod
    def row_format(top_k: int, gate_dtype: torch.dtype) -> RowFormat:
        return RowFormat(gate_dtype, top_k, 4 * top_k)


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
        tail = RoutingMetadata.row_format(self.top_k, self.gate_dtype).row_bytes if with_metadata else 0
        return RowFormat(self.narrow or self.dtype, self.hidden, tail)

    def from_experts(self, *, rows: bool = True, gates: bool = False) -> RowFormat:
        """Back from the experts: results, or the gradients of tokens and of gates."""
        dtype = torch.bfloat16 if self.narrow else self.dtype
        return RowFormat(dtype, self.hidden * rows, self.top_k * self.gate_dtype.itemsize * gates)
