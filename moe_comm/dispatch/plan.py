"""A plan: everything that the host knows about one call, before any row moves."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..distributed.topology import Group
from ..kernels import Buckets


class Needs(NamedTuple):
    """Which gradients some rank wants. All ranks must act on the same answer, or their exchanges would differ."""

    tokens: bool = False
    gates: bool = False
    experts: bool = False


class Level(NamedTuple):
    """One stage of the way: a group, and the experts that each of its members leads to."""

    name: str
    group: Group
    buckets: Buckets


@dataclass(frozen=True)
class Hop:
    """A level with its split sizes. A rank's own rows stay where they are, so its own splits are 0."""

    level: Level
    send: list[int]
    receive: list[int]
    spacing: int = 0  # the size of every split, if they are padded

    @classmethod
    def padded(cls, level: Level, split: int) -> Self:
        splits = [0 if peer == level.group.rank else split for peer in range(level.group.size)]
        return cls(level, splits, splits, split)


@dataclass(frozen=True)
class Chunk:
    """A part of a call that travels on its own."""

    tokens: slice
    hops: list[Hop]
    expert_rows: int
    places: range | None = None  # If given, only the choices with these places in their experts' queues.

    @property
    def received_rows(self) -> int:
        return sum(sum(hop.receive) for hop in self.hops)


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    needs: Needs
    in_rounds: bool = False  # One chunk at a time, with nothing kept for backward.

    @property
    def depth(self) -> int:
        return len(self.chunks[0].hops)
