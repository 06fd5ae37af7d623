"""The loads of the algorithms that treat all ranks alike, on nodes of one size.

They are what counting the steps' messages gives, but that takes seconds for thousands of ranks.
"""

import numpy as np

from .steps import Nodes, staggered


def rounds_on_equal_nodes(collective: str, algorithm: str, nodes: Nodes, segments: int) -> np.ndarray | None:
    """One row for each round: the fields of `Loads`, with sizes in blocks. None if the messages must be counted."""
    if collective in ("broadcast", "reduce") or algorithm in ("tree", "root") or len(set(nodes)) > 1:
        return None
    count, size, ranks = len(nodes), nodes[0], sum(nodes)
    if algorithm == "ring":
        steps = np.tile([size > 1, size > 1, count > 1, count > 1, count > 1], (ranks - 1, 1))
    elif algorithm == "pairwise":
        steps = np.array([[size - 1, size - 1, ranks - size, ranks - size, size * (ranks - size)]])
    else:
        across = (count - 1) * (size if collective == "all_to_all" else 1)
        steps = np.array([[size - 1, (size - 1) * count, 0, 0, 0], [0, 0, count - 1, across, size * across]])
    steps = steps[steps.any(1)].astype(float)
    if collective in ("all_reduce", "all_gather"):
        steps = np.concatenate([steps, steps[::-1]]) if collective == "all_reduce" else steps[::-1]
    if segments == 1:
        return steps
    return np.array([sum(steps[number] for _, number in together) for together in staggered(len(steps), segments)])
