"""The six collectives.

Each runs over all ranks of a `Topology`, or over a part of one such as `topology.replicas`. All of those ranks must
make the same calls in the same order, with tensors of one shape and dtype. None is differentiable.

Args:
    algorithm: "auto", or a name in `ALGORITHMS`.
    op: "sum", "avg", "min" or "max".
    root: A place among the ranks that take part.
    wire_dtype: `torch.bfloat16` sends bf16, and sums in fp32.
    stochastic_rounding: Rounds to the wire without bias. The seed is drawn from `generator`, a CPU generator, or else
        from torch's own.
    async_op: Returns a `torch.futures.Future` of the result at once. Leave the tensor alone until its `wait()`.
    check: First compares the arguments and shapes between ranks, and raises on all if they differ. Slow.
"""

from typing import Any

import torch
from torch import Tensor

from ..distributed.groups import HierarchicalGroup
from ..distributed.topology import Topology
from .call import Call
from .launch import launch

#: A tensor, or with `async_op` a future of one.
Result = Any


def broadcast(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    root: int = 0,
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Overwrites every rank's `tensor` with the root's, and returns it."""
    return launch(Call("broadcast", algorithm, root=root), tensor, topology, async_op, check)


def reduce(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    op: str = "sum",
    root: int = 0,
    wire_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
    generator: torch.Generator | None = None,
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Sums into the root's `tensor`, and returns it. The other ranks' stay as they are."""
    call = Call("reduce", algorithm, op, root, wire_dtype, stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


def all_reduce(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    op: str = "sum",
    wire_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
    generator: torch.Generator | None = None,
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Sums in place, to the same bits on every rank, and returns `tensor`."""
    call = Call("all_reduce", algorithm, op, 0, wire_dtype, stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


def all_gather(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Returns all ranks' tensors, joined along the first dimension."""
    return launch(Call("all_gather", algorithm), tensor, topology, async_op, check)


def reduce_scatter(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    op: str = "sum",
    wire_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
    generator: torch.Generator | None = None,
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Returns this rank's rows of the sum. Each rank has `ceil(rows / ranks)` of them, until they run out."""
    call = Call("reduce_scatter", algorithm, op, 0, wire_dtype, stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


def all_to_all(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Returns this rank's rows of every rank's tensor, in rank order. Rows are dealt as in `reduce_scatter`."""
    return launch(Call("all_to_all", algorithm), tensor, topology, async_op, check)
