"""How the layers of a trace were set up, as far as it says."""

from typing import Any

from .trace import Trace


def setup_of(trace: Trace, layer: str | None = None) -> dict[str, Any]:
    """Returns the setup of one layer, or else of the first. It is empty if the trace has none."""
    layer = next(iter(trace.layers)) if layer is None else layer
    header = trace.header_of(layer)
    setups = header.setups or [{}]  # A single one stands for all layers.
    return setups[list(header.layers).index(layer) % len(setups)]
