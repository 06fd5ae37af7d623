"""Reading and writing this rank's experts in a stack that may be a DTensor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..._util.dtensors import gathered
from ...comm.groups import Group
from ..weights import ExpertWeights


def require_of_this_rank(whole: DTensor, mesh: DeviceMesh) -> None:
    """Raises if `whole` was pickled on a rank with other experts. It has kept that rank's place in the mesh."""
    saved = whole.device_mesh
    if not _is_over_experts(saved) or saved.shape != mesh.shape:
        return
    saved_at, here = saved.get_coordinate(), mesh.get_coordinate()
    if saved_at is None or here is None:
        return
    is_other_part = saved_at[0] != here[0] and not whole.placements[0].is_replicate()
    if saved_at[-1] != here[-1] or is_other_part:
        raise RuntimeError(
            f"this state dict holds only the experts of another rank, number {saved_at[-1]} of its group: load each "
            "rank's own file, and save with moe_comm.save_checkpoint in future"
        )


def _is_over_experts(mesh: DeviceMesh) -> bool:
    return (mesh.mesh_dim_names or ())[1:] == ("expert",)


def require_gathered(weights: ExpertWeights) -> None:
    """Raises if `weights` are read outside their layer's pass, where FSDP keeps them sharded."""
    if isinstance(weights.up, DTensor):
        raise ValueError("experts that FSDP has sharded are gathered only while their layer runs: call the layer")


def gathered_on_host(whole: Tensor, stage: Group) -> Tensor | None:
    """Returns an entry of a state dict in the host memory of `stage`'s first rank, and None on the other ranks.

    Every rank of `stage` calls it. A stack arrives one rank's experts at a time, and never lies whole on a device.
    """
    is_first = stage.rank == 0
    if not isinstance(whole, DTensor) or not _is_cut_between_experts(whole):
        values = gathered(whole)
        return values.cpu() if is_first else None
    mesh, cut = whole.device_mesh, whole.placements[-1]
    assert isinstance(cut, Shard)
    local = held_experts(whole, mesh.size(1))
    group = mesh.get_group("expert")
    if stage.ranks[0] not in dist.get_process_group_ranks(group):
        return None
    values = torch.empty(whole.shape, dtype=whole.dtype, device="cpu" if is_first else "meta")
    for source, target in enumerate(values.chunk(group.size(), cut.dim)):
        part = local.contiguous() if source == group.rank() else local.new_empty(target.shape)
        dist.broadcast(part, group=group, group_src=source)
        target.copy_(part)
    return values if is_first else None


def held_experts(stack: Tensor, ranks: int) -> Tensor:
    """Returns all values of this rank's experts in `stack` as a plain tensor. Under FSDP, all replicas call it.

    The experts are spread over `ranks` ranks. Those are a DTensor's last mesh dimension, since FSDP puts its own first.
    """
    if not isinstance(stack, DTensor) or ranks == 1:
        return gathered(stack)
    on_device = stack.to(stack.device_mesh.device_type)  # FSDP may have offloaded it.
    assert isinstance(on_device, DTensor)
    *over_replicas, over_experts = stack.placements
    return on_device.redistribute(placements=[*(Replicate() for _ in over_replicas), over_experts]).to_local()


def _is_cut_between_experts(whole: DTensor) -> bool:
    return _is_over_experts(whole.device_mesh) and isinstance(whole.placements[-1], Shard)


@contextmanager
def overwriting(stack: Tensor, held: int) -> Iterator[Tensor]:
    """Yields a plain stack of this rank's `held` experts to fill. Of a DTensor, the rank then keeps its shard."""
    if not isinstance(stack, DTensor):
        yield stack
        return
    shard = stack.to_local()
    values = shard.new_empty(held, *stack.shape[1:])
    yield values
    mesh, cut = stack.device_mesh, stack.placements[0]
    parts = values.chunk(mesh.size(0), cut.dim)  # type: ignore[attr-defined]
    if mesh.get_local_rank(0) < len(parts):
        shard.copy_(parts[mesh.get_local_rank(0)])
