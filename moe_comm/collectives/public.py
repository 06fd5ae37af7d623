"""The public names of `moe_comm.collectives`, which are loaded on first use since they import torch."""

from ..pricing.algorithms import ALGORITHMS
from ..pricing.alpha_beta import Price, all_to_all_seconds, price
from .choice import choose
from .gradients import BucketAverager, ReductionConfig, ddp_hook
from .operations import all_gather, all_reduce, all_to_all, broadcast, reduce, reduce_scatter

__all__ = [
    "ALGORITHMS",
    "BucketAverager",
    "Price",
    "ReductionConfig",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_seconds",
    "broadcast",
    "choose",
    "ddp_hook",
    "price",
    "reduce",
    "reduce_scatter",
]
