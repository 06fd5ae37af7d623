"""One all-to-all, from its start to its wait. All of dispatch's traffic goes through here."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from ..distributed.topology import Group
from .meter import Span


class Exchange:
    """Receives `receive[i]` rows of `incoming` from member i.

    On NCCL, neither starting nor waiting blocks the host. ProcessGroupNCCL runs an asynchronous collective on
    a stream of the group's own, which first waits for an event on the current stream, so the outgoing rows are
    complete when they are read. `wait` makes the current stream wait for the collective's end event. Both are
    stream operations, and can be captured in a CUDA graph.

    gloo sends only once the receiver has said that it is ready, and that notice queues behind the receiver's own
    data, so its all-to-all runs the two directions of a slow link one after the other. Here the notices go out
    as soon as the exchange is made, and the rows follow pair by pair. Each direction has a connection of its own:
    where both ends write to one at once, gloo's threads spin on each other's locks for a time slice.
    """

    def __init__(self, group: Group, incoming: Tensor, receive: Sequence[int], span: Span) -> None:
        self._group, self._incoming, self._receive, self._span = group, incoming, list(receive), span
        self._works: list[Any] = []
        self._is_pairwise = incoming.is_cpu and group.downward is not None
        if self._is_pairwise:
            self._post(incoming, self._receive, sends=False)

    def start(self, outgoing: Tensor, send: Sequence[int]) -> Self:
        """Starts sending `send[i]` rows to member i."""
        # The caching allocator knows only the current stream, and would hand out a freed buffer that the
        # group's stream still uses. The work object also holds both until its wait; this does not rely on it.
        self._outgoing: Tensor | None = outgoing
        own, meter = self._group.rank, self._span.meter
        if meter is not None:
            meter.started(self._span.activity, self._group, send, outgoing.shape[1] * outgoing.itemsize)
        if not self._is_pairwise:
            splits = self._receive, list(send)
            with self._naming_failures():
                work = dist.all_to_all_single(
                    self._incoming, outgoing, *splits, self._group.process_group, async_op=True
                )
            self._works.append(work)
            return self
        with self._span.timed():  # gloo writes to its sockets in this thread.
            self._post(outgoing, list(send), sends=True)
        if send[own]:
            self._incoming.split_with_sizes(self._receive)[own].copy_(outgoing.split_with_sizes(list(send))[own])
        return self

    def wait(self) -> Tensor:
        """Returns `incoming`, now filled."""
        with self._naming_failures(), self._span.timed():
            while self._works:  # Each exactly once: gloo blocks on a second wait for a receive.
                self._works.pop(0).wait()
        if self._span.meter is not None:
            self._span.meter.finished()
        self._outgoing = None
        return self._incoming

    def _post(self, rows: Tensor, splits: list[int], sends: bool) -> None:
        group, parts = self._group, rows.split_with_sizes(splits)
        tag = zlib.crc32(str(self._span).encode()) >> 1  # Stages may be made in another order than they start in.
        with self._naming_failures():
            for peer in (*range(group.rank + 1, group.size), *range(group.rank)):
                if splits[peer]:
                    link: Any = group.downward if (peer < group.rank) == sends else group.process_group
                    self._works.append((link.send if sends else link.recv)([parts[peer]], peer, tag))

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise dist.DistError(
                f"{self._span} failed among ranks {list(self._group.ranks)}; "
                f"one of them may have died or never arrived: {error}"
            ) from error
