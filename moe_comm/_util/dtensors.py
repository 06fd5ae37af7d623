"""Going between a DTensor and plain tensors: this rank's shard, and the whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Returns the part of `tensor` that this rank holds, which is all of a plain tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor, *, by_matrix: bool = False) -> Tensor:
    """Returns all of `tensor` as a plain tensor. For a DTensor, this is a collective.

    With `by_matrix`, `tensor` is a stack, and the result has only the matrices of which this rank holds a part.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    on_device = tensor.to(tensor.device_mesh.device_type)  # FSDP may have offloaded it.
    assert isinstance(on_device, DTensor)
    # `full_tensor` would refuse placed experts, which callers here want in the order that they have.
    placements = placements_between_matrices(tensor) if by_matrix else [Replicate() for _ in tensor.placements]
    return on_device.redistribute(placements=placements).to_local()


def shard_like(values: Tensor, like: Tensor, *, by_matrix: bool = False) -> Tensor:
    """Returns the part of `values` that this rank holds of `like`. It undoes `gathered`, without communication."""
    if not isinstance(like, DTensor):
        return values
    if not by_matrix:
        return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None).to_local()
    placements = placements_between_matrices(like)
    stack = DTensor.from_local(values, like.device_mesh, placements, shape=like.shape, stride=like.stride())
    return stack.redistribute(placements=like.placements).to_local()


@contextmanager
def holding_whole(module: nn.Module) -> Iterator[None]:
    """Gives `module` plain, whole parameters in place of DTensors, which then take over any change to those.

    All ranks that share the DTensors must enter it, and make the same changes.
    """
    sharded = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if isinstance(parameter, DTensor)
    ]
    for owner, name, parameter in sharded:
        owner.register_parameter(name, nn.Parameter(gathered(parameter.detach()), parameter.requires_grad))
    try:
        yield
    finally:
        for owner, name, parameter in sharded:
            local_shard(parameter.detach()).copy_(shard_like(getattr(owner, name).detach(), parameter))
            owner.register_parameter(name, parameter)


def placements_between_matrices(stack: DTensor) -> list[Placement]:
    """Returns the placements of `stack`, with `Replicate` in place of each one that cuts through a matrix."""
    return [placement if getattr(placement, "dim", None) == 0 else Replicate() for placement in stack.placements]


def split_by_sharding(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the DTensors among `tensors`, and the plain ones."""
    sharded: list[Tensor] = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    return sharded, [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
