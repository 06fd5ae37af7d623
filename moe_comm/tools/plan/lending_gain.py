"""What `rebalance` would do for a trace's calls on another cluster, by the layer's own planner and its prices."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...dispatch.lending.balancing import Limits, most_borrowed, plan_moves, predicted_rows
from ...links import LinkProfile
from ...pricing.experts import Prices
from ...pricing.following import Move, TokenSeconds, token_seconds
from ...pricing.hardware import Hardware, hardware_behind
from .calls import Calls
from .cluster import TargetCluster

# This bounds calls times ranks in a layer, because the planner takes some milliseconds for hundreds of ranks.
_MOST_LOADS = 512


@dataclass(frozen=True)
class LendingGain:
    """What lending does for one step.

    Attributes:
        rebalance: The option of `DispatchConfig`.
        busiest_rank_before, busiest_rank: Each call's busiest rank's rows over the mean, in the worst layer.
        lent_bytes: The weights and gradients that travel.
        seconds_saved: The compute that the busiest ranks save, less the copies' time as if none were hidden.
    """

    rebalance: bool | None
    busiest_rank_before: float = 0
    busiest_rank: float = 0
    lent_bytes: float = 0
    seconds_saved: float = 0

    def __add__(self, other: Self) -> Self:
        return dataclasses.replace(
            self,
            busiest_rank_before=max(self.busiest_rank_before, other.busiest_rank_before),
            busiest_rank=max(self.busiest_rank, other.busiest_rank),
            lent_bytes=self.lent_bytes + other.lent_bytes,
            seconds_saved=self.seconds_saved + other.seconds_saved,
        )


class TokensFollowing(NamedTuple):
    """What lending does to a step's exchanges of tokens. It makes them longer, or shorter, but not both.

    Attributes:
        seconds_added: Their further time, at the price by which the layer decided.
        share_left: The factor by which their busiest links' rows fall.
    """

    seconds_added: float = 0
    share_left: float = 1


class _Call(NamedTuple):
    """One call, and the moves that would even it out. Rows are those of its busiest rank."""

    moves: list[Move]
    rows_before: float
    rows_after: float
    rows_with_copies: float
    seconds_expected: float  # The layer expects the moves to save so much of the experts' time.


class LendingPlans:
    """The moves for some of a layer's calls. `loads` is `[call, physical expert]`.

    The layer chooses its moves by what it assumes of the ranks. They are then priced on `hardware`, which may differ.
    """

    def __init__(
        self,
        loads: np.ndarray,
        calls: Calls,
        cluster: TargetCluster,
        links: LinkProfile,
        hardware: Hardware,
        rebalance: bool | None,
    ) -> None:
        self._calls = calls
        self._cluster = cluster
        self._links = links
        self._hardware = hardware
        self._rebalance = rebalance
        ranks = cluster.expert_parallel
        some = loads[:: math.ceil(len(loads) / max(_MOST_LOADS // ranks, 1))].round().astype(np.int64)
        self._priced_loads = np.vstack([some, loads.mean(0)])
        self._even_rows = max(int(some.sum()) / ranks / len(some), 1)
        self._planned = self._plan(some)
        self._token_seconds: dict[bool, list[TokenSeconds]] = {}

        # The planned calls may be more uneven than the others, and must not save more than all calls have to spare.
        spare_rows = [max(_busiest(of, ranks) - of.sum() / ranks / len(of), 1e-9) for of in (loads, some)]
        self._calls_in_a_step = calls.sweeps / calls.work.sweeps
        self._times = self._calls_in_a_step * min(spare_rows[0] / spare_rows[1], 1)

    def _plan(self, loads: np.ndarray) -> list[_Call]:
        work, ranks, per_node = self._calls.work, self._cluster.expert_parallel, self._cluster.members_per_node
        nodes, per_rank = self._cluster.node_of_member.tolist(), loads.shape[1] // ranks
        assumed = work.lending_prices(hardware_behind(self._links), self._links, per_node)
        real = work.lending_prices(self._hardware, self._links, per_node)
        deciding, limits = Prices() if self._rebalance else assumed, Limits(most_borrowed(per_rank, ranks))
        # Which rank a row comes from only breaks ties, so all ranks are taken to route alike.
        by_source = np.broadcast_to(loads[:, None], (len(loads), ranks, loads.shape[1]))
        planned = []
        for load, alike, by_rank in zip(loads, by_source, _by_rank(loads, ranks).tolist(), strict=True):
            moves, before = plan_moves(alike, nodes, deciding, limits, load), max(by_rank)
            if not moves:
                planned.append(_Call(moves, before, before, before, 0))
                continue
            free, paid, expected = (
                predicted_rows(by_rank, moves, per_rank, nodes, p) for p in (Prices(), real, assumed)
            )
            planned.append(_Call(moves, before, free, paid, (before - expected) * assumed.row_seconds))
        return planned

    def outcome(self, two_hops: bool, row_bytes: float) -> tuple[LendingGain, TokensFollowing]:
        """Returns what lending does for a step. `row_bytes` is a row's bytes in all exchanges of one call."""
        work, count = self._calls.work, len(self._planned)
        lending = self._planned
        following = TokensFollowing()
        if not self._rebalance and any(call.moves for call in self._planned):
            *priced, of_mean_call = self._priced(two_hops)
            pairs = [
                (call, tokens)
                for call, tokens in zip(self._planned, priced, strict=True)
                if call.moves and not tokens.outweigh(call.seconds_expected, row_bytes)
            ]
            lending = [call for call, _ in pairs]
            before = sum(tokens.before for tokens in priced) / count
            added = sum(tokens.after - tokens.before for _, tokens in pairs) / count
            following = self._following(before, added, of_mean_call.before, row_bytes)

        rows_before = sum(call.rows_before for call in self._planned) / count
        rows_moved = sum(call.rows_before - call.rows_after for call in lending) / count
        rows_saved = sum(call.rows_before - call.rows_with_copies for call in lending) / count
        copies = sum(len(call.moves) for call in lending) / count
        gain = LendingGain(
            rebalance=self._rebalance,
            busiest_rank_before=rows_before / self._even_rows,
            busiest_rank=(rows_before - rows_moved) / self._even_rows,
            lent_bytes=copies * work.copy_bytes * self._calls_in_a_step * self._cluster.groups,
            seconds_saved=rows_saved * work.row_seconds(self._hardware) * self._times,
        )
        return gain, following

    def _priced(self, two_hops: bool) -> list[TokenSeconds]:
        """Returns the price of each planned call's tokens, and then that of the mean call's."""
        if two_hops not in self._token_seconds:
            moves = [*(call.moves for call in self._planned), []]
            nodes, top_k = self._cluster.node_sizes, self._calls.wire.top_k
            priced = token_seconds(self._priced_loads, moves, nodes, self._links, top_k, two_hops=two_hops)
            self._token_seconds[two_hops] = priced
        return self._token_seconds[two_hops]

    def _following(self, before: float, added: float, of_mean_call: float, row_bytes: float) -> TokensFollowing:
        if added >= 0:
            return TokensFollowing(seconds_added=added * row_bytes * self._times)
        # The wire is priced for the mean call. If the hot experts change between calls, that one is already more even.
        after = before + added
        return TokensFollowing(share_left=max(after / before, after / max(of_mean_call, after, 1e-300)))


def _by_rank(loads: np.ndarray, ranks: int) -> np.ndarray:
    return loads.reshape(len(loads), ranks, -1).sum(2)


def _busiest(loads: np.ndarray, ranks: int) -> float:
    return float(_by_rank(loads, ranks).max(1).mean())
