"""A layer's sampled calls, spread over the ranks of another cluster, which take the recorded ranks' routes in turn."""

import functools

import numpy as np

from ...pricing.dispatch import capacity
from ..traces.samples import Sample
from .affinity import physical_routes
from .calls import Calls

# So few routes are enough, because they only say how often choices share a rank. The loads say how many there are.
MOST_TOKENS = 32768
_DRAWN_SCORES = 2**19
_MOST_LOADS = 2048  # This bounds calls times ranks.


class SampledCalls:
    """The calls that a layer's price is computed from, on a group of any number of `ranks`.

    `samples` has a list for each recorded rank. A sample without ids has the loads of a whole group, and no tokens.
    A source is the recorded ranks that one member of the new group stands for. `factor` is a capacity factor, or None.
    """

    def __init__(self, samples: list[list[Sample]], calls: Calls) -> None:
        self._calls = calls
        self.has_routes = any(sample.ids.size for sample in samples[0])
        # Both arrays have all calls of the first recorded rank, then those of the second, and so on.
        self._loads = np.array([sample.load for of_rank in samples for sample in of_rank])
        self._tokens = np.array([sample.tokens for of_rank in samples for sample in of_rank], float)
        self._rank_of_call = np.repeat(np.arange(len(samples)), list(map(len, samples)))
        self._recorded_ranks = len(samples)
        if self.has_routes:
            routes = _some_routes([[sample.ids for sample in of_rank if sample.ids.size] for of_rank in samples])
        else:
            self._tokens = self._loads.sum(1) / calls.wire.top_k
            routes = _independent_routes(self._loads.sum(0), calls.wire.top_k)[None]
        #: The routes are `[recorded rank, token, k]`, with -1 for no expert. In memory, k changes slowest.
        self.routes = np.ascontiguousarray(routes.transpose(2, 0, 1), np.int16).transpose(1, 2, 0)
        self._known: dict[float | None, tuple[np.ndarray, np.ndarray]] = {}

    def source_of_member(self, ranks: int) -> np.ndarray:
        return np.arange(ranks) % self._recorded_ranks

    def _kept(self, factor: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the choices that the capacity lets through, as `[call, expert]` and as `[recorded rank, expert]`."""
        if factor not in self._known:
            kept = self._loads
            if factor is not None:
                lengths, length_of_call = np.unique(self._tokens, return_inverse=True)
                top_k, experts = self._calls.wire.top_k, kept.shape[1]
                limits = np.array([capacity(factor, tokens, top_k, experts) for tokens in lengths.tolist()], kept.dtype)
                kept = np.minimum(kept, limits[length_of_call, None])
            kept = kept.astype(float)
            self._known[factor] = (
                kept,
                np.add.reduceat(kept, self._rank_of_call.searchsorted(range(self._recorded_ranks))),
            )
        return self._known[factor]

    def mean_load(self, factor: float | None, ranks: int) -> np.ndarray:
        """Returns the choices of a mean call that the capacity lets through, as `[source, expert]`."""
        tokens = np.bincount(self._rank_of_call % ranks, self._tokens)
        return _by_source(self._kept(factor)[1], ranks) * (self._calls.tokens / tokens[:, None])

    def kept_routes(self, factor: float | None, expert_of_slot: np.ndarray | None) -> np.ndarray:
        """Returns the routes to physical experts, as `[k, recorded rank, token]`.

        As many choices are dropped as the loads say, at random, since a sample has no gates.
        """
        routes = self.routes.transpose(2, 0, 1)
        if factor is not None:
            survival = (self._kept(factor)[1] / np.maximum(self._kept(None)[1], 1e-30)).astype(np.float32)
            first_of_rank = np.arange(routes.shape[1])[:, None] * survival.shape[1]
            is_dropped = _luck(routes.shape) >= np.array([survival.take(chosen + first_of_rank) for chosen in routes])
            routes = routes | -is_dropped.view(np.int8)  # All bits set are the id -1.
        if expert_of_slot is None:
            return routes
        physical = physical_routes(expert_of_slot, routes.reshape(len(routes), -1).T)
        return np.ascontiguousarray(physical.T).reshape(routes.shape)

    def group_loads(self, factor: float | None, ranks: int) -> np.ndarray:
        """Returns the loads of the whole group, as `[call, expert]`. All ranks have sampled the same calls."""
        members = np.bincount(self.source_of_member(ranks))
        source_of_call = self._rank_of_call % ranks
        calls_of_source = np.bincount(source_of_call)
        common_calls = calls_of_source.min()
        firsts = calls_of_source.cumsum() - calls_of_source
        chosen = source_of_call.argsort(kind="stable")[firsts[:, None] + np.arange(common_calls)]  # [source, call]
        weights = members / (1 if self.has_routes else ranks)
        loads = np.einsum("s,sce->ce", weights, self._kept(factor)[0][chosen])
        tokens = weights @ self._tokens[chosen]

        is_recorded = self.has_routes and not self._calls.is_resized
        scale = 1 if is_recorded else self._calls.tokens * ranks / np.mean(tokens)
        most_calls = max(_MOST_LOADS // ranks, 1)
        # A call with more tokens than were recorded is several recorded ones, which evens out their chance swings.
        members_per_source = members.mean() if self.has_routes else 1
        parts = round(min(scale * members_per_source, 1e9))
        if parts <= 1:
            return loads[:most_calls] * scale
        picks = _picks(parts, common_calls, min(most_calls, common_calls))
        # The loads are scaled to the mean call's tokens, or a lucky draw of long calls would count as work.
        return picks @ loads * (scale * np.mean(tokens) * len(picks) / np.sum(picks @ tokens))


def rows_per_choice(routes: np.ndarray, per_rank: int, per_node: int, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the share of the choices that deduplication leaves, as `[source, rank]` and as `[source, node]`.

    `routes` is from `kept_routes`. A rank holds `per_rank` physical experts, and a node `per_node` ranks.
    """
    rank = routes // per_rank
    node = rank // per_node
    # Each recorded rank has three cells for the id -1, and three for each rank. They count the choices that are a
    # token's first in their node, the others that are its first on their rank, and the rest.
    counts = np.zeros((routes.shape[1], 1 + ranks, 3), np.intp)
    first_cells = 3 * (np.arange(len(counts))[:, None] * (1 + ranks) + 1)
    for choice in range(len(routes)):  # One choice at a time stays in the cache.
        cells = rank[choice] * np.int16(3)
        cells += (node[:choice] == node[choice]).any(0)
        cells += (rank[:choice] == rank[choice]).any(0)
        counts += np.bincount((cells + first_cells).ravel(), minlength=counts.size).reshape(counts.shape)
    first_in_node, first_on_rank, repeats = _by_source(counts[:, 1:], ranks).transpose(2, 0, 1)
    choices = first_in_node + first_on_rank + repeats
    by_node = [np.add.reduceat(by_rank, range(0, ranks, per_node), 1) for by_rank in (first_in_node, choices)]
    return _share(choices - repeats, choices), _share(*by_node)


def _share(tokens: np.ndarray, choices: np.ndarray) -> np.ndarray:
    return np.divide(tokens, choices, out=np.ones(tokens.shape), where=choices > 0)


def _by_source(by_recorded_rank: np.ndarray, ranks: int) -> np.ndarray:
    if len(by_recorded_rank) <= ranks:
        return by_recorded_rank
    return np.array([by_recorded_rank[first::ranks].sum(0) for first in range(ranks)])


@functools.lru_cache(2)
def _luck(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


@functools.lru_cache(32)
def _picks(parts: int, recorded_calls: int, calls: int) -> np.ndarray:
    """Returns how many of each new call's `parts` each recorded call supplies."""
    return np.random.default_rng(0).multinomial(parts, np.full(recorded_calls, 1 / recorded_calls), calls)


def _some_routes(by_rank: list[list[np.ndarray]]) -> np.ndarray:
    """Returns `[recorded rank, token, k]`, with an equal share of the tokens of each of a rank's samples."""
    sampled_tokens = [sum(map(len, of_rank)) for of_rank in by_rank]
    length = min(MOST_TOKENS // len(by_rank), max(sampled_tokens))
    top_k = max(ids.shape[1] for of_rank in by_rank for ids in of_rank)
    routes = np.full((len(by_rank), length, top_k), -1, np.int16)
    for chosen, of_rank, tokens in zip(routes, by_rank, sampled_tokens, strict=True):
        start = 0
        for ids in of_rank:
            # A sample's tokens are spread over its call, so its first few are too.
            count = min(max(len(ids) * length // tokens, 1), len(ids), length - start)
            chosen[start : start + count, : ids.shape[1]] = ids[:count]
            start += count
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
