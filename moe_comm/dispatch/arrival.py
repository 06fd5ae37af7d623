"""Orders the rows that a transport has delivered by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import ExpertInput, Kernels, Permutation, RoutingMetadata, fp8
from ..kernels.alignment import aligned
from .layout import Layout
from .plan import Chunk, Plan
from .transport import Delivery


class Arrival(NamedTuple):
    """All that is kept of one chunk's dispatch, for its combine and for the backward pass."""

    rows: Tensor | None  # as they were delivered
    by_expert: list[Permutation]  # for the rank's own experts, and then for any that it has borrowed
    handle: Any  # the transport's


def order_by_expert(
    layout: Layout, kernels: Kernels, plan: Plan, chunk: Chunk, delivery: Delivery | None, ids: Tensor, gates: Tensor
) -> Arrival:
    """`ids` and `gates` are what this rank has dispatched. `delivery` is None on a single rank. No row is copied."""
    received = None
    if delivery is not None and layout.transport.leaves_own_rows:
        received = RoutingMetadata(delivery.ids, delivery.gates)
    elif delivery is not None:
        ids, gates = delivery.ids, delivery.gates

    by_expert = [kernels.permute(ids, layout.own_experts, chunk.expert_rows, 0, gates, received)]
    borrowed = 0 if plan.lending is None else sum(plan.lending.borrow)
    if borrowed > 0:
        order = kernels.permute(ids, layout.borrowed_experts, chunk.borrowed_rows, 0, gates, received)
        by_expert.append(order._replace(offsets=order.offsets[:borrowed]))
    if layout.row_alignment > 1:
        by_expert = [aligned(order, layout.row_alignment) for order in by_expert]
    if delivery is None:
        return Arrival(None, by_expert, None)
    return Arrival(delivery.rows, by_expert, delivery.handle)


def expert_inputs(
    layout: Layout, kernels: Kernels, chunk: Chunk, arrival: Arrival, sent: Tensor, delivered: Tensor | None
) -> list[ExpertInput]:
    """Returns what each stack of experts works on. `sent` and `delivered` are tokens, or gradients of results."""
    if delivered is not None:
        width = fp8.row_bytes(sent.shape[1]) if delivered.dtype == torch.uint8 else sent.shape[1]
        if delivered.shape[1] != width:
            delivered = delivered[:, :width]
        if not layout.transport.leaves_own_rows:
            sent, delivered = delivered, None
    inputs = []
    for gather_index, _, offsets, gates in arrival.by_expert:
        assert gates is not None
        inputs.append(ExpertInput(kernels, sent, delivered, gather_index, offsets, gates, chunk.even_load))
    return inputs
