"""Experts that are arbitrary modules: dispatch and combine around them, and autograd for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..dispatch.layout import Layout
from ..dispatch.meter import Activity
from ..dispatch.plan import Chunk, Plan
from ..dispatch.planner import Choices
from .autograd import Pending
from .dispatcher import DispatchPlan, ExpertBatch


def start(
    layout: Layout, plan: Plan, choices: Choices, experts: Sequence[nn.Module], tokens: Tensor, weights: Tensor
) -> Callable[[], Tensor]:
    """Starts the dispatch, and returns the function that does the rest."""

    def dispatch(chunk: Chunk) -> Callable[[], Pending[Tensor]]:
        routes = DispatchPlan(layout, chunk, choices.of(chunk), weights[chunk.tokens])
        pending = routes.dispatch(tokens[chunk.tokens])
        return lambda: routes.combine(_apply(experts, pending.wait(), layout))

    def one_round(chunk: Chunk, _: Tensor) -> Tensor:
        return dispatch(chunk)().wait()

    in_flight = [] if plan.in_rounds else [dispatch(chunk) for chunk in plan.chunks]

    def finish() -> Tensor:
        if plan.in_rounds:
            # Checkpointing restores the random numbers of the devices that its arguments are on.
            parts = [checkpoint(one_round, chunk, tokens, use_reentrant=False) for chunk in plan.chunks]
        else:
            parts = [pending.wait() for pending in [compute() for compute in in_flight]]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if plan.chunks[0].places is None else torch.stack(parts).sum(0, dtype=tokens.dtype)

    return finish


def _apply(experts: Sequence[nn.Module], batch: ExpertBatch, layout: Layout) -> Tensor:
    ranks = layout.ranks
    counts = batch.counts.tolist()  # Modules need their sizes on the host.
    # The model's loss is the mean of the ranks' losses, so only the experts' own gradients are divided by `ranks`.
    *groups, padding = scale_gradient(batch.tokens, ranks).split([*counts, len(batch.tokens) - sum(counts)])
    # Idle experts run too, on no rows, so that their gradients are zeros and not None.
    with layout.span(Activity.EXPERTS).timed():
        results = torch.cat([*(expert(rows) for expert, rows in zip(experts, groups, strict=True)), padding])
    return (scale_gradient(results, 1 / ranks) * batch.weights[:, None]).to(batch.tokens.dtype)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """`tensor` as it is, with its gradient multiplied by `factor`."""
    return tensor if factor == 1 else _ScaleGradient.apply(tensor, factor)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.detach()  # Not a view, which could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
