"""A layer's sampled calls, spread over the ranks of another cluster, which take the recorded ranks' routes in turn."""

import itertools

import numpy as np

from ...routing.capacity import capacity
from ..traces.trace import Sample
from .calls import Calls

# So few routes are enough, because they only say how often choices share a rank. The loads say how many there are.
_MOST_TOKENS = 32768
_DRAWN_SCORES = 2**19
_MOST_LOADS = 2048  # This bounds calls times ranks.


class SampledCalls:
    """The calls that a layer's price is computed from.

    `samples` has a list for each recorded rank. A sample without ids has the loads of a whole group, and no tokens.
    A source is the recorded ranks that one member of the new group stands for. `factor` is a capacity factor, or None.
    """

    def __init__(self, samples: list[list[Sample]], calls: Calls, ranks: int) -> None:
        sources = [list(itertools.chain(*samples[first::ranks])) for first in range(min(ranks, len(samples)))]
        self._calls = calls
        self._ranks = ranks
        self.has_routes = sources[0][0].ids.size > 0
        self.source_of_member = np.arange(ranks) % len(sources)
        self._loads = [np.array([sample.load for sample in source], float) for source in sources]
        if self.has_routes:
            self._tokens = [np.array([sample.tokens for sample in source]) for source in sources]
            #: The routes are `[source, token, k]`, with -1 for no expert.
            self.routes = _some_routes(sources)
        else:
            self._loads = [load / ranks for load in self._loads]
            self._tokens = [load.sum(1) / calls.wire.top_k for load in self._loads]
            self.routes = _independent_routes(self._loads[0].sum(0), calls.wire.top_k)[None]
        self._kept_by_factor: dict[float, list[np.ndarray]] = {}

    def _kept(self, factor: float | None) -> list[np.ndarray]:
        """Returns the choices that the capacity lets through, as `[call, expert]` for each source."""
        if factor is None:
            return self._loads
        if factor not in self._kept_by_factor:
            top_k, experts = self._calls.wire.top_k, self._loads[0].shape[1]
            self._kept_by_factor[factor] = [
                np.minimum(load, [[capacity(factor, count, top_k, experts)] for count in tokens.tolist()])
                for load, tokens in zip(self._loads, self._tokens, strict=True)
            ]
        return self._kept_by_factor[factor]

    def mean_load(self, factor: float | None) -> np.ndarray:
        """Returns the choices of a mean call that the capacity lets through, as `[source, expert]`."""
        pairs = zip(self._kept(factor), self._tokens, strict=True)
        return np.array([kept.sum(0) * (self._calls.tokens / tokens.sum()) for kept, tokens in pairs])

    def kept_routes(self, factor: float | None) -> np.ndarray:
        """Returns the routes with as many choices dropped as the loads say, at random, since a sample has no gates."""
        if factor is None:
            return self.routes
        survival = (self.mean_load(factor) / np.maximum(self.mean_load(None), 1e-30)).astype(np.float32)
        odds = np.array([by_expert.take(ids) for by_expert, ids in zip(survival, self.routes, strict=True)])
        return np.where(np.random.default_rng(0).random(odds.shape, np.float32) < odds, self.routes, -1)

    def group_loads(self, factor: float | None) -> np.ndarray:
        """Returns the loads of the whole group, as `[call, expert]`. All ranks have sampled the same calls."""
        members = np.bincount(self.source_of_member)
        common_calls = min(map(len, self._loads))

        def over_members(by_source: list[np.ndarray]) -> np.ndarray:
            return np.asarray(
                sum(count * values[:common_calls] for count, values in zip(members, by_source, strict=True))
            )

        loads, tokens = over_members(self._kept(factor)), over_members(self._tokens)
        is_recorded = self.has_routes and not self._calls.is_resized
        scale = 1 if is_recorded else self._calls.tokens * self._ranks / np.mean(tokens)
        most_calls = max(_MOST_LOADS // self._ranks, 1)
        # A call with more tokens than were recorded is several recorded ones, which evens out their chance swings.
        members_per_source = members.mean() if self.has_routes else 1
        parts = round(min(scale * members_per_source, 1e9))
        if parts <= 1:
            return loads[:most_calls] * scale
        odds = np.full(common_calls, 1 / common_calls)
        picks = np.random.default_rng(0).multinomial(parts, odds, min(most_calls, common_calls))
        # The loads are scaled to the mean call's tokens, or a lucky draw of long calls would count as work.
        return picks @ loads * (scale * np.mean(tokens) * len(picks) / np.sum(picks @ tokens))


def _some_routes(sources: list[list[Sample]]) -> np.ndarray:
    """Returns `[source, token, k]`, with an equal share of each sample's tokens."""
    sampled_tokens = [sum(len(sample.ids) for sample in source) for source in sources]
    length = min(_MOST_TOKENS // len(sources), max(sampled_tokens))
    top_k = max(sample.ids.shape[1] for source in sources for sample in source)
    routes = np.full((len(sources), length, top_k), -1, np.int32)
    for chosen, source, tokens in zip(routes, sources, sampled_tokens, strict=True):
        share = min(length / tokens, 1)
        start = 0
        for sample in source:
            # A sample's tokens are spread over its call, so its first few are too.
            count = min(max(int(len(sample.ids) * share), 1), length - start)
            ids = sample.ids[:count]
            chosen[start : start + len(ids), : ids.shape[1]] = ids
            start += len(ids)
    return routes


def _independent_routes(load: np.ndarray, top_k: int) -> np.ndarray:
    """Returns routes to `top_k` different experts, each chosen as often as `load` says, whatever the others are."""
    odds = load * (top_k / load.sum())
    tokens = max(_DRAWN_SCORES // len(load), 1)
    generator = np.random.default_rng(0)
    # This is systematic sampling. With the odds laid end to end, points that are 1 apart hit different experts.
    order = generator.permuted(np.tile(np.arange(len(load), dtype=np.int32), (tokens, 1)), axis=1).ravel()
    points = np.arange(tokens * top_k).reshape(tokens, top_k) + generator.random((tokens, 1))
    return order[np.searchsorted(odds[order].cumsum(), points, "right").clip(max=len(order) - 1)]
