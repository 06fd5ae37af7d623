"""The operations that every set of kernels provides, and the small types that they share.

Matrices have unit stride along a row and any stride between rows. Indices are int32, and a negative one
means "no row". A gate is the router's weight for one choice of an expert.

A uint8 matrix holds FP8 rows, laid out as `fp8.py` describes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .packing import Packing


class Buckets(NamedTuple):
    """Sorts expert ids into `count` destinations of `width` consecutive experts, starting at `first`.

    Ids outside that range, and those of bucket `skip`, go nowhere.
    """

    first: int
    width: int
    count: int  # type: ignore[assignment]
    skip: int = -1


#: The columns of the counts that a source tells a destination: its rows for the destination's node, its expert rows
#: for the destination, and those of them that are for its own experts. `RANK_ROWS` is the first of one column for each
#: rank of the destination's node, with the rows for that rank.
NODE_ROWS, EXPERT_ROWS, OWN_EXPERT_ROWS, RANK_ROWS = range(4)


class Destinations(NamedTuple):
    """The ranks that a message of counts is for. An id belongs to rank `id // slots`."""

    ranks: int
    per_node: int
    slots: int
    own_slots: int  # A rank's first slots hold its own experts, and the rest those that it borrows.
    loads: int  # Every rank also gets the number of ids in each of so many equal parts of all slots. It may be 0.


class Permutation(NamedTuple):
    """Rows ordered by bucket, then by their own order. A row appears once in each bucket that it names."""

    gather_index: Tensor  # [size]: the row at each position, or -1 for padding
    scatter_index: Tensor  # [n, k]: the position that each id led to, or a negative number
    offsets: Tensor  # [buckets]: the position after each bucket's last row
    gates: Tensor | None  # [size]: the gate of the id that led to each position


class RoutingMetadata(NamedTuple):
    """The expert ids and gates of some rows. On the wire, they lie at the end of each row."""

    ids: Tensor  # [rows, k]
    gates: Tensor  # [rows, k]


class MetadataGather(NamedTuple):
    """The routing metadata that `Kernels.pack` gathers beside the rows, and where it goes."""

    local: RoutingMetadata
    received: RoutingMetadata | None
    out: RoutingMetadata


class GateSum(NamedTuple):
    """The gates' gradients, on their way back beside those of the rows."""

    #: A source of `[rows, k]` is summed like the rows. In one of `[expert rows]`, each value goes to its own choice.
    source: Tensor
    addend: Tensor | None
    out: Tensor


class TopK(NamedTuple):
    """The settings of a `TopKRouter` that decide its choice, and which totals it wants."""

    top_k: int
    score: str
    normalize: bool
    scale: float
    groups: int | None
    top_groups: int | None
    counts: bool
    sums: bool
    partitions: bool
    balance: float = 0.0  # If this is set, the tokens are one sequence, and their balance loss has this coefficient.


SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
FUNCTIONS = ("silu", "gelu", "relu", "gelu_tanh")


class Clamp(NamedTuple):
    """Turns SwiGLU into `g * sigmoid(alpha * g) * (u + offset)`, with `g` at most `limit`, and `u` within `+-limit`."""

    limit: float
    alpha: float = 1.0
    offset: float = 0.0
    interleaved: bool = False  # Whether `g` and `u` alternate along a row. If not, they are its halves.


class Activation(NamedTuple):
    """Stands for `function(first) * second` over the two halves of a row if `gated`, or else for `function(row)`."""

    function: str
    gated: bool
    clamp: Clamp | None = None  # for gated silu only

    @property
    def code(self) -> int:
        """The number by which compiled kernels know the function."""
        return FUNCTIONS.index(self.function)

    def output_width(self, pre: Tensor) -> int:
        return pre.shape[1] // 2 if self.gated else pre.shape[1]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Kernels(Protocol):
    """The operations on rows that dispatch and the experts need. A module of this package implements them."""

    NAME: str

    def count(self, ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
        """Counts the rows and the ids that fall in each bucket, for each slice of `slice_rows` rows.

        Returns int32 `[slices, 2, buckets]`.
        """

    def count_message(
        self,
        header: Sequence[int],
        ids: Tensor,
        given_ids: Tensor,
        to: Destinations,
        slice_rows: int,
        slices: int,
        out: Tensor,
    ) -> None:
        """Fills `out` with a row for each rank. All three tensors are contiguous int32, and both ids have one shape.

        Every row begins alike: with `header`, which is not negative, the lowest and the highest of `given_ids` and 0,
        and the loads of `ids`. Then it has the columns from `NODE_ROWS` on, for each slice of `slice_rows` rows.
        """

    def permute(
        self,
        ids: Tensor,
        buckets: Buckets,
        size: int,
        spacing: int = 0,
        gates: Tensor | None = None,
        received: RoutingMetadata | None = None,
    ) -> Permutation:
        """Orders the rows of `ids`, followed by the `received` ones, by bucket into `size` positions.

        Buckets follow each other without gaps, or start `spacing` apart. The skipped one takes no room.
        """

    def permute_slices(
        self, ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
    ) -> list[Permutation]:
        """Runs `permute` for each slice of `slice_rows` rows on its own."""

    def gather(self, local: Tensor, received: Tensor | None, index: Tensor, out: Tensor) -> None:
        """Sets `out[i]` to `cat([local, received])[index[i]]`, or to zeros for -1, in the format of `out`."""

    def pack(
        self, local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None
    ) -> None:
        """Gathers rows onto the wire with their routing metadata. Padding gets ids of -1, and may get nothing else."""

    def gather_sum(
        self,
        source: Tensor | None,
        scatter_index: Tensor,
        addend: Tensor | None,
        out: Tensor | None,
        gates: GateSum | None = None,
    ) -> None:
        """Sets `out[i]` to `addend[i] + sum(source[scatter_index[i]])`, added in order and in at least fp32.

        `out` may be `addend`. Rows that arrived as padding may be left as they are.
        """

    def merge(
        self,
        local: Tensor,
        received: Tensor | None,
        index: Tensor | None,
        offsets: Tensor,
        chunk: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """Gathers one chunk's expert rows, times `scale`, among those of all chunks: by expert, and then by chunk.

        `offsets` is `[chunks, experts]`. Without `index`, `local` is in the order of the expert rows.
        """

    def activate(self, activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
        """Returns `activation(pre) * gates[:, None]`."""

    def activate_backward(
        self, activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of `activate` for `pre` and for `gates`, and its output once more."""

    def decode(self, packed: Tensor, packing: Packing, out: Tensor) -> None:
        """Writes the values of the packed stack `[experts, bytes]` into `out`, `[experts, rows, columns]`.

        `packing.decode` defines them. `out` may have any float dtype.
        """


class CpuKernels(Kernels, Protocol):
    """The kernels for a CPU, where the experts' counts are at hand as numbers."""

    def gemm_few_rows(self, left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> int:
        """Multiplies the next `counts[i]` rows of `left` by `weights[first + i]`, from `[experts, k, n]`, into `out`.

        It skips the experts with so many rows that a BLAS is faster, and returns the most rows that it takes on, or -1.
        """

    def weight_gradient_few_rows(
        self, left: Tensor, right: Tensor, first: int, counts: list[int], out: Tensor, scale: float, adds: bool
    ) -> int:
        """Sets `out[first + i]` to `scale * left.T @ right` over the next `counts[i]` rows, or adds that to it.

        It skips experts as `gemm_few_rows` does, and returns the same.
        """

    def gemm_few_rows_packed(
        self, left: Tensor, packed: Tensor, packing: Packing, transposes: bool, counts: list[int], out: Tensor
    ) -> int:
        """Does what `gemm_few_rows` does, with the matrices that `packed[i]` decodes to, or with their transposes."""

    def contract(self, left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
        """Sets the next `counts[i]` rows of `out` to those of `left` times `factor[i].T`.

        A factor is a contiguous `[experts, LoRA rank, n]`.
        """

    def add_expanded(self, left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
        """Adds the next `counts[i]` rows of `left`, times `factor[i]`, to those of `out`."""

    def factor_gradient(
        self, left: Tensor, right: Tensor, counts: list[int], out: Tensor, scale: float, adds: bool
    ) -> None:
        """Sets the factor `out[i]` to `scale * left.T @ right` over the next `counts[i]` rows, or adds that to it."""


class RoutingKernels(Protocol):
    """The fused top-k router, which only Triton has. `routing/` has the definitions in torch."""

    def choose(
        self, logits: Tensor, rule: TopK, bias: Tensor | None, mask: Tensor | None, sequences: int
    ) -> tuple[Tensor | None, ...]:
        """Returns the fields of `routing.scores.Scored`, and then the balance loss's slopes, or None without one."""

    def choose_backward(
        self,
        logits: Tensor,
        rule: TopK,
        mask: Tensor | None,
        sequences: int,
        ids: Tensor,
        slopes: Tensor | None,
        grads: Sequence[Tensor | None],
    ) -> Tensor:
        """Returns the logits' gradient, from those of the gates, the probability sums, the partitions and the loss."""

    def distinct(self, ids: Tensor, gates: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Merges the choices of a row that name one expert into the first of them.

        Returns the ids in int32, the gates, and for each choice the column that it was merged into.
        """
