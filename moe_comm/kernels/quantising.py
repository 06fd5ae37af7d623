"""Packing 16-bit or 32-bit matrices, without any calibration data.

Each block tries a few scales, and takes the one with the least squared error. Each value is then rounded to the nearest
that this scale allows, with ties going to the even code.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .packing import Packing

_LARGEST_E4M3 = 448.0
_LARGEST_E2M1 = 6.0
_BLOCKS = {"fp8": (128, 128), "mxfp4": (1, 32), "int4": (1, 32), "nvfp4": (1, 16)}
_SCALE_DTYPES = {
    "fp8": torch.float32,
    "mxfp4": torch.float8_e8m0fnu,
    "int4": torch.bfloat16,
    "nvfp4": torch.float8_e4m3fn,
}
#: The dimensions that run inside a block, in what `_in_blocks` returns.
_INSIDE = (2, 4)
_EXPONENT_BITS = 0x7F800000


def usual_packing(format: str, rows: int, columns: int, parts: int = 1) -> Packing:
    """Returns the blocks and the scales with which `format` is usually published."""
    return Packing(format, rows, columns, _BLOCKS[format], _SCALE_DTYPES[format], parts, divides=format == "nvfp4")


@torch.no_grad()
def quantise(stack: Tensor, packing: Packing) -> Tensor:
    """Returns the packed stack for `stack`, `[experts, rows, columns]`. It works on one expert at a time.

    The parts of an NVFP4 matrix get the same global scale, since servers keep only one for gate and up.

    Raises:
        ValueError: If a value is not finite.
    """
    packed = stack.new_zeros(len(stack), packing.nbytes, dtype=torch.uint8)
    if stack.is_meta:
        return packed
    codes, scales, global_scales = packing.sections(packed)
    for expert, matrix in enumerate(stack):
        blocks = _in_blocks(matrix.float(), packing)
        highest, lowest = blocks.amax(_INSIDE, keepdim=True), blocks.amin(_INSIDE, keepdim=True)
        largest = torch.maximum(highest.amax(), -lowest.amin())
        if not largest.isfinite():
            raise ValueError(f"a weight is infinite or NaN, which {packing.format} cannot hold")
        global_scale = _global_scale(largest, packing)
        if global_scales is not None:
            global_scales[expert] = global_scale
        best = _best_scales(blocks, _scales_to_try(highest, lowest, packing), global_scale, packing)
        scales[expert] = best.view(packing.scales_shape).to(packing.scale_dtype)
        scaled = (blocks / _steps(best, global_scale, packing)).flatten(3).flatten(1, 2)
        codes[expert] = _codes(scaled[:, : packing.rows // packing.parts, : packing.columns].flatten(0, 1), packing)
    return packed


def _in_blocks(matrix: Tensor, packing: Packing) -> Tensor:
    """Returns `[parts, blocks down, rows of a block, blocks along, columns of a block]`, padded with zeros."""
    (parts, down, along), (block_rows, block_columns) = packing.scales_shape, packing.block
    padding = (0, along * block_columns - packing.columns, 0, down * block_rows - packing.rows // parts)
    padded = F.pad(matrix.unflatten(0, (parts, -1)), padding).contiguous()
    return padded.view(parts, down, block_rows, along, block_columns)


def _global_scale(largest: Tensor, packing: Packing) -> Tensor:
    """Returns the global scale as it is stored. With it, the `largest` magnitude gets the largest scale and code."""
    if packing.format != "nvfp4" or largest == 0:
        return torch.ones_like(largest)
    largest, reach = largest.clamp(min=2.0**-100), _LARGEST_E4M3 * _LARGEST_E2M1
    return reach / largest if packing.divides else largest / reach


def _steps(scales: Tensor, global_scale: Tensor, packing: Packing) -> Tensor:
    """Returns what `decode` multiplies each block's codes by."""
    return scales / global_scale if packing.divides else scales * global_scale


def _scales_to_try(highest: Tensor, lowest: Tensor, packing: Packing) -> list[Tensor]:
    """Returns steps for each block. They include the one that gives values which were decoded their codes again."""
    largest = torch.maximum(highest, -lowest)
    if packing.format == "int4":
        tightest = torch.maximum(highest / 7, lowest / -8)
        return [tightest, largest / 7, tightest * 0.94]
    if packing.format == "nvfp4":  # E2M1 has nothing between 4 and 6, so a block may do better by ending at 4.
        return [largest / _LARGEST_E2M1, largest / 4]
    wanted = largest / (_LARGEST_E4M3 if packing.format == "fp8" else _LARGEST_E2M1)
    if packing.format == "fp8" and packing.scale_dtype != torch.float8_e8m0fnu:
        return [wanted]
    below = _power_of_two_below(wanted)
    return [2 * below, below]


def _best_scales(blocks: Tensor, wanted: list[Tensor], global_scale: Tensor, packing: Packing) -> Tensor:
    """Returns the fp32 value of each block's scale. No scale is zero, since servers divide by them."""
    limits = torch.finfo(packing.scale_dtype)
    least = max(limits.tiny * (limits.eps if packing.format == "nvfp4" else 1), torch.finfo(torch.float32).tiny)
    candidates = []
    for steps in wanted:
        scales = steps * global_scale if packing.divides else steps / global_scale
        candidates.append(scales.clamp(least, limits.max).to(packing.scale_dtype).float())
    best = candidates[0]
    if len(candidates) == 1:
        return best
    least_error = torch.full_like(best, torch.inf)
    for scales in candidates:
        scaled = blocks / _steps(scales, global_scale, packing)
        # Errors are relative to the first candidate, so that those of tiny or huge weights stay in the range of fp32.
        error = _rounded(scaled, packing).sub_(scaled).square_().sum(_INSIDE, keepdim=True)
        error *= (scales / candidates[0]).square()
        best = torch.where(error < least_error, scales, best)
        least_error = torch.minimum(error, least_error)
    return best


def _power_of_two_below(magnitudes: Tensor) -> Tensor:
    return (magnitudes.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _rounded(scaled: Tensor, packing: Packing) -> Tensor:
    """Returns the value of the code that is nearest to each of `scaled`."""
    if packing.format == "fp8":
        return scaled.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn).float()
    if packing.format == "int4":
        return scaled.round().clamp_(-8, 7)
    # fp32 rounds a sum with this offset to E2M1's spacing, which is 0.5 up to 2, and doubles at 2 and at 4.
    offset = _power_of_two_below(scaled).clamp_(1, 4).mul_(1.5 * 2**22)
    return scaled.clamp(-_LARGEST_E2M1, _LARGEST_E2M1).add_(offset).sub_(offset)


def _codes(scaled: Tensor, packing: Packing) -> Tensor:
    if packing.format == "fp8":
        return scaled.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
    values = _rounded(scaled, packing)
    if packing.format == "int4":
        nibbles = values.add_(8)
    else:
        # The codes of E2M1's magnitudes lie on three lines, which meet at 2 and at 4.
        magnitudes = values.abs()
        nibbles = torch.minimum(torch.minimum(2 * magnitudes, magnitudes + 2), magnitudes / 2 + 4)
        nibbles.add_(values < 0, alpha=8)
    nibbles = F.pad(nibbles, (0, packing.columns % 2))
    return torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16).to(torch.uint8)
