"""All that a top-k router computes from its logits: in torch, which is the definition, or as one Triton kernel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.autograd import is_batched_gradient, is_under_func_transform
from ..kernels import TopK, routing_kernels
from .losses import balance_loss, expert_counts, totals

_MOST_FUSED_EXPERTS = 2048  # A token's scores must fit in registers.


class Scored(NamedTuple):
    """The choices and their gates, and those of the statistics that the rule asks for."""

    ids: Tensor  # [tokens, k], with -1 for masked tokens
    gates: Tensor  # [tokens, k]
    counts: Tensor | None  # [sequences, experts]: how often each was chosen
    sums: Tensor | None  # [sequences, experts]: of the real tokens' probabilities
    partitions: Tensor | None  # [tokens]: the logarithm of the sum of the logits' exponentials
    balance: Tensor | None  # the balance loss


def score(
    logits: Tensor,
    rule: TopK,
    bias: Tensor | None,
    mask: Tensor | None,
    sequences: int,
    ids: Tensor | None = None,
    kernels: str | None = None,
    chooses_for: Tensor | None = None,
) -> Scored:
    """Chooses the experts of `sequences` runs of tokens of equal length.

    `ids`, if given, stand in for the choice, except for the tokens where `chooses_for` is true.
    """
    if ids is None and logits.shape[1] <= _MOST_FUSED_EXPERTS:
        fused = routing_kernels(kernels, logits)
        if fused is not None:
            return Scored(*_Fused.apply(logits, rule, bias, mask, sequences, fused))

    scores = logs = logits  # Normalised softmax gates need only the logits of the chosen experts.
    if rule.score != "softmax" or not rule.normalize or bias is not None or rule.sums or rule.balance:
        scores, logs = scores_and_logs(logits, rule.score)
    biased = None if bias is None else scores.detach() + bias
    if ids is None:
        ids = _choose(logits.detach(), logs, biased, rule)
        gates = logs.gather(1, ids).softmax(1) if rule.normalize else scores.gather(1, ids)
    else:
        if chooses_for is not None:
            ids = _choose(logits.detach(), logs, biased, rule).where(chooses_for[:, None], ids)
        gates = (logs if rule.normalize else scores).gather(1, ids.clamp(min=0))
        if rule.normalize:
            gates = gates.masked_fill(ids < 0, torch.finfo(gates.dtype).min).softmax(1)
        gates = gates.masked_fill(ids < 0, 0)
    if mask is not None:
        ids = ids.masked_fill(~mask[:, None], -1)

    shape = sequences, logits.shape[0] // max(sequences, 1)
    sums = None
    if rule.sums or rule.balance:
        probabilities = scores if rule.score == "softmax" else logs.softmax(1)
        if mask is not None:
            probabilities = probabilities.masked_fill(~mask[:, None], 0)
        sums = probabilities.unflatten(0, shape).sum(1)
    counts = balance = None
    if rule.counts or rule.balance:
        counts = expert_counts(ids.reshape(*shape, ids.shape[1]), logits.shape[1])
    if rule.balance:
        balance = balance_loss(rule.balance, totals(counts, sums, None, mask, sequences, logits.shape[0]), None)
    partitions = logits.logsumexp(1) if rule.partitions else None
    if rule.scale != 1:
        gates = gates * rule.scale
    return Scored(
        ids=ids,
        gates=gates,
        counts=counts if rule.counts else None,
        sums=sums if rule.sums else None,
        partitions=partitions,
        balance=balance,
    )


def scores_and_logs(logits: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the scores, and their logarithms up to a constant, which give a ratio even if the scores underflow."""
    if kind == "softmax":
        return logits.softmax(1), logits
    if kind == "sigmoid":
        return logits.sigmoid(), F.logsigmoid(logits)
    # Below -40, softplus equals the exponential even in fp64, so its logarithm is the logit.
    logs = torch.where(logits < -40, logits, F.softplus(logits.clamp(min=-40), threshold=40).log()) / 2
    return logs.exp(), logs


def _choose(logits: Tensor, logs: Tensor, biased: Tensor | None, rule: TopK) -> Tensor:
    """Returns each token's best experts. Without a bias it ranks the logits, which differ even if scores saturate."""
    keys = logits if biased is None else biased
    if rule.groups is not None and rule.top_groups is not None:
        by_group = (logs.detach().softmax(1) if biased is None else biased).unflatten(1, (rule.groups, -1))
        best = by_group.topk(min(2, by_group.shape[2])).values.sum(2).topk(rule.top_groups).indices
        left_out = torch.ones_like(by_group[:, :, 0], dtype=torch.bool).scatter(1, best, False)
        # A fill of 0 would beat the scores that the bias has made negative.
        keys = keys.unflatten(1, (rule.groups, -1)).masked_fill(left_out[:, :, None], -torch.inf).flatten(1)
    return keys.topk(rule.top_k).indices


class _Fused(torch.autograd.Function):
    """Does what `score` does, in one kernel."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rule: TopK, bias: Tensor | None, mask: Tensor | None, sequences: int, kernels: Any
    ) -> tuple[Tensor | None, ...]:
        *scored, slopes = kernels.choose(logits, rule, bias, mask, sequences)
        ctx.rule, ctx.sequences, ctx.kernels = rule, sequences, kernels
        ctx.save_for_backward(logits, mask, scored[0], slopes)
        ctx.set_materialize_grads(False)
        return tuple(scored)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, mask, ids, slopes = ctx.saved_tensors
        _, grad_gates, _, grad_sums, grad_partitions, grad_balance = given
        grads = grad_gates, grad_sums, grad_partitions, grad_balance
        present = [grad for grad in grads if grad is not None]
        has_graph = torch.is_grad_enabled()
        if not (has_graph or is_under_func_transform() or any(map(is_batched_gradient, present))):
            grad_logits = ctx.kernels.choose_backward(logits, ctx.rule, mask, ctx.sequences, ids, slopes, grads)
        else:  # The kernel gives only a plain first derivative, so torch's version is differentiated instead.
            with torch.enable_grad():
                scored = score(logits, ctx.rule, None, mask, ctx.sequences, ids)
            pairs = zip((scored.gates, scored.sums, scored.partitions, scored.balance), grads, strict=True)
            outputs = [output for output, grad in pairs if output is not None and grad is not None]
            (grad_logits,) = torch.autograd.grad(outputs, logits, present, create_graph=has_graph)
        return grad_logits, None, None, None, None, None
