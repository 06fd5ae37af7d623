"""Packing 16-bit or 32-bit matrices, by rounding each value to the nearest that its block's scale allows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .packing import E2M1, Packing

_LARGEST_CODE = {"fp8": 448.0, "mxfp4": 6.0, "int4": 7.0, "nvfp4": 6.0}
_BLOCKS = {"fp8": (128, 128), "mxfp4": (1, 32), "int4": (1, 32), "nvfp4": (1, 16)}
_SCALE_DTYPES = {
    "fp8": torch.float32,
    "mxfp4": torch.float8_e8m0fnu,
    "int4": torch.bfloat16,
    "nvfp4": torch.float8_e4m3fn,
}


def usual_packing(format: str, rows: int, columns: int, parts: int = 1) -> Packing:
    """Returns the blocks and the scales with which `format` is usually published."""
    return Packing(format, rows, columns, _BLOCKS[format], _SCALE_DTYPES[format], parts, divides=format == "nvfp4")


@torch.no_grad()
def quantise(stack: Tensor, packing: Packing) -> Tensor:
    """Returns the packed stack for `stack`, `[experts, rows, columns]`. It works on one expert at a time."""
    packed = stack.new_zeros(len(stack), packing.nbytes, dtype=torch.uint8)
    codes, scales, global_scales = packing.sections(packed)
    for expert, matrix in enumerate(stack):
        blocks = _in_blocks(matrix.float(), packing)
        wanted = blocks.abs().amax((2, 4)) / _LARGEST_CODE[packing.format]
        factor = torch.ones((), device=stack.device)
        if global_scales is not None:
            factor = (wanted.amax() / 448).clamp(min=torch.finfo(torch.float32).tiny)
            global_scales[expert] = 1 / factor if packing.divides else factor
        if packing.scale_dtype == torch.float8_e8m0fnu:
            wanted = wanted.clamp(min=2.0**-126).log2().ceil().exp2()
        scales[expert] = (wanted / factor).to(packing.scale_dtype)
        steps = (scales[expert].float() * factor)[:, :, None, :, None]
        scaled = (blocks / steps).nan_to_num(0, 0, 0).flatten(3).flatten(1, 2)
        codes[expert] = _codes(scaled[:, : packing.rows // packing.parts, : packing.columns].flatten(0, 1), packing)
    return packed


def _in_blocks(matrix: Tensor, packing: Packing) -> Tensor:
    """Returns `[parts, blocks down, rows of a block, blocks along, columns of a block]`, padded with zeros."""
    (parts, down, along), (block_rows, block_columns) = packing.scales_shape, packing.block
    padding = (0, along * block_columns - packing.columns, 0, down * block_rows - packing.rows // parts)
    return F.pad(matrix.unflatten(0, (parts, -1)), padding).reshape(parts, down, block_rows, along, block_columns)


def _codes(scaled: Tensor, packing: Packing) -> Tensor:
    if packing.format == "fp8":
        return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if packing.format == "int4":
        nibbles = scaled.round().clamp(-8, 7) + 8
    else:
        magnitudes = torch.tensor(E2M1, device=scaled.device)
        nibbles = torch.bucketize(scaled.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2) + 8 * (scaled < 0)
    nibbles = F.pad(nibbles.to(torch.uint8), (0, packing.columns % 2))
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4
