"""The largest inputs that `plan`, `place` and the readers of other programs' files take. `--help` states them."""

import math
from numbers import Real
from typing import Any

from ..._util.validation import require_positive_int

MOST_RANKS = 1024  # of a cluster. Pricing a layer takes time and memory that grow with their square.
MOST_LAYERS = 1024
MOST_TOP_K = 256
MOST_TOKENS = 2**24  # on a rank, in one call
MOST_WIDTH = 2**20  # of a token, and inside an expert
MOST_PLACED_EXPERTS = 1024  # in a layer. The solver weighs every pair of them.
MOST_PHYSICAL_EXPERTS = 8192  # in a layer, with the redundant ones
CAPACITY_FACTORS = (0.001, 1000)
TFLOPS = (0.001, 1e6)

# Of other programs' files, which are rewritten in a temporary folder, with 12 bytes for each count.
MOST_STEPS = 100_000
MOST_RECORDED_RANKS = 4096
MOST_COUNTS = 2**28  # ranks x steps x layers x experts
MOST_JSON_BYTES = 256 * 10**6
MOST_TORCH_BYTES = 2 * 10**9


def require_count(name: str, value: Any, most: int) -> None:
    """None passes too."""
    if value is not None:
        require_positive_int(**{name: value})
        if value > most:
            raise ValueError(f"{name} may be up to {most:,}, not {value:,}")


def require_between(name: str, value: Any, bounds: tuple[float, float]) -> None:
    """None passes too."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if value is not None and not bounds[0] <= number <= bounds[1]:
        raise ValueError(f"{name} must be from {bounds[0]:g} to {bounds[1]:,.0f}, not {value!r}")
