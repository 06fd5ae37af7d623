"""The operations that every set of kernels provides, and the small types that they share.

Matrices have unit stride along a row and any stride between rows. Indices are int32, and -1 means
"no row". A uint8 matrix holds FP8 rows, laid out as `fp8.py` describes.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Buckets(NamedTuple):
    """Sorts expert ids into `count` destinations of `width` consecutive experts, starting at `first`.

    Ids outside that range, and those of bucket `skip`, go nowhere.
    """

    first: int
    width: int
    count: int  # type: ignore[assignment]
    skip: int = -1


class Grouping(NamedTuple):
    """Rows ordered by bucket, then by their own order. A row appears once in each bucket that it names."""

    rows: Tensor  # [size]: the row at each position, or -1 for padding
    slots: Tensor  # [n, k]: the inverse; the position that each id led to, or -1
    ends: Tensor  # [buckets]: the position after each bucket's last row
    weights: Tensor | None  # [size]: the weight of the id that led to each position


FUNCTIONS = ("silu", "gelu", "relu", "gelu_tanh")


class Activation(NamedTuple):
    """`function(gate) * up` over the two halves of a row if `gated`, or else `function(row)`."""

    function: str
    gated: bool

    @property
    def code(self) -> int:
        """The number by which compiled kernels know the function."""
        return FUNCTIONS.index(self.function)

    def output_width(self, pre: Tensor) -> int:
        return pre.shape[1] // 2 if self.gated else pre.shape[1]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Kernels(Protocol):
    NAME: str

    def count(self, ids: Tensor, buckets: Buckets, step: int, slices: int) -> Tensor:
        """For each slice of `step` rows, the rows and the ids that fall in each bucket.

        Returns int32 `[slices, 2, buckets]`.
        """

    def group(
        self, ids: Tensor, buckets: Buckets, size: int, spacing: int = 0, weights: Tensor | None = None
    ) -> Grouping:
        """Orders rows by bucket into `size` positions.

        Buckets follow each other without gaps, or start `spacing` apart. The skipped one takes no room.
        """

    def gather(self, local: Tensor, remote: Tensor | None, rows: Tensor, out: Tensor) -> None:
        """`out[i] = cat([local, remote])[rows[i]]`, or zeros for -1, converted to the format of `out`."""

    def gather_sum(self, source: Tensor, slots: Tensor, addend: Tensor | None, out: Tensor) -> None:
        """`out[i] = addend[i] + sum(source[slots[i]])`, in order, in at least fp32. `out` may be `addend`."""

    def activate(self, activation: Activation, pre: Tensor, weights: Tensor) -> Tensor:
        """`activation(pre) * weights[:, None]`."""

    def activate_backward(
        self, activation: Activation, grad: Tensor, pre: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `activate` for `pre` and for `weights`, and its output once more."""


class HostKernels(Kernels, Protocol):
    """Those that serve a CPU, where counts are at hand as numbers."""

    def matmul_on_host(self, left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> None:
        """Each run of `counts[i]` rows of `left` times `weights[first + i]`, from `[experts, k, n]`, into `out`."""
