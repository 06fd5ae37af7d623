"""Capacity: which of one rank's tokens an expert accepts."""

import torch
from torch import Tensor


def positions_in_expert(ids: Tensor, gates: Tensor) -> Tensor:
    """Returns each choice's position in its expert: the largest gate first, ties by token, and non-finite ones last."""
    priority = gates.detach().nan_to_num(-torch.inf, -torch.inf, -torch.inf).flatten()
    by_gate = priority.argsort(descending=True, stable=True)
    experts, by_expert = ids.flatten()[by_gate].sort(stable=True)
    positions = torch.arange(len(experts), device=ids.device) - torch.searchsorted(experts, experts)
    return torch.empty_like(positions).scatter_(0, by_gate[by_expert], positions).view(ids.shape)
