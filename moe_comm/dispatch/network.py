"""The collectives that a transport starts. Going through here is what gets them timed, recorded and named in errors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.activity import Activity
from ..comm.exchange import AllToAll, Exchange
from ..comm.groups import HierarchicalGroup
from ..comm.names import all_gather_single, reduce_scatter_single
from ..comm.span import Span
from ..comm.traffic import Traffic
from ..kernels import Kernels
from .meter import Meter
from .plan import Level
from .wire import Wire


class Reply(NamedTuple):
    """The transfer that will come back in the same pass, and what it will bring."""

    activity: Activity
    rows: bool = True
    gates: bool = False


@dataclass(slots=True)
class Network:
    """The ranks of a layer's expert-parallel group, and the collectives between them, for one transfer.

    `all_to_all`, `all_gather` and `reduce_scatter` start a collective and return an `Exchange`, which the transport
    must yield. The layer then waits for it, times it, records its bytes, and names it if a rank is lost. Tensors are
    contiguous matrices, and must be left alone until the transport resumes. On a GPU, the stream waits and the host
    does not. Ranks are numbered within the group. Members that the API reference does not list are private.

    Attributes:
        experts_per_rank: The expert with id `i` is on rank `i // experts_per_rank`. The number is larger in a call
            that lends experts.
    """

    hierarchy: HierarchicalGroup
    levels: list[Level]
    experts_per_rank: int
    kernels: Kernels
    wire: Wire
    layer: str
    meter: Meter | None
    traffic: Traffic
    tag: int
    activity: Activity
    reply: Reply | None = None
    #: The last exchange of the reply, if a transport has made it early.
    expected: AllToAll | None = None
    #: The exchanges that the public methods have started.
    started: list[Exchange] = field(default_factory=list)

    @property
    def rank(self) -> int:
        """This rank's place in the group."""
        return self.hierarchy.flat.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group, which is at least 2."""
        return self.hierarchy.flat.size

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The group's process group, for a library that communicates by itself."""
        process_group = self.hierarchy.flat.process_group
        assert process_group is not None
        return process_group

    @property
    def wire_dtype(self) -> torch.dtype | None:
        """The `wire_dtype` of the layer's `DispatchConfig`."""
        return self.wire.narrow

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Exchange:
        """Sends the next `send[i]` rows of `outgoing` to rank i, whose `receive[i]` rows come next in `incoming`."""
        self._check(incoming, sum(receive), outgoing, sum(send))
        group, span = self.hierarchy.flat, self._span()
        exchange = AllToAll(group, incoming, receive, span, self.tag, self._crosses_nodes())
        self.started.append(exchange)
        return exchange.start(outgoing, send)

    def all_gather(self, gathered: Sequence[Tensor], parts: Sequence[Tensor]) -> Exchange:
        """Fills each tensor of `gathered` with all ranks' tensors at the same place in `parts`, in rank order.

        All parts have equally many rows, on all ranks.
        """
        for whole, part in zip(gathered, parts, strict=True):
            self._check(whole, self.size * len(parts[0]), part, len(parts[0]))
        return self._in_equal_parts(all_gather_single, gathered, parts, len(parts[0]))

    def reduce_scatter(self, parts: Sequence[Tensor], addends: Sequence[Tensor]) -> Exchange:
        """Sums each tensor of `addends` over the ranks, and leaves this rank's share of the rows in `parts`.

        All parts have equally many rows, on all ranks.
        """
        for part, whole in zip(parts, addends, strict=True):
            self._check(part, len(parts[0]), whole, self.size * len(parts[0]))
        return self._in_equal_parts(reduce_scatter_single, parts, addends, len(parts[0]))

    def track(self, wait: Callable[[], object], buffers: Sequence[Tensor], send: Sequence[int], size: int) -> Exchange:
        """Makes an `Exchange` of communication that you have started in another way.

        Args:
            wait: Returns once the rows have arrived, or on a GPU, makes the current stream wait for them.
            buffers: At least one tensor that the communication uses. These are kept alive until it has ended.
            send: For each rank of the group, the number of rows that go to it, for a recording.
            size: The bytes in each of those rows.
        """
        if not buffers or len(send) != self.size:
            raise ValueError(f"track needs at least one buffer, and a number of rows for each of {self.size} ranks")
        exchange = Exchange(self.hierarchy.flat, self._span(), self._crosses_nodes())
        self.started.append(exchange)
        return exchange.begin(wait, buffers, list(send), size)

    def turned_back(self) -> "Network":
        """Changes this network into that of its reply, and returns it."""
        assert self.reply is not None
        self.activity, self.reply = self.reply.activity, None
        return self

    def _in_equal_parts(
        self, collective: Callable[..., dist.Work], outputs: Sequence[Tensor], inputs: Sequence[Tensor], rows: int
    ) -> Exchange:
        works = []
        if rows > 0:
            start = functools.partial(collective, group=self.process_group, async_op=True)
            works = [start(output, tensor) for output, tensor in zip(outputs, inputs, strict=True)]

        def wait() -> None:
            for work in works:
                work.wait()

        size = sum(tensor.shape[1] * tensor.itemsize for tensor in inputs)
        return self.track(wait, [*outputs, *inputs], [rows] * self.size, size)

    def _check(self, incoming: Tensor, incoming_rows: int, outgoing: Tensor, outgoing_rows: int) -> None:
        """Back ends read raw memory, and abort the process or scramble the rows if a tensor does not fit."""
        for tensor, rows in ((incoming, incoming_rows), (outgoing, outgoing_rows)):
            fits = tensor.dim() == 2 and tensor.shape == (rows, outgoing.shape[-1]) and tensor.dtype == outgoing.dtype
            if not fits or not tensor.is_contiguous():
                raise ValueError(
                    f"{self._span()} needs a contiguous {outgoing.dtype} matrix [{rows}, {outgoing.shape[-1]}], but "
                    f"the transport gave {tensor.dtype} {list(tensor.shape)} with the strides {list(tensor.stride())}"
                )

    def _span(self) -> Span:
        return Span(self.layer, self.activity, "between ranks", self.meter, self.traffic)

    def _crosses_nodes(self) -> bool:
        return len(self.hierarchy.node_sizes) > 1
