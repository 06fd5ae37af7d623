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
        segments = segments_of(self.collective, self.algorithm, self.nodes, self.size, backend)
        loads, _ = traffic_of(self.collective, self.algorithm, self.nodes, segments)
        return loads

    def predicted(self, links: LinkProfile) -> float:
        return price(self.collective, self.algorithm, self.size, self.nodes, links).seconds


def fit_links(timings: Sequence[Timing], backend: str) -> LinkProfile:
    """Returns the profile with the least relative errors. A level that no timing uses gets the other's figures.

    The links are fitted to the algorithms whose steps are known. Then each algorithm gets a factor for what the model
    leaves out, such as its sums and copies.
    """
    stepped = [timing for timing in timings if timing.algorithm != "native" and sum(timing.nodes) > 1]
    if not stepped:
        raise ValueError("fitting a link profile needs 2 or more ranks, and an algorithm other than native")
    loads_by_timing = [timing.loads(backend) for timing in stepped]
    loads = Loads(*np.concatenate(loads_by_timing, axis=1))
    timing_of_wave = np.repeat(np.arange(len(stepped)), [len(waves.node_bytes) for waves in loads_by_timing])
    sizes, measured = np.array([(timing.size, timing.seconds) for timing in stepped]).T
    uses_inside, uses_across = loads.inside_messages.any(), loads.across_messages.any()

    def profile(values: np.ndarray, ports: int, overlap: float) -> LinkProfile:
        inside, across = (Link(latency, bandwidth) for latency, bandwidth in values.reshape(2, 2).tolist())
        if not uses_inside:
            inside = across
        elif not uses_across:
            across = inside
        else:
            # The network's latency hardly shows beside its bytes, but it is never shorter than that inside a node.
            across = Link(max(inside.latency, across.latency), across.bandwidth)
        return LinkProfile(inside, across, ports_per_node=ports, backend=backend, overlap=overlap)

    def misfit(links: LinkProfile) -> float:
        predicted = np.bincount(timing_of_wave, loads.seconds(links, sizes[timing_of_wave]))
        return _misfit(predicted, measured, sizes)

    def best_with(ports: int, overlap: float) -> LinkProfile:
        latency, rates = measured.min() / 2, sizes / measured
        guess = np.array([latency, rates.max(), latency, rates.mean()])
        best = _descend(lambda values: misfit(profile(values, ports, overlap)), guess)
        return profile(best, ports, overlap)

    nodes = max((timing.nodes for timing in stepped), key=sum)
    port_counts = [ports for ports in range(1, max(nodes) + 1) if max(nodes) % ports == 0]
    candidates = []
    for overlap in (0.0, 0.5, 1.0):
        links = min((best_with(ports, overlap) for ports in port_counts), key=misfit)
        candidates.append(_with_factors(links, timings, nodes))
    return min(candidates, key=lambda links: _misfit_of(links, stepped))


def _with_factors(links: LinkProfile, timings: Sequence[Timing], nodes: Nodes) -> LinkProfile:
    by_case: dict[str, list[Timing]] = {}
    for timing in timings:
        if timing.nodes == nodes:
            by_case.setdefault(f"{timing.collective}.{timing.algorithm}", []).append(timing)
    links = dataclasses.replace(links, factors_for=nodes)
    return dataclasses.replace(links, factors=tuple((case, _factor(case, by_case[case], links)) for case in by_case))


def _factor(case: str, timings: list[Timing], links: LinkProfile) -> float:
    def misfit(factor: np.ndarray) -> float:
        return _misfit_of(dataclasses.replace(links, factors=((case, factor.item()),)), timings)

    return _descend(misfit, np.ones(1)).item()


def _misfit_of(links: LinkProfile, timings: list[Timing]) -> float:
    predicted, measured, sizes = np.array(
        [(timing.predicted(links), timing.seconds, timing.size) for timing in timings]
    ).T
    return _misfit(predicted, measured, sizes)


def _misfit(predicted: np.ndarray, measured: np.ndarray, sizes: np.ndarray) -> float:
    """Returns the mean squared log ratio. Buffers under 1 MiB count for less, because their times vary most."""
    return float(np.average(np.log(predicted / measured) ** 2, weights=np.minimum(sizes, 2**20)))


def _descend(loss: Callable[[np.ndarray], float], values: np.ndarray) -> np.ndarray:
    """Returns the values with the least loss near `values`, to 4 digits.

    The search multiplies up to two of them at a time by ever smaller ratios, since they are positive and the loss has
    corners.
    """
    moves = np.array(list(itertools.product((0, -1, 1), repeat=len(values))))
    moves = moves[np.count_nonzero(moves, axis=1) <= 2]
    for ratio in 4 ** (0.5 ** np.arange(12)):
        for _ in range(10):
            best = min(values * ratio**moves, key=loss)
            if (best == values).all():
                break
            values = best
    return np.array([float(f"{value:.4g}") for value in values])
