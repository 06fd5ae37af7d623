"""The seam between the experts and their matrix products."""

from typing import Protocol

from .._util.validation import require_positive_int


class Gemms(Protocol):
    """The experts' matrix products."""

    row_alignment: int


def require_gemms(gemms: object) -> None:
    require_positive_int(row_alignment=getattr(gemms, "row_alignment", None))
