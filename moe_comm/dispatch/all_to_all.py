"""The all-to-all back end, with deduplication: a token crosses each hop once for each destination.

A rank holds its own rows first, and each hop appends those that it brings. The next hop, and at last the experts,
gather from all of them. Combine is the transpose: each gather becomes a sum over its scatter index, and each
exchange runs in reverse.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..comm.activity import Activity
from ..kernels import ExpertInput, GateSum, Kernels, MetadataGather, Permutation, RoutingMetadata, select_kernels
from ..kernels.alignment import aligned
from .backend import Check, Transfer, Work
from .exchange import Exchange, beside_exchanges
from .first_hop import FirstHop
from .layout import Layout
from .lending.decision import with_borrowed_slots
from .plan import Choices, Chunk, Hop, Needs, Plan
from .planner import Request, make_plan
from .wire import RowFormat, Wire

_Parts = tuple[Tensor | None, Tensor | None]  # rows, and their gates


@dataclass
class AllToAllHandle:
    """See `backend.Handle`."""

    chunk: Chunk
    kernels: Kernels
    row_format: RowFormat
    received: Tensor  # [received rows, bytes]: what all hops have brought, as it came off the wire
    by_hop: list[Permutation]  # the order in which the rows that were held at each hop left on it
    by_expert: list[Permutation]  # the order in which each stack of experts takes the rows, with their gates
    last_exchange: Exchange | None = None  # of the way back, if its receives have been posted early

    def expert_inputs(self, tokens: Tensor) -> list[ExpertInput]:
        received, inputs = self.row_format.payload(self.received) if self.by_hop else None, []
        for gather_index, _, offsets, gates in self.by_expert:
            assert gates is not None
            inputs.append(
                ExpertInput(self.kernels, tokens, received, gather_index, offsets, gates, self.chunk.even_load)
            )
        return inputs

    def without_rows(self) -> Self:
        return replace(self, received=self.row_format.empty(0, self.received.device))

    def tensors(self) -> list[Tensor]:
        indices = (tensor for order in (*self.by_hop, *self.by_expert) for tensor in order if tensor is not None)
        return [self.received, *indices]


class AllToAll:
    """See `backend.Backend` for what each method does."""

    def __init__(self, layout: Layout, wire: Wire, device: torch.device, step: int = 0, borrowed: int = 0) -> None:
        self.layout, self.device, self.step, self._borrowed = layout, device, step, borrowed
        self.wire = wire if layout.ranks > 1 else replace(wire, narrow=None)  # Narrowing would save nothing.
        self.kernels = select_kernels(layout.config.kernels, device)
        self._first_hop = FirstHop(self.kernels, [])

    def for_step(self, step: int) -> Self:
        return type(self)(self.layout, self.wire, self.device, step, self._borrowed)

    def beside_exchanges(self) -> AbstractContextManager:
        return beside_exchanges(self.device)

    def plan(
        self,
        ids: Tensor,
        gates: Tensor,
        needs: Needs,
        check: Check,
        *,
        whole: bool = False,
        expert_parameters: int = 0,
        is_hidden: bool = False,
        overlap: Work | None = None,
    ) -> tuple[Plan, Choices]:
        def while_counting(choices: Choices, likely_step: int, likely_chunks: int) -> None:
            self._first_hop.permute(choices.ids, likely_step, likely_chunks)
            if overlap is not None and self._has_short_exchanges():
                overlap()

        self._first_hop = FirstHop(self.kernels, self.layout.levels(self.wire.top_k))
        request = Request(self.wire, needs, whole, expert_parameters, is_hidden)
        plan, choices = make_plan(self.layout, check, ids, gates, request, while_counting)
        if plan.lending is not None:
            self.layout, self._borrowed = with_borrowed_slots(self.layout, self.wire.top_k), sum(plan.lending.borrow)
            self._first_hop = FirstHop(self.kernels, self.layout.levels(self.wire.top_k))
        self._first_hop.follow(plan, choices.ids)
        self.step = check.step
        return plan, choices

    def _has_short_exchanges(self) -> bool:
        """Between the GPUs of a node, the first exchange takes no longer than the host needs to start it."""
        return self.device.type != "cpu" and len(self.layout.hierarchy.node_sizes) == 1

    def dispatch(
        self, chunk: Chunk, tokens: Tensor, ids: Tensor, gates: Tensor, *, combine_follows: bool = False
    ) -> Transfer[AllToAllHandle]:
        kernels, form = self.kernels, self.wire.to_experts(with_metadata=True)
        last_exchange = self._expect(chunk, Activity.COMBINE, self.wire.from_experts()) if combine_follows else None
        received, by_hop, arrived = form.empty(chunk.received_rows, self.device), [], 0
        own, theirs = RoutingMetadata(ids, gates), None
        for hop in chunk.hops:
            order = self._first_hop.take(chunk) if theirs is None else None
            by_hop.append(order or kernels.permute(ids, hop.level.buckets, sum(hop.send), hop.spacing, None, theirs))
            index = by_hop[-1].gather_index
            if hop.spacing and self.layout.meter:
                self.layout.meter.padded(index)
            exchange = self._send_on(Activity.DISPATCH, hop, form, tokens, received, arrived, index, (own, theirs))
            arrived += len((yield from exchange.in_flight()))
            theirs = self.wire.metadata(received[:arrived])
        by_expert = [kernels.permute(ids, self.layout.own_experts, chunk.expert_rows, 0, gates, theirs)]
        if self._borrowed:
            order = kernels.permute(ids, self.layout.borrowed_experts, chunk.borrowed_rows, 0, gates, theirs)
            by_expert.append(order._replace(offsets=order.offsets[: self._borrowed]))
        if (alignment := self.layout.config.row_alignment) > 1:
            by_expert = [aligned(order, alignment) for order in by_expert]
        return AllToAllHandle(chunk, kernels, form, received, by_hop, by_expert, last_exchange)

    def combine(self, handle: AllToAllHandle, results: Sequence[Tensor], out: Tensor) -> Transfer[None]:
        return self._send_back(Activity.COMBINE, handle, [(rows, None) for rows in results], out, None)

    def combine_backward(
        self, handle: AllToAllHandle, grad: Tensor, needs: Needs = Needs()
    ) -> Transfer[list[ExpertInput]]:
        chunk, form = handle.chunk, self.wire.to_experts(with_metadata=False)
        if needs.inputs:
            returning = self.wire.from_experts(rows=needs.tokens, gates=needs.gates)
            handle.last_exchange = self._expect(chunk, Activity.DISPATCH_BACKWARD, returning)
        received, arrived = form.empty(chunk.received_rows, self.device), 0
        for hop, order in zip(chunk.hops, handle.by_hop, strict=True):
            exchange = self._send_on(Activity.COMBINE_BACKWARD, hop, form, grad, received, arrived, order.gather_index)
            arrived += len((yield from exchange.in_flight()))
        return replace(handle, row_format=form, received=received).expert_inputs(grad)

    def dispatch_backward(
        self,
        handle: AllToAllHandle,
        grads: Sequence[tuple[Tensor | None, Tensor]],
        out_tokens: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        return self._send_back(Activity.DISPATCH_BACKWARD, handle, grads, out_tokens, out_gates)

    def _send_on(
        self,
        activity: Activity,
        hop: Hop,
        form: RowFormat,
        own: Tensor,
        received: Tensor,
        arrived: int,
        index: Tensor,
        metadata: tuple[RoutingMetadata, RoutingMetadata | None] | None = None,
    ) -> Exchange:
        """Starts one hop towards the experts. `received` has `arrived` rows so far, and gets this hop's after them."""
        outgoing = form.empty(len(index), self.device)
        tails = None if metadata is None else MetadataGather(*metadata, self.wire.metadata(outgoing))
        self.kernels.pack(own, form.payload(received[:arrived]), index, form.payload(outgoing), tails)
        incoming = received[arrived : arrived + sum(hop.receive)]
        return self._exchange(activity, hop, incoming, hop.receive).start(outgoing, hop.send)

    def _send_back(
        self,
        activity: Activity,
        handle: AllToAllHandle,
        by_stack: Sequence[_Parts],
        out_rows: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        """Sums by token at each rank on the way, so that one row for each token crosses each hop."""
        hops, kernels = handle.chunk.hops, self.kernels
        form = self.wire.from_experts(rows=out_rows is not None, gates=out_gates is not None)
        last_exchange, handle.last_exchange = handle.last_exchange, None

        def parts(buffer: Tensor) -> _Parts:
            return (
                None if out_rows is None else form.payload(buffer),
                None if out_gates is None else form.tail(buffer, self.wire.gate_dtype),
            )

        def add_up(index: Tensor, sources: _Parts, addends: _Parts, outs: _Parts) -> None:
            of_gates = None if outs[1] is None or sources[1] is None else GateSum(sources[1], addends[1], outs[1])
            kernels.gather_sum(None if outs[0] is None else sources[0], index, addends[0], outs[0], of_gates)

        sums = form.empty(len(handle.by_expert[0].scatter_index) if hops else 0, self.device)
        outs = parts(sums) if hops else (out_rows, out_gates)
        for number, order in enumerate(handle.by_expert):
            add_up(order.scatter_index, by_stack[number], outs if number else (None, None), outs)
        by_hop = handle.by_hop
        del by_stack, handle, outs  # Their memory can serve the next chunk while this one travels.

        for hop, order in zip(reversed(hops), reversed(by_hop), strict=True):
            held, is_last = len(order.scatter_index), hop is hops[0]
            exchange = last_exchange if is_last and last_exchange else self._returning(activity, hop, form)
            returned = yield from exchange.start(sums[held:], hop.receive).in_flight()
            sums = sums[:held]
            add_up(order.scatter_index, parts(returned), parts(sums), (out_rows, out_gates) if is_last else parts(sums))
            del returned

    def _expect(self, chunk: Chunk, activity: Activity, form: RowFormat) -> Exchange | None:
        """Gets ready for what will come back over the slowest hop, before that hop is busy. See `Exchange`."""
        return self._returning(activity, chunk.hops[0], form) if chunk.hops else None

    def _returning(self, activity: Activity, hop: Hop, form: RowFormat) -> Exchange:
        return self._exchange(activity, hop, form.empty(sum(hop.send), self.device), hop.send)

    def _exchange(self, activity: Activity, hop: Hop, incoming: Tensor, splits: list[int]) -> Exchange:
        span = self.layout.span(activity, hop.level.name)
        return Exchange(hop.level.group, incoming, splits, span, self.step, hop.level.crosses_nodes)

    def restore(self, chunk: Chunk, tensors: Sequence[Tensor]) -> AllToAllHandle:
        received, rest = tensors[0], iter(tensors[1:])
        by_hop = [Permutation(next(rest), next(rest), next(rest), None) for _ in chunk.hops]
        by_expert = [Permutation(index, next(rest), next(rest), next(rest)) for index in rest]
        return AllToAllHandle(
            chunk, self.kernels, self.wire.to_experts(with_metadata=True), received, by_hop, by_expert
        )

    def empty_handle(self, chunk: Chunk) -> AllToAllHandle:
        def indices(size: int, held: int, buckets: int) -> list[Tensor]:
            shapes = (size,), (held, self.wire.top_k), (buckets,)
            return [torch.empty(shape, dtype=torch.int32, device=self.device) for shape in shapes]

        held, by_hop = chunk.tokens.stop - chunk.tokens.start, []
        for hop in chunk.hops:
            by_hop += indices(sum(hop.send), held, hop.level.group.size)
            held += sum(hop.receive)
        received = self.wire.to_experts(with_metadata=True).empty(chunk.received_rows, self.device)
        by_expert = indices(chunk.expert_rows, held, self.layout.own_experts.count)
        gates = torch.empty(chunk.expert_rows, dtype=self.wire.gate_dtype, device=self.device)
        return self.restore(chunk, [received, *by_hop, *by_expert, gates])
