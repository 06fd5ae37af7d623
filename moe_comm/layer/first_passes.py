"""Compares a recomputed layer with its first pass, so that a change of state in between does not go unnoticed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from .._compat.autograd import innermost_pack_hook, is_in_backward, is_reentrant_first_pass
from .._compat.modes import unseen_by_modes
from .order import CallOrder

_ROWS, _COLUMNS = 64, 256  # the size of a sample
_LEAST_TOLERANCE = 1e-3
# Kernels that round differently may tip a few tokens over to other experts, so more than this share must differ.
_SHARE_OF_ROWS = 0.1

#: The record that the layers add to, or compare themselves with.
active: ContextVar["FirstPasses | None"] = ContextVar("moe_comm_first_passes", default=None)


class FirstPasses:
    """Samples of what the checkpointed layers took and gave in one forward pass. Nothing here waits for the device."""

    def __init__(self) -> None:
        self._samples: dict[CallOrder, list[Tensor]] = {}
        self._is_complete = False
        #: For each recomputation, a bool tensor that says whether it was unlike every first pass of its layer.
        self.differs: list[Tensor] = []

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The first use is for the forward pass, and any later one for its backward pass."""
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)
            self._is_complete = True

    def note(self, order: CallOrder, values: Sequence[Tensor | None]) -> None:
        """Takes a layer's tokens and its results, which all have a row for each token."""
        if not self._is_complete:
            if not is_in_backward() and (innermost_pack_hook() is not None or is_reentrant_first_pass()):
                with torch.no_grad(), unseen_by_modes():
                    self._samples.setdefault(order, []).append(_sample(values))
        elif order in self._samples:
            with torch.no_grad(), unseen_by_modes():
                self._compare(_sample(values), self._samples[order], values[0])

    def _compare(self, sample: Tensor, firsts: list[Tensor], tokens: Tensor | None) -> None:
        assert tokens is not None
        alike = [first for first in firsts if first.shape == sample.shape]
        if not alike or sample.numel() == 0:
            return
        candidates = torch.stack(alike).float()  # [first pass, value, row, column]
        tolerance = max(4 * torch.finfo(tokens.dtype).eps, _LEAST_TOLERANCE)
        rows_differ = (candidates - sample).norm(dim=3) > tolerance * candidates.norm(dim=3)
        self.differs.append(rows_differ.any(1).sum(1).min() > _SHARE_OF_ROWS * sample.shape[1])


def _sample(values: Sequence[Tensor | None]) -> Tensor:
    """Returns evenly spaced rows of each value, as `[value, row, column]`."""
    rows = [value.flatten(0, -2) for value in values if value is not None and value.dim() > 1]
    count, width = len(rows[0]), min(_COLUMNS, *(each.shape[1] for each in rows))
    step = max(count // _ROWS, 1)
    return torch.stack([each[::step, :width] for each in rows if len(each) == count])
