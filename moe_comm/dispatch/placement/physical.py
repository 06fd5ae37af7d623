"""Turning a router's choices into the physical experts that serve them.

Every rank has equally many slots for physical experts, which are numbered through the ranks. After `to_physical`,
dispatch knows only those.
"""

import functools

import torch
from torch import Tensor

from .expert_map import ExpertMap, instances


def to_physical(expert_map: ExpertMap, ids: Tensor, rank: int) -> Tensor:
    """Gives an expert's instances its tokens in turn. Ids out of range stay harmless until they are reported."""
    physical, counts = _physical_table(expert_map, ids.device)
    rows = ids.clamp(-1, len(physical) - 2)
    if physical.shape[1] == 1:
        return physical[rows, 0]
    turns = torch.arange(rank, rank + len(ids), device=ids.device)[:, None]
    return physical[rows, turns % counts[rows]]


@functools.lru_cache(1024)  # Copying the table to a GPU at each call would stall the host.
def _physical_table(expert_map: ExpertMap, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each logical expert's physical ones, and how many it has. The last row serves the id -1."""
    by_expert: list[list[int]] = [[] for _ in instances(expert_map)]
    for number, expert in enumerate(expert for held in expert_map for expert in held):
        by_expert[expert].append(number)
    by_expert.append([-1])
    most = max(map(len, by_expert))
    table = [physical + [-1] * (most - len(physical)) for physical in by_expert]
    counts = list(map(len, by_expert))
    return torch.tensor(table, dtype=torch.int32, device=device), torch.tensor(counts, device=device)
