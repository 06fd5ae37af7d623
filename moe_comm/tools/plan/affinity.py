"""What swapping two physical experts between their homes, nodes or ranks, would gain for a sample of tokens."""

import itertools
from collections.abc import Iterable

import numpy as np


def physical_routes(expert_of_slot: np.ndarray, routes: np.ndarray) -> np.ndarray:
    """Turns routes to logical experts into routes to physical ones. Both are `[tokens, k]`, with -1 for no expert.

    An expert's instances take tokens in turn, as in the layer.
    """
    instances = np.append(np.bincount(expert_of_slot), 1).astype(np.int32)  # The last entries serve the id -1.
    slots = np.append(np.argsort(expert_of_slot, kind="stable"), -1).astype(np.int32)
    routes = routes.astype(np.intp)
    if instances.max() == 1:
        return slots.take(routes)
    first = instances.cumsum() - instances
    turn = np.arange(len(routes), dtype=np.int32)[:, None] % instances.take(routes)
    return slots.take(first.take(routes) + turn)


class ExpertAffinity:
    """The gain of each swap of two `movable` experts, as `[movable, movable]`, given each physical expert's `home`.

    `routes` is `[tokens, k]`. It holds ids of `count` physical experts, or -1.
    """

    def __init__(self, routes: np.ndarray, count: int, movable: np.ndarray) -> None:
        # Throughout, a last entry takes the -1s, and the experts that cannot move.
        self._routes = np.ascontiguousarray(routes.T % (count + 1))
        self._count = count
        self._movable = movable
        place = np.full(count + 1, len(movable))
        place[movable] = np.arange(len(movable))
        self._places = place.take(self._routes)
        #: How many tokens choose both experts, as `[physical, movable]`.
        self._together = self._tally([slice(None)] * len(self._routes))
        self._tokens_of = self._together[movable, np.arange(len(movable))]
        self._parted = 2 * self._together[movable]  # A swap leaves the two experts themselves apart.

    def _tally(self, tokens: Iterable[slice | np.ndarray]) -> np.ndarray:
        """Returns how often a token chooses both experts, as `[physical, movable]`.

        `tokens` has an entry for each of the k choices, which selects the tokens for which that choice counts.
        """
        width = len(self._movable) + 1
        cells = np.zeros((self._count + 1) * width, np.int32)
        for choices, counted in zip(self._routes, tokens, strict=True):
            np.add.at(cells, (choices[counted] * width + self._places[:, counted]).ravel(), np.int32(1))
        return cells.reshape(-1, width)[:-1, :-1].copy()

    def _tally_where(self, mask: np.ndarray) -> np.ndarray:
        """Tallies the choices in `mask`, which is `[k, tokens]`."""
        # A mask is mostly true where there are many homes, and mostly false otherwise, so the rarer side is counted.
        if np.count_nonzero(mask) > mask.size / 2:
            return self._together - self._tally(map(np.flatnonzero, ~mask))
        return self._tally(map(np.flatnonzero, mask))

    def pairs_joined(self, home: np.ndarray) -> np.ndarray:
        """Returns how many more pairs of one token's choices would share a home."""
        pull = _by_home(self._together, home)
        current = home[self._movable]
        staying = pull[current, np.arange(len(current))] - self._tokens_of
        moving = pull - staying
        gain = moving[current]
        gain += np.ascontiguousarray(moving.T).take(current, 1)  # This is several times as fast as adding `gain.T`.
        gain -= self._parted
        return gain

    def visits_saved(self, home: np.ndarray) -> np.ndarray:
        """Returns how many fewer homes the tokens would visit."""
        visited = np.append(home, -1).astype(np.int16).take(self._routes)
        has_company, is_repeat = np.zeros((2, *visited.shape), bool)
        for earlier, later in itertools.combinations(range(len(visited)), 2):
            same = visited[earlier] == visited[later]
            has_company[earlier] |= same
            is_repeat[later] |= same
        newcomers = self._tokens_of - _by_home(self._tally_where(~is_repeat), home)
        alone = self._tally_where(~(has_company | is_repeat))[self._movable]
        # An expert frees the tokens that it alone brought to its home, but not those that also have the other expert.
        gain = alone.diagonal()[:, None] - alone - newcomers[home[self._movable]]
        return gain + gain.T


def _by_home(figures: np.ndarray, home: np.ndarray) -> np.ndarray:
    """Sums rows by their home. All homes are equally full."""
    return figures[np.argsort(home, kind="stable")].reshape(home.max() + 1, -1, figures.shape[1]).sum(1, np.int32)
