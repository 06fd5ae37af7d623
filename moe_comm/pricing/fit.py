"""The link profile that explains a set of measured times best."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..links import Link, LinkProfile
from .algorithms import segments_of
from .alpha_beta import Loads, price, traffic_of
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

    The links are fitted to the algorithms whose steps are known. Then each algorithm gets a factor for what the model
    leaves out, such as its sums and copies.
    """
    stepped = [timing for timing in timings if timing.algorithm != "native" and sum(timing.nodes) > 1]
    if not stepped:
        raise ValueError("fitting a link profile needs 2 or more ranks, and an algorithm other than native")
    per_timing = [timing.loads(backend) for timing in stepped]
    loads = Loads(*np.concatenate(per_timing, axis=1))
    owner = np.repeat(np.arange(len(stepped)), [len(own.node_bytes) for own in per_timing])
    sizes, measured = np.array([(timing.size, timing.seconds) for timing in stepped]).T
    uses_inside, uses_across = loads.inside_messages.any(), loads.across_messages.any()

    def profile(values: np.ndarray, ports: int, overlap: float) -> LinkProfile:
        inside, across = (Link(*pair) for pair in values.reshape(2, 2).tolist())
        if uses_inside:  # Beside a slow network's bytes its latency hardly shows, but it is not the shorter one.
            across = Link(max(inside.latency, across.latency), across.bandwidth)
        inside, across = inside if uses_inside else across, across if uses_across else inside
        return LinkProfile(inside, across, ports, backend, overlap)

    def misfit(links: LinkProfile) -> float:
        return _misfit(np.bincount(owner, loads.seconds(links, sizes[owner])), measured, sizes)

    def best_with(ports: int, overlap: float) -> LinkProfile:
        guess = np.array([measured.min() / 2, (sizes / measured).max(), measured.min() / 2, (sizes / measured).mean()])
        return profile(_descend(lambda values: misfit(profile(values, ports, overlap)), guess), ports, overlap)

    nodes = max((timing.nodes for timing in stepped), key=sum)
    port_counts = [ports for ports in range(1, max(nodes) + 1) if max(nodes) % ports == 0]
    candidates = [
        _with_factors(min((best_with(ports, overlap) for ports in port_counts), key=misfit), timings, nodes)
        for overlap in (0.0, 0.5, 1.0)
    ]
    return min(candidates, key=lambda links: _misfit_of(links, stepped))


def _with_factors(links: LinkProfile, timings: Sequence[Timing], nodes: Nodes) -> LinkProfile:
    cases: dict[str, list[Timing]] = {}
    for timing in timings:
        if timing.nodes == nodes:
            cases.setdefault(f"{timing.collective}.{timing.algorithm}", []).append(timing)
    links = dataclasses.replace(links, factors_for=nodes)
    return dataclasses.replace(links, factors=tuple((case, _factor(case, own, links)) for case, own in cases.items()))


def _factor(case: str, timings: list[Timing], links: LinkProfile) -> float:
    def misfit(factor: np.ndarray) -> float:
        return _misfit_of(dataclasses.replace(links, factors=((case, factor.item()),)), timings)

    return _descend(misfit, np.ones(1)).item()


def _misfit_of(links: LinkProfile, timings: list[Timing]) -> float:
    return _misfit(*np.array([(timing.predicted(links), timing.seconds, timing.size) for timing in timings]).T)


def _misfit(predicted: np.ndarray, measured: np.ndarray, sizes: np.ndarray) -> float:
    """Buffers under 1 MiB count for less: their times vary most."""
    return float(np.average(np.log(predicted / measured) ** 2, weights=np.minimum(sizes, 2**20)))


def _descend(loss: Callable[[np.ndarray], float], values: np.ndarray) -> np.ndarray:
    """A search in ever smaller ratios, as the values are positive and the loss has corners. To 4 digits."""
    moves = np.array(list(itertools.product((0, -1, 1), repeat=len(values))))
    moves = moves[np.count_nonzero(moves, axis=1) <= 2]
    for ratio in 4 ** (0.5 ** np.arange(12)):
        for _ in range(10):
            values, before = min(values * ratio**moves, key=loss), values
            if (values == before).all():
                break
    return np.array([float(f"{value:.4g}") for value in values])
