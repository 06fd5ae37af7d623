"""What swapping two physical experts between their homes, nodes or ranks, would gain for a sample of tokens."""

import numpy as np


class ExpertAffinity:
    """`routes` is `[tokens, k]` of `count` physical experts, or -1. Gains are `[count, count]`, given their homes."""

    def __init__(self, routes: np.ndarray, count: int) -> None:
        self._count, self._shape = count, routes.shape
        self._token, self._column = np.nonzero(routes >= 0)
        self._expert = routes[self._token, self._column]
        # For each choice, its cells with each choice of the same token. A last column takes the -1s.
        self._pairs = self._expert[:, None] * (count + 1) + routes[self._token] % (count + 1)
        self._together = self._by_pair(self._pairs) * (1 - np.eye(count))

    def _by_pair(self, pairs: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        cells = np.bincount(pairs.ravel(), weights, self._count * (self._count + 1))
        return cells.reshape(self._count, -1)[:, :-1]

    def pairs_joined(self, home: np.ndarray) -> np.ndarray:
        """How many more pairs of one token's choices would share a home."""
        pull = self._together @ np.eye(home.max() + 1)[home]
        gain = pull[:, home] - pull[np.arange(self._count), home, None] - self._together
        return gain + gain.T

    def visits_saved(self, home: np.ndarray) -> np.ndarray:
        """How many fewer homes the tokens would visit."""
        cell = self._token * (home.max() + 1) + home[self._expert]
        company = np.bincount(cell)[cell]  # the token's choices in the same home, this one included
        shares = np.zeros(self._shape)
        shares[self._token, self._column] = 1 / company  # They add up to 1 for each home that a token visits.
        visiting = self._by_pair(self._pairs, shares[self._token].ravel()) @ np.eye(home.max() + 1)[home]
        newcomers = np.bincount(self._expert, minlength=self._count)[:, None] - visiting
        freed = np.bincount(self._expert[company == 1], minlength=self._count)
        # A token that has both physical experts of a swap is not freed by it.
        gain = freed[:, None] - newcomers[:, home] - self._by_pair(self._pairs[company == 1])
        return gain + gain.T
