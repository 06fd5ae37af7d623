"""A plan: everything that the host knows about one call, before any row moves."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ..comm.groups import Group
from ..kernels import Buckets


class Needs(NamedTuple):
    """Which gradients some rank wants. All ranks must act on the same answer, or their exchanges would differ."""

    tokens: bool = False
    gates: bool = False
    experts: int = 0  # For stacked experts, a bit for each of their weights.

    @property
    def inputs(self) -> bool:
        """Whether backward sends anything back to where the tokens came from."""
        return self.tokens or self.gates

    def of_weights(self, count: int) -> list[bool]:
        return [bool(self.experts >> number & 1) for number in range(count)]


class Level(NamedTuple):
    """One level of the network: a group, and the experts that each of its members leads to."""

    name: str
    group: Group
    buckets: Buckets
    crosses_nodes: bool


@dataclass(frozen=True)
class Hop:
    """The exchange on one level, with its split sizes. A rank's own rows stay put, so its own splits are 0."""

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
    positions: range | None = None  # If given, only the choices with these positions in their experts.
    even_load: int | None = None  # If `expert_rows` has room for padding: those that even routing would bring.
    borrowed_rows: int = 0  # The expert rows of borrowed experts, which `expert_rows` leaves out.

    @property
    def received_rows(self) -> int:
        return sum(sum(hop.receive) for hop in self.hops)


class Lending(NamedTuple):
    """One rank's part in a call that lends. A rank either lends or borrows, if it does anything."""

    lent: list[int]  # the local expert of each copy, in the order of the borrowers
    lend: list[int]  # by rank: the copies for it
    borrow: list[int]  # by rank: the copies from it
    shares: list[int]  # for each copy in the group: the choices that it takes of this rank's
    moved: list[int]  # by rank: how many more of this rank's choices it gets
    rows: tuple[int, int]  # of this rank's own experts, and of those that it borrows
    crosses_nodes: bool


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    needs: Needs
    in_rounds: bool = False  # One chunk at a time, with nothing kept for backward.
    lending: Lending | None = None

    @property
    def hops(self) -> int:
        return len(self.chunks[0].hops)


class Choices(NamedTuple):
    """A rank's routing after capacity, placement and lending."""

    ids: Tensor  # [tokens, k], int32: slots, or -1
    positions: Tensor | None = None  # [tokens, k], under a capacity: each choice's position in its expert

    def of(self, chunk: Chunk) -> Tensor:
        if chunk.positions is None or self.positions is None:
            return self.ids[chunk.tokens]
        is_outside = (self.positions < chunk.positions.start) | (self.positions >= chunk.positions.stop)
        return self.ids.masked_fill(is_outside, -1)
