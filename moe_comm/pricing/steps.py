"""The language that algorithms are written in. The executor runs it, and the cost model prices it."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

#: How many ranks each node holds. Ranks are numbered node by node.
Nodes = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """Messages that travel at once, at most one from one rank to another.

    Every rank has a buffer of as many blocks as there are ranks. Message m carries `count[m]` blocks, `stride`
    apart and from `first[m]` on, as they were before the step, from `source[m]` to `target[m]`. There they land from
    `into[m]` on, and replace what is there unless the step `reduces`.
    """

    source: np.ndarray
    target: np.ndarray
    first: np.ndarray
    count: np.ndarray
    into: np.ndarray
    stride: int
    reduces: bool

    @classmethod
    def of(
        cls, source: Any, target: Any, first: Any, count: Any, *, into: Any = None, stride: int = 1, reduces: bool
    ) -> Self:
        """From numbers and arrays that broadcast against each other."""
        given = source, target, first, count, first if into is None else into
        source, target, first, count, into = (
            column.reshape(-1) for column in np.broadcast_arrays(*(np.asarray(value, np.int32) for value in given))
        )
        return cls(source, target, first, count, into, stride, reduces)


def backwards(steps: Iterable[Step]) -> list[Step]:
    """The same messages the other way, as copies: a reduce becomes a broadcast, and a reduce-scatter an all-gather."""
    return [dataclasses.replace(s, source=s.target, target=s.source, reduces=False) for s in steps][::-1]


def staggered(steps: int, segments: int) -> list[list[tuple[int, int]]]:
    """A buffer may be cut into segments that take the same steps, each one behind the last.

    Returns the pairs of a segment and a step that run at once, round by round.
    """
    rounds = range(steps + segments - 1 if steps else 0)
    return [[(segment, now - segment) for segment in range(segments) if 0 <= now - segment < steps] for now in rounds]


def node_of_each_rank(nodes: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(nodes)), nodes)
