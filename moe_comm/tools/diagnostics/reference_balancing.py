"""The planning of `dispatch/lending/balancing.py` in plain loops, with no shortcut, to test that module against."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...dispatch.lending.balancing import TOLERANCE, Limits, Prices, predicted_rows

Loads = Sequence[Sequence[int]]  # [source rank][expert]


class Move(NamedTuple):
    """A move of `balancing.py`, with names for its fields."""

    expert: int
    target: int
    rows: int


def plan_moves(loads: Loads, node_of_rank: Sequence[int], prices: Prices, limits: Limits) -> list[Move]:
    """Returns the moves of the best of three plans: to lend nothing, to lend inside nodes, or also across them."""
    ranks = list(range(len(loads)))
    per_rank = len(loads[0]) // len(loads)
    by_rank = [_rows_of(rank, loads, []) for rank in ranks]
    nodes = [[rank for rank in ranks if node_of_rank[rank] == node] for node in sorted(set(node_of_rank))]
    mean = sum(by_rank) / len(ranks)
    fullest_node = max(sum(by_rank[rank] for rank in node) / len(node) for node in nodes)
    if max(by_rank) - mean <= prices.call + min(prices.inside_node, prices.across_nodes):
        return []

    def levelled(even: float, crosses_nodes: bool) -> list[Move]:
        level = max(math.ceil(even), int(even * (1 + TOLERANCE)))
        moves: list[Move] = []
        for node in nodes:
            _level(loads, moves, node, level, prices.inside_node, limits)
        if crosses_nodes:
            _level(loads, moves, ranks, level, prices.across_nodes, limits)
        return moves

    def time(moves: list[Move]) -> float:
        return predicted_rows(by_rank, moves, per_rank, node_of_rank, prices)

    plans = [[], levelled(fullest_node, crosses_nodes=False)]
    if fullest_node - mean > prices.across_nodes:
        plans.append(levelled(mean, crosses_nodes=True))
    best = min(plans, key=time)
    # A rank that would finish in time with all its rows need not lend.
    return sorted(move for move in best if by_rank[move.expert // per_rank] > time(best) - prices.call)


def _level(loads: Loads, moves: list[Move], scope: list[int], level: int, price: float, limits: Limits) -> None:
    """Appends moves from the fullest rank in `scope` to the emptiest, for as long as one takes over `price` rows."""
    per_rank = len(loads[0]) // len(loads)
    done: set[int] = set()
    while True:
        now = {rank: _rows_of(rank, loads, moves) for rank in scope}
        lent = Counter(move.expert // per_rank for move in moves)
        borrowed = Counter(move.target for move in moves)
        lenders = [rank for rank in scope if now[rank] > level and lent[rank] < limits.lent and rank not in done]
        idle = [rank for rank in scope if now[rank] < level and borrowed[rank] < limits.borrowed]
        if not lenders or not idle:
            return
        lender = max(lenders, key=now.__getitem__)
        target = min(idle, key=now.__getitem__)
        experts = range(lender * per_rank, (lender + 1) * per_rank)
        left = {expert: _rows_left(expert, loads, moves) for expert in experts}
        rows = min(now[lender] - level, level - now[target], max(left.values()))
        if rows > price:
            # Among the experts that have enough rows, the one that the target's tokens chose most saves most traffic.
            expert = max((expert for expert in experts if left[expert] >= rows), key=loads[target].__getitem__)
            moves.append(Move(expert=expert, target=target, rows=rows))
        else:
            done.add(lender)


def _rows_left(expert: int, loads: Loads, moves: Sequence[Move]) -> int:
    """Returns the rows of `expert` that stay on its rank after `moves`."""
    moved = sum(move.rows for move in moves if move.expert == expert)
    return sum(by_expert[expert] for by_expert in loads) - moved


def _rows_of(rank: int, loads: Loads, moves: Sequence[Move]) -> int:
    """Returns the rows that `rank` computes after `moves`."""
    per_rank = len(loads[0]) // len(loads)
    held = sum(_rows_left(expert, loads, moves) for expert in range(rank * per_rank, (rank + 1) * per_rank))
    return held + sum(move.rows for move in moves if move.target == rank)


def rows_by_source(loads: Loads, moves: Sequence[Move], node_of_rank: Sequence[int]) -> list[list[int]]:
    """Returns, for each move, how many of its rows come from each rank."""
    ranks = range(len(loads))
    taken: Counter[tuple[int, int, int]] = Counter()
    for expert in {move.expert for move in moves}:
        wanted = {move.target: move.rows for move in moves if move.expert == expert}
        lender = expert * len(loads) // len(loads[0])
        wanted[lender] = _rows_left(expert, loads, moves)
        left = [by_expert[expert] for by_expert in loads]
        # Each holder of the expert takes rows first from itself, then from its node, and then from anywhere.
        for domain in (ranks, node_of_rank, [0] * len(loads)):
            for rank in sorted(wanted):
                for source in ranks:
                    if domain[rank] == domain[source]:
                        rows = min(wanted[rank], left[source])
                        taken[expert, rank, source] += rows
                        wanted[rank] -= rows
                        left[source] -= rows
    return [[taken[move.expert, move.target, source] for source in ranks] for move in moves]
