"""The order in which the chunks of a call work, in either pass.

The order depends only on the plan, so every rank starts its collectives in the same order, across all of its
communicators. NCCL needs that: its kernels wait for their peers, and two orders can deadlock.
"""

import enum
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch

from .._util.autocast import without_autocast
from ..comm.exchange import Exchange
from ..dispatch.transport import Transfer, Transport
from .interleaving import hand_over

T = TypeVar("T")


class Phase(enum.Enum):
    """Where a call pauses, so that whoever runs it can do other work."""

    #: The token counts are on their way to the host. Only the forward pass has this pause, while it plans.
    COUNTING = enum.auto()
    #: The first exchanges are in flight, and nothing can be computed until they arrive.
    SENDING = enum.auto()
    #: One chunk's rows have arrived, and its experts are next.
    EXPERTS = enum.auto()
    #: The last exchanges are in flight. In backward, the deferred weight gradients are next.
    RETURNING = enum.auto()
    #: Nothing is left to do.
    FINISHED = enum.auto()


class Pause(NamedTuple):
    phase: Phase
    value: Any = None  # what the pass has for whoever runs it


#: One chunk's part in a pass. It yields each exchange that it starts, and a pause before its experts compute.
ChunkWork = Generator[Exchange | Pause, None, Any]


class RunningChunk:
    """A chunk's work, and where that has stopped."""

    def __init__(self, work: ChunkWork, previous: "RunningChunk | None" = None) -> None:
        self.work, self.previous = work, previous
        self.stopped_at: Exchange | Pause | None = None
        self.has_computed = False

    def close(self) -> None:
        if isinstance(self.stopped_at, Exchange):
            self.stopped_at.close()
        self.stopped_at = None
        self.work.close()


#: A forward or backward pass, which returns a T. It yields the chunk that is to work next, or a pause. `run` drives it,
#: and closing it leaves nothing in flight.
Pass = Generator[RunningChunk | Pause, None, T]


def run(a_pass: Pass[Any], device: torch.device, until: Phase = Phase.FINISHED) -> Any:
    """Runs a pass on to its next pause of the phase `until`, and returns that pause's value, or the pass's result."""
    with without_autocast(device):
        try:
            while True:
                following = next(a_pass)
                if isinstance(following, Pause):
                    if following.phase is until:
                        return following.value
                    del following  # Its rows must not stay alive while the chunk goes on.
                    continue
                following.stopped_at = None
                try:
                    following.stopped_at = next(following.work)
                except StopIteration as stop:
                    following.stopped_at = Pause(Phase.FINISHED, stop.value)
        except StopIteration as stop:
            return stop.value
        except BaseException:
            a_pass.close()
            raise


class Schedule:
    """Has the chunks take turns. Run `send`, `compute` and `finish` in that order, inside a `with` block.

    Args:
        overlaps: Whether rows travel while other chunks compute. If not, each chunk runs to its end before the next.
        hands_over: Whether another micro-batch's pass may run while this one's rows travel. `compute` and `finish`
            begin by waiting for the slowest exchanges, so that is where it does.
    """

    def __init__(self, chunks: Sequence[ChunkWork], *, overlaps: bool, hands_over: bool) -> None:
        self._chunks: list[RunningChunk] = []
        for work in chunks:
            self._chunks.append(RunningChunk(work, previous=self._chunks[-1] if self._chunks else None))
        self._overlaps, self._hands_over = overlaps, hands_over

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for chunk in self._chunks:
            chunk.close()

    def send(self, lend: Callable[[], None]) -> Iterator[RunningChunk | Pause]:
        """Puts every chunk's first exchange in flight, so that the link has a queue to work through.

        `lend` starts the exchanges of lent weights, which the first chunk needs once it has begun to compute.
        """
        if self._overlaps:
            yield self._chunks[0]
        lend()
        if self._overlaps:
            yield from self._chunks[1:]
        yield Pause(Phase.SENDING)

    def compute(self) -> Iterator[RunningChunk | Pause]:
        """Runs each chunk one exchange behind the one before, until only their last exchanges are left.

        So while a chunk's experts compute, the next chunk's rows arrive, and the previous one's results leave.
        """
        if self._hands_over:
            hand_over()
        if self._overlaps:
            # The first chunk goes ahead alone. Waiting for the second's rows would leave processor and link idle.
            yield from _staggered(self._chunks[:1])
            yield from _staggered(self._chunks[1:])
        else:
            for chunk in self._chunks:
                yield from _to_the_end(chunk)
        yield Pause(Phase.RETURNING)

    def finish(self) -> Iterator[RunningChunk | Pause]:
        if self._hands_over:
            hand_over()
        if self._overlaps:
            for chunk in self._chunks:
                yield from _to_the_end(chunk)


def as_pass(transfer: Transfer[T], transport: Transport, *, starts_all: bool) -> Pass[T]:
    """Makes a pass of one transfer. It pauses once, with the first exchange in flight, or the last if `starts_all`.

    The pause's value says whether a further exchange has yet to start.
    """
    with closing(RunningChunk(transfer)) as chunk:
        yield chunk
        if not transport.supports_chunks:  # The caller may start another transfer during the pause.
            yield from _to_the_end(chunk)
        while starts_all and not _is_on_last_exchange(chunk):
            yield from _to_next_exchange(chunk)
        yield Pause(Phase.SENDING, not _is_on_last_exchange(chunk))
        yield from _to_the_end(chunk)
        assert isinstance(chunk.stopped_at, Pause)
        return chunk.stopped_at.value


def _staggered(chunks: list[RunningChunk]) -> Iterator[RunningChunk | Pause]:
    """In each turn, one more chunk joins, and all that have joined go on by one exchange, from the newest."""
    waiting, working = deque(chunks), deque[RunningChunk]()
    while waiting or working:
        if waiting:
            working.appendleft(waiting.popleft())
        for chunk in list(working):
            yield from _to_next_exchange(chunk)
            if chunk.has_computed and _is_on_last_exchange(chunk):
                working.remove(chunk)


def _to_next_exchange(chunk: RunningChunk) -> Iterator[RunningChunk | Pause]:
    """Waits for the chunk's exchange, and has the chunk work until it has started another, or has finished.

    Each time that the chunk is yielded, `run` has it work, and changes its `stopped_at`.
    """
    if not isinstance(chunk.stopped_at, Pause):
        if chunk.stopped_at is not None:
            chunk.stopped_at.wait()
        yield chunk
    is_at_experts = isinstance(chunk.stopped_at, Pause) and chunk.stopped_at.phase is Phase.EXPERTS
    # Both passes rely on the chunks computing in order, though a later one may need fewer exchanges to arrive.
    if is_at_experts and (chunk.previous is None or chunk.previous.has_computed):
        yield cast(Pause, chunk.stopped_at)
        chunk.has_computed = True
        yield chunk


def _to_the_end(chunk: RunningChunk) -> Iterator[RunningChunk | Pause]:
    while not (isinstance(chunk.stopped_at, Pause) and chunk.stopped_at.phase is Phase.FINISHED):
        yield from _to_next_exchange(chunk)


def _is_on_last_exchange(chunk: RunningChunk) -> bool:
    """Returns whether the chunk's transfer has no further exchange to start."""
    return not (isinstance(chunk.stopped_at, Exchange) and chunk.stopped_at.is_relayed)
