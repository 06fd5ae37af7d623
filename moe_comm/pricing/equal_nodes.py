"""The loads of the algorithms that treat all ranks alike, on nodes of one size.

They are what counting the steps' messages gives, but that takes seconds for thousands of ranks.
"""

import numpy as np

from .steps import Nodes, staggered


def waves_on_equal_nodes(collective: str, algorithm: str, nodes: Nodes, segments: int) -> np.ndarray | None:
    """Returns a row for each wave, with the fields of `Loads` in blocks, or None if the messages must be counted."""
    if collective in ("broadcast", "reduce") or algorithm in ("tree", "root") or len(set(nodes)) > 1:
        return None
    node_count, per_node, ranks = len(nodes), nodes[0], sum(nodes)
    near = per_node - 1
    if algorithm == "ring":
        inside = 1 if near else 0
        across = 1 if node_count > 1 else 0
        steps = np.tile([inside, inside, across, across, across], (ranks - 1, 1))
    elif algorithm == "pairwise":
        far = ranks - per_node
        steps = np.array([[near, near, far, far, per_node * far]])
    else:
        across = (node_count - 1) * (per_node if collective == "all_to_all" else 1)
        steps = np.array([[near, near * node_count, 0, 0, 0], [0, 0, node_count - 1, across, per_node * across]])
    steps = steps[steps.any(1)].astype(float)
    if collective == "all_reduce":
        steps = np.concatenate([steps, steps[::-1]])
    elif collective == "all_gather":
        steps = steps[::-1]
    if segments == 1:
        return steps
    return np.array([sum(steps[number] for _, number in wave) for wave in staggered(len(steps), segments)])
