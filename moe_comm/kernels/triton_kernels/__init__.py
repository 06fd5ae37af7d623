"""The kernels in Triton. Calls in fp64 go to the torch kernels.

Widths and strides are compile-time constants, so that loads can be proved aligned and made 16 bytes wide. Row
counts are run-time values that are never specialised on, so a new token count compiles nothing. Every row
offset is computed in 64 bits.
"""

from . import routing
from .activation import activate, activate_backward
from .decoding import decode
from .fused import FusedGemms
from .launching import INTERPRETED
from .message import count_message
from .planning import count, permute, permute_slices
from .rows import gather, gather_sum, merge, pack
from .weight_gradient import clear_idle_experts

NAME = "triton"

fused_gemms = FusedGemms()

__all__ = [
    "INTERPRETED",
    "NAME",
    "activate",
    "activate_backward",
    "clear_idle_experts",
    "count",
    "count_message",
    "decode",
    "fused_gemms",
    "gather",
    "gather_sum",
    "merge",
    "pack",
    "permute",
    "permute_slices",
    "routing",
]
