"""Auxiliary router losses. Masked tokens add nothing, and with no real token each loss is 0."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.groups import Group


def expert_counts(ids: Tensor, num_experts: int) -> Tensor:
    """How often each expert is chosen in `[..., tokens, k]`, as `[..., experts]`. Unlike bincount, no sync."""
    shifted = ids.flatten(-2) + 1
    counts = shifted.new_zeros(*shifted.shape[:-1], num_experts + 1)
    return counts.scatter_add(-1, shifted, torch.ones_like(shifted))[..., 1:]


def scores_of(scores: Tensor, ids: Tensor) -> Tensor:
    """The scores of the experts that `ids` name, and 0 for -1."""
    return scores.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, 0)


class Totals(NamedTuple):
    """Sums over the real tokens, from which the losses are made. Those that no loss needs are None."""

    lengths: Any  # how many there are: [sequences, 1], or one number for every sequence
    counts: Any  # [sequences, experts]: of the choices
    sums: Any  # [sequences, experts]: of the probabilities
    squares: Any  # a scalar: of the log-partitions


def totals(
    counts: Tensor | None,
    sums: Tensor | None,
    partitions: Tensor | None,
    mask: Tensor | None,
    sequences: int,
    tokens: int,
) -> Totals:
    length, squares = tokens // max(sequences, 1), None
    if partitions is not None:
        squares = (partitions.square() if mask is None else partitions.square().masked_fill(~mask, 0)).sum()
    lengths = length if mask is None else mask.view(sequences, length).sum(1, keepdim=True)
    return Totals(lengths, None if sums is None else counts, sums, squares)


def over_ranks(own: Totals, sequences: int, group: Group) -> Totals:
    """Adds up the parts of split sequences, in one all-reduce.

    Every rank then has the whole loss, but the gradient of its own part alone. That is taken `group.size` times, since
    the ranks' gradients are averaged.
    """
    like = own.squares if own.sums is None else own.sums
    if not isinstance(own.lengths, Tensor):
        own = own._replace(lengths=like.new_full((sequences, 1), own.lengths))
    present = [part.to(like.dtype) for part in own if part is not None]
    flat = torch.cat([part.flatten() for part in present])
    whole = flat.detach().clone()
    dist.all_reduce(whole, group=group.process_group)
    parts = iter((whole + (flat - flat.detach()) * group.size).split([part.numel() for part in present]))
    lengths, counts, sums, squares = (None if part is None else next(parts).view(part.shape) for part in own)
    return Totals(lengths.detach(), None if counts is None else counts.detach(), sums, squares)  # type: ignore[union-attr]


def balance_loss(coefficient: float, totals: Totals, global_counts: Tensor | None) -> Tensor:
    """The Switch Transformer loss, which is `coefficient` when choices or probabilities are uniform.

    It is the mean over the sequences that have choices.
    """
    sums, counts = totals.sums, totals.counts if global_counts is None else global_counts
    (sequences, experts), choices = sums.shape, counts.sum(1, keepdim=True, dtype=sums.dtype)
    shares, constant = counts / choices.clamp(min=1), coefficient * experts
    if isinstance(totals.lengths, Tensor):
        shares = shares / totals.lengths.clamp(min=1)
    else:
        constant = constant / max(totals.lengths, 1)
    if sequences > 1:
        shares = shares / choices.count_nonzero().clamp(min=1)
    shares = shares * constant
    return (sums * shares).sum() if torch.compiler.is_compiling() else _DotConstant.apply(sums, shares)


def z_loss(totals: Totals, sequences: int) -> Tensor:
    """The mean squared log-partition, which keeps logits small."""
    if isinstance(totals.lengths, Tensor):
        return totals.squares / totals.lengths.sum().clamp(min=1)
    return totals.squares / max(totals.lengths * sequences, 1)


class _DotConstant(torch.autograd.Function):
    """Keeps its factor away from checkpointing. Global counts may have moved on by the time of a recomputation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return torch.dot(values.flatten(), factor.flatten())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
