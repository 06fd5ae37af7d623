"""A router's groups of experts: how many there are, and which of them share a node.

A router that limits a token to a few groups bounds the nodes that the token visits, as long as no group is split.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

# DeepSeek-V2, DeepSeek-V3 and the models that follow them have this many groups, and over 100 experts.
_USUAL_GROUPS = 8
_FEWEST_EXPERTS_IN_GROUPS = 64
_FEWEST_TOKENS = 256  # With fewer, a limit may be chance.
_AT_THE_LIMIT = 0.25  # This share of the tokens reaches a real limit. Few reach a maximum that is chance.
_MOST_SWAPPED_GROUPS = 64  # The search over swaps grows with the cube of the groups.


@dataclass(frozen=True, order=True)
class Groups:
    count: int  # 1 if the router has none
    is_assumed: bool


def groups_of(experts: int, stated: int | None, routes: np.ndarray, guesses: bool) -> Groups:
    """Returns a layer's groups. `stated` is what the user or the recorded router says, or None."""
    if not guesses or stated not in (None, 1):
        return Groups(stated or 1, is_assumed=False)
    if shown := groups_shown_by(routes, experts):  # Routes that were replayed need not be the router's own.
        return Groups(shown, is_assumed=False)
    # Keeping the usual groups whole does no harm to a router that has none.
    if stated is None and experts >= _FEWEST_EXPERTS_IN_GROUPS and experts % _USUAL_GROUPS == 0:
        return Groups(_USUAL_GROUPS, is_assumed=True)
    return Groups(1, is_assumed=stated is None)


def groups_shown_by(routes: np.ndarray, experts: int) -> int | None:
    """Returns the number of groups that `routes`, `[tokens, k]`, keep to. It is None if they show no limit."""
    routes = np.sort(routes[(routes >= 0).all(1)])
    if len(routes) < _FEWEST_TOKENS:
        return None
    shown, least_visited = None, routes.shape[1] - 1
    for groups in range(2, experts // 2 + 1):
        if experts % groups == 0:
            visited = 1 + np.count_nonzero(np.diff(routes // (experts // groups)), axis=1)
            most = visited.max()
            is_limit = most < groups and (visited == most).mean() >= _AT_THE_LIMIT
            # Merging the true groups leaves the most that a token visits as it is, and splitting them raises it.
            if is_limit and most <= least_visited:
                shown, least_visited = groups, most
    return shown


def dealt_by_load(load: np.ndarray, homes: int) -> list[list[int]]:
    """Gives each item, the heaviest first, to the lightest home that has room. The homes get equally many, or near."""
    dealt: list[list[int]] = [[] for _ in range(homes)]
    totals = np.zeros(homes)
    least, spare = divmod(len(load), homes)
    for item in np.argsort(-load, kind="stable").tolist():
        sizes = np.array([len(items) for items in dealt])
        most = least + 1 if np.count_nonzero(sizes > least) < spare else least
        home = int(np.where(sizes < most, totals, np.inf).argmin())
        dealt[home].append(item)
        totals[home] += load[item]
    return [sorted(items) for items in dealt]


def improved_by_swaps(dealt: list[list[int]], peak: Callable[[tuple[int, ...]], float]) -> list[list[int]]:
    """Swaps groups between the worst home and another while that lowers the `peak` of both below the worst."""
    homes = [tuple(groups) for groups in dealt]
    while sum(map(len, homes)) <= _MOST_SWAPPED_GROUPS:
        worst = max(range(len(homes)), key=lambda home: peak(homes[home]))
        swaps = [
            (max(peak(ours), peak(theirs)), other, ours, theirs)
            for other in range(len(homes))
            if other != worst
            for ours, theirs in _swaps(homes[worst], homes[other])
        ]
        if not swaps or min(swaps)[0] >= peak(homes[worst]) * (1 - 1e-4):
            break
        _, other, ours, theirs = min(swaps)
        homes[worst], homes[other] = ours, theirs
    return [list(groups) for groups in homes]


def _swaps(first: tuple[int, ...], second: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yields what two homes would hold after each exchange of one group for another."""
    for pair in itertools.product(first, second):
        yield tuple(sorted(set(first) ^ set(pair))), tuple(sorted(set(second) ^ set(pair)))
