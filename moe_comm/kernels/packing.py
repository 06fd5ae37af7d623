"""How a packed matrix lies in memory, and the definition of its values.

All bytes of one expert's matrix form one row of a uint8 stack `[experts, bytes]`: first the codes, then the scales, and
then any global scales. So whatever moves, shards or saves a stack by expert does the same for a packed one, and a cast
of the model leaves it alone.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FORMATS = ("fp8", "mxfp4", "int4", "nvfp4")
#: The magnitudes of the 4-bit float E2M1. Bit 3 of a code is its sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: Each section starts at a multiple of this many bytes, so that kernels can use their widest loads.
_ALIGNMENT = 16


class Sections(NamedTuple):
    """The views of a packed stack."""

    #: uint8 `[experts, rows, columns]` for FP8. With 4 bits, a byte has two columns, the even one in its low nibble.
    codes: Tensor
    scales: Tensor  # [experts, parts, blocks down a part, blocks along a row]
    global_scales: Tensor | None  # fp32 [experts, parts], for NVFP4 only


class Packing(NamedTuple):
    """The format of a matrix `[rows, columns]`, whose rows are its outputs. A value is a code times its block's scale.

    The blocks at the lower and the right edge of a part may be partial.
    """

    format: str
    rows: int
    columns: int
    block: tuple[int, int]  # the rows and the columns that share a scale
    scale_dtype: torch.dtype
    #: The number of equal matrices that were packed each by itself, and lie one below the other, as gate and up do.
    parts: int = 1
    #: Whether NVFP4's scales are divided by the global scale, as in compressed-tensors. ModelOpt multiplies them by it.
    divides: bool = False

    @property
    def row_bytes(self) -> int:
        return self.columns if self.format == "fp8" else -(-self.columns // 2)

    @property
    def scales_shape(self) -> tuple[int, int, int]:
        return self.parts, -(-self.rows // self.parts // self.block[0]), -(-self.columns // self.block[1])

    @property
    def scales_start(self) -> int:
        return _aligned(self.rows * self.row_bytes)

    @property
    def global_scales_start(self) -> int:
        return self.scales_start + _aligned(math.prod(self.scales_shape) * self.scale_dtype.itemsize)

    @property
    def nbytes(self) -> int:
        """The size of one expert's matrix."""
        return self.global_scales_start + (_aligned(4 * self.parts) if self.format == "nvfp4" else 0)

    def sections(self, packed: Tensor) -> Sections:
        """Returns views of the stack `packed`, through which it can be read or filled."""

        def section(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return packed[:, start : start + math.prod(shape) * dtype.itemsize].view(dtype).unflatten(1, shape)

        global_scales = None
        if self.format == "nvfp4":
            global_scales = section(self.global_scales_start, (self.parts,), torch.float32)
        return Sections(
            codes=section(0, (self.rows, self.row_bytes), torch.uint8),
            scales=section(self.scales_start, self.scales_shape, self.scale_dtype),
            global_scales=global_scales,
        )


class Packings(NamedTuple):
    """The formats of a layer's two packed stacks."""

    up: Packing
    down: Packing


def decode(packed: Tensor, packing: Packing, out: Tensor) -> None:
    """Writes the values of the stack `packed` into `out`, `[experts, rows, columns]`. They are computed in fp32."""
    codes, scales, global_scales = packing.sections(packed)
    scales = scales.float()
    if global_scales is not None:
        by_part = global_scales[:, :, None, None]
        scales = scales / by_part if packing.divides else scales * by_part
    block_rows, block_columns = packing.block
    by_row = scales.repeat_interleave(block_rows, 2)[:, :, : packing.rows // packing.parts].flatten(1, 2)
    by_value = by_row.repeat_interleave(block_columns, 2)[:, :, : packing.columns]
    out.copy_(_code_values(codes, packing).mul_(by_value))


def _code_values(codes: Tensor, packing: Packing) -> Tensor:
    if packing.format == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    nibbles = torch.stack([codes & 15, codes >> 4], dim=3).flatten(2)[:, :, : packing.columns]
    if packing.format == "int4":
        return nibbles.float() - 8
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=codes.device)
    return table[nibbles.int()]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
