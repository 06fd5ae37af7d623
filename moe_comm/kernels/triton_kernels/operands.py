"""Loading rows from where they lie: among a rank's tokens, or among the rows that it received, in any wire format.

FP8 is encoded and decoded by integer arithmetic, which an A100 has too.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import fp8
from ..expert_input import ExpertInput
from .launching import cdiv, launch

_DECODED_ROWS = 32  # for each program


@triton.jit
def _decode(byte: tl.tensor) -> tl.tensor:
    code = byte.to(tl.int32) & 0x7F
    normal = ((code << 20) + (120 << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.where(code < 8, code.to(tl.float32) * (1.0 / 512), normal)
    return (magnitude.to(tl.int32, bitcast=True) | (byte.to(tl.int32) >> 7 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def encode(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the FP8 bytes of a tile that is one scale block wide, and each row's scale."""
    # As integers, infinity and NaN compare above every finite magnitude.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    exponent = tl.maximum((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23, 9) - 8
    scaled = (values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.int32, bitcast=True)
    bits = scaled & 0x7FFFFFFF
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth 2^-9, so this addition rounds to FP8's subnormal steps.
    subnormal = (bits.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True)
    code = (tl.where(bits < (121 << 23), subnormal, normal) & 0x7F) | ((scaled >> 24) & 0x80)
    scale = tl.where(largest >= 0x7F800000, 0x7FC00000, exponent << 23)
    return code.to(tl.uint8), scale.to(tl.float32, bitcast=True)


@triton.jit
def scale_of(row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns where FP8 rows keep the scale of the block that holds column `start`."""
    return (row + (WIDTH + 3) // 4 * 4).to(tl.pointer_type(tl.float32)) + start // 128


@triton.jit
def _load_wire(
    row: tl.tensor,  # [rows]: the address of each row
    real: tl.tensor,  # [rows]
    start: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of rows in any wire format, as fp32."""
    values = tl.load(row[:, None] + column, inside, other=0.0)
    if row.dtype.element_ty == tl.uint8:
        values = _decode(values) * tl.load(scale_of(row, start, WIDTH), real, other=0.0)[:, None]
    return values.to(tl.float32)


@triton.jit
def load_rows(
    local: tl.tensor,
    received: tl.tensor,
    local_rows: tl.tensor,
    source: tl.tensor,  # [rows]: into the local rows and then the received ones, or -1 for zeros
    start: tl.tensor,
    COLUMNS: tl.constexpr,  # For FP8, they must lie within one scale block.
    WIDTH: tl.constexpr,
    LOCAL_STRIDE: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    column = (start + tl.arange(0, COLUMNS))[None, :]
    inside = (source >= 0)[:, None]
    if WIDTH % COLUMNS:
        inside &= column < WIDTH
    row = local + source.to(tl.int64) * LOCAL_STRIDE
    if received is None:
        values = tl.load(row[:, None] + column, inside, other=0.0).to(DTYPE)
    else:
        is_received = source >= local_rows
        other = received + (source - local_rows).to(tl.int64) * RECEIVED_STRIDE
        if received.dtype.element_ty == local.dtype.element_ty:
            # A GEMM can copy a single load straight into shared memory.
            # The choice is between whole tiles, since Triton 3.9 forgets the alignment of a choice between rows.
            cells = tl.where(is_received[:, None], other[:, None] + column, row[:, None] + column)
            values = tl.load(cells, inside, other=0.0).to(DTYPE)
        else:
            arrived = _load_wire(other, is_received, start, column, inside & is_received[:, None], WIDTH)
            values = tl.load(row[:, None] + column, inside & ~is_received[:, None], other=0.0)
            values = tl.where(is_received[:, None], arrived.to(DTYPE), values.to(DTYPE))
    return values


@triton.jit(do_not_specialize=["rows"])
def decode_kernel(
    received: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    RECEIVED_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    start = tl.program_id(0) % tiles * COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (start + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows)[:, None] & (column < WIDTH)
    values = _load_wire(received + row * RECEIVED_STRIDE, row < rows, start, column, inside, WIDTH)
    tl.store(out + row[:, None] * WIDTH + column, values, inside)


def received_rows(rows: ExpertInput) -> Tensor | None:
    """Returns the received rows in the tokens' dtype. They are converted once, however many GEMMs read them.

    A GEMM must not convert rows in its loop. The loop would be five times as long, and on sm90, Triton 3.6 and 3.7
    would overwrite registers that a product in flight still reads (triton-lang/triton#9433).
    """
    received = rows.received
    if received is None or received.dtype == rows.local.dtype:
        return received
    if rows.decoded is None:
        count, width = received.shape[0], rows.local.shape[1]
        rows.decoded = rows.local.new_empty(count, width)
        launch(
            decode_kernel,
            cdiv(count, _DECODED_ROWS) * cdiv(width, fp8.BLOCK),
            received,
            rows.decoded,
            count,
            WIDTH=width,
            RECEIVED_STRIDE=received.stride(0),
            ROWS=_DECODED_ROWS,
            COLUMNS=fp8.BLOCK,
        )
    return rows.decoded
