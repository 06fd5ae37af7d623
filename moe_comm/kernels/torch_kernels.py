"""Every kernel in plain torch: the definition that the others are tested against. None waits for the device."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fp8
from .interface import (
    Activation,
    Buckets,
    Clamp,
    Destinations,
    GateSum,
    MetadataGather,
    Permutation,
    RoutingMetadata,
    accumulation_dtype,
)
from .packing import Packing
from .packing import decode as decode

NAME = "torch"

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_BACKWARDS: dict[str, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def _buckets_of(ids: Tensor, buckets: Buckets) -> tuple[Tensor, Tensor]:
    """Returns each id's bucket, with `buckets.count` for an id that goes nowhere.

    In the second result, an id also goes nowhere if an earlier id of its row falls in the same bucket.
    """
    bucket = (ids.long() - buckets.first).div(buckets.width, rounding_mode="floor")
    nowhere = (bucket < 0) | (bucket >= buckets.count) | (bucket == buckets.skip)
    bucket = bucket.masked_fill(nowhere, buckets.count)
    repeated = (bucket[:, :, None] == bucket[:, None, :]).tril(-1).any(2)
    return bucket, bucket.masked_fill(repeated, buckets.count)


def count(ids: Tensor, buckets: Buckets, slice_rows: int, slices: int) -> Tensor:
    every, first = _buckets_of(ids, buckets)
    bins = buckets.count + 1
    start = torch.arange(len(ids), device=ids.device)[:, None] // slice_rows * (2 * bins)
    cells = torch.cat([start + first, start + bins + every]).flatten()
    counts = ids.new_zeros(slices * 2 * bins).index_add_(0, cells, ids.new_ones(len(cells)))
    return counts.view(slices, 2, bins)[:, :, :-1]


def count_message(
    header: Sequence[int], ids: Tensor, given_ids: Tensor, to: Destinations, slice_rows: int, slices: int, out: Tensor
) -> None:
    lowest, highest = F.pad(given_ids.flatten(), (0, 1)).aminmax()
    for_all = [to_device(header, ids.device), lowest[None], highest[None]]
    if to.loads:
        buckets = Buckets(0, to.ranks * to.slots // to.loads, to.loads)
        for_all.append(count(ids, buckets, max(len(ids), 1), 1)[0, 1])
    parts = [part.expand(to.ranks, -1) for part in for_all]
    if slices:
        parts.append(_count_table(ids, to, slice_rows, slices).reshape(to.ranks, -1))
    torch.cat(parts, dim=1, out=out)


def _count_table(ids: Tensor, to: Destinations, slice_rows: int, slices: int) -> Tensor:
    """Returns the counts as `[node, local rank, slice, column]`."""
    nodes, ranks = to.ranks // to.per_node, Buckets(0, to.slots, to.ranks)
    by_rank = by_node = of_own = count(ids, ranks, slice_rows, slices)
    if to.per_node > 1:
        by_node = count(ids, Buckets(0, to.slots * to.per_node, nodes), slice_rows, slices)
    if to.own_slots < to.slots:
        of_own = count(ids.masked_fill(ids % to.slots >= to.own_slots, -1), ranks, slice_rows, slices)
    shape = (nodes, to.per_node, slices, -1)
    to_node = by_node[:, 0].T[:, None, :, None].expand(shape)
    to_ranks = by_rank[:, 0].view(slices, nodes, 1, to.per_node).permute(1, 2, 0, 3).expand(shape)
    return torch.cat([to_node, by_rank[:, 1].T.reshape(shape), of_own[:, 1].T.reshape(shape), to_ranks], dim=3)


def to_device(values: Sequence, device: torch.device) -> Tensor:
    """Returns `values` as int32 on `device`, without waiting for it."""
    # A copy from pageable memory would wait for the stream. Torch's pinned allocator records an event on this
    # one, and does not reuse the block before the copy has run.
    host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def joined(ids: Tensor, gates: Tensor | None, received: RoutingMetadata | None) -> tuple[Tensor, Tensor | None]:
    """Returns the ids and the gates, each followed by the received ones."""
    if received is None:
        return ids, gates
    all_ids = torch.cat([ids, received.ids])
    all_gates = None if gates is None else torch.cat([gates, received.gates])
    return all_ids, all_gates


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    ids, gates = joined(ids, gates, received)
    _, first_in_bucket = _buckets_of(ids, buckets)
    bucket, order = first_in_bucket.flatten().sort(stable=True)
    numbers = torch.arange(buckets.count + 1, device=ids.device)
    packed_starts = starts = torch.searchsorted(bucket, numbers)
    if spacing:
        if buckets.skip >= 0:  # The skipped bucket takes no room.
            numbers = numbers - (numbers > buckets.skip).long()
        starts = spacing * numbers
    position = torch.arange(len(bucket), device=ids.device) + (starts - packed_starts)[bucket]
    position.masked_fill_(bucket == buckets.count, -1)
    scatter_index = torch.empty_like(position).scatter_(0, order, position)

    def by_position(values: Tensor, padding: int) -> Tensor:
        # Ids that go nowhere land in one spare position at the end.
        return values.new_full((size + 1,), padding).index_put_((scatter_index,), values)[:size]

    row = torch.arange(len(ids), dtype=torch.int32, device=ids.device).repeat_interleave(ids.shape[1])
    return Permutation(
        gather_index=by_position(row, -1),
        scatter_index=scatter_index.int().view(ids.shape),
        offsets=(starts[:-1] + packed_starts.diff()).int(),
        gates=None if gates is None else by_position(gates.flatten(), 0),
    )


def permute_slices(
    ids: Tensor, buckets: Buckets, slice_rows: int, slices: int, size: int, spacing: int
) -> list[Permutation]:
    return [permute(ids[number * slice_rows :][:slice_rows], buckets, size, spacing) for number in range(slices)]


def _select(source: Tensor, index: Tensor) -> Tensor:
    """Returns `source[index]`, with zeros where the index is negative."""
    if len(source) == 0:
        return source.new_zeros(len(index), source.shape[1])
    return source.index_select(0, index.clamp(min=0)).masked_fill_(index[:, None] < 0, 0)


def gather(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor) -> None:
    values = _select(local, index.masked_fill(index >= len(local), -1))
    if received is not None:
        arrived = _select(received, index - len(local))
        if received.dtype == torch.uint8:
            arrived = fp8.decode(arrived, local.shape[1])
        values = torch.where(index[:, None] < len(local), values, arrived)
    if out.dtype == torch.uint8:
        fp8.encode(values, out)
    else:
        out.copy_(values)


def pack(local: Tensor, received: Tensor | None, index: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    gather(local, received, index, out)
    if metadata is not None:
        gather_metadata(metadata, index)


def gather_metadata(metadata: MetadataGather, index: Tensor) -> None:
    """Gathers the ids, with -1 for padding, and then the gates, with 0 for padding."""
    both_received = metadata.received or (None, None)
    for local, received, out, padding in zip(metadata.local, both_received, metadata.out, (-1, 0), strict=True):
        padding_row = local.new_full((1, local.shape[1]), padding)  # An index of -1 reads this row, which comes last.
        parts = [local, padding_row] if received is None else [local, received, padding_row]
        out.copy_(torch.cat(parts)[index])


def gather_sum(
    source: Tensor | None,
    scatter_index: Tensor,
    addend: Tensor | None,
    out: Tensor | None,
    gates: GateSum | None = None,
) -> None:
    if source is not None and out is not None:
        _gather_sum(source, scatter_index, addend, out)
    if gates is not None and gates.source.dim() == 1:
        found = F.pad(gates.source, (0, 2))[scatter_index]  # A negative index reads an added zero.
        gates.out.copy_(found if gates.addend is None else found + gates.addend)
    elif gates is not None:
        _gather_sum(gates.source, scatter_index, gates.addend, gates.out)


def _gather_sum(source: Tensor, scatter_index: Tensor, addend: Tensor | None, out: Tensor) -> None:
    dtype = accumulation_dtype(out.dtype)
    total = out.new_zeros(out.shape, dtype=dtype) if addend is None else addend.to(dtype, copy=True)
    for column in scatter_index.unbind(1):
        total += _select(source, column)
    out.copy_(total)


def merge(
    local: Tensor, received: Tensor | None, index: Tensor | None, offsets: Tensor, chunk: int, scale: float, out: Tensor
) -> None:
    values = local
    if index is not None:
        values = local.new_empty(len(index), local.shape[1], dtype=accumulation_dtype(local.dtype))
        gather(local, received, index, values)
    row = torch.arange(len(values), dtype=torch.int32, device=local.device)
    expert = torch.searchsorted(offsets[chunk], row, right=True)
    # The rows after the last expert's count as one more expert, so they land after all experts' rows.
    ends = torch.cat([offsets, offsets[:, -1:]], dim=1)
    starts = F.pad(offsets, (1, 0))
    # A row follows the earlier chunks' rows up to its expert's end, and the later chunks' up to its expert's start.
    shifts = ends[:chunk].sum(0) + starts[chunk + 1 :].sum(0)
    out[row + shifts[expert]] = (values * scale).to(out.dtype)


def _halves(activation: Activation, pre: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the activation's two inputs in at least fp32. The second is None unless it is gated."""
    pre = pre.to(accumulation_dtype(pre.dtype))
    if not activation.gated:
        return pre, None
    if activation.clamp is not None and activation.clamp.interleaved:
        return pre[:, ::2], pre[:, 1::2]
    width = activation.output_width(pre)
    return pre[:, :width], pre[:, width:]


def _clamped(clamp: Clamp | None, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the inputs for which plain SwiGLU equals the clamped one.

    This works because `g * sigmoid(alpha * g)` is `silu(alpha * g) / alpha`.
    """
    if clamp is None:
        return first, second
    limit, alpha, offset, _ = clamp
    return first.clamp(max=limit) * alpha, (second.clamp(-limit, limit) + offset) / alpha


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    function = _FUNCTIONS[activation.function]
    first, second = _halves(activation, pre)
    if second is None:
        value = function(first)
    else:
        first, second = _clamped(activation.clamp, first, second)
        value = function(first) * second
    return (value * gates[:, None]).to(pre.dtype)


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    function, backward = _FUNCTIONS[activation.function], _BACKWARDS[activation.function]
    first, second = _halves(activation, pre)
    weighted = grad * gates[:, None]
    if second is None:
        value = function(first)
        grad_pre = backward(weighted, first)
    else:
        clamp = activation.clamp
        clamped_first, clamped_second = _clamped(clamp, first, second)
        activated = function(clamped_first)
        value = activated * clamped_second
        grad_first = backward(weighted * clamped_second, clamped_first)
        grad_second = weighted * activated
        if clamp is not None:
            grad_first = (grad_first * clamp.alpha).where(first <= clamp.limit, 0)
            grad_second = (grad_second / clamp.alpha).where(second.abs() <= clamp.limit, 0)
        is_interleaved = clamp is not None and clamp.interleaved
        grad_pre = torch.stack([grad_first, grad_second], dim=2 if is_interleaved else 1).flatten(1)
    return grad_pre.to(pre.dtype), (value * grad).sum(1), (value * gates[:, None]).to(pre.dtype)


def gemm_few_rows(left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> int:
    return -1  # Torch has no such kernel, so every expert is left to the BLAS.


def weight_gradient_few_rows(
    left: Tensor, right: Tensor, first: int, counts: list[int], out: Tensor, scale: float, adds: bool
) -> int:
    return -1


def gemm_few_rows_packed(
    left: Tensor, packed: Tensor, packing: Packing, transposes: bool, counts: list[int], out: Tensor
) -> int:
    return -1


def contract(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    for rows, matrix, result in zip(left.split(counts), factor, out.split(counts), strict=True):
        torch.mm(rows, matrix.T, out=result)


def add_expanded(left: Tensor, factor: Tensor, counts: list[int], out: Tensor) -> None:
    for rows, matrix, result in zip(left.split(counts), factor, out.split(counts), strict=True):
        result.addmm_(rows, matrix)


def factor_gradient(left: Tensor, right: Tensor, counts: list[int], out: Tensor, scale: float, adds: bool) -> None:
    for of_left, of_right, result in zip(left.split(counts), right.split(counts), out, strict=True):
        if len(of_left):
            result.addmm_(of_left.T, of_right, beta=1 if adds else 0, alpha=scale)
        elif not adds:
            result.zero_()
