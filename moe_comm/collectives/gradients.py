"""Averaging buckets of gradients while backward goes on, for DDP and for the experts' replicas."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future

from ..distributed.groups import HierarchicalGroup
from ..distributed.topology import Topology
from .call import Call
from .launch import hierarchy_of
from .operations import all_reduce


@dataclass(frozen=True, kw_only=True)
class ReductionConfig:
    """How gradients are averaged. The fields are arguments of `all_reduce`."""

    algorithm: str = "auto"
    wire_dtype: torch.dtype | None = None
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        Call("all_reduce", **vars(self))


class BucketAverager:
    """The state of `ddp_hook`. Every rank must build it, as it compares `config` between them."""

    def __init__(self, topology: Topology | HierarchicalGroup, config: ReductionConfig | None = None) -> None:
        self.hierarchy, self.config = hierarchy_of(topology), config or ReductionConfig()
        is_valid = isinstance(self.config, ReductionConfig)
        self.hierarchy.flat.require_same("ReductionConfig", vars(self.config) if is_valid else {"type": repr(config)})
        if not is_valid:
            raise ValueError(f"config must be a ReductionConfig, not {config!r}")
        # Its own, so that rounding takes no numbers away from dropout.
        self._generator = torch.Generator("cpu").manual_seed(torch.initial_seed())

    def start(self, bucket: Tensor) -> Future[Tensor]:
        """Starts averaging `bucket` in place."""
        return all_reduce(
            bucket, self.hierarchy, op="avg", generator=self._generator, async_op=True, **vars(self.config)
        )


def ddp_hook(state: BucketAverager, bucket: dist.GradBucket) -> Future[Tensor]:
    """For `ddp.register_comm_hook(BucketAverager(topology), ddp_hook)`."""
    if bucket.buffer().is_sparse:
        group: Any = state.hierarchy.flat.process_group
        return allreduce_hook(group, bucket)
    return state.start(bucket.buffer())
