"""Orders the rows that a transport has delivered by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import assert_async
from ..kernels import ExpertInput, Kernels, Permutation, RoutingMetadata, dense_rows, fp8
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
    layout: Layout,
    kernels: Kernels,
    plan: Plan,
    chunk: Chunk,
    delivery: Delivery | None,
    tokens: Tensor,
    ids: Tensor,
    gates: Tensor,
) -> Arrival:
    """`tokens`, `ids` and `gates` are what this rank has dispatched. No row is copied."""
    is_plug_in = layout.ranks > 1 and layout.config.transport is not None
    if is_plug_in:
        delivery = _checked(layout, delivery, tokens, gates)
    received = None
    if delivery is not None and layout.transport.leaves_own_rows:
        received = RoutingMetadata(delivery.ids, delivery.gates)
    elif delivery is not None:
        ids, gates = delivery.ids, delivery.gates

    by_expert = [kernels.permute(ids, layout.own_experts, chunk.expert_rows, 0, gates, received)]
    if is_plug_in and chunk.counts is not None:
        _require_all_rows(layout, by_expert[0].offsets[-1], chunk.expert_rows)
    if plan.lending is not None and (borrowed := sum(plan.lending.borrow)):
        order = kernels.permute(ids, layout.borrowed_experts, chunk.borrowed_rows, 0, gates, received)
        by_expert.append(order._replace(offsets=order.offsets[:borrowed]))
    if is_plug_in and received is not None:
        for order in by_expert:  # Triton marks received padding below -1, and would leave its sums unwritten.
            order.scatter_index.clamp_(min=-1)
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
        if layout.config.transport is not None:
            own_rows = len(sent) if layout.transport.leaves_own_rows else 0
            count = len(arrival.by_expert[0].scatter_index) - own_rows
            delivered = _checked_matrix(layout, "rows", delivered, count, sent, may_be_wider=True)
        width = fp8.row_bytes(sent.shape[1]) if delivered.dtype == torch.uint8 else sent.shape[1]
        delivered = delivered[:, :width]
        if not layout.transport.leaves_own_rows:
            sent, delivered = delivered, None
    elif layout.ranks > 1:
        raise TypeError(f"{_name_of(layout)}.combine_backward must return the gradients that it has delivered")
    inputs = []
    for gather_index, _, offsets, gates in arrival.by_expert:
        assert gates is not None
        inputs.append(ExpertInput(kernels, sent, delivered, gather_index, offsets, gates, chunk.even_load))
    return inputs


def _checked(layout: Layout, delivery: object, tokens: Tensor, gates: Tensor) -> Delivery:
    """The kernels read raw memory, so a user's transport must not hand them tensors that do not fit."""
    if not isinstance(delivery, Delivery):
        found = type(delivery).__name__
        raise TypeError(f"{_name_of(layout)}.dispatch must return a moe_comm.transports.Delivery, not {found}")
    count, ids = len(delivery.rows), delivery.ids
    if ids.dtype == torch.int64:
        ids = ids.int()
    return Delivery(
        rows=_checked_matrix(layout, "rows", delivery.rows, count, tokens, may_be_wider=True),
        ids=_checked_matrix(layout, "ids", ids, count, gates.new_empty(0, gates.shape[1], dtype=torch.int32)),
        gates=_checked_matrix(layout, "gates", delivery.gates, count, gates),
        handle=delivery.handle,
    )


def _checked_matrix(
    layout: Layout, name: str, matrix: Tensor, count: int, like: Tensor, *, may_be_wider: bool = False
) -> Tensor:
    width = like.shape[1]
    has_width = matrix.dim() == 2 and (matrix.shape[1] >= width if may_be_wider else matrix.shape[1] == width)
    if not has_width or (len(matrix), matrix.dtype, matrix.device) != (count, like.dtype, like.device):
        raise ValueError(
            f"{_name_of(layout)} must deliver {name} as {like.dtype} [{count}, {width}] on {like.device}, "
            f"not as {matrix.dtype} {list(matrix.shape)} on {matrix.device}"
        )
    return dense_rows(matrix)


def _require_all_rows(layout: Layout, delivered: Tensor, expected: int) -> None:
    problem = f"{_name_of(layout)} must deliver each token that has an expert on this rank exactly once"
    if not delivered.is_cpu:
        assert_async(delivered == expected, f"moe_comm: {problem}")
    elif delivered != expected:
        raise ValueError(f"{problem}: the experts expect {expected} rows, and got {int(delivered)}")


def _name_of(layout: Layout) -> str:
    return f"{layout.name}: the transport {type(layout.transport).__name__}"
