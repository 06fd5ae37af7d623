"""The private step of torch's loss scaler."""

from typing import Any

import torch
from torch import Tensor

from .lookup import private

private("torch.amp:GradScaler._unscale_grads_")


class OverflowAwareScaler(torch.amp.GradScaler):
    """A loss scaler whose subclass decides which gradients are looked at, and what counts as an overflow."""

    def gradients_to_unscale(self, optimizer: torch.optim.Optimizer) -> Any:
        raise NotImplementedError

    def agree_on_overflow(self, found: Tensor) -> Tensor:
        raise NotImplementedError

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        by_device = super()._unscale_grads_(self.gradients_to_unscale(optimizer), inv_scale, found_inf, allow_fp16)
        found = sum((flag.to(found_inf.device) for flag in by_device.values()), found_inf).clamp(max=1)
        return {found.device: self.agree_on_overflow(found)}
