"""The kernels in Triton. Calls in fp64 go to the torch twins.

Widths and strides are compile-time constants, so that loads can be proved aligned and made 16 bytes wide. Row
counts are run-time values that are never specialised on, so a new token count compiles nothing. Every row
offset is computed in 64 bits.
"""

from .activation import activate, activate_backward
from .gemm import grouped_gemm, weight_gradient
from .launching import INTERPRETED
from .planning import count, permute
from .rows import gather, gather_sum

NAME = "triton"

__all__ = [
    "INTERPRETED",
    "NAME",
    "activate",
    "activate_backward",
    "count",
    "gather",
    "gather_sum",
    "grouped_gemm",
    "permute",
    "weight_gradient",
]
