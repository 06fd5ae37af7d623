"""Decoding packed stacks, to the very bits that `kernels/packing.py` defines.

Small floats are widened by moving their bits, so no GPU needs to know FP8 or FP4.
"""

import functools
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..packed_weights import PackedWeights
from ..packing import Packing
from .launching import INTERPRETED, cdiv, launch

_TILE = 8192  # the values that a program decodes at a time
#: One expert's programs fill a GPU. More would only take longer to find that their expert has no rows.
_MOST_PROGRAMS = 1024
_SCALE_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e8m0fnu: "e8m0",
    torch.float8_e4m3fn: "e4m3",
}


@triton.jit
def _float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(byte: tl.tensor) -> tl.tensor:
    """The fields go to their places in an fp32, and a factor then mends the exponent's bias, for subnormals too."""
    value = _float_of((byte << 24 >> 4) & -0x78100000) * 2.0**120
    return tl.where(tl.abs(value) == 480.0, float("nan"), value)


@triton.jit
def _four_bits(byte: tl.tensor, SHIFT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the value of the code that begins at bit `SHIFT`."""
    if FORMAT == "int4":  # The last bit of 2^23 is worth 1. A conversion from an integer would be slower.
        value = _float_of((byte >> SHIFT) & 15 | 0x4B000000) - (2.0**23 + 8)
    else:
        value = _float_of((byte << (28 - SHIFT) >> 6) & -0x7E400000) * 2.0**126
    return value


@triton.jit
def _load_scales(section: tl.tensor, number: tl.tensor, inside: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "fp32":
        scales = tl.load(section.to(tl.pointer_type(tl.float32)) + number, inside)
    elif TYPE == "fp16":
        scales = tl.load(section.to(tl.pointer_type(tl.float16)) + number, inside).to(tl.float32)
    elif TYPE == "bf16":
        scales = _float_of(tl.load(section.to(tl.pointer_type(tl.int16)) + number, inside).to(tl.int32) << 16)
    elif TYPE == "e4m3":
        scales = _e4m3(tl.load(section + number, inside).to(tl.int32))
    else:
        exponent = tl.load(section + number, inside).to(tl.int32)
        # An exponent of 0 stands for 2^-127, and one of 255 for NaN. Both need the first bit of the mantissa.
        scales = _float_of(exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0))
    return scales


@triton.jit
def _rounded_to_bf16(values: tl.tensor) -> tl.tensor:
    """Rounds as a GPU does. Triton's interpreter would cut the last bits off."""
    bits = tl.where(values == values, values, float("nan")).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["offsets"])
def decode_weights_kernel(
    packed: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,  # If they are given, an expert without rows is passed by.
    first: int,  # the place of the first expert among the offsets
    PACKED_STRIDE: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALES_SHAPE: tl.constexpr,
    SCALES_START: tl.constexpr,
    GLOBAL_SCALES_START: tl.constexpr,
    DIVIDES: tl.constexpr,
    RUN: tl.constexpr,  # the neighbouring values of a row that are decoded together
    RUNS: tl.constexpr,
    PROGRAMS: tl.constexpr,  # for each expert
    ROUNDS_BY_HAND: tl.constexpr,
) -> None:
    runs_in_row: tl.constexpr = (COLUMNS + RUN - 1) // RUN
    part_rows: tl.constexpr = ROWS // SCALES_SHAPE[0]
    run_bytes: tl.constexpr = RUN if FORMAT == "fp8" else RUN // 2
    expert = tl.program_id(0) // PROGRAMS
    matrix = packed + expert.to(tl.int64) * PACKED_STRIDE
    tiles = (ROWS * runs_in_row + RUNS - 1) // RUNS
    if offsets is not None:
        end = offsets + first + expert
        tiles = tl.where(tl.load(end) > tl.load(end - 1, first + expert > 0, other=0), tiles, 0)

    for tile in range(tl.program_id(0) % PROGRAMS, tiles, PROGRAMS):
        run = (tile * RUNS + tl.arange(0, RUNS))[:, None]
        row, along = run // runs_in_row, run % runs_in_row
        real = row < ROWS
        column = along * RUN + tl.arange(0, RUN)[None, :]
        inside = real & (column < COLUMNS) if COLUMNS % RUN else real

        at = along * run_bytes + tl.arange(0, run_bytes)[None, :]
        has_code = real & (at < ROW_BYTES) if COLUMNS % RUN else real
        byte = tl.load(matrix + row.to(tl.int64) * ROW_BYTES + at, has_code).to(tl.int32)
        if FORMAT == "fp8":
            values = _e4m3(byte)
        else:
            values = tl.interleave(_four_bits(byte, 0, FORMAT), _four_bits(byte, 4, FORMAT))

        part = row // part_rows
        first_scale = (part * SCALES_SHAPE[1] + row % part_rows // BLOCK[0]) * SCALES_SHAPE[2]
        if BLOCK[1] % RUN == 0 or SCALES_SHAPE[2] == 1:  # The whole run has one scale.
            scales = _load_scales(matrix + SCALES_START, first_scale + along * RUN // BLOCK[1], real, SCALE_TYPE)
        else:
            scales = _load_scales(matrix + SCALES_START, first_scale + column // BLOCK[1], inside, SCALE_TYPE)
        if FORMAT == "nvfp4":
            global_scales = _load_scales(matrix + GLOBAL_SCALES_START, part, real, "fp32")
            scales = tl.div_rn(scales, tl.where(real, global_scales, 1.0)) if DIVIDES else scales * global_scales

        values *= scales
        cells = out + expert.to(tl.int64) * OUT_STRIDES[0] + row.to(tl.int64) * OUT_STRIDES[1]
        tl.store(cells + column * OUT_STRIDES[2], _rounded_to_bf16(values) if ROUNDS_BY_HAND else values, inside)


@functools.lru_cache(maxsize=1024)
def _constants(packing: Packing, dtype: torch.dtype) -> tuple[int, dict[str, object]]:
    """Returns the number of programs for each expert, and the compile-time arguments that describe `packing`."""
    if packing.rows * packing.columns >= 1 << 31:
        raise ValueError(
            f"an expert's matrix must have fewer than 2^31 elements, but is {packing.rows} x {packing.columns}: "
            "use more experts"
        )
    # The codes of a run are one load of 16 bytes, unless the blocks are narrower than that.
    run = 32 if packing.format != "fp8" and packing.block[1] % 32 == 0 else 16
    programs = min(cdiv(packing.rows * cdiv(packing.columns, run), _TILE // run), _MOST_PROGRAMS)
    return programs, {
        "FORMAT": packing.format,
        "SCALE_TYPE": _SCALE_TYPES[packing.scale_dtype],
        "ROWS": packing.rows,
        "COLUMNS": packing.columns,
        "ROW_BYTES": packing.row_bytes,
        "BLOCK": tuple(packing.block),
        "SCALES_SHAPE": packing.scales_shape,
        "SCALES_START": packing.scales_start,
        "GLOBAL_SCALES_START": packing.global_scales_start,
        "DIVIDES": packing.divides,
        "RUN": run,
        "RUNS": _TILE // run,
        "PROGRAMS": programs,
        "ROUNDS_BY_HAND": INTERPRETED and dtype == torch.bfloat16,
        "num_warps": 8,
    }


def decode(packed: Tensor, packing: Packing, out: Tensor, offsets: Tensor | None = None, first: int = 0) -> None:
    """Implements `Kernels.decode`. With `offsets`, it skips each expert `e` for which `first + e` has no rows."""
    programs, constants = _constants(packing, out.dtype)
    launch(
        decode_weights_kernel,
        packed.shape[0] * programs,
        *(packed, out, offsets, first),
        PACKED_STRIDE=packed.stride(0),
        OUT_STRIDES=out.stride(),
        **constants,
    )


def decoded_ranges(weights: PackedWeights, dtype: torch.dtype, offsets: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields the first expert of each range, and the range's matrices. Those of experts without rows are undefined."""
    for experts, decoded in weights.ranges(dtype):
        decode(weights.stack[experts], weights.packing, decoded, offsets, experts.start)
        yield experts.start, decoded.mT if weights.is_transposed else decoded
