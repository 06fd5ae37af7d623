"""One all-to-all, from its start to its wait. All of dispatch's traffic goes through here."""

import weakref
import zlib
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.groups import Group
from ..kernels.gpu import leaving_sms_for_nccl
from .meter import Span

_between_nodes: weakref.WeakSet["Exchange"] = weakref.WeakSet()  # those on GPUs that have not been waited for


def beside_exchanges(device: torch.device) -> AbstractContextManager:
    """For GEMMs. An exchange inside a node is over too soon to be worth SMs of its own."""
    return leaving_sms_for_nccl(device) if _between_nodes else nullcontext()


class Exchange:
    """Receives `receive[i]` rows of `incoming` from member i. `step` is from `check_in_step`, where there was one.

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
        step: int = 0,
        crosses_nodes: bool = False,
    ) -> None:
        self._crosses_nodes = crosses_nodes
        self._group, self._incoming, self._receive, self._span = group, incoming, list(receive), span
        self._works: list[Any] = []
        self._outgoing: Tensor | None = None
        self._is_pairwise = incoming.is_cpu and group.uses_gloo
        if self._is_pairwise:
            # Exchanges may be made in another order than they start in. And gloo cannot take back a receive: if an
            # exception comes before the start, no later step's rows may match it.
            self._tag = zlib.crc32(str(span).encode(), step) >> 1
            self._links: tuple[Any, Any] = group.process_group, group.twin()
            self._post(incoming, self._receive, sends=False)

    def start(self, outgoing: Tensor, send: Sequence[int]) -> Self:
        """Starts sending `send[i]` rows to member i."""
        # The caching allocator knows only the current stream, and would hand out a freed buffer that the
        # group's stream still uses. The work object also holds both until its wait; this does not rely on it.
        self._outgoing, group, send = outgoing, self._group, list(send)
        if self._is_pairwise:
            with self._span.timed():  # gloo writes to its sockets in this thread.
                self._post(outgoing, send, sends=True)
            if send[group.rank]:
                self._incoming.split(self._receive)[group.rank].copy_(outgoing.split(send)[group.rank])
        else:
            try:
                work = dist.all_to_all_single(self._incoming, outgoing, self._receive, send, group.process_group, True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise group.lost_rank(self._span, error) from error
            self._works.append(work)
            if self._crosses_nodes:
                _between_nodes.add(self)
        if self._span.meter is not None:
            self._span.meter.started(self._span.activity, group, send, outgoing.shape[1] * outgoing.itemsize)
        return self

    def wait(self) -> Tensor:
        """Returns `incoming`, now filled."""
        try:
            with self._span.timed():
                while self._works:  # Each exactly once: gloo blocks on a second wait for a receive.
                    self._works.pop(0).wait()
        except RuntimeError as error:
            raise self._group.lost_rank(self._span, error) from error
        finally:
            self._outgoing = None
            _between_nodes.discard(self)
            if self._span.meter is not None:
                self._span.meter.finished()
        return self._incoming

    def close(self) -> None:
        """Sees a started exchange to its end, for an exception that is on its way out.

        The other ranks have started it too, or are about to. Dropping its buffers now would stall the connection.
        """
        if self._outgoing is not None:
            with suppress(dist.DistError):
                self.wait()

    def in_flight(self) -> Generator[None, None, Tensor]:
        """Pauses once, and then waits."""
        try:
            yield
            return self.wait()
        finally:
            self.close()

    def _post(self, rows: Tensor, splits: list[int], sends: bool) -> None:
        group, parts = self._group, rows.split_with_sizes(splits)
        try:
            for peer in (*range(group.rank + 1, group.size), *range(group.rank)):
                if splits[peer]:
                    link = self._links[(peer < group.rank) == sends]
                    self._works.append((link.send if sends else link.recv)([parts[peer]], peer, self._tag))
        except RuntimeError as error:
            raise group.lost_rank(self._span, error) from error
