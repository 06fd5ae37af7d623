"""The order in which the chunks of a call take their steps, in either pass.

It depends only on the plan, so every rank starts its collectives in the same order, across all of its
communicators. NCCL needs that: its kernels wait for their peers, and two orders can deadlock.
"""

import enum
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self, TypeVar

from .interleaving import hand_over

T = TypeVar("T")


class Stage(enum.Enum):
    """Where a pass pauses, so that whoever runs it can do other work."""

    #: The first exchanges are in flight, and nothing can be computed until they arrive.
    SENDING = enum.auto()
    #: One chunk's rows have arrived, and its experts are next.
    EXPERTS = enum.auto()
    #: The last exchanges are in flight. In backward, the deferred weight gradients are next.
    RETURNING = enum.auto()


class Pause(NamedTuple):
    stage: Stage
    arrived: Any = None  # at `Stage.EXPERTS` in backward: the rows, and the gradients of their results


#: A forward or backward pass, which returns a T. Closing it leaves nothing in flight.
Pass = Generator[Pause, None, T]
#: One chunk's part in a pass. It yields None whenever it has started an exchange.
ChunkSteps = Generator[Pause | None, None, None]


def run_until(steps: Pass[Any], stage: Stage) -> Pause:
    return next(pause for pause in steps if pause.stage is stage)


def run_to_end(steps: Generator[Any, None, T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def as_pass(transfer: Generator[None, None, T], hops: int) -> Pass[T]:
    """One transfer on its own, which pauses only once, when it has started `hops` of its hops."""
    with closing(transfer):
        for _ in range(hops):
            next(transfer)
        yield Pause(Stage.SENDING)
        return run_to_end(transfer)


class Schedule:
    """Interleaves chunks that cross `hops` hops on the way out and, if the pass `returns` rows, on the way back.

    Run `send`, `compute` and `finish` in turn, inside a `with` block. The last two begin by waiting for the slowest
    hop, so that is where another micro-batch's pass gets its turn.
    """

    def __init__(self, chunks: Sequence[ChunkSteps], hops: int, *, returns: bool, one_at_a_time: bool) -> None:
        self._chunks = chunks
        self._overlaps = hops > 0 and not one_at_a_time
        self._middle_steps = 2 * hops - 1 if returns else hops

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for chunk in self._chunks:
            chunk.close()

    def send(self, second: Callable[[], None]) -> Iterator[Pause]:
        """Puts every chunk's first exchange in flight, so that the link has a queue to work through.

        `second` starts exchanges that the first chunk will need once it has begun to compute.
        """
        ahead = self._chunks if self._overlaps else ()
        for chunk in ahead[:1]:
            yield from _step(chunk)
        second()
        for chunk in ahead[1:]:
            yield from _step(chunk)
        yield Pause(Stage.SENDING)

    def compute(self) -> Iterator[Pause]:
        """Runs each chunk one step behind the one before, until only their last exchanges are left.

        So while a chunk's experts compute, the next chunk's rows arrive, and the last one's results leave.
        """
        if self._overlaps:
            hand_over()
            # The first goes ahead alone. Waiting for the second's rows would leave processor and link idle.
            for chunks in (self._chunks[:1], self._chunks[1:]):
                for time in range(len(chunks) + self._middle_steps - 1):
                    for step in range(self._middle_steps):
                        if 0 <= time - step < len(chunks):
                            yield from _step(chunks[time - step])
        else:
            yield from self._to_the_end()
        yield Pause(Stage.RETURNING)

    def finish(self) -> Iterator[Pause]:
        if self._overlaps:
            hand_over()
        yield from self._to_the_end()

    def _to_the_end(self) -> Iterator[Pause]:
        for chunk in self._chunks:
            yield from filter(None, chunk)


def _step(chunk: ChunkSteps) -> Iterator[Pause]:
    """Runs `chunk` until it has started its next exchange."""
    while (pause := next(chunk, None)) is not None:
        yield pause
