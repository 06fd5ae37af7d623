"""Times the collectives over a range of sizes, and checks their results."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import collectives
from ..._util.validation import require_positive_int
from ...comm.failures import raising_together
from ...comm.groups import Group, HierarchicalGroup
from ...comm.topology import Topology
from ...links import LinkProfile
from ...pricing.fit import Timing, fit_links
from .measure import largest, median_seconds

# Calls are timed back to back, as nccl-tests does, so that the barrier before them counts for little.
_SECONDS_PER_ROUND = 0.06
_MOST_REPEATS = 50


class Result(NamedTuple):
    timing: Timing
    is_correct: bool


def sizes_between(smallest: int, largest: int, factor: int) -> list[int]:
    require_positive_int(**{"the smallest size": smallest})
    if largest < smallest or factor < 2:
        raise ValueError(f"sizes cannot rise from {smallest} to {largest} bytes by a factor of {factor}")
    sizes = [smallest]
    while sizes[-1] * factor <= largest:
        sizes.append(sizes[-1] * factor)
    return sizes


def sweep(
    topology: Topology, cases: Sequence[tuple[str, str]], sizes: Sequence[int], dtype: torch.dtype, rounds: int
) -> Iterator[Result]:
    """Measures each pair of a collective and an algorithm, at each size. All ranks get the same results."""
    require_positive_int(rounds=rounds)
    settings = {"cases": list(cases), "sizes": list(sizes), "dtype": dtype, "rounds": rounds}
    topology.world.require_same("bench collectives", settings)
    for collective, algorithm in cases:
        for size in sizes:
            yield _measure(collective, algorithm, size, topology.all_ranks, dtype, topology.device, rounds)


def sweep_inside_nodes(topology: Topology, sizes: Sequence[int], dtype: torch.dtype, rounds: int) -> Iterator[Result]:
    """Measures the links inside a node alone, since the network's time hides theirs in the other results."""
    if topology.all_ranks.has_two_hops:
        inside = topology.all_ranks.inside_node
        node = HierarchicalGroup(inside, inside, Group(ranks=(topology.rank,)), (inside.size,))
        for size in sizes:
            yield _measure("all_reduce", "pairwise", size, node, dtype, topology.device, rounds)


def fitted_links(results: Sequence[Result], topology: Topology) -> LinkProfile:
    """Returns the profile that fits the results. Rank 0 fits for all, as the last digit can differ between CPUs."""
    links = None
    if topology.rank == 0:
        backend = "nccl" if topology.device.type == "cuda" else "gloo"
        links = fit_links([result.timing for result in results], backend)
    return topology.world.gather_objects(links)[0]


def save_on_every_node(links: LinkProfile, path: str, topology: Topology) -> None:
    """Has each node's first rank write the profile. If nodes share a file system, they all write the same text."""
    with raising_together(topology.world, ValueError):
        if topology.node_of_rank.index(topology.node_of_rank[topology.rank]) == topology.rank:
            try:
                links.save(path)
            except OSError as error:
                raise ValueError(
                    f"rank {topology.rank} cannot write {path}: {error}. The profile was {json.dumps(links.as_dict())}"
                ) from error


def _measure(
    collective: str,
    algorithm: str,
    size: int,
    hierarchy: HierarchicalGroup,
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
) -> Result:
    group = hierarchy.flat
    block = max(size // (dtype.itemsize * group.size), 1)
    tensor = _pattern(block if collective == "all_gather" else block * group.size, group.rank, dtype, device)
    run = functools.partial(getattr(collectives, collective), topology=hierarchy, algorithm=algorithm)
    is_wrong = not torch.equal(run(tensor.clone()), _expected(collective, tensor, group))  # This also warms up.
    tensor.zero_()  # Sums in place would grow without end.

    def seconds_per_call(repeats: int, rounds: int) -> float:
        def calls() -> None:
            for _ in range(repeats):
                run(tensor)

        return median_seconds({"calls": calls}, device, rounds, warm_up=0)["calls"] / repeats

    repeats = min(math.ceil(_SECONDS_PER_ROUND / seconds_per_call(1, 1)), _MOST_REPEATS)
    size = block * group.size * dtype.itemsize
    timing = Timing(collective, algorithm, size, hierarchy.node_sizes, seconds_per_call(repeats, rounds))
    return Result(timing, is_correct=not largest(is_wrong, device))


def _pattern(length: int, rank: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns whole numbers that differ by rank and place, and cancel so that even bf16 holds their sums exactly."""
    period = torch.arange(251, device=device)
    values = (period + 1) * (rank // 2 + 1) % 251 % 7 - 3
    if rank % 2:  # An odd rank cancels the even one before it.
        values = -values
    values[rank % 251] += 1  # The sum still shows whether each rank took part.
    return values.to(dtype).repeat(math.ceil(length / len(period)))[:length]


def _expected(collective: str, tensor: Tensor, group: Group) -> Tensor:
    inputs = (_pattern(len(tensor), rank, tensor.dtype, tensor.device) for rank in range(group.size))
    if collective == "broadcast":
        return next(inputs)
    if collective == "all_gather":
        return torch.cat(list(inputs))
    if collective == "all_to_all":
        return torch.cat([theirs.chunk(group.size)[group.rank].clone() for theirs in inputs])
    if collective == "reduce" and group.rank != 0:
        return tensor
    total = functools.reduce(torch.add, inputs)
    return total.chunk(group.size)[group.rank] if collective == "reduce_scatter" else total
