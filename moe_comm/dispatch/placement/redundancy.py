"""Keeping the instances of a redundant expert equal."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from ...comm.activity import Activity
from ..exchange import Exchange
from ..layout import Layout
from .expert_map import ExpertMap, instances


def sum_redundant_gradients(layout: Layout, step: int, grads: Sequence[Tensor]) -> None:
    """Gives each instance of an expert the sum of all its instances' `grads`, in place, and with the same bits."""
    group, span = layout.hierarchy.flat, layout.span(Activity.REDUNDANT_GRADIENTS)
    with ExitStack() as in_flight:
        exchanges = []
        for grad in grads:
            shared, send = _shared_experts(layout.experts_by_rank, group.rank, grad.device)
            rows = grad.index_select(0, shared).flatten(1)
            exchange = Exchange(group, torch.empty_like(rows), send, span, step).start(rows, send)
            exchanges.append(in_flight.enter_context(closing(exchange)))
        for grad, exchange in zip(grads, exchanges, strict=True):
            parts = exchange.wait().view(-1, *grad.shape[1:]).split(send)
            grad.index_fill_(0, shared, 0)
            for own, part in zip(shared.split(send), parts, strict=True):  # In rank order, wherever it is summed.
                if len(part):
                    grad.index_add_(0, own, part)


@functools.lru_cache(1024)
def _shared_experts(expert_map: ExpertMap, rank: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """For each rank in turn, this one included: this rank's indices of the redundant experts that both hold."""
    counts = instances(expert_map)
    redundant = [(index, expert) for index, expert in enumerate(expert_map[rank]) if counts[expert] > 1]
    by_rank = [[index for index, expert in redundant if expert in held] for held in expert_map]
    indices = torch.tensor([index for own in by_rank for index in own], dtype=torch.int64, device=device)
    return indices, list(map(len, by_rank))
