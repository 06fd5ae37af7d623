"""A layer's sampled calls, spread over the ranks of another cluster. Those take the recorded ranks' routes in turn."""

import numpy as np

from ...routing.capacity import capacity
from ..traces.trace import Sample
from .calls import Calls

_MOST_TOKENS = 32768  # Routes only say how often choices share a rank. How many choices there are, the loads say.
_DRAWN_SCORES = 2**19
_MOST_LOADS = 2048  # calls times ranks


class SampledCalls:
    """`samples` is by recorded rank. Those without ids have the loads of a whole group, and no tokens."""

    def __init__(self, samples: list[list[Sample]], calls: Calls, ranks: int) -> None:
        sources = [[s for own in samples[first::ranks] for s in own] for first in range(min(ranks, len(samples)))]
        self._calls, self._ranks, self.has_routes = calls, ranks, sources[0][0].ids.size > 0
        self.source_of_member = np.arange(ranks) % len(sources)
        self._loads = [np.array([sample.load for sample in own], float) for own in sources]
        if self.has_routes:
            self._tokens = [np.array([sample.tokens for sample in own]) for own in sources]
            #: [source, token, k], with -1 for no expert
            self.routes = _some_routes(sources)
        else:
            self._loads = [load / ranks for load in self._loads]
            self._tokens = [load.sum(1) / calls.wire.top_k for load in self._loads]
            self.routes = _independent_routes(self._loads[0].sum(0), calls.wire.top_k)[None]
        self._kept_by_factor: dict[float | None, list[np.ndarray]] = {None: self._loads}

    def _kept(self, factor: float | None) -> list[np.ndarray]:
        """For each source, `[call, expert]`."""
        if factor not in self._kept_by_factor and factor is not None:
            top_k, experts = self._calls.wire.top_k, self._loads[0].shape[1]
            self._kept_by_factor[factor] = [
                np.minimum(load, [[capacity(factor, count, top_k, experts)] for count in tokens.tolist()])
                for load, tokens in zip(self._loads, self._tokens, strict=True)
            ]
        return self._kept_by_factor[factor]

    def mean_load(self, factor: float | None) -> np.ndarray:
        """`[source, expert]`: the choices of a mean call that a capacity lets through."""
        pairs = zip(self._kept(factor), self._tokens, strict=True)
        return np.array([kept.sum(0) * (self._calls.tokens / tokens.sum()) for kept, tokens in pairs])

    def kept_routes(self, factor: float | None) -> np.ndarray:
        """The loads say how many choices are dropped. Which of them, a sample without gates cannot."""
        if factor is None:
            return self.routes
        survival = self.mean_load(factor) / np.maximum(self.mean_load(None), 1e-30)
        odds = np.array([own.take(ids) for own, ids in zip(survival.astype(np.float32), self.routes, strict=True)])
        return np.where(np.random.default_rng(0).random(odds.shape, np.float32) < odds, self.routes, -1)

    def group_loads(self, factor: float | None) -> np.ndarray:
        """`[call, expert]`, over all ranks. All ranks have sampled the same calls."""
        members, common = np.bincount(self.source_of_member), min(map(len, self._loads))
        loads, tokens = (
            sum(count * own[:common] for count, own in zip(members, figure, strict=True))
            for figure in (self._kept(factor), self._tokens)
        )
        is_recorded = self.has_routes and not self._calls.is_resized
        scale = 1 if is_recorded else self._calls.tokens * self._ranks / np.mean(tokens)
        calls = max(_MOST_LOADS // self._ranks, 1)
        # A call with more tokens than were recorded is several recorded ones, which evens out their chance swings.
        parts = round(min(scale * (members.mean() if self.has_routes else 1), 1e9))
        if parts <= 1:
            return np.asarray(loads)[:calls] * scale
        picks = np.random.default_rng(0).multinomial(parts, np.full(common, 1 / common), min(calls, common))
        # A lucky draw of long calls would otherwise count as work.
        return picks @ loads * (scale * np.mean(tokens) * len(picks) / np.sum(picks @ tokens))


def _some_routes(sources: list[list[Sample]]) -> np.ndarray:
    length = min(_MOST_TOKENS // len(sources), max(sum(len(sample.ids) for sample in own) for own in sources))
    top_k = max(sample.ids.shape[1] for own in sources for sample in own)
    routes = np.full((len(sources), length, top_k), -1, np.int32)
    for chosen, own in zip(routes, sources, strict=True):
        start, share = 0, min(length / sum(len(sample.ids) for sample in own), 1)
        for sample in own:  # Its tokens are spread over its call, so the first few are too.
            ids = sample.ids[: max(int(len(sample.ids) * share), 1)][: length - start]
            chosen[start : start + len(ids), : ids.shape[1]] = ids
            start += len(ids)
    return routes


def _independent_routes(load: np.ndarray, top_k: int) -> np.ndarray:
    """Tokens that choose `top_k` different experts, each as often as `load` says, and with no regard to the others."""
    odds = load * (top_k / load.sum())
    luck, tokens = np.random.default_rng(0), max(_DRAWN_SCORES // len(load), 1)
    # Systematic sampling: with the odds laid end to end in any order, points that are 1 apart hit different experts.
    order = luck.permuted(np.tile(np.arange(len(load), dtype=np.int32), (tokens, 1)), axis=1).ravel()
    points = np.arange(tokens * top_k).reshape(tokens, top_k) + luck.random((tokens, 1))
    return order[np.searchsorted(odds[order].cumsum(), points, "right").clip(max=len(order) - 1)]
