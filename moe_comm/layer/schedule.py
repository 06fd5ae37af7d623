"""The order in which the chunks of a call work, in either pass.

The order depends only on the plan, so every rank starts its collectives in the same order, across all of its
communicators. NCCL needs that: its kernels wait for their peers, and two orders can deadlock.
"""

import enum
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self, TypeVar

import torch

from .._util.autocast import autocast_dtype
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

_SENDING, _RETURNING = Pause(Phase.SENDING), Pause(Phase.RETURNING)


class RunningChunk:
    """A chunk's work, and where that has stopped."""

    def __init__(self, work: ChunkWork) -> None:
        self.work = work
        self.exchange: Exchange | None = None  # if it has stopped at one
        self.pause: Pause | None = None  # if it has stopped before its experts
        self.has_computed = False
        self.has_finished = False
        self.result: Any = None

    def close(self) -> None:
        if self.exchange is not None:
            self.exchange.close()
        self.exchange = self.pause = None
        self.work.close()


#: A forward or backward pass, which returns a T. It yields the chunk that is to work next, or a pause. `run` drives it,
#: and closing it leaves nothing in flight.
Pass = Generator[RunningChunk | Pause, None, T]


def run(a_pass: Pass[Any], device: torch.device, until: Phase = Phase.FINISHED) -> Any:
    """Runs a pass on to its next pause of the phase `until`, and returns that pause's value, or the pass's result.

    A chunk that the pass yields waits for its exchange, and works until it starts another, pauses, or finishes.
    """
    # Autocast's switch is set directly, since its context manager is slow to enter.
    has_autocast = autocast_dtype(device) is not None
    if has_autocast:
        torch.set_autocast_enabled(device.type, False)
    try:
        while True:
            following = next(a_pass)
            if isinstance(following, Pause):
                if following.phase is until:
                    return following.value
                del following  # Its rows must not stay alive while the chunk goes on.
                continue
            if following.exchange is not None:
                following.exchange.wait()
            following.exchange = following.pause = None
            try:
                stop = next(following.work)
            except StopIteration as end:
                following.has_finished, following.result = True, end.value
                continue
            if isinstance(stop, Pause):
                following.pause = stop
            else:
                following.exchange = stop
            del stop  # The chunk alone decides how long its buffers live.
    except StopIteration as end:
        return end.value
    except BaseException:
        a_pass.close()
        raise
    finally:
        if has_autocast:
            torch.set_autocast_enabled(device.type, True)


class Schedule:
    """Has the chunks take turns. Run `send`, `compute` and `finish` in that order, inside a `with` block.

    Args:
        overlaps: Whether rows travel while other chunks compute. If not, each chunk runs to its end before the next.
        hands_over: Whether another micro-batch's pass may run while this one's rows travel. `compute` and `finish`
            begin by waiting for the slowest exchanges, so that is where it does.
    """

    def __init__(self, chunks: Sequence[ChunkWork], *, overlaps: bool, hands_over: bool) -> None:
        self._chunks = list(map(RunningChunk, chunks))
        self._overlaps, self._hands_over = overlaps, hands_over

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for chunk in self._chunks:
            if not chunk.has_finished:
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
        yield _SENDING

    def compute(self) -> Iterator[RunningChunk | Pause]:
        """Runs each chunk one exchange behind the one before, until only their last exchanges are left.

        In each turn, one more chunk joins, and all that have joined go on by one exchange, from the newest. So while a
        chunk's experts compute, the next chunk's rows arrive, and the previous one's results leave.
        """
        if self._hands_over:
            hand_over()
        waiting, working = deque(self._chunks), deque[RunningChunk]()
        computed = 0
        while waiting or working:
            # The first chunk goes ahead alone. Waiting for the second's rows would leave processor and link idle.
            may_join = not working or (self._overlaps and working[0] is not self._chunks[0])
            if waiting and may_join:
                working.appendleft(waiting.popleft())
            for chunk in list(working):
                if chunk.pause is None:
                    yield chunk
                # Both passes rely on the chunks computing in order, though a later one may arrive in fewer exchanges.
                if chunk.pause is not None and chunk is self._chunks[computed]:
                    yield chunk.pause
                    chunk.has_computed, computed = True, computed + 1
                    yield chunk
                if chunk.has_finished or (self._overlaps and chunk.has_computed and not _has_more_to_start(chunk)):
                    working.remove(chunk)
        yield _RETURNING

    def finish(self) -> Iterator[RunningChunk | Pause]:
        if self._hands_over:
            hand_over()
        for chunk in self._chunks:
            while not chunk.has_finished:
                yield chunk


def as_pass(transfer: Transfer[T], transport: Transport, *, starts_all: bool) -> Pass[T]:
    """Makes a pass of one transfer. It pauses once, with the first exchange in flight, or the last if `starts_all`.

    The pause's value says whether a further exchange has yet to start.
    """
    with closing(RunningChunk(transfer)) as chunk:
        yield chunk
        # The caller may start another transfer during the pause.
        while not transport.supports_chunks and not chunk.has_finished:
            yield chunk
        while starts_all and _has_more_to_start(chunk):
            yield chunk
        yield Pause(Phase.SENDING, _has_more_to_start(chunk))
        while not chunk.has_finished:
            yield chunk
        return chunk.result


def _has_more_to_start(chunk: RunningChunk) -> bool:
    """Returns whether the chunk's transfer starts another exchange after the one that it has stopped at."""
    return chunk.exchange is not None and chunk.exchange.is_relayed
