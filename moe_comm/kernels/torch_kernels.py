"""Every kernel in plain torch: the definition that the others are tested against. None reads the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fp8
from .interface import (
    Activation,
    Buckets,
    Clamp,
    GateSum,
    MetadataGather,
    Permutation,
    RoutingMetadata,
    accumulation_dtype,
)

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


def _choices(ids: Tensor, buckets: Buckets) -> tuple[Tensor, Tensor]:
    """Each id's bucket, with `buckets.count` for nowhere: of all ids, and of a row's first in each bucket."""
    bucket = (ids.long() - buckets.first).div(buckets.width, rounding_mode="floor")
    nowhere = (bucket < 0) | (bucket >= buckets.count) | (bucket == buckets.skip)
    bucket = bucket.masked_fill(nowhere, buckets.count)
    repeated = (bucket[:, :, None] == bucket[:, None, :]).tril(-1).any(2)
    return bucket, bucket.masked_fill(repeated, buckets.count)


def count(ids: Tensor, buckets: Buckets, step: int, slices: int) -> Tensor:
    every, first = _choices(ids, buckets)
    bins = buckets.count + 1
    start = torch.arange(len(ids), device=ids.device)[:, None] // step * (2 * bins)
    cells = torch.cat([start + first, start + bins + every]).flatten()
    counts = ids.new_zeros(slices * 2 * bins).index_add_(0, cells, ids.new_ones(len(cells)))
    return counts.view(slices, 2, bins)[:, :, :-1]


def joined(ids: Tensor, gates: Tensor | None, received: RoutingMetadata | None) -> tuple[Tensor, Tensor | None]:
    if received is None:
        return ids, gates
    return torch.cat([ids, received.ids]), None if gates is None else torch.cat([gates, received.gates])


def permute(
    ids: Tensor,
    buckets: Buckets,
    size: int,
    spacing: int = 0,
    gates: Tensor | None = None,
    received: RoutingMetadata | None = None,
) -> Permutation:
    ids, gates = joined(ids, gates, received)
    bucket, order = _choices(ids, buckets)[1].flatten().sort(stable=True)
    numbers = torch.arange(buckets.count + 1, device=ids.device)
    packed_starts = starts = torch.searchsorted(bucket, numbers)
    if spacing:
        starts = spacing * (numbers - (numbers > buckets.skip).long() if buckets.skip >= 0 else numbers)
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


def permute_slices(ids: Tensor, buckets: Buckets, step: int, slices: int, size: int, spacing: int) -> list[Permutation]:
    return [permute(ids[number * step :][:step], buckets, size, spacing) for number in range(slices)]


def _select(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`, with zeros for negative rows."""
    if len(source) == 0:
        return source.new_zeros(len(rows), source.shape[1])
    return source.index_select(0, rows.clamp(min=0)).masked_fill_(rows[:, None] < 0, 0)


def gather(local: Tensor, remote: Tensor | None, rows: Tensor, out: Tensor) -> None:
    values = _select(local, rows.masked_fill(rows >= len(local), -1))
    if remote is not None:
        arrived = _select(remote, rows - len(local))
        if remote.dtype == torch.uint8:
            arrived = fp8.decode(arrived, local.shape[1])
        values = torch.where(rows[:, None] < len(local), values, arrived)
    if out.dtype == torch.uint8:
        fp8.encode(values, out)
    else:
        out.copy_(values)


def pack(local: Tensor, remote: Tensor | None, rows: Tensor, out: Tensor, metadata: MetadataGather | None) -> None:
    gather(local, remote, rows, out)
    if metadata is not None:
        gather_metadata(metadata, rows)


def gather_metadata(metadata: MetadataGather, rows: Tensor) -> None:
    for own, received, out, padding in zip(
        metadata.own, metadata.received or (None, None), metadata.out, (-1, 0), strict=True
    ):
        last = own.new_full((1, own.shape[1]), padding)  # Index -1 reads it.
        out.copy_(torch.cat([own, last] if received is None else [own, received, last])[rows])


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
    local: Tensor, remote: Tensor | None, rows: Tensor | None, offsets: Tensor, chunk: int, scale: float, out: Tensor
) -> None:
    values = local
    if rows is not None:
        values = local.new_empty(len(rows), local.shape[1], dtype=accumulation_dtype(local.dtype))
        gather(local, remote, rows, values)
    row = torch.arange(len(values), dtype=torch.int32, device=local.device)
    expert = torch.searchsorted(offsets[chunk], row, right=True)
    # Padding counts as one more expert, so it lands after all real rows.
    ends, starts = torch.cat([offsets, offsets[:, -1:]], dim=1), F.pad(offsets, (1, 0))
    out[row + (ends[:chunk].sum(0) + starts[chunk + 1 :].sum(0))[expert]] = (values * scale).to(out.dtype)


def _halves(activation: Activation, pre: Tensor) -> tuple[Tensor, Any]:
    pre, width = pre.to(accumulation_dtype(pre.dtype)), activation.output_width(pre)
    if activation.clamp is not None and activation.clamp.interleaved:
        return pre[:, ::2], pre[:, 1::2]
    return pre[:, :width], pre[:, width:] if activation.gated else None


def _clamped(clamp: Clamp | None, first: Tensor, up: Any) -> tuple[Tensor, Any]:
    """What plain SwiGLU must be given, since `g * sigmoid(alpha * g)` is `silu(alpha * g) / alpha`."""
    if clamp is None:
        return first, up
    limit, alpha, offset, _ = clamp
    return first.clamp(max=limit) * alpha, (up.clamp(-limit, limit) + offset) / alpha


def activate(activation: Activation, pre: Tensor, gates: Tensor) -> Tensor:
    first, up = _clamped(activation.clamp, *_halves(activation, pre))
    value = _FUNCTIONS[activation.function](first)
    return ((value if up is None else value * up) * gates[:, None]).to(pre.dtype)


def activate_backward(
    activation: Activation, grad: Tensor, pre: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    halves, clamp = _halves(activation, pre), activation.clamp
    first, up = _clamped(clamp, *halves)
    value = _FUNCTIONS[activation.function](first)
    backward = _BACKWARDS[activation.function]
    weighted = grad * gates[:, None]
    if up is None:
        grad_pre = backward(weighted, first)
    else:
        parts, value = [backward(weighted * up, first), weighted * value], value * up
        if clamp is not None:
            parts[0] = (parts[0] * clamp.alpha).where(halves[0] <= clamp.limit, 0)
            parts[1] = (parts[1] / clamp.alpha).where(halves[1].abs() <= clamp.limit, 0)
        grad_pre = torch.stack(parts, dim=2 if clamp is not None and clamp.interleaved else 1).flatten(1)
    return grad_pre.to(pre.dtype), (value * grad).sum(1), (value * gates[:, None]).to(pre.dtype)


def gemm_few_rows(left: Tensor, weights: Tensor, first: int, counts: list[int], out: Tensor) -> int:
    return 0
