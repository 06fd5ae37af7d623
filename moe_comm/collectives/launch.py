"""From a caller's tensor to a flat buffer and back, round the algorithm that is chosen."""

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
        shape, dtype = getattr(tensor, "shape", None), getattr(tensor, "dtype", None)
        group.require_same("collectives", {**vars(call), "shape": shape, "dtype": dtype})
    call.check(tensor, group)
    if group.size > 1:
        group.connect()  # Here, and not on the thread that may run the steps.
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
    group, links, algorithm = hierarchy.flat, hierarchy.links, call.algorithm
    on_nccl = "cuda:nccl" in group.backends
    can_send = not (tensor.is_cuda and group.uses_gloo and not on_nccl)
    if algorithm == "auto":
        backend = "gloo" if tensor.is_cpu else "nccl"
        if links is not None and links.backend != backend:
            links = dataclasses.replace(links, backend=backend, factors=())
        size = tensor.nbytes * (group.size if call.collective == "all_gather" else 1)
        narrow_wire = call.wire_dtype is not None
        algorithm = choose(
            call.collective, size, hierarchy.node_sizes, links if can_send else None, narrow_wire=narrow_wire
        )
    if algorithm != "native" and not can_send:
        raise ValueError(f"{call.collective} ({algorithm}) sends CUDA tensors, which gloo cannot: use NCCL")
    return algorithm


def _flattened(call: Call, tensor: Tensor, hierarchy: HierarchicalGroup) -> Tensor:
    """A view where that is safe, and otherwise a copy."""
    group = hierarchy.flat
    if call.collective in ("reduce_scatter", "all_to_all") and (missing := -len(tensor) % group.size):
        tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    elif call.collective == "reduce" and group.rank != call.root:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat if call.reduces else flat.view(torch.uint8)  # The back ends do not know every dtype.


def _shaped(call: Call, result: Tensor, tensor: Tensor, hierarchy: HierarchicalGroup) -> Tensor:
    group, result = hierarchy.flat, result.view(tensor.dtype)
    row = tensor.shape[1:]
    if call.collective == "all_gather":
        return result.view(group.size * (len(tensor) if tensor.ndim else 1), *row)
    if call.collective in ("reduce_scatter", "all_to_all"):
        padded = -(-len(tensor) // group.size)
        own = min(max(len(tensor) - group.rank * padded, 0), padded)
        return result.view(group.size if call.collective == "all_to_all" else 1, padded, *row)[:, :own].flatten(0, 1)
    if result.data_ptr() != tensor.data_ptr() and (call.collective != "reduce" or group.rank == call.root):
        tensor.detach().copy_(result.view(tensor.shape))
    return tensor
