"""The tensors of a model, each of which knows its whole shape, and how to collect its values from the ranks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.dtensors import gathered, local_shard
from ...comm.groups import world_group
from ...kernels.packing import Packing
from .survival import Tally


class Destination(NamedTuple):
    """Where whole tensors go."""

    device: torch.device
    rank: int | None = None  # The one rank that receives them, in the default group's numbering. With None, all do.

    @property
    def is_here(self) -> bool:
        return self.rank in (None, world_group().rank)

    def deliver(self, whole: Tensor) -> Tensor | None:
        return whole.to(self.device) if self.is_here else None


class Packer(NamedTuple):
    """Says how the files pack the stack `name`."""

    name: str
    packing: Packing
    #: Packs these experts from their values without adapters. It has the source's bytes for those that are unchanged.
    pack_base: Callable[[Sequence[int], Tensor], Tensor]
    tally: Tally | None


@dataclass(kw_only=True, eq=False)
class Weight:
    """One entry of the state dict that the model would have in a single process, with its adapters merged."""

    shape: torch.Size
    dtype: torch.dtype
    #: Two weights of one model have equal identities if they are tied.
    identity: Hashable = field(default_factory=object)
    #: Whether it keeps its dtype where the others are cast, as a router's correction bias must.
    keeps_dtype: bool = False
    is_stack: bool = False

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        """Returns the whole in new memory, or None if it goes elsewhere. Every rank of its stage calls it."""
        raise NotImplementedError

    def read_packed(self, packer: Packer, to: Destination) -> Tensor | None:
        """This is `read` for the bytes `[experts, bytes]` of a stack."""
        raise NotImplementedError

    def unmerged(self) -> "Weight | None":
        """Returns this weight without its adapters, or None if it has none."""
        return None


@dataclass(kw_only=True, eq=False)
class Dense(Weight):
    """A tensor that each rank holds whole, or whose type shows how it is sharded."""

    tensor: Tensor

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        return to.deliver(whole_copy(self.tensor, dtype))


def whole_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns all of `tensor` in memory that it does not share. For a DTensor, this is a collective."""
    return apart_from(tensor, gathered(tensor.detach().to(dtype)))


def apart_from(live: Tensor, whole: Tensor) -> Tensor:
    """Returns `whole`, or a copy of it if it is a view of the model's tensor `live`."""
    is_shared = whole.untyped_storage().data_ptr() == local_shard(live).untyped_storage().data_ptr()
    return whole.clone(memory_format=torch.contiguous_format) if is_shared else whole
