"""Spreads out expert rows, for GEMMs that need each expert's rows to start at a multiple of some number."""

import torch
import torch.nn.functional as F

from .interface import Permutation


def aligned(order: Permutation, alignment: int) -> Permutation:
    """Pads each expert's rows to a multiple of `alignment`, without reading the device.

    The padding has a gather index of -1 and a gate of 0. The result has room for the most padding that there can be,
    and its size is a multiple of `alignment` too.
    """
    gather_index, scatter_index, offsets, gates = order
    assert gates is not None
    size = len(gather_index) + len(offsets) * (alignment - 1)
    size += -size % alignment

    counts = offsets.diff(prepend=offsets.new_zeros(1))
    # An expert's rows move by the padding of all earlier experts. The last shift is for rows after the last expert's.
    shifts = F.pad((-counts % alignment).cumsum(0, dtype=torch.int32), (1, 0))
    old_positions = torch.arange(len(gather_index), dtype=torch.int32, device=offsets.device)
    positions = old_positions + shifts[torch.searchsorted(offsets, old_positions, right=True)]
    # A negative entry of the scatter index is below every offset, so it takes the first shift, which is 0.
    scatter_shifts = shifts[torch.searchsorted(offsets, scatter_index.contiguous(), right=True)]
    return Permutation(
        gather_index=gather_index.new_full((size,), -1).index_put_((positions,), gather_index),
        scatter_index=scatter_index + scatter_shifts,
        offsets=offsets + shifts[1:],
        gates=gates.new_zeros(size).index_put_((positions,), gates),
    )
