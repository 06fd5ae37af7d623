"""Balancing one call: which ranks lend which experts to whom, and whose tokens follow them.

Both are pure functions of the loads, so every rank gets the same answer without another message. Experts here are
physical ones, and each rank holds an equal, contiguous share.
`tools/diagnostics/reference_balancing.py` does the same slowly.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...pricing.experts import Prices
from ...pricing.following import Move

#: Ranks are brought down to this much over the mean. The last percent would take a copy for every few rows.
TOLERANCE = 0.01
_MOST_BORROWED = 64


class Limits(NamedTuple):
    """The most copies that one rank may borrow, and that it may lend."""

    borrowed: int
    lent: float = math.inf


def most_borrowed(per_rank: int, ranks: int, max_borrowed: int | None = None) -> int:
    """Returns how many copies a rank may borrow, under the option `max_borrowed`."""
    return min(max_borrowed or per_rank + ranks, _MOST_BORROWED)


def is_balanced(by_rank: Sequence[int], prices: Prices) -> bool:
    """Returns whether even perfect balance would save the busiest rank less than one copy costs."""
    return max(by_rank) - sum(by_rank) / len(by_rank) <= prices.call + min(prices.inside_node, prices.across_nodes)


def plan_moves(
    loads: np.ndarray, node_of_rank: Sequence[int], prices: Prices, limits: Limits, by_expert: np.ndarray | None = None
) -> list[Move]:
    """Returns the sorted moves of the plan with the least `predicted_rows`. `loads` is `[source rank, expert]`.

    There are three plans: to lend nothing, to lend inside nodes, and to lend across them too.
    """
    if by_expert is None:
        by_expert = loads.sum(0)
    by_rank = by_expert.reshape(len(loads), -1).sum(1).tolist()
    if is_balanced(by_rank, prices):
        return []
    best, mean = max(by_rank), sum(by_rank) / len(by_rank)
    nodes = [list(ranks) for _, ranks in itertools.groupby(range(len(by_rank)), node_of_rank.__getitem__)]
    fullest_node = max([sum(by_rank[node[0] : node[-1] + 1]) / len(node) for node in nodes])
    # A plan is the load that it aims for, and the sets of ranks that it levels in turn, each with its price of a copy.
    inside = [(node, prices.inside_node) for node in nodes]
    plans = [(fullest_node, inside)]
    if fullest_node - mean > prices.across_nodes:
        plans.append((mean, [*inside, (list(range(len(by_rank))), prices.across_nodes)]))

    chosen: list[Move] = []
    per_rank = loads.shape[1] // len(loads)
    for even, scopes in reversed(plans):
        if even + prices.call > best:  # This plan could not win even if it reached its aim.
            continue
        levelling = _Levelling(loads, by_expert.tolist(), by_rank.copy(), limits)
        levelling.level(scopes, max(math.ceil(even), int(even * (1 + TOLERANCE))))
        rows = predicted_rows(by_rank, levelling.moves, per_rank, node_of_rank, prices)
        if rows < best or (rows == best and chosen):  # In a tie, staying inside nodes wins.
            best, chosen = rows, levelling.moves
    # A rank that would not be the last to finish anyway need not lend.
    return sorted([move for move in chosen if by_rank[move[0] // per_rank] > best - prices.call])


def predicted_rows(
    by_rank: Sequence[int], moves: Sequence[Move], per_rank: int, node_of_rank: Sequence[int], prices: Prices
) -> float:
    """Returns the busiest rank's time after `moves`, in rows, if no copy were hidden behind compute."""
    busy = list(map(float, by_rank))
    for expert, target, rows in moves:
        lender = expert // per_rank
        price = prices.inside_node if node_of_rank[lender] == node_of_rank[target] else prices.across_nodes
        busy[lender] += price - rows
        busy[target] += price + rows
    return max(busy) + (prices.call if moves else 0)


class _Levelling:
    def __init__(self, loads: np.ndarray, by_expert: list[int], by_rank: list[int], limits: Limits) -> None:
        self._loads = loads
        self._by_expert = by_expert
        self._by_rank = by_rank
        self._limits = limits
        self._copies = [0] * len(by_rank)  # One count serves both limits, because no rank both lends and borrows.
        self.moves: list[Move] = []

    def level(self, scopes: list[tuple[list[int], float]], level: int) -> None:
        """Brings each set of ranks in turn towards `level`. Each set comes with its price of a copy."""
        by_rank, copies, limits = self._by_rank, self._copies, self._limits
        for ranks, price in scopes:
            lenders, idle = [], []
            for rank in ranks:
                if by_rank[rank] > level and copies[rank] < limits.lent:
                    lenders.append((-by_rank[rank], rank))
                elif by_rank[rank] < level and copies[rank] < limits.borrowed:
                    idle.append((by_rank[rank], rank))
            if lenders and idle:
                self._lend(sorted(lenders), sorted(idle), level, price)

    def _lend(self, lenders: list[tuple[int, int]], idle: list[tuple[int, int]], level: int, price: float) -> None:
        """Makes the fullest rank lend to the emptiest, for as long as a copy saves more than its `price`.

        Both lists are heaps of ranks, the first by minus their rows, and the second by their rows.
        """
        by_rank, by_expert, copies, limits = self._by_rank, self._by_expert, self._copies, self._limits
        per_rank = len(by_expert) // len(by_rank)
        while lenders and idle:
            _, lender = heapq.heappop(lenders)
            _, target = idle[0]
            held = slice(lender * per_rank, (lender + 1) * per_rank)
            rows = min(by_rank[lender] - level, level - by_rank[target], max(by_expert[held]))
            if rows <= price:
                continue
            # Of the experts that have so many rows, this takes the one that most of the target's own tokens chose.
            expert, most = -1, -1
            for candidate, at_home in enumerate(self._loads[target, held].tolist(), held.start):
                if by_expert[candidate] >= rows and at_home > most:
                    expert, most = candidate, at_home
            self.moves.append((expert, target, rows))
            by_expert[expert] -= rows
            by_rank[lender] -= rows
            by_rank[target] += rows
            copies[lender] += 1
            copies[target] += 1
            heapq.heappop(idle)
            if by_rank[lender] > level and copies[lender] < limits.lent:
                heapq.heappush(lenders, (-by_rank[lender], lender))
            if by_rank[target] < level and copies[target] < limits.borrowed:
                heapq.heappush(idle, (by_rank[target], target))


def rows_by_source(
    loads: np.ndarray, moves: Sequence[Move], node_of_rank: Sequence[int], sources: slice = slice(None)
) -> np.ndarray:
    """Returns how many rows each copy takes from each of the ranks in `sources`, as `[move, source rank]`.

    An expert and its copies first take their own ranks' rows, then those of their nodes, and then the rest. `moves`
    must be sorted.
    """
    expert, rank, wanted = np.array(moves, np.int64).T
    first, owner = _runs(expert)
    lent = expert[first]
    left = loads[:, lent].T.astype(np.int64, order="C")  # [lent expert, source rank]
    node_starts, node = _runs(np.array(node_of_rank))
    # A taker is a copy, or the lent expert itself. Takers are ordered by their expert, and then by their rank.
    owner = np.concatenate([owner, np.arange(len(lent))])
    rank = np.concatenate([rank, lent * len(loads) // loads.shape[1]])
    wanted = np.concatenate([wanted, left.sum(1) - np.add.reduceat(wanted, first)])
    order = np.lexsort((rank, owner))
    owner, rank, wanted = owner[order], rank[order], wanted[order]

    at_home = np.minimum(wanted, left[owner, rank])
    taken = at_home[:, None] * (rank[:, None] == np.arange(len(loads))[sources])
    left[owner, rank] -= at_home
    wanted -= at_home

    # In each node, an expert's takers and its sources are laid out end to end, and each pair gets their overlap.
    offered = np.add.reduceat(left, node_starts, axis=1)  # [lent expert, node]
    ends = left.cumsum(1)[:, sources] - (offered.cumsum(1) - offered)[:, node[sources]]
    begins = ends - left[:, sources]
    starts = _starts(wanted, queue=owner * len(node_starts) + node[rank])
    taken += _overlap(starts, wanted, begins[owner], ends[owner]) * (node[rank, None] == node[sources])
    served = np.minimum(np.maximum(offered[owner, node[rank]] - starts, 0), wanted)
    used = np.zeros(offered.shape, np.int64)
    np.add.at(used, (owner, node[rank]), served)
    wanted -= served

    # What remains of both is then laid out likewise over the whole group.
    remaining = offered - used
    before, used = (remaining.cumsum(1) - remaining)[:, node[sources]], used[:, node[sources]]
    begins, ends = before + np.maximum(begins - used, 0), before + np.maximum(ends - used, 0)
    taken += _overlap(_starts(wanted, queue=owner), wanted, begins[owner], ends[owner])
    return taken[order.argsort()[: len(moves)]]


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each run of equal values starts, and the number of each value's run."""
    is_first = np.empty(len(values), bool)
    is_first[0] = True
    is_first[1:] = values[1:] != values[:-1]
    return is_first.nonzero()[0], is_first.cumsum() - 1


def _starts(lengths: np.ndarray, queue: np.ndarray) -> np.ndarray:
    """Returns where each length starts, if those of one queue are laid out end to end. `queue` is sorted."""
    before = lengths.cumsum() - lengths
    return before - before[queue.searchsorted(queue)]


def _overlap(starts: np.ndarray, lengths: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns how much each taker's range shares with each of the ranges in its row of `begins` and `ends`."""
    return np.maximum(np.minimum((starts + lengths)[:, None], ends) - np.maximum(starts[:, None], begins), 0)
