"""Runs a collective: it flattens the caller's tensor, runs the chosen algorithm, and gives the result its shape."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.futures import Future

from ..comm.groups import HierarchicalGroup
from ..comm.topology import Topology
from .background import run_behind, run_now
from .call import Call
from .choice import choose
from .executor import run_steps
from .native import start_native
from .rounding import Rounding, rank_noise


def hierarchy_of(topology: Topology | HierarchicalGroup) -> HierarchicalGroup:
    if not isinstance(topology, Topology | HierarchicalGroup):
        raise TypeError(f"expected a Topology, or a part of one such as topology.replicas, not {topology!r}")
    return topology.all_ranks if isinstance(topology, Topology) else topology


def launch(
    call: Call,
    tensor: Tensor,
    topology: Topology | HierarchicalGroup,
    async_op: bool,
    check: bool,
    generator: torch.Generator | None = None,
) -> Tensor | Future[Tensor]:
    hierarchy = hierarchy_of(topology)
    group = hierarchy.flat
    if check:
        shape, dtype = getattr(tensor, "shape", None), getattr(tensor, "dtype", None)  # It may not be a tensor.
        group.require_same("collectives", {**vars(call), "shape": shape, "dtype": dtype})
    call.check(tensor, group)
    if group.size > 1:
        group.connect()  # This must not be left to the thread that may run the steps.
    call = dataclasses.replace(call, algorithm=_algorithm(call, tensor, hierarchy))
    noise = rank_noise(generator, group.ranks[group.rank], tensor.device) if call.stochastic_rounding else None
    wire = None if call.wire_dtype is None else Rounding(call.wire_dtype, noise)

    def start() -> Callable[[], Tensor]:
        flat = _flattened(call, tensor.detach(), hierarchy)
        if group.size == 1 or not len(flat):
            run = flat.clone if call.collective in ("all_gather", "reduce_scatter", "all_to_all") else flat.detach
        elif call.algorithm == "native":
            run = start_native(call, flat, group)
        else:
            run = functools.partial(run_steps, call, flat, hierarchy, wire)

        def finish() -> Tensor:
            try:
                result = run()
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise group.lost_rank(f"{call.collective} ({call.algorithm})", error) from error
            return _shaped(call, result, tensor, hierarchy)

        return finish

    return run_behind(start, tensor, group) if async_op else run_now(start, tensor, group)


def _algorithm(call: Call, tensor: Tensor, hierarchy: HierarchicalGroup) -> str:
    group = hierarchy.flat
    links = hierarchy.links
    algorithm = call.algorithm
    on_nccl = "cuda:nccl" in group.backends
    can_send = not (tensor.is_cuda and group.uses_gloo and not on_nccl)
    if algorithm == "auto":
        backend = "gloo" if tensor.is_cpu else "nccl"
        if links is not None and links.backend != backend:
            links = dataclasses.replace(links, backend=backend, factors=())
        size = tensor.nbytes * group.size if call.collective == "all_gather" else tensor.nbytes
        narrow_wire = call.wire_dtype is not None
        algorithm = choose(
            call.collective, size, hierarchy.node_sizes, links if can_send else None, narrow_wire=narrow_wire
        )
    if algorithm != "native" and not can_send:
        raise ValueError(f"{call.collective} ({algorithm}) sends CUDA tensors, which gloo cannot: use NCCL")
    return algorithm


def _flattened(call: Call, tensor: Tensor, hierarchy: HierarchicalGroup) -> Tensor:
    """Returns the buffer to work on, which is a view of `tensor` where that is safe, and otherwise a copy."""
    group = hierarchy.flat
    if call.collective in ("reduce_scatter", "all_to_all"):
        missing = -len(tensor) % group.size
        if missing:
            tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    elif call.collective == "reduce" and group.rank != call.root:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat if call.reduces else flat.view(torch.uint8)  # The back ends do not know every dtype.


def _shaped(call: Call, result: Tensor, tensor: Tensor, hierarchy: HierarchicalGroup) -> Tensor:
    """Gives the flat `result` its shape, and copies it into `tensor` if the collective works in place."""
    group = hierarchy.flat
    result = result.view(tensor.dtype)
    row = tensor.shape[1:]
    if call.collective == "all_gather":
        rows_per_rank = len(tensor) if tensor.ndim else 1
        return result.view(group.size * rows_per_rank, *row)
    if call.collective in ("reduce_scatter", "all_to_all"):
        padded = -(-len(tensor) // group.size)
        real = min(max(len(tensor) - group.rank * padded, 0), padded)
        senders = group.size if call.collective == "all_to_all" else 1
        return result.view(senders, padded, *row)[:, :real].flatten(0, 1)
    if result.data_ptr() != tensor.data_ptr() and (call.collective != "reduce" or group.rank == call.root):
        tensor.detach().copy_(result.view(tensor.shape))
    return tensor
