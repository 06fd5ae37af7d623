"""The FP8 row format, and its definition in torch.

A row of `width` channels is `width` float8_e4m3fn bytes, padded to a multiple of four, and then one fp32
scale per 128 channels. A scale is the smallest normal power of two that brings its block within 448, so
scaling is exact and every set of kernels gives the same bits. A block that holds an infinity or a NaN has
a NaN scale: FP8 has no infinity, and a loss scaler must still see the overflow.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pricing.rows import FP8_BLOCK, fp8_bytes

BLOCK = FP8_BLOCK
row_bytes = fp8_bytes


def scales_offset(width: int) -> int:
    """Returns the byte of a row at which its scales start."""
    return -(-width // 4) * 4


def split(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns views of the rows' value bytes and of their scales."""
    return rows[:, :width], rows[:, scales_offset(width) : row_bytes(width)].view(torch.float32)


def encode(values: Tensor, out: Tensor) -> None:
    width = values.shape[1]
    codes, scales = split(out, width)
    blocks = F.pad(values.float(), (0, -width % BLOCK)).unflatten(1, (scales.shape[1], BLOCK))
    largest = blocks.abs().amax(2)
    # Since 448 is 1.75 * 2^8, the addition carries into the exponent exactly when the mantissa is above 1.75.
    exponent = ((largest.view(torch.int32) + 0x1FFFFF) >> 23).clamp(min=9) - 8
    scale = (exponent << 23).view(torch.float32)
    scaled = (blocks / scale[:, :, None]).flatten(1)[:, :width]
    codes.copy_(scaled.to(torch.float8_e4m3fn).view(torch.uint8))
    scales.copy_(scale.masked_fill(~largest.isfinite(), torch.nan))


def decode(rows: Tensor, width: int) -> Tensor:
    codes, scales = split(rows, width)
    return codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(BLOCK, dim=1)[:, :width]
