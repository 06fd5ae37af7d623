"""Spreads out expert rows, for GEMMs that need each expert's rows to start at a multiple of some number."""

import torch
import torch.nn.functional as F

from .interface import Permutation


def aligned(order: Permutation, alignment: int) -> Permutation:
    """Pads each expert's rows to a multiple of `alignment`, without reading the device.

    The padding has a gather index of -1 and a gate of 0. The result has room for the most padding that there can be.
    """
    gather_index, scatter_index, offsets, gates = order
    assert gates is not None
    size = len(gather_index) + len(offsets) * (alignment - 1)
    size = -(-size // alignment) * alignment
    padding = -offsets.diff(prepend=offsets.new_zeros(1)) % alignment
    shifts = F.pad(padding.cumsum(0, dtype=torch.int32), (1, 0))
    positions = torch.arange(len(gather_index), dtype=torch.int32, device=offsets.device)
    positions = positions + shifts[torch.searchsorted(offsets, positions, right=True)]
    return Permutation(
        gather_index.new_full((size,), -1).index_put_((positions,), gather_index),
        F.pad(positions, (0, 1), value=-1)[scatter_index],
        offsets + shifts[1:],
        gates.new_zeros(size).index_put_((positions,), gates),
    )
