"""Capacity: how many of one rank's tokens an expert accepts, and which."""

import math

import torch
from torch import Tensor


def capacity(factor: float, tokens: int, top_k: int, num_experts: int) -> int:
    return min(math.ceil(factor * tokens * top_k / num_experts), tokens)


def positions_in_expert(ids: Tensor, weights: Tensor) -> Tensor:
    """Each choice's place in its expert's queue: largest weight first, ties by position, non-finite last."""
    priority = weights.detach().nan_to_num(-torch.inf, -torch.inf, -torch.inf).flatten()
    by_weight = priority.argsort(descending=True, stable=True)
    experts, by_expert = ids.flatten()[by_weight].sort(stable=True)
    places = torch.arange(len(experts), device=ids.device) - torch.searchsorted(experts, experts)
    return torch.empty_like(places).scatter_(0, by_weight[by_expert], places).view(ids.shape)
