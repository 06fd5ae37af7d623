"""A DTensor's values as a plain tensor, for work that needs each matrix whole, and the way back."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


def placements_of_whole_experts(stack: DTensor) -> list[Any]:
    """Only those that cut between experts stay."""
    return [own if getattr(own, "dim", None) == 0 else Replicate() for own in stack.placements]


def gathered(tensor: Any, *, by_expert: bool) -> Tensor:
    """All of `tensor`, or `by_expert`, all of each expert that this rank has a part of. It is a collective."""
    tensor = tensor.to(tensor.device_mesh.device_type)  # FSDP may have offloaded it.
    return (
        tensor.redistribute(placements=placements_of_whole_experts(tensor)).to_local()
        if by_expert
        else tensor.full_tensor()
    )


def own_part(values: Tensor, like: DTensor, *, by_expert: bool) -> Tensor:
    """The inverse of `gathered`, which needs no communication."""
    if not by_expert:
        return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None).to_local()
    experts = DTensor.from_local(
        values, like.device_mesh, placements_of_whole_experts(like), shape=like.shape, stride=like.stride()
    )
    return experts.redistribute(placements=like.placements).to_local()
