"""The experts' results on their way back: the transpose of ordering rows by expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import GateSum, Kernels, Permutation


class ExpertResults:
    """What this rank's experts have computed for one chunk, before it is summed into one row for each delivered row.

    The transport says where the sums go, so that they can be written straight into the buffer that it sends.

    Attributes:
        count: The number of sums. It is the number of delivered rows, plus the chunk's tokens on this rank if the
            transport `leaves_own_rows`.
    """

    def __init__(
        self,
        kernels: Kernels,
        by_expert: Sequence[Permutation],
        rows: Sequence[Tensor | None],
        gates: Sequence[Tensor] | None = None,
    ) -> None:
        self.count = by_expert[0].scatter_index.shape[0]
        self._kernels, self._by_expert, self._rows, self._gates = kernels, by_expert, rows, gates

    def sum_into(self, rows: Tensor | None, gates: Tensor | None = None) -> None:
        """Writes the sums over this rank's experts. A row that has no expert here gets zeros. Call this once.

        Args:
            rows: `[count, width]`, with the width of the transfer's `out` or `out_tokens`, and a unit stride along a
                row. It has their dtype, or `torch.bfloat16`. It is `None` where `out_tokens` is `None`.
            gates: `[count, k]`, for the gradients of the gates in `dispatch_backward`, unless `out_gates` is `None`.
                A choice of another rank's expert gets zero.

        Raises:
            ValueError: If a tensor does not fit, or the sums have been taken before.
        """
        self._check(rows, gates)
        for number, order in enumerate(self._by_expert):
            is_first = number == 0  # The borrowed experts' results are added to those of the rank's own.
            of_gates = None
            if gates is not None and self._gates is not None:
                of_gates = GateSum(self._gates[number], None if is_first else gates, gates)
            source = None if rows is None else self._rows[number]
            self._kernels.gather_sum(source, order.scatter_index, None if is_first else rows, rows, of_gates)
        # The results' memory can serve the next chunk while the sums travel.
        self._by_expert, self._rows, self._gates = (), (), None

    def _check(self, rows: Tensor | None, gates: Tensor | None) -> None:
        if not self._by_expert:
            raise ValueError("the experts' results have been summed already: call sum_into once in a transfer")
        results, ids = self._rows[0], self._by_expert[0].scatter_index
        if rows is not None:
            if results is None:
                raise ValueError("this transfer brings back no rows: give sum_into None for them")
            self._check_fits("rows", rows, results.shape[1], (results.dtype, torch.bfloat16), results.device)
        if gates is not None:
            if self._gates is None:
                raise ValueError("this transfer brings back no gates: give sum_into None for them")
            self._check_fits("gates", gates, ids.shape[1], (self._gates[0].dtype,), ids.device)

    def _check_fits(
        self, name: str, out: Tensor, width: int, dtypes: tuple[torch.dtype, ...], device: torch.device
    ) -> None:
        """The kernels write raw memory."""
        has_shape = out.shape == (self.count, width) and (out.stride(1) == 1 or width == 1 or self.count == 0)
        if not has_shape or out.dtype not in dtypes or out.device != device:
            raise ValueError(
                f"sum_into needs {name} of [{self.count}, {width}] in {dtypes[0]} on {device}, with a unit stride "
                f"along a row, not {list(out.shape)} in {out.dtype} on {out.device} with the strides {out.stride()}"
            )
