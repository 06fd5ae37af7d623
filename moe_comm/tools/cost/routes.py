"""What the price of a step needs to know of a trace's routes. Without a trace, routing is taken to be even."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from .workload import Strategy


class Skew(NamedTuple):
    """What real routes do to a mean MoE layer, for one micro-batch and one expert-parallel size, after lending.

    Attributes:
        busiest_rank: The rows of each call's busiest rank, over those of the mean rank.
        two_hops: Whether hierarchical dispatch is the faster route. The other figures are for the faster one.
        exchange_seconds: The time of one exchange of tokens.
        bytes_per_rank, bytes_per_node: What a rank sends in that exchange, and what a node sends to other nodes.
        is_placed: Whether these figures are for a placement, and not for contiguous experts.
        redundant_share: The memory that the placement adds, as a share of the experts' own.
    """

    busiest_rank: float
    two_hops: bool
    exchange_seconds: float
    bytes_per_rank: float
    bytes_per_node: float
    is_placed: bool = False
    redundant_share: float = 0


class Routes(Protocol):
    """A trace's routes, as they would fall on the job's cluster."""

    @property
    def expert_sizes(self) -> Collection[int]:
        """The expert-parallel sizes for which the routes can be priced."""

    def skew(self, expert: int) -> Skew:
        """Returns the skew with contiguous experts, or under the placement that the user gave."""

    def placed(self, expert: int, *, redundant: bool) -> Skew | None:
        """Returns the skew under the placement that `place` would find, or None if that moves no expert."""


def skew_in(layout: Strategy, routes: Routes | None) -> Skew | None:
    """Returns the skew before any placement is searched for. There is none without a trace, or if no token travels."""
    return None if routes is None or layout.expert == 1 else routes.skew(layout.expert)
