"""Averages buckets of gradients while the backward pass goes on, for DDP and for the experts' replicas."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future

from ..comm.groups import HierarchicalGroup
from ..comm.topology import Topology
from .call import Call
from .launch import hierarchy_of
from .operations import all_reduce


@dataclass(frozen=True, kw_only=True)
class ReductionConfig:
    """How buckets of gradients are averaged, by `parallelize` or by a `BucketAverager`.

    Args:
        algorithm, wire_dtype, stochastic_rounding: As for `all_reduce`.

    Raises:
        ValueError: If a value is unknown, or the three do not go together.
    """

    algorithm: str = "auto"
    wire_dtype: torch.dtype | None = None
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        Call("all_reduce", **vars(self))  # Building a call checks the values.


class BucketAverager:
    """The state of `ddp_hook`. Every rank must build it.

    Args:
        topology: A `Topology`, or the part of one that DDP averages over, such as `topology.stage`.
        config: The algorithm and the precision. By default, `ReductionConfig()`.

    Raises:
        ValueError: If `config` is not a `ReductionConfig`, or differs between the ranks.
    """

    def __init__(self, topology: Topology | HierarchicalGroup, config: ReductionConfig | None = None) -> None:
        self.hierarchy = hierarchy_of(topology)
        self.config = config or ReductionConfig()
        is_valid = isinstance(self.config, ReductionConfig)
        self.hierarchy.flat.require_same("ReductionConfig", vars(self.config) if is_valid else {"type": repr(config)})
        if not is_valid:
            raise ValueError(f"config must be a ReductionConfig, not {config!r}")
        # With a generator of its own, rounding takes no random numbers away from dropout.
        self._generator = torch.Generator("cpu").manual_seed(torch.initial_seed())

    def start(self, bucket: Tensor) -> Future[Tensor]:
        """Starts averaging `bucket` in place."""
        return all_reduce(
            bucket, self.hierarchy, op="avg", generator=self._generator, async_op=True, **vars(self.config)
        )


def ddp_hook(state: BucketAverager, bucket: dist.GradBucket) -> Future[Tensor]:
    """A communication hook for DDP. Register it with `ddp.register_comm_hook(BucketAverager(topology), ddp_hook)`.

    Args:
        state: The `BucketAverager`, which says among which ranks to average, and how.
        bucket: DDP's flat buffer of gradients.

    Returns:
        A future of the buffer, averaged in place. It fails with a `DistError` if a rank is lost.
    """
    if bucket.buffer().is_sparse:
        group: Any = state.hierarchy.flat.process_group
        return allreduce_hook(group, bucket)
    return state.start(bucket.buffer())
