"""The private method in which torch's loss scaler looks for overflows."""

from typing import Any

import torch
from torch import Tensor

from .lookup import require


class OverflowAwareScaler(torch.amp.GradScaler):
    """A loss scaler whose subclass decides which gradients are looked at, and what counts as an overflow."""

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        # The check is not in the constructor, because the integrations change the class of a scaler that exists.
        require("torch", torch.amp.GradScaler, "_unscale_grads_")
        super().unscale_(optimizer)

    def gradients_to_unscale(self, optimizer: torch.optim.Optimizer) -> Any:
        """Returns an object like `optimizer`, whose `param_groups` hold the gradients to look at."""
        raise NotImplementedError

    def agree_on_overflow(self, found: Tensor) -> Tensor:
        """Returns 1 if the step must be skipped, and otherwise 0. `found` says the same of this rank alone."""
        raise NotImplementedError

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        by_device = super()._unscale_grads_(self.gradients_to_unscale(optimizer), inv_scale, found_inf, allow_fp16)
        found = sum((flag.to(found_inf.device) for flag in by_device.values()), found_inf).clamp(max=1)
        return {found.device: self.agree_on_overflow(found)}
