"""One chunk's way out to the experts and back.

A rank holds its own rows first, and each hop appends those that it brings. The next hop, and at last the
experts, gather from all of them. The way back is the transpose: each gather becomes a sum over its inverse
index, and each exchange runs in reverse. So gradients travel by the same two methods, swapped.

Both methods are generators that pause once per hop, while its exchange is in flight.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernels, Permutation
from .exchange import Exchange
from .layout import Layout
from .meter import Activity
from .plan import Chunk, Hop
from .wire import RoutingMetadata, RowFormat, Wire


@dataclass(frozen=True)
class Held:
    """The rows that a rank holds: its own as they are, and the received ones as they came off the wire."""

    kernels: Kernels
    own: Tensor
    received: Tensor | None

    def gather(self, rows: Tensor) -> Tensor:
        out = self.own.new_empty(rows.shape[0], self.own.shape[1])
        self.kernels.gather(self.own, self.received, rows, out)
        return out


@dataclass
class Trip:
    layout: Layout
    chunk: Chunk
    wire: Wire
    kernels: Kernels
    device: torch.device
    #: One for each hop and one for the experts. The first way out finds them, from the labels that arrive.
    permutations: list[Permutation] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._last_return: Exchange | None = None
        if not self.chunk.hops:  # With no wire, narrowing would only lose precision.
            self.wire = replace(self.wire, narrow=None)

    def outbound(self, rows: Tensor, choices: tuple[Tensor, Tensor] | None = None) -> Generator[None, None, Tensor]:
        """Sends each row once to each destination, and returns the buffer of received ones.

        `choices` are the rows' expert ids and weights. Without them, the rows follow those that went before.
        """
        chunk, kernels, own = self.chunk, self.kernels, len(rows)
        form = self.wire.to_experts(with_metadata=choices is not None)
        received = form.empty(chunk.received_rows, self.device)
        labels = RoutingMetadata(*choices, own + len(received)) if choices and chunk.hops else None
        arrived = 0
        for number, hop in enumerate(chunk.hops):
            if labels:
                known = labels.ids[: own + arrived]
                self.permutations.append(kernels.permute(known, hop.level.buckets, sum(hop.send), hop.spacing))
            index = self.permutations[number].gather_index
            outgoing, incoming = form.empty(len(index), self.device), received[arrived:][: sum(hop.receive)]
            kernels.gather(rows, form.payload(received[:arrived]), index, form.payload(outgoing))
            if labels:
                form.tail(outgoing, RoutingMetadata.WORD).copy_(labels.words[index])
            stage = self.layout.span(Activity.DISPATCH if choices else Activity.COMBINE_BACKWARD, hop.level.name)
            if labels and hop.spacing and stage.meter:
                stage.meter.padded(index)
            exchange = Exchange(hop.level.group, incoming, hop.receive, stage).start(outgoing, hop.send)
            del outgoing
            yield
            exchange.wait()
            if labels:
                labels.words[own + arrived :][: len(incoming)] = form.tail(incoming, RoutingMetadata.WORD)
            arrived += len(incoming)
        if choices:
            ids, weights = (labels.ids, labels.weights) if labels else choices
            self.permutations.append(kernels.permute(ids, self.layout.own_experts, chunk.expert_rows, 0, weights))
        return received

    def held(self, own: Tensor, received: Tensor) -> Held:
        form = self.wire.to_experts(with_metadata=False)  # Tails come last, so the payload is found alike with them.
        return Held(self.kernels, own, form.payload(received) if self.chunk.hops else None)

    def expect_back(self, form: RowFormat, *, backward: bool) -> None:
        """Gets ready for what `inbound` will receive over the slowest hop, before that hop is busy. Optional."""
        if self.chunk.hops:
            self._last_return = self._returning(self.chunk.hops[0], form, backward)

    def _returning(self, hop: Hop, form: RowFormat, backward: bool) -> Exchange:
        stage = self.layout.span(Activity.DISPATCH_BACKWARD if backward else Activity.COMBINE, hop.level.name)
        return Exchange(hop.level.group, form.empty(sum(hop.send), self.device), hop.send, stage)

    def inbound(
        self,
        rows: Tensor | None,
        out: Tensor | None,
        grad_weights: Tensor | None = None,
        out_weights: Tensor | None = None,
        *,
        backward: bool = False,
    ) -> Generator[None, None, None]:
        """Sums the experts' `rows` by token into `out`, at each rank before they travel on.

        `grad_weights`, one per expert row, go into `out_weights`, `[tokens, k]`. Either pair may be None.
        """
        hops, kernels, slots = self.chunk.hops, self.kernels, self.permutations[-1].scatter_index
        form = self.wire.from_experts(rows=out is not None, weights=out_weights is not None)

        def parts(buffer: Tensor) -> tuple[Tensor | None, Tensor | None]:
            return (
                None if out is None else form.payload(buffer),
                None if out_weights is None else form.tail(buffer, self.wire.gate_dtype),
            )

        sums = form.empty(len(slots) if hops else 0, self.device)
        row_sums, weight_sums = parts(sums) if hops else (out, out_weights)
        if rows is not None and row_sums is not None:
            kernels.gather_sum(rows, slots, None, row_sums)
        if grad_weights is not None and weight_sums is not None:
            weight_sums.copy_(F.pad(grad_weights, (0, 1))[slots])  # Slot -1 reads the added zero.
        del rows, grad_weights

        for hop, permutation in reversed(list(zip(hops, self.permutations, strict=False))):
            kept = len(permutation.scatter_index)
            exchange = self._last_return if hop is hops[0] else None
            exchange = (exchange or self._returning(hop, form, backward)).start(sums[kept:], hop.receive)
            yield
            returned = exchange.wait()
            sums = sums[:kept]
            targets = (out, out_weights) if hop is hops[0] else parts(sums)
            for source, addend, target in zip(parts(returned), parts(sums), targets, strict=True):
                if source is not None and target is not None:
                    kernels.gather_sum(source, permutation.scatter_index, addend, target)


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` with the unit stride along a row that kernels need. A gradient from `sum` has none."""
    return tensor if tensor.stride(1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
