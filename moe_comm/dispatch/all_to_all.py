"""The default transport: all-to-alls with deduplication, so that a token crosses each hop once for each destination.

A rank holds its own rows first, and each hop appends those that it brings. The next hop, and at last the experts,
gather from all of them. Combine is the transpose: each gather becomes a sum over its scatter index, and each
exchange runs in reverse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..comm.activity import Activity
from ..comm.exchange import AllToAll
from ..comm.span import Span
from ..kernels import GateSum, MetadataGather, Permutation, RoutingMetadata
from .hops import Hop, Path, path_of
from .network import Network
from .results import ExpertResults
from .transport import Batch, Delivery, Transfer, Transport
from .wire import RowFormat, Wire


@dataclass(slots=True)
class FirstHops:
    """The first hop's permutation for each chunk. They depend on nothing that arrives, so one launch makes them all."""

    cut: tuple[int, int, int]  # the tokens in a chunk, the number of chunks, and the spacing
    orders: list[Permutation]
    packed: Tensor | None = None  # the first chunk's rows, from `pack_first_chunk` until they are sent

    def pack_first_chunk(self, network: Network, tokens: Tensor, ids: Tensor, gates: Tensor) -> None:
        """Packs before the counts are known, so that the first exchange can start as soon as they are.

        The buffer has room for any routing: a row for each of a token's choices, at most. The experts' results are as
        large under even routing, and the buffer is freed before they are made.
        """
        index = self.orders[0].gather_index
        self.packed = _packed(network, tokens, RoutingMetadata(ids, gates), None, None, index)

    def take_packed(self, rows: int) -> Tensor:
        packed, self.packed = self.packed, None
        assert packed is not None
        return packed[:rows]


#: A chunk's path, the order of its first hop if that is known, and what holds its rows if they are packed.
Prepared = tuple[Path, Permutation | None, FirstHops | None]
#: A chunk's path, and for each hop the gather index and the scatter index of the rows that left on it.
Dispatched = tuple[Path, list[Tensor], list[Tensor]]


class AllToAllTransport(Transport):
    """See `Transport` for what each method does."""

    supports_chunks = supports_lending = supports_padding = supports_wire_dtype = leaves_own_rows = True

    def while_counting(self, network: Network, ids: Tensor, length: int, chunks: int) -> FirstHops:
        return _first_hops(network, ids, length, chunks, spacing=0)

    def prepare(self, network: Network, batch: Batch) -> list[Prepared]:
        if len(batch.chunks) == 1 and batch.foreseen is None:  # There is no launch to share among chunks.
            return [(path_of(batch.chunks[0], network.levels), None, None)]
        paths = [path_of(chunk, network.levels) for chunk in batch.chunks]
        orders: list[Permutation | None] = [None] * len(paths)
        packed: list[FirstHops | None] = [None] * len(paths)
        if not batch.in_rounds and batch.chunks[0].positions is None:
            spacings = [path.hops[0].spacing for path in paths]  # A shorter chunk at the end may have another.
            cut = batch.chunks[0].tokens.stop, spacings.count(spacings[0]), spacings[0]
            first_hops = batch.foreseen
            if first_hops is None or first_hops.cut != cut:
                first_hops = _first_hops(network, batch.ids, *cut)
            orders[: len(first_hops.orders)] = first_hops.orders
            if first_hops.packed is not None:
                packed[0] = first_hops
        return list(zip(paths, orders, packed, strict=True))

    def dispatch(
        self, network: Network, handle: Prepared, tokens: Tensor, ids: Tensor, gates: Tensor
    ) -> Transfer[Delivery]:
        path, order, early = handle
        wire, form = network.wire, network.wire.to_experts(with_metadata=True)
        if tokens.is_cpu:
            _expect_reply(network, path, tokens.device)
        received, arrived = form.empty(path.received_rows, tokens.device), 0
        local, remote, relayed = RoutingMetadata(ids, gates), None, None
        gather_indices, scatter_indices = [], []
        for hop in path.hops:
            leaving = sum(hop.send)
            if order is None or remote is not None:
                order = network.kernels.permute(ids, hop.level.buckets, leaving, hop.spacing, None, remote)
            index = order.gather_index if order.gather_index.shape[0] == leaving else order.gather_index[:leaving]
            gather_indices.append(index)
            scatter_indices.append(order.scatter_index)
            if hop.spacing and network.meter is not None:
                network.meter.padded(index)

            if early is not None and early.packed is not None:
                outgoing = early.take_packed(leaving)
            else:
                outgoing = _packed(network, tokens, local, relayed, remote, index)
            exchange = _towards_experts(network, path, hop, received, arrived).start(outgoing, hop.send)
            del outgoing  # The exchange frees the buffer as soon as it has finished.
            yield exchange
            arrived += sum(hop.receive)
            relayed = received if arrived == path.received_rows else received[:arrived]
            remote = wire.metadata(relayed)
        assert remote is not None
        return Delivery(received, *remote, handle=(path, gather_indices, scatter_indices))

    def combine(self, network: Network, handle: Dispatched, results: ExpertResults, out: Tensor) -> Transfer[None]:
        return _send_back(network, handle, results, out, None)

    def combine_backward(self, network: Network, handle: Dispatched, grad: Tensor) -> Transfer[Tensor]:
        path, gather_indices, _ = handle
        form = network.wire.to_experts(with_metadata=False)
        if grad.is_cpu:
            _expect_reply(network, path, grad.device)
        received, arrived = form.empty(path.received_rows, grad.device), 0
        for hop, index in zip(path.hops, gather_indices, strict=True):
            outgoing = form.empty(index.shape[0], grad.device)
            relayed = None if hop is path.hops[0] else form.payload(received[:arrived])
            network.kernels.pack(grad, relayed, index, form.payload(outgoing), None)
            exchange = _towards_experts(network, path, hop, received, arrived).start(outgoing, hop.send)
            del outgoing  # The exchange frees the buffer as soon as it has finished.
            yield exchange
            arrived += sum(hop.receive)
        return received

    def dispatch_backward(
        self,
        network: Network,
        handle: Dispatched,
        grads: ExpertResults,
        out_tokens: Tensor | None,
        out_gates: Tensor | None,
    ) -> Transfer[None]:
        return _send_back(network, handle, grads, out_tokens, out_gates)


def empty_delivery(wire: Wire, path: Path, tokens: int, device: torch.device) -> Delivery:
    """Returns a delivery with the shapes that dispatching a padded chunk of `tokens` gives, for `torch.compile`."""
    form, held = wire.to_experts(with_metadata=True), tokens
    gather_indices, scatter_indices = [], []
    for hop in path.hops:
        gather_indices.append(torch.empty(sum(hop.send), dtype=torch.int32, device=device))
        scatter_indices.append(torch.empty(held, wire.top_k, dtype=torch.int32, device=device))
        held += sum(hop.receive)
    received = form.empty(path.received_rows, device)
    handle = path, gather_indices, scatter_indices
    return Delivery(received, *wire.metadata(received), handle=handle)


def _first_hops(network: Network, ids: Tensor, length: int, chunks: int, spacing: int) -> FirstHops:
    """The chunks' sizes need not be known yet, as each gather index has room for any routing."""
    buckets = network.levels[0].buckets
    peers = buckets.count - 1
    size = spacing * peers if spacing else length * min(ids.shape[1], peers)
    orders = network.kernels.permute_slices(ids, buckets, length, chunks, size, spacing)
    return FirstHops((length, chunks, spacing), orders)


def _packed(
    network: Network,
    tokens: Tensor,
    local: RoutingMetadata,
    relayed: Tensor | None,
    remote: RoutingMetadata | None,
    index: Tensor,
) -> Tensor:
    """Returns the rows that `index` names among the `tokens` and the `relayed` rows, each with its ids and gates."""
    wire, form = network.wire, network.wire.to_experts(with_metadata=True)
    outgoing = form.empty(index.shape[0], tokens.device)
    metadata = MetadataGather(local, remote, wire.metadata(outgoing))
    network.kernels.pack(
        tokens, None if relayed is None else form.payload(relayed), index, form.payload(outgoing), metadata
    )
    return outgoing


def _send_back(
    network: Network, handle: Dispatched, results: ExpertResults, out_rows: Tensor | None, out_gates: Tensor | None
) -> Transfer[None]:
    """Sums by token at each rank on the way, so that one row for each token crosses each hop."""
    path, _, scatter_indices = handle
    form = network.wire.from_experts(rows=out_rows is not None, gates=out_gates is not None)
    device = scatter_indices[0].device

    def parts(buffer: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows = None if out_rows is None else form.payload(buffer)
        gates = None if out_gates is None else form.tail(buffer, network.wire.gate_dtype)
        return rows, gates

    sums = form.empty(results.count, device)
    results.sum_into(*parts(sums))
    for hop, index in zip(reversed(path.hops), reversed(scatter_indices), strict=True):
        held, is_last = index.shape[0], hop is path.hops[0]
        if is_last and network.expected is not None:
            exchange, network.expected = network.expected, None
        else:
            exchange = _from_experts(network, network.activity, hop, form, device)
        exchange.is_relayed = not is_last
        sums, leaving = sums.split_with_sizes([held, sums.shape[0] - held])
        yield exchange.start(leaving, hop.receive)

        returned_rows, returned_gates = parts(exchange.incoming)
        held_rows, held_gates = parts(sums)
        total_rows, total_gates = (out_rows, out_gates) if is_last else (held_rows, held_gates)
        of_gates = None
        if returned_gates is not None and total_gates is not None:
            of_gates = GateSum(returned_gates, held_gates, total_gates)
        network.kernels.gather_sum(returned_rows, index, held_rows, total_rows, of_gates)
        del exchange, returned_rows, returned_gates, of_gates  # Their memory can serve the next hop.


def _towards_experts(network: Network, path: Path, hop: Hop, received: Tensor, arrived: int) -> AllToAll:
    """Makes the exchange that appends the rows of `hop` to the `arrived` rows that `received` has so far."""
    incoming, level = received, hop.level
    if len(path.hops) > 1:
        incoming = received[arrived : arrived + sum(hop.receive)]
    span = Span(network.layer, network.activity, level.name, network.meter, network.traffic)
    exchange = AllToAll(level.group, incoming, hop.receive, span, network.tag, level.crosses_nodes, as_bytes=True)
    exchange.is_relayed = hop is not path.hops[-1]
    return exchange


def _from_experts(network: Network, activity: Activity, hop: Hop, form: RowFormat, device: torch.device) -> AllToAll:
    incoming, level = form.empty(sum(hop.send), device), hop.level
    span = Span(network.layer, activity, level.name, network.meter, network.traffic)
    return AllToAll(level.group, incoming, hop.send, span, network.tag, level.crosses_nodes, as_bytes=True)


def _expect_reply(network: Network, path: Path, device: torch.device) -> None:
    """Gets a CPU ready for what will come back over the slowest hop, before that hop is busy. `AllToAll` says why."""
    if (reply := network.reply) is not None:
        form = network.wire.from_experts(rows=reply.rows, gates=reply.gates)
        network.expected = _from_experts(network, reply.activity, path.hops[0], form, device)
