"""Keeping the instances of a redundant expert equal."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from ...comm.activity import Activity
from ...comm.exchange import AllToAll
from ..layout import Layout
from .expert_map import ExpertMap, instances


def sum_redundant_gradients(layout: Layout, tag: int, grads: Sequence[Tensor]) -> None:
    """Gives each instance of an expert the sum of all its instances' `grads`, in place, and with the same bits."""
    group, span = layout.hierarchy.flat, layout.span(Activity.REDUNDANT_GRADIENTS)
    with ExitStack() as in_flight:
        exchanges = []
        for grad in grads:
            shared, send = _shared_experts(layout.experts_by_rank, group.rank, grad.device)
            rows = grad.index_select(0, shared).flatten(1)
            exchange = AllToAll(group, torch.empty_like(rows), send, span, tag).start(rows, send)
            exchanges.append(in_flight.enter_context(closing(exchange)))
        for grad, exchange in zip(grads, exchanges, strict=True):
            parts = exchange.received().view(-1, *grad.shape[1:]).split(send)
            grad.index_fill_(0, shared, 0)
            # Every holder of an expert adds in rank order, so that all get the same bits.
            for indices, part in zip(shared.split(send), parts, strict=True):
                if len(part):
                    grad.index_add_(0, indices, part)


@functools.lru_cache(1024)
def _shared_experts(expert_map: ExpertMap, rank: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """Returns this rank's indices of the redundant experts that it shares with each rank in turn, and their counts."""
    counts = instances(expert_map)
    redundant = [(index, expert) for index, expert in enumerate(expert_map[rank]) if counts[expert] > 1]
    by_rank = [[index for index, expert in redundant if expert in held] for held in expert_map]
    indices = torch.tensor([index for shared in by_rank for index in shared], dtype=torch.int64, device=device)
    return indices, list(map(len, by_rank))
