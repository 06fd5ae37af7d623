"""The link profile that explains a set of measured times best."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..links import Link, LinkProfile
from .algorithms import segments_of
from .cost import Loads, price, traffic_of
from .steps import Nodes


class Timing(NamedTuple):
    collective: str
    algorithm: str
    size: int
    nodes: Nodes
    seconds: float

    def loads(self, backend: str) -> Loads:
        how = self.collective, self.algorithm, self.nodes
        return traffic_of(*how, segments_of(*how, self.size, backend))[0]

    def predicted(self, links: LinkProfile) -> float:
        return price(self.collective, self.algorithm, self.size, self.nodes, links).seconds


def fit_links(timings: Sequence[Timing], backend: str) -> LinkProfile:
    """Minimises relative errors. A tier that no timing uses gets the other one's figures.

    The links are fitted to the algorithms whose steps are known, and then a factor to each native collective.
    """
    stepped = [timing for timing in timings if timing.algorithm != "native" and sum(timing.nodes) > 1]
    if len({timing.size for timing in stepped}) < 2:
        raise ValueError("fitting a link profile needs 2 or more ranks and sizes, and an algorithm other than native")
    per_timing = [timing.loads(backend) for timing in stepped]
    loads = Loads(*np.concatenate(per_timing, axis=1))
    owner = np.repeat(np.arange(len(stepped)), [len(own.node_bytes) for own in per_timing])
    sizes, measured = np.array([(timing.size, timing.seconds) for timing in stepped]).T

    def profile(values: np.ndarray, ports: int) -> LinkProfile:
        inside, across = (Link(*pair) for pair in values.reshape(2, 2).tolist())
        uses_inside, uses_across = loads.inside_messages.any(), loads.across_messages.any()
        return LinkProfile(inside if uses_inside else across, across if uses_across else inside, ports, backend)

    def misfit(links: LinkProfile) -> float:
        return _misfit(np.bincount(owner, loads.seconds(links, sizes[owner])), measured, sizes)

    def best_with(ports: int) -> LinkProfile:
        guess = [measured.min() / 2, (sizes / measured).max(), measured.min() / 2, np.median(sizes / measured)]
        return profile(_descend(lambda values: misfit(profile(values, ports)), np.array(guess)), ports)

    per_node = max(max(timing.nodes) for timing in stepped)
    links = min((best_with(ports) for ports in range(1, per_node + 1) if per_node % ports == 0), key=misfit)
    native = [timing for timing in timings if timing.algorithm == "native" and sum(timing.nodes) > 1]
    factors = tuple(
        (collective, _native_factor([timing for timing in native if timing.collective == collective], links))
        for collective in {timing.collective for timing in native}
    )
    return dataclasses.replace(links, native_factors=factors)


def _native_factor(timings: list[Timing], links: LinkProfile) -> float:
    sizes, measured = np.array([(timing.size, timing.seconds) for timing in timings]).T

    def misfit(factor: np.ndarray) -> float:
        trial = dataclasses.replace(links, native_factors=((timings[0].collective, factor.item()),))
        return _misfit(np.array([timing.predicted(trial) for timing in timings]), measured, sizes)

    return _descend(misfit, np.ones(1)).item()


def _misfit(predicted: np.ndarray, measured: np.ndarray, sizes: np.ndarray) -> float:
    """Large messages count for more: their times vary least, and they are where the time of a step goes."""
    return float(np.average(np.log(predicted / measured) ** 2, weights=np.sqrt(sizes)))


def _descend(loss: Callable[[np.ndarray], float], values: np.ndarray) -> np.ndarray:
    """A search in ever smaller ratios, as the values are positive and the loss has corners. To 4 digits."""
    moves = np.array(list(itertools.product((0, -1, 1), repeat=len(values))))
    for ratio in np.repeat(4 ** (0.5 ** np.arange(12)), 5):
        values = min(values * ratio**moves, key=loss)
    return np.array([float(f"{value:.4g}") for value in values])
