"""Capacity: how many of one rank's tokens an expert accepts, and which."""

import math

import torch
from torch import Tensor


def capacity(factor: float, tokens: int, top_k: int, num_experts: int) -> int:
    return min(math.ceil(factor * tokens * top_k / num_experts), tokens)


def positions_in_expert(ids: Tensor, gates: Tensor) -> Tensor:
    """Returns each choice's position in its expert: the largest gate first, ties by token, and non-finite ones last."""
    priority = gates.detach().nan_to_num(-torch.inf, -torch.inf, -torch.inf).flatten()
    by_gate = priority.argsort(descending=True, stable=True)
    experts, by_expert = ids.flatten()[by_gate].sort(stable=True)
    positions = torch.arange(len(experts), device=ids.device) - torch.searchsorted(experts, experts)
    return torch.empty_like(positions).scatter_(0, by_gate[by_expert], positions).view(ids.shape)
