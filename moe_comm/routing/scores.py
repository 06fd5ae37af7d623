"""All that a top-k router computes from its logits: in torch, which is the definition, or as one Triton kernel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.autograd import is_batched_gradient, is_under_func_transform
from ..kernels import TopK, routing_kernels
from .losses import expert_counts

_MOST_FUSED_EXPERTS = 2048  # A token's scores must fit in registers.


class Scored(NamedTuple):
    """The last three are there if the rule asks for them."""

    ids: Tensor  # [tokens, k], with -1 for masked tokens
    gates: Tensor  # [tokens, k]
    counts: Tensor | None  # [sequences, experts]: how often each was chosen
    sums: Tensor | None  # [sequences, experts]: of the real tokens' probabilities
    partitions: Tensor | None  # [tokens]: the logarithm of the sum of the logits' exponentials


def score(
    logits: Tensor,
    rule: TopK,
    bias: Tensor | None,
    mask: Tensor | None,
    sequences: int,
    ids: Tensor | None = None,
    kernels: str | None = None,
) -> Scored:
    """The tokens are `sequences` runs of equal length. `ids`, if given, stand in for the choice."""
    fused = routing_kernels(kernels, logits) if ids is None and logits.shape[1] <= _MOST_FUSED_EXPERTS else None
    if fused is not None:
        return Scored(*_Fused.apply(logits, rule, bias, mask, sequences, fused))

    scores, logs = scores_and_logs(logits, rule.score)
    if ids is None:
        ids = _choose(logits.detach(), logs.detach(), None if bias is None else scores.detach() + bias, rule)
        gates = logs.gather(1, ids).softmax(1) if rule.normalize else scores.gather(1, ids)
    else:
        gates = (logs if rule.normalize else scores).gather(1, ids.clamp(min=0))
        if rule.normalize:
            gates = gates.masked_fill(ids < 0, torch.finfo(gates.dtype).min).softmax(1)
        gates = gates.masked_fill(ids < 0, 0)
    if mask is not None:
        ids = ids.masked_fill(~mask[:, None], -1)

    shape, sums = (sequences, logits.shape[0] // max(sequences, 1)), None
    if rule.sums:
        probabilities = scores if rule.score == "softmax" else logs.softmax(1)
        sums = (
            (probabilities if mask is None else probabilities.masked_fill(~mask[:, None], 0)).unflatten(0, shape).sum(1)
        )
    counts = expert_counts(ids.unflatten(0, shape), logits.shape[1]) if rule.counts else None
    partitions = logits.logsumexp(1) if rule.partitions else None
    return Scored(ids, gates if rule.scale == 1 else gates * rule.scale, counts, sums, partitions)


def scores_and_logs(logits: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The scores, and their logarithms up to a constant: scores that are too small for a float still have a ratio."""
    if kind == "softmax":
        return logits.softmax(1), logits
    if kind == "sigmoid":
        return logits.sigmoid(), F.logsigmoid(logits)
    # Further down, softplus is the exponential, even in fp64.
    logs = torch.where(logits < -40, logits, F.softplus(logits.clamp(min=-40), threshold=40).log()) / 2
    return logs.exp(), logs


def _choose(logits: Tensor, logs: Tensor, biased: Tensor | None, rule: TopK) -> Tensor:
    """Without a bias, the logits have the scores' order, and keep it where those have saturated."""
    keys = logits if biased is None else biased
    if rule.groups is not None and rule.top_groups is not None:
        by_group = (logs.softmax(1) if biased is None else biased).unflatten(1, (rule.groups, -1))
        best = by_group.topk(min(2, by_group.shape[2])).values.sum(2).topk(rule.top_groups).indices
        left_out = torch.ones_like(by_group[:, :, 0], dtype=torch.bool).scatter(1, best, False)
        # Not 0, which would beat scores that the bias has made negative.
        keys = keys.unflatten(1, (rule.groups, -1)).masked_fill(left_out[:, :, None], -torch.inf).flatten(1)
    return keys.topk(rule.top_k).indices


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rule: TopK, bias: Tensor | None, mask: Tensor | None, sequences: int, kernels: Any
    ) -> tuple[Tensor | None, ...]:
        scored = kernels.choose(logits, rule, bias, mask, sequences)
        ctx.rule, ctx.sequences, ctx.kernels = rule, sequences, kernels
        ctx.save_for_backward(logits, mask, scored[0])
        ctx.set_materialize_grads(False)
        return scored

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, mask, ids), grads = ctx.saved_tensors, (given[1], *given[3:])
        present, has_graph = [grad for grad in grads if grad is not None], torch.is_grad_enabled()
        if not (has_graph or is_under_func_transform() or any(map(is_batched_gradient, present))):
            return ctx.kernels.choose_backward(logits, ctx.rule, mask, ctx.sequences, ids, *grads), *[None] * 5
        with torch.enable_grad():  # The kernel gives one first derivative, and torch all the others.
            _, gates, _, *totals = score(logits, ctx.rule, None, mask, ctx.sequences, ids)
        outputs: Any = [output for output, grad in zip((gates, *totals), grads, strict=True) if grad is not None]
        return *torch.autograd.grad(outputs, logits, present, create_graph=has_graph), *[None] * 5
