"""What `algorithm="auto"` stands for. It depends only on what all ranks have in common."""

import dataclasses
import functools

from ..links import Link, LinkProfile
from ..pricing.algorithms import ALGORITHMS
from ..pricing.alpha_beta import price
from ..pricing.limits import MOST_GROUP_RANKS
from ..pricing.steps import Nodes

#: How much faster another algorithm must be predicted to be, since the model is not exact, and the back end's own code
#: needs no Python between its steps.
CLEAR_GAIN = 1.2


@functools.lru_cache(maxsize=4096)
def choose(collective: str, size: int, nodes: Nodes, links: LinkProfile | None, *, narrow_wire: bool = False) -> str:
    """Picks the algorithm that a collective uses under `algorithm="auto"`.

    Args:
        collective: A key of `ALGORITHMS`.
        size, nodes: As for `price`, with `nodes` as a tuple.
        links: The link profile. Without one, the back end's own algorithm is chosen.
        narrow_wire: Whether the call has a `wire_dtype`.

    Returns:
        A name in `ALGORITHMS[collective]`.

    Raises:
        ValueError: As `price` does.
    """
    if narrow_wire:
        # The back ends cannot sum in another dtype than they send. Of our algorithms, this one has the fewest bytes
        # between nodes, and rounds each value a few times however many ranks there are.
        return "hierarchical"
    if links is None or sum(nodes) > MOST_GROUP_RANKS:
        return "native"
    if links.backend == "nccl" and links.factor(collective, "native", nodes) is None:
        return "native"  # NCCL's own algorithm is kept unless a measurement shows it to be slower.
    seconds = {name: price(collective, name, size, nodes, links).seconds for name in ALGORITHMS[collective]}
    if links.backend == "nccl":  # Measured latencies are mostly Python's, which NCCL's own steps do not pay.
        inside, across = (Link(0, link.bandwidth) for link in (links.inside_node, links.across_nodes))
        instant = dataclasses.replace(links, inside_node=inside, across_nodes=across)
        seconds["native"] = price(collective, "native", size, nodes, instant).seconds
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds["native"] > CLEAR_GAIN * seconds[best] else "native"
