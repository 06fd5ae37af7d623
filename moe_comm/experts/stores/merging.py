"""Adding the product of LoRA's factors to a stack, in whatever way the stack is sharded."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ..._util.dtensors import local_shard, placements_between_matrices
from ..weights import Factors

#: The sums are made for about this many values at a time, which is 64 MiB in fp32.
_VALUES_AT_A_TIME = 2**24


def sums_with_factors(stack: Tensor, factors: Factors, first_slot: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields views of this rank's part of `stack`, a few experts at a time, each with its sum in the factors' dtype.

    `stack` is `[experts, out, in]`. The `factors` are those of this rank's experts, which begin at `first_slot` if
    `stack` is a DTensor. Nothing is communicated.
    """
    a, b = factors
    shard = local_shard(stack)
    if shard.numel() == 0:
        return
    if isinstance(stack, DTensor):
        experts, outputs, inputs = (_own_indices(stack, dim).to(a.device) for dim in range(3))
        a = a[experts - first_slot][:, :, inputs]
        b = b[experts - first_slot][:, :, outputs]
    a, b = a.to(shard.device), b.to(shard.device)  # FSDP may have offloaded the stack.
    step = max(_VALUES_AT_A_TIME // shard[0].numel(), 1)
    for part, of_a, of_b in zip(shard.split(step), a.split(step), b.split(step), strict=True):
        # Autocast leaves an operation in place alone.
        yield part, part.to(a.dtype, copy=True).baddbmm_(of_b.mT, of_a)


def _own_indices(stack: DTensor, dim: int) -> Tensor:
    """Returns the indices along `dim` that this rank's shard of `stack` has."""
    if dim == 0:
        placements = placements_between_matrices(stack)
    else:
        placements = [Shard(0) if placement.is_shard(dim) else Replicate() for placement in stack.placements]
    indices = torch.arange(stack.shape[dim], device="cpu")
    return distribute_tensor(indices, stack.device_mesh, placements, src_data_rank=None).to_local()
