"""The bytes of a row on the wire: its channels, and then a tail that travels beside them."""

from typing import NamedTuple

ALIGNMENT = 16  # Both parts of every row start where a GPU's widest load can.
ID_BYTES = 4


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def row_bytes(payload_bytes: int, tail_bytes: int = 0) -> int:
    # The layer asks this for every buffer, so the rounding is written out in place of two calls of `aligned`.
    return (-(-payload_bytes // ALIGNMENT) + -(-tail_bytes // ALIGNMENT)) * ALIGNMENT


def metadata_bytes(top_k: int, gate_item_bytes: int) -> int:
    """Returns the tail of a token on its way to the experts, which holds its gates and then its expert ids."""
    return row_bytes(top_k * gate_item_bytes, top_k * ID_BYTES)


class TrainingRows(NamedTuple):
    """The bytes of a row in each of the four exchanges that training a layer makes."""

    dispatch: int
    combine: int
    combine_backward: int
    dispatch_backward: int


def training_rows(hidden: int, item_bytes: int, top_k: int) -> TrainingRows:
    """Returns the rows of tokens that travel in their own dtype, with gates in fp32."""
    payload, gate_item_bytes = hidden * item_bytes, 4
    return TrainingRows(
        dispatch=row_bytes(payload, metadata_bytes(top_k, gate_item_bytes)),
        combine=row_bytes(payload),
        combine_backward=row_bytes(payload),
        dispatch_backward=row_bytes(payload, top_k * gate_item_bytes),
    )
