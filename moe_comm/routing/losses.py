"""Auxiliary router losses. Masked tokens add nothing, and with no real token each loss is 0."""

from typing import Any

import torch
from torch import Tensor


def expert_counts(ids: Tensor, num_experts: int) -> Tensor:
    """How often each expert is chosen in `[..., tokens, k]`, as `[..., experts]`. Unlike bincount, no sync."""
    shifted = ids.flatten(-2) + 1
    counts = shifted.new_zeros(*shifted.shape[:-1], num_experts + 1)
    return counts.scatter_add(-1, shifted, torch.ones_like(shifted))[..., 1:]


def scores_of(scores: Tensor, ids: Tensor) -> Tensor:
    """The scores of the experts that `ids` name, and 0 for -1."""
    return scores.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, 0)


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `[..., tokens, n]` over real tokens."""
    if mask is None:
        return values.sum(-2) / max(values.shape[-2], 1)
    return values.masked_fill(~mask[..., None], 0).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def balance_loss(probabilities: Tensor, counts: Tensor, mask: Tensor | None) -> Tensor:
    """The Switch Transformer loss, which is 1 when choices or probabilities are uniform."""
    shares = counts.to(probabilities.dtype) / counts.sum(-1, keepdim=True).clamp(min=1)
    mean = masked_mean(probabilities, mask)
    weighted = mean * shares if torch.compiler.is_compiling() else _TimesConstant.apply(mean, shares)
    return counts.shape[-1] * weighted.sum(-1)


def z_loss(logits: Tensor, mask: Tensor | None) -> Tensor:
    """The mean squared log-partition, which keeps logits small."""
    return masked_mean(logits.logsumexp(1, keepdim=True).square(), mask).squeeze(0)


class _TimesConstant(torch.autograd.Function):
    """Keeps its factor away from checkpointing. Global counts may have moved on by the time of a recomputation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return values * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
