"""The bytes of a row on the wire: its channels, and then a tail that travels beside them."""

from typing import NamedTuple

ALIGNMENT = 16  # Both parts of every row start where a GPU's widest load can.
ID_BYTES = 4
FP8_BLOCK = 128  # So many channels share a scale.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def row_bytes(payload_bytes: int, tail_bytes: int = 0) -> int:
    # The layer asks this for every buffer, so the rounding is written out in place of two calls of `aligned`.
    return (-(-payload_bytes // ALIGNMENT) + -(-tail_bytes // ALIGNMENT)) * ALIGNMENT


def fp8_bytes(width: int) -> int:
    """Returns the bytes of so many channels in FP8, with their scales. `kernels/fp8.py` defines the format."""
    return 4 * (-(-width // 4) + -(-width // FP8_BLOCK))


def metadata_bytes(top_k: int, gate_item_bytes: int) -> int:
    """Returns the tail of a token on its way to the experts, which holds its gates and then its expert ids."""
    return row_bytes(top_k * gate_item_bytes, top_k * ID_BYTES)


class TrainingRows(NamedTuple):
    """The bytes of a row in each of the four exchanges that training a layer makes."""

    dispatch: int
    combine: int
    combine_backward: int
    dispatch_backward: int


def training_rows(hidden: int, item_bytes: int, top_k: int, wire_item_bytes: int | None = None) -> TrainingRows:
    """Returns the rows of tokens that travel in their own dtype, or else in bf16 or FP8. Gates have at least fp32."""
    outward = fp8_bytes(hidden) if wire_item_bytes == 1 else hidden * (wire_item_bytes or item_bytes)
    back = hidden * (2 if wire_item_bytes else item_bytes)
    gate_item_bytes = max(item_bytes, 4)
    return TrainingRows(
        dispatch=row_bytes(outward, metadata_bytes(top_k, gate_item_bytes)),
        combine=row_bytes(back),
        combine_backward=row_bytes(outward),
        dispatch_backward=row_bytes(back, top_k * gate_item_bytes),
    )
