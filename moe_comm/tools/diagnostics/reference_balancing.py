"""`dispatch/lending/balancing.py` in plain loops, with no shortcut."""

import math
from collections import Counter
from collections.abc import Sequence

from ...dispatch.lending.balancing import TOLERANCE, Limits, Move, Prices, predicted_rows

Loads = Sequence[Sequence[int]]  # [source rank][expert]


def plan_moves(loads: Loads, node_of_rank: Sequence[int], prices: Prices, limits: Limits) -> list[Move]:
    ranks, per_rank = list(range(len(loads))), len(loads[0]) // len(loads)
    by_rank = [_rows_of(rank, loads, []) for rank in ranks]
    nodes = [[rank for rank in ranks if node_of_rank[rank] == node] for node in sorted(set(node_of_rank))]
    mean, fullest_node = sum(by_rank) / len(ranks), max(sum(by_rank[r] for r in node) / len(node) for node in nodes)

    def levelled(even: float, crosses: bool) -> list[Move]:
        moves: list[Move] = []
        for scope, price in [(node, prices.inside_node) for node in nodes] + [(ranks, prices.across_nodes)] * crosses:
            _level(loads, moves, scope, max(math.ceil(even), int(even * (1 + TOLERANCE))), price, limits)
        return moves

    def time(moves: list[Move]) -> float:
        return predicted_rows(by_rank, moves, per_rank, node_of_rank, prices)

    plans = [[], levelled(fullest_node, crosses=False)]
    if fullest_node - mean > prices.across_nodes:
        plans.append(levelled(mean, crosses=True))
    best = min(plans, key=time) if max(by_rank) - mean > prices.call + min(prices[:2]) else []
    return sorted(move for move in best if by_rank[move.expert // per_rank] > time(best) - prices.call)


def _level(loads: Loads, moves: list[Move], scope: list[int], level: int, price: float, limits: Limits) -> None:
    per_rank, done = len(loads[0]) // len(loads), set()
    while True:
        now = {rank: _rows_of(rank, loads, moves) for rank in scope}
        lent, borrowed = Counter(move.expert // per_rank for move in moves), Counter(move.target for move in moves)
        lenders = [rank for rank in scope if now[rank] > level and lent[rank] < limits.lent and rank not in done]
        idle = [rank for rank in scope if now[rank] < level and borrowed[rank] < limits.borrowed]
        if not lenders or not idle:
            return
        lender, target = max(lenders, key=now.__getitem__), min(idle, key=now.__getitem__)
        left = {e: _left(e, loads, moves) for e in range(lender * per_rank, (lender + 1) * per_rank)}
        rows = min(now[lender] - level, level - now[target], max(left.values()))
        if rows > price:
            moves.append(Move(max((e for e in left if left[e] >= rows), key=loads[target].__getitem__), target, rows))
        else:
            done.add(lender)


def _left(expert: int, loads: Loads, moves: Sequence[Move]) -> int:
    return sum(own[expert] for own in loads) - sum(move.rows for move in moves if move.expert == expert)


def _rows_of(rank: int, loads: Loads, moves: Sequence[Move]) -> int:
    per_rank = len(loads[0]) // len(loads)
    held = sum(_left(expert, loads, moves) for expert in range(rank * per_rank, (rank + 1) * per_rank))
    return held + sum(move.rows for move in moves if move.target == rank)


def rows_by_source(loads: Loads, moves: Sequence[Move], node_of_rank: Sequence[int]) -> list[list[int]]:
    taken: Counter[tuple[int, int, int]] = Counter()
    for expert in {move.expert for move in moves}:
        wanted = {move.target: move.rows for move in moves if move.expert == expert}
        wanted[expert * len(loads) // len(loads[0])] = _left(expert, loads, moves)
        left = [own[expert] for own in loads]
        for domain in (range(len(loads)), node_of_rank, [0] * len(loads)):
            for rank in sorted(wanted):
                for source in range(len(loads)):
                    rows = min(wanted[rank], left[source]) if domain[rank] == domain[source] else 0
                    taken[expert, rank, source] += rows
                    wanted[rank] -= rows
                    left[source] -= rows
    return [[taken[move.expert, move.target, source] for source in range(len(loads))] for move in moves]
