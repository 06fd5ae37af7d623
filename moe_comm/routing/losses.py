"""Auxiliary router losses. Masked tokens add nothing, and with no real token each loss is 0."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.groups import Group


def expert_counts(ids: Tensor, num_experts: int) -> Tensor:
    """Counts each expert in `[..., tokens, k]`, as `[..., experts]`. Unlike bincount, it never waits for the device."""
    shifted = ids.flatten(-2) + 1
    counts = shifted.new_zeros(*shifted.shape[:-1], num_experts + 1)
    return counts.scatter_add(-1, shifted, torch.ones_like(shifted))[..., 1:]


def scores_of(scores: Tensor, ids: Tensor) -> Tensor:
    """Returns the scores of the experts that `ids` name, and 0 for -1."""
    return scores.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, 0)


class Totals(NamedTuple):
    """Sums over the real tokens, from which the losses are made. A sum that no loss needs is None."""

    lengths: Any  # the number of tokens: [sequences, 1], or one number for every sequence
    counts: Any  # [sequences, experts]: the sum of the choices
    sums: Any  # [sequences, experts]: the sum of the probabilities
    squares: Any  # a scalar: the sum of the squared log-partitions


def totals(
    counts: Tensor | None,
    sums: Tensor | None,
    partitions: Tensor | None,
    mask: Tensor | None,
    sequences: int,
    tokens: int,
) -> Totals:
    length = tokens // max(sequences, 1)
    squares = None
    if partitions is not None:
        squares = partitions.square()
        if mask is not None:
            squares = squares.masked_fill(~mask, 0)
        squares = squares.sum()
    lengths = length if mask is None else mask.view(sequences, length).sum(1, keepdim=True)
    return Totals(lengths=lengths, counts=None if sums is None else counts, sums=sums, squares=squares)


def over_ranks(local: Totals, sequences: int, group: Group) -> Totals:
    """Adds up the parts of split sequences, in one all-reduce.

    Every rank then has the whole loss, but the gradient of its own part alone. That is taken `group.size` times, since
    the ranks' gradients are averaged.
    """
    like = local.squares if local.sums is None else local.sums
    if not isinstance(local.lengths, Tensor):
        local = local._replace(lengths=like.new_full((sequences, 1), local.lengths))
    present = [part.to(like.dtype) for part in local if part is not None]
    flat = torch.cat([part.flatten() for part in present])
    whole = flat.detach().clone()
    dist.all_reduce(whole, group=group.process_group)
    whole = whole + (flat - flat.detach()) * group.size  # This adds 0, and with it the gradient.
    pieces = iter(whole.split([part.numel() for part in present]))
    summed = Totals(*(None if part is None else next(pieces).view(part.shape) for part in local))
    counts = None if summed.counts is None else summed.counts.detach()
    return Totals(lengths=summed.lengths.detach(), counts=counts, sums=summed.sums, squares=summed.squares)


def balance_loss(coefficient: float, totals: Totals, global_counts: Tensor | None) -> Tensor:
    """Returns the Switch Transformer loss, which is `coefficient` when choices or probabilities are uniform.

    It is the mean over the sequences that have choices.
    """
    sums = totals.sums
    sequences, experts = sums.shape
    counts = totals.counts if global_counts is None else global_counts
    choices = counts.sum(1, keepdim=True, dtype=sums.dtype)
    shares = counts / choices.clamp(min=1)
    constant = coefficient * experts
    if isinstance(totals.lengths, Tensor):
        shares = shares / totals.lengths.clamp(min=1)
    else:
        constant = constant / max(totals.lengths, 1)
    if sequences > 1:
        shares = shares / choices.count_nonzero().clamp(min=1)
    shares = shares * constant
    return (sums * shares).sum() if torch.compiler.is_compiling() else _DotConstant.apply(sums, shares)


def z_loss(totals: Totals, sequences: int) -> Tensor:
    """Returns the mean squared log-partition, which keeps logits small."""
    if isinstance(totals.lengths, Tensor):
        return totals.squares / totals.lengths.sum().clamp(min=1)
    return totals.squares / max(totals.lengths * sequences, 1)


class _DotConstant(torch.autograd.Function):
    """A dot product whose factor is never recomputed, since the global counts may have moved on by then."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return torch.dot(values.flatten(), factor.flatten())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
