"""The order in which chunks take their steps.

It depends only on the plan, so every rank starts its collectives in the same order, across all of its
communicators. NCCL needs that: its kernels wait for their peers, and two orders can deadlock.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, None]


def run_to_end(steps: Generator[None, None, T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def pause_once(steps: Generator[None, None, T], at: int) -> Generator[None, None, T]:
    """Runs through all of `steps`' pauses but number `at`, counted from 1. With 0, pauses before it starts."""
    for _ in range(at):
        next(steps)
    yield
    return run_to_end(steps)


class Pipeline:
    """Interleaves chunks that pause at each of `depth` hops on the way out and, if it `returns`, on the way back.

    The caller does other work after `start` or before `finish`, while the slowest hop is busy.
    """

    def __init__(self, chunks: Sequence[Steps], depth: int, *, returns: bool, one_at_a_time: bool) -> None:
        self._chunks = chunks
        self._overlaps = depth > 0 and not one_at_a_time
        self._middle_steps = 2 * depth - 1 if returns else depth

    def start(self) -> None:
        """Puts every chunk's first exchange in flight, so that the link has a queue to work through."""
        if self._overlaps:
            for chunk in self._chunks:
                next(chunk)

    def advance(self) -> None:
        """Runs each chunk one step behind the one before, until only their last exchanges are left.

        So while a chunk's experts compute, the next chunk's rows arrive, and the last one's results leave.
        """
        if not self._overlaps:
            return self.finish()
        # The first goes ahead alone. Waiting for the second's rows would leave processor and link idle.
        for chunks in (self._chunks[:1], self._chunks[1:]):
            for time in range(len(chunks) + self._middle_steps - 1):
                for step in range(self._middle_steps):
                    if 0 <= time - step < len(chunks):
                        next(chunks[time - step], None)

    def finish(self) -> None:
        for chunk in self._chunks:
            run_to_end(chunk)
