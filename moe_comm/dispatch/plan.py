"""A plan: everything that the host knows about one call, before any row moves."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..comm.groups import Group
from ..kernels import Buckets
from ..kernels.interface import RANK_ROWS


class Needs(NamedTuple):
    """Which gradients some rank wants. All ranks must act on the same answer, or their exchanges would differ."""

    tokens: bool = False
    gates: bool = False
    experts: int = 0  # Stacked experts have a bit for each of their weights.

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


class RowCounts(NamedTuple):
    """One chunk's counts. Both tables are `[node, local rank, column]`."""

    sent: np.ndarray  # by destination
    received: np.ndarray  # by source
    local_rank: int

    def between_ranks(self) -> tuple[list[int], list[int]]:
        """Returns the rows for each rank and those from each rank, if tokens go straight to their experts' ranks."""
        send = self.sent[:, 0, RANK_ROWS:].ravel()
        receive = self.received[:, :, RANK_ROWS + self.local_rank].ravel()
        return send.tolist(), receive.tolist()


@dataclass(frozen=True)
class Chunk:
    """A part of a call that travels on its own. Every rank has equally many chunks.

    Attributes:
        tokens: The slice of this rank's tokens that the chunk holds. It may reach beyond their end.
        most_tokens: No rank has more tokens than this in the chunk. The number is the same on every rank.
    """

    tokens: slice
    most_tokens: int
    expert_rows: int  # for this rank's own experts
    counts: RowCounts | None = None  # A padded chunk has none.
    most_per_expert: int = 0  # In a padded chunk, one expert takes at most this many tokens from each rank.
    positions: range | None = None  # If given, the chunk holds only the choices with these positions in their experts.
    even_load: int | None = None  # In a padded chunk, even routing would bring this many expert rows.
    borrowed_rows: int = 0  # for borrowed experts

    def splits(self) -> tuple[list[int], list[int]]:
        """Counts the tokens that have an expert on each rank, each token once, without waiting for the device.

        Returns:
            For each rank, this one included: how many of this rank's tokens it needs, and how many of its tokens this
            rank needs.

        Raises:
            ValueError: With `padded=True`, under which tokens are not counted.
        """
        if self.counts is None:
            raise ValueError("a padded chunk has no counts: size its buffers by most_tokens")
        return self.counts.between_ranks()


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
    in_rounds: bool = False  # Rounds run one chunk at a time, and keep nothing for the backward pass.
    lending: Lending | None = None


class Choices(NamedTuple):
    """A rank's routing after capacity, placement and lending."""

    ids: Tensor  # [tokens, k], int32: slots, or -1
    positions: Tensor | None = None  # [tokens, k], under a capacity: each choice's position in its expert

    def of(self, chunk: Chunk) -> Tensor:
        if chunk.positions is None or self.positions is None:
            return self.ids[chunk.tokens]
        is_outside = (self.positions < chunk.positions.start) | (self.positions >= chunk.positions.stop)
        return self.ids.masked_fill(is_outside, -1)
