"""The six collectives."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..comm.groups import HierarchicalGroup
from ..comm.topology import Topology
from .call import Call
from .launch import launch

#: A tensor, or with `async_op` a future of one.
Result = Any
F = TypeVar("F", bound=Callable[..., Any])

_ARGUMENTS = {
    "tensor": "A dense tensor, of one shape and dtype on all ranks.",
    "topology": "A `Topology`, for all its ranks, or a part of one such as `topology.replicas`.",
    "algorithm": '`"auto"`, or a name in `ALGORITHMS`.',
    "op": '`"sum"`, `"avg"`, `"min"` or `"max"`.',
    "root": "A place among the ranks that take part.",
    "wire_dtype": "`torch.bfloat16` sends bf16, and sums in fp32.",
    "stochastic_rounding": "Rounds to the wire's dtype without bias.",
    "generator": "A CPU generator to seed that rounding from. By default, torch's own.",
    "async_op": "Gives a `torch.futures.Future` of the result at once. Leave the tensor alone until its `wait()`.",
    "check": "First compares the arguments and shapes between ranks, and raises on all if they differ. Slow.",
}


def _documented(collective: F) -> F:
    """Adds what the six have in common to the docstring, so that `help` shows it with each."""
    arguments = "".join(f"\n    {name}: {_ARGUMENTS[name]}" for name in inspect.signature(collective).parameters)
    collective.__doc__ = (
        f"{inspect.getdoc(collective)}\n\nAll ranks make the same calls in the same order. It is not differentiable."
        f"\n\nArgs:{arguments}\n\nRaises:\n    ValueError: If an argument does not suit the tensor or the ranks."
        "\n    torch.distributed.DistError: If a rank has died, or did not arrive in time."
    )
    return collective


@_documented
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


@_documented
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
    call = Call("reduce", algorithm, op, root, wire_dtype=wire_dtype, stochastic_rounding=stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


@_documented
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
    call = Call("all_reduce", algorithm, op, wire_dtype=wire_dtype, stochastic_rounding=stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


@_documented
def all_gather(
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    *,
    algorithm: str = "auto",
    async_op: bool = False,
    check: bool = False,
) -> Result:
    """Returns all ranks' tensors, joined along the first dimension: `[ranks * rows, ...]`."""
    return launch(Call("all_gather", algorithm), tensor, topology, async_op, check)


@_documented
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
    call = Call("reduce_scatter", algorithm, op, wire_dtype=wire_dtype, stochastic_rounding=stochastic_rounding)
    return launch(call, tensor, topology, async_op, check, generator)


@_documented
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
