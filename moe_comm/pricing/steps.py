"""The language that algorithms are written in. The executor runs it, and the cost model prices it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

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
        cls,
        source: ArrayLike,
        target: ArrayLike,
        first: ArrayLike,
        count: ArrayLike,
        *,
        into: ArrayLike | None = None,
        stride: int = 1,
        reduces: bool,
    ) -> Self:
        """Builds a step from numbers and arrays that broadcast against each other. `into` defaults to `first`."""
        given = source, target, first, count, first if into is None else into
        columns = np.broadcast_arrays(*(np.asarray(value, np.int32) for value in given))
        source, target, first, count, into = (column.reshape(-1) for column in columns)
        return cls(source=source, target=target, first=first, count=count, into=into, stride=stride, reduces=reduces)


def backwards(steps: Sequence[Step]) -> list[Step]:
    """Returns the same messages the other way, as copies.

    A reduce so becomes a broadcast, and a reduce-scatter an all-gather.
    """
    return [dataclasses.replace(step, source=step.target, target=step.source, reduces=False) for step in steps[::-1]]


def staggered(steps: int, segments: int) -> list[list[tuple[int, int]]]:
    """Returns the waves of a buffer that is cut into segments, each of which takes its steps one behind the last.

    A wave is the pairs of a segment and a step that run at once.
    """
    if steps == 0:
        return []
    waves = range(steps + segments - 1)
    return [[(segment, wave - segment) for segment in range(segments) if 0 <= wave - segment < steps] for wave in waves]


def node_of_each_rank(nodes: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(nodes)), nodes)
