"""A collective from its start to its wait. All of a layer's traffic goes through here."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.modes import is_profiling
from .claims import OutOfStepError
from .groups import Group
from .lockstep import unread_checks
from .span import Span

#: The exchanges between the GPUs of different nodes that have not been waited for.
between_nodes: weakref.WeakSet["Exchange"] = weakref.WeakSet()


class Exchange:
    """Rows in flight, as a `Network` returns them. A transport yields the exchange, and the layer waits for it.

    Attributes:
        is_relayed: Set this to true before you yield the exchange, if another follows it in the same transfer. The
            layer then starts that one sooner. The result is the same either way, but all ranks must set it alike.
    """

    is_relayed = False

    def __init__(self, group: Group, span: Span, crosses_nodes: bool = False) -> None:
        self._group, self._span, self._crosses_nodes = group, span, crosses_nodes
        self._is_timed = span.meter is not None or is_profiling()
        self._waits: list[Callable[[], object]] = []
        self._buffers: Sequence[Tensor] | None = None

    @property
    def is_in_flight(self) -> bool:
        return self._buffers is not None

    def begin(self, wait: Callable[[], object] | None, buffers: Sequence[Tensor], send: list[int], size: int) -> Self:
        """Notes that `send[i]` rows of `size` bytes have begun to travel to member i, until `wait` returns."""
        if wait is not None:
            self._waits.append(wait)
        # The caching allocator knows only the current stream, and would hand out a freed buffer that the
        # group's stream still uses.
        self._buffers = buffers
        if self._crosses_nodes and not buffers[0].is_cpu:
            between_nodes.add(self)
        if self._span.traffic is not None:
            self._span.traffic.add(self._group, send, size)
        if self._span.meter is not None:
            self._span.meter.started(self._span.activity, self._group, send, size)
        return self

    def wait(self) -> None:
        try:
            if self._is_timed:
                with self._span.timed():
                    self._wait_for_each()
            else:
                self._wait_for_each()
        except RuntimeError as error:
            raise self._group.lost_rank(self._span, error) from error
        finally:
            self._buffers = None
            if self._crosses_nodes:
                between_nodes.discard(self)
            if self._span.meter is not None:
                self._span.meter.finished()

    def _wait_for_each(self) -> None:
        while self._waits:  # Each is called exactly once, as gloo blocks on a second wait for a receive.
            self._waits.pop(0)()

    def close(self) -> None:
        """Sees a started exchange to its end, for an exception that is on its way out.

        The other ranks have started it too, or are about to. Dropping its buffers now would stall the connection.
        """
        if self.is_in_flight:
            with suppress(dist.DistError, OutOfStepError):
                self.wait()


class AllToAll(Exchange):
    """Receives `receive[i]` rows of `incoming` from member i. `tag` is from the check that ranks are in step, if any.

    Rows that hold more than values of their dtype must travel `as_bytes`. With `TORCH_NCCL_NAN_CHECK=1`, torch would
    take an id of -1, or padding, for a NaN, and abort the job.

    On NCCL, neither starting nor waiting blocks the host. ProcessGroupNCCL runs an asynchronous collective on
    a stream of the group's own, which first waits for an event on the current stream, so the outgoing rows are
    complete when they are read. `wait` makes the current stream wait for the collective's end event. Both are
    stream operations, and can be captured in a CUDA graph.

    gloo sends only once the receiver has said that it is ready, and that notice queues behind the receiver's own
    data, so its all-to-all runs the two directions of a slow link one after the other. Here the notices go out
    as soon as the exchange is made, and the rows follow pair by pair. Each direction has a connection of its own:
    where both ends write to one at once, gloo's threads spin on each other's locks for a time slice.
    """

    def __init__(
        self,
        group: Group,
        incoming: Tensor,
        receive: Sequence[int],
        span: Span,
        tag: int = 0,
        crosses_nodes: bool = False,
        *,
        as_bytes: bool = False,
    ) -> None:
        super().__init__(group, span, crosses_nodes)
        self.incoming, self._receive, self._as_bytes = incoming, list(receive), as_bytes
        self._is_pairwise = incoming.is_cpu and group.uses_gloo
        if self._is_pairwise:
            # Exchanges may be made in another order than they start in. And gloo cannot take back a receive, so if an
            # exception comes before the start, no later call's rows may match this tag.
            self._tag = zlib.crc32(str(span).encode(), tag) >> 1
            self._links = group.gloo_links()
            if (check := unread_checks.get(tag)) is not None:  # If it fails, the other ranks send nothing.
                self._waits.append(check.read)
                check.exchanges.append(self._waits)
            self._post(incoming, self._receive, sends=False)

    def start(self, outgoing: Tensor, send: Sequence[int]) -> Self:
        """Starts sending `send[i]` rows to member i."""
        group, send, wait = self._group, list(send), None
        if self._is_pairwise:
            if self._is_timed:
                with self._span.timed():  # gloo writes to its sockets in this thread.
                    self._post(outgoing, send, sends=True)
            else:
                self._post(outgoing, send, sends=True)
            if send[group.rank]:
                self.incoming.split(self._receive)[group.rank].copy_(outgoing.split(send)[group.rank])
        else:
            incoming = self.incoming
            if self._as_bytes:
                incoming, outgoing = incoming.view(torch.uint8), outgoing.view(torch.uint8)
            try:
                work = dist.all_to_all_single(incoming, outgoing, self._receive, send, group.process_group, True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise group.lost_rank(self._span, error) from error
            wait = work.wait
        return self.begin(wait, [outgoing], send, outgoing.shape[1] * outgoing.itemsize)

    def received(self) -> Tensor:
        """Waits, and returns `incoming`, now filled."""
        self.wait()
        return self.incoming

    def _post(self, rows: Tensor, splits: list[int], sends: bool) -> None:
        group = self._group
        is_one_part = splits.count(0) == group.size - 1 and sum(splits) == rows.shape[0]  # It needs no view.
        parts = [rows] * group.size if is_one_part else rows.split_with_sizes(splits)
        try:
            for peer in (*range(group.rank + 1, group.size), *range(group.rank)):
                if splits[peer]:
                    goes_down = (peer < group.rank) == sends
                    link = self._links[1] if goes_down else self._links[0]
                    post = link.send if sends else link.recv
                    self._waits.append(post([parts[peer]], peer, self._tag).wait)
        except RuntimeError as error:
            raise group.lost_rank(self._span, error) from error
