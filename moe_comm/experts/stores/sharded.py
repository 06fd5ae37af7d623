"""Stacks that are DTensors, because FSDP or a framework has sharded them. Their type already shows the whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ..._util.dtensors import gathered, local_shard, placements_between_matrices
from ...comm.groups import Group
from ..weights import ExpertWeights
from .base import ExpertStore


class FsdpStore(ExpertStore):
    """Stacks that are cut between experts over the expert-parallel group, and cut again by FSDP over the replicas."""

    @property
    def hidden_parts(self) -> int:
        return 1

    def local_stacks(self, weights: ExpertWeights) -> ExpertWeights:
        if isinstance(weights.up, DTensor) and weights.up.device_mesh.mesh_dim_names == ("expert",):
            return weights.map(DTensor.to_local)  # type: ignore[arg-type]
        return super().local_stacks(weights)

    def by_expert(self, tensor: Tensor) -> Sequence[Tensor]:
        return local_shard(tensor).split(len(tensor) // self.layout.num_experts)

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        if not isinstance(parameter, DTensor) or parameter.shape[:1] != (self.layout.num_experts,):
            return None
        ids = torch.arange(len(parameter), device="cpu")
        placements = placements_between_matrices(parameter)
        return distribute_tensor(ids, parameter.device_mesh, placements, src_data_rank=None).to_local().tolist()

    def check_new_adapter(self) -> None:
        raise ValueError("these experts are under FSDP already: add adapters before parallelize, or before Trainer")

    def fsdp_dimension(self, parameter: Tensor, replicas: int) -> int:
        if isinstance(parameter, DTensor) and self.layout.num_experts % self.layout.ranks:
            return inner_dimensions(parameter, replicas)[0]
        return super().fsdp_dimension(parameter, replicas)


class FrameworkStore(FsdpStore):
    """Stacks that transformers or torchtitan has sharded, and which it also reduces, clips and saves.

    The framework's state dicts and optimizers see them as they are, and the layer gets this rank's experts from it.
    """

    def check_new_adapter(self) -> None:
        """Does nothing. The framework keeps an adapter whole on every rank, and averages its gradients."""


def inner_dimensions(stack: Tensor, replicas: int) -> list[int]:
    """Returns the dimensions that FSDP can cut `stack` along, if the ranks hold different numbers of experts."""
    return [dim for dim in range(1, stack.dim()) if stack.shape[dim] % replicas == 0]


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
    return whole.device_mesh.mesh_dim_names == ("replica", "expert") and isinstance(whole.placements[-1], Shard)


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
