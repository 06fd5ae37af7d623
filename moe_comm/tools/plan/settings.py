"""The dispatch options that `plan` compares."""

from dataclasses import dataclass
from typing import Any

BF16, FP8 = "torch.bfloat16", "torch.float8_e4m3fn"
WIRE_ITEM_BYTES = {None: None, BF16: 2, FP8: 1}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The options of `DispatchConfig` that have a price. That class needs torch, which takes seconds to import."""

    capacity_factor: float | None = None
    padded: bool = False
    max_tokens: int | None = None
    hierarchical: bool | None = None
    wire_dtype: str | None = None  # as Python source
    chunks: int | None = None
    rebalance: bool | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that differ from the defaults."""
        return {key: value for key, value in vars(self).items() if value != getattr(Setting, key)}
