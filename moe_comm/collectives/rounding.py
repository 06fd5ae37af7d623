"""Rounds the fp32 of the sums to the bf16 of the wire."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rounding:
    """A narrow dtype to travel in. With `noise`, rounding is stochastic, and otherwise to the nearest value."""

    dtype: torch.dtype
    noise: torch.Generator | None = None

    def narrow(self, values: Tensor) -> Tensor:
        return values.to(self.dtype) if self.noise is None else round_stochastically(values.float(), self.noise)


def round_stochastically(values: Tensor, noise: torch.Generator) -> Tensor:
    """Rounds fp32 to bf16, up or down with the odds that make the mean exact. What bf16 can hold does not change."""
    # bf16 is the upper half of fp32, so a carry out of the lower half is a step away from zero.
    bits = torch.empty_like(values, dtype=torch.int32).random_(1 << 16, generator=noise)
    rounded = bits.add_(values.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()  # A NaN's carry could reach the sign.


def rank_noise(generator: torch.Generator | None, rank: int, device: torch.device) -> torch.Generator:
    """Returns a generator for this rank. Ranks are often seeded alike, and their errors cancel only if they differ."""
    seed = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    return torch.Generator(device).manual_seed(seed + rank)
