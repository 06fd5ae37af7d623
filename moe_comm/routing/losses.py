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


def balance_loss(coefficient: float, sums: Tensor, counts: Tensor, mask: Tensor | None, tokens: int) -> Tensor:
    """The Switch Transformer loss, which is `coefficient` when choices or probabilities are uniform.

    `sums`, of the probabilities, and `counts` are `[sequences, experts]`. It is the mean over sequences with choices.
    """
    (sequences, experts), choices = sums.shape, counts.sum(1, keepdim=True, dtype=sums.dtype)
    length = tokens // max(sequences, 1)
    shares, constant = counts / choices.clamp(min=1), coefficient * experts
    if mask is None:
        constant = constant / max(length, 1)
    else:
        shares = shares / mask.view(sequences, length).sum(1, keepdim=True).clamp(min=1)
    if sequences > 1:
        shares = shares / choices.count_nonzero().clamp(min=1)
    shares = shares * constant
    return (sums * shares).sum() if torch.compiler.is_compiling() else _DotConstant.apply(sums, shares)


def z_loss(partitions: Tensor, mask: Tensor | None) -> Tensor:
    """The mean squared log-partition, which keeps logits small."""
    if mask is None:
        return partitions.square().sum() / max(partitions.shape[0], 1)
    return partitions.square().masked_fill(~mask, 0).sum() / mask.sum().clamp(min=1)


class _DotConstant(torch.autograd.Function):
    """Keeps its factor away from checkpointing. Global counts may have moved on by the time of a recomputation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return torch.dot(values.flatten(), factor.flatten())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
