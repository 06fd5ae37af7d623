"""The one exchange of counts that sizes every chunk, and carries faults to all ranks."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..comm.activity import Activity
from ..comm.exchange import AllToAll
from ..kernels import Buckets, Kernels
from .layout import Layout
from .plan import EXPERT_ROWS, OWN_EXPERT_ROWS, RANK_ROWS, Chunk, Needs, RowCounts

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Check(Protocol):
    """Makes sure that all ranks are in the same call. Planning makes the check before anything is sent."""

    tag: int  # Once the check is made, this number tells the call's messages from all others.
    are_alike: bool  # Once the check is made, this is false if the ranks are known to have given different `details`.

    def check(self, counts: np.ndarray | None = None, details: str = "", waits: bool = False) -> np.ndarray | None:
        """If the check can carry `counts`, `[ranks, n]`, to those ranks, it returns the rows that came from them."""

    def post(self, width: int) -> int | None:
        """Returns the stamp, if the check rides with a message of `width` counts. That takes the place of `check`."""

    def confirm(self, stamps: list[int]) -> None:
        """Ends the check that `post` began, given every rank's stamp."""


class CallInfo(NamedTuple):
    """What a rank says about its call."""

    failed: int = 0
    tokens: int = 0
    top_k: int = 0
    hidden_size: int = 0
    dtype: int = 0  # index into DTYPES
    gate_dtype: int = 0
    grad_enabled: int = 0
    tokens_need_grad: int = 0
    gates_need_grad: int = 0
    experts_need_grad: int = 0
    expert_parameters: int = 0  # of one expert, if they can be lent
    cpu_threads: int = 0
    is_hidden: int = 0
    stamp: int = 0  # from `Check.post`


@dataclass(frozen=True)
class Counts:
    """What a rank knows after the exchange."""

    layout: Layout
    longest: int  # the most tokens on any rank
    needs: Needs
    busiest: int  # the most expert rows on any rank, if max_rows is set
    sent: np.ndarray  # [destination, slice, column]
    received: np.ndarray  # [source, slice, column]
    loads: np.ndarray | None  # [source, physical expert], if they were asked for
    expert_parameters: int
    cpu_threads: int
    is_hidden: bool  # on all ranks

    def chunks(self, count: int, length: int, longest_length: int) -> list[Chunk]:
        """Merges the slices into `count` chunks. A slice has `length` tokens here, and `longest_length` at most."""
        inside = self.layout.hierarchy.inside_node
        ranks, slices, columns = self.sent.shape
        merged = slices // count
        shape = (ranks // inside.size, inside.size, count, merged, columns)
        sent, received = self.sent.reshape(shape).sum(3), self.received.reshape(shape).sum(3)
        expert_rows = received[..., [EXPERT_ROWS, OWN_EXPERT_ROWS]].sum((0, 1)).tolist()
        chunks = []
        for number, (all_rows, own_rows) in enumerate(expert_rows):
            chunk = Chunk(
                tokens=slice(number * merged * length, (number + 1) * merged * length),
                most_tokens=min(merged * longest_length, self.longest),
                expert_rows=own_rows,
                counts=RowCounts(sent[:, :, number], received[:, :, number], inside.rank),
                borrowed_rows=all_rows - own_rows,
            )
            chunks.append(chunk)
        return chunks


def exchange_counts(
    layout: Layout,
    check: Check,
    kernels: Kernels,
    info: CallInfo,
    ids: Tensor,
    id_range: Sequence[Tensor],
    length: int,
    slices: int,
    *,
    with_loads: bool = False,
    meanwhile: Callable[[], None] | None = None,
    failure: Exception | None = None,
) -> Counts:
    """Counts `ids` in `slices` slices of `length` tokens, and tells each rank the part that concerns it.

    This is the layer's one wait for the device. It raises on every rank if any rank's call is at fault.
    `meanwhile` queues work behind the copy to the host, so that the device does not run dry.
    """
    ranks, group = layout.ranks, layout.hierarchy.flat
    columns = RANK_ROWS + layout.hierarchy.inside_node.size
    width = len(info) + 2 + ranks * bool(layout.config.max_rows) + layout.physical_experts * with_loads
    stamp = check.post(width + slices * columns)
    message = count_message(layout, kernels, info._replace(stamp=stamp or 0), ids, id_range, length, slices, with_loads)
    carried = check.check(message.numpy() if message.is_cpu else None) if stamp is None else None
    if carried is not None:
        sent, received = message.numpy(), carried
        if layout.meter is not None:
            layout.meter.started(Activity.COUNTS, group, [1] * ranks, carried[0].nbytes)
            layout.meter.finished()
    elif ranks > 1:
        ones = [1] * ranks
        exchange = AllToAll(group, torch.empty_like(message), ones, layout.span(Activity.COUNTS), check.tag)
        sent, received = _to_host(torch.stack([message, exchange.start(message, ones).received()]), meanwhile)
    else:
        sent, received = _to_host(message.expand(2, -1, -1), meanwhile)

    if stamp is not None:
        check.confirm(received[:, len(info) - 1].tolist())

    # The message has the parts that `count_message` has joined.
    range_start = len(info)
    table_start = received.shape[1] - slices * columns
    loads_start = table_start - layout.physical_experts if with_loads else table_start
    said = dict(zip(CallInfo._fields, received[:, :range_start].T.tolist(), strict=True))
    needs = _agree(layout, said, received[:, range_start : range_start + 2], failure)
    return Counts(
        layout=layout,
        longest=max(said["tokens"]),
        needs=needs,
        busiest=int(received[:, range_start + 2 : loads_start].sum(0).max()) if layout.config.max_rows else 0,
        sent=sent[:, table_start:].reshape(ranks, slices, columns),
        received=received[:, table_start:].reshape(ranks, slices, columns),
        loads=received[:, loads_start:table_start] if with_loads else None,
        expert_parameters=max(said["expert_parameters"]),
        cpu_threads=max(said["cpu_threads"]),
        is_hidden=all(said["is_hidden"]),
    )


def agree_without_counts(layout: Layout, check: Check, info: CallInfo, failure: Exception | None = None) -> None:
    """Raises on every rank if any rank's call is at fault, for a call that exchanges no counts.

    The check between the hosts compares the calls, and the ranks say more only if those differ.
    """
    if failure is None:
        details = f"top_k={info.top_k}, {DTYPES[info.dtype]} tokens of width {info.hidden_size}, "
        details += f"{DTYPES[info.gate_dtype]} gates and gradients {'on' if info.grad_enabled else 'off'}"
    else:
        details = f"a fault ({type(failure).__name__}: {failure})"
    check.check(details=details, waits=failure is not None)
    if not check.are_alike:
        gathered = np.array(layout.hierarchy.flat.gather_objects(info))
        _agree(layout, dict(zip(CallInfo._fields, gathered.T.tolist(), strict=True)), np.zeros((1, 2)), failure)
    if failure is not None:
        raise failure


def count_message(
    layout: Layout,
    kernels: Kernels,
    info: CallInfo,
    ids: Tensor,
    id_range: Sequence[Tensor],
    length: int,
    slices: int,
    with_loads: bool,
) -> Tensor:
    """Returns a row for each rank: the call's info, the range of its ids, the ranks' and experts' loads, and counts."""
    table = count_table(layout, kernels, ids, length, slices)
    for_all = [to_device(info, ids.device), id_range[0][None], id_range[1][None]]
    if layout.config.max_rows:
        for_all.append(table[:, :, EXPERT_ROWS].sum(1, dtype=torch.int32))
    if with_loads:
        for_all.append(kernels.count(ids, Buckets(0, 1, layout.physical_experts), max(len(ids), 1), 1)[0, 1])
    return torch.cat([*[part.expand(layout.ranks, -1) for part in for_all], table.flatten(1)], dim=1)


def count_table(layout: Layout, kernels: Kernels, ids: Tensor, length: int, slices: int) -> Tensor:
    """Returns the counts as `[destination, slice, column]`."""
    ranks, per_node = layout.ranks, layout.hierarchy.inside_node.size
    if slices == 0:
        return ids.new_empty(ranks, 0, RANK_ROWS + per_node)
    nodes, width = ranks // per_node, layout.slots_per_rank
    by_rank = by_node = kernels.count(ids, Buckets(0, width, ranks), length, slices)
    if per_node > 1:
        by_node = kernels.count(ids, Buckets(0, width * per_node, nodes), length, slices)
    shape = (nodes, per_node, slices, -1)
    to_node = by_node[:, 0].T[:, None, :, None].expand(shape)
    to_experts = to_own = by_rank[:, 1].T.view(nodes, per_node, slices, 1)
    if layout.borrowed_slots:
        own_ids = ids.masked_fill(ids % width >= layout.experts_per_rank, -1)
        to_own = kernels.count(own_ids, Buckets(0, width, ranks), length, slices)[:, 1].T.view(to_experts.shape)
    to_ranks = by_rank[:, 0].view(slices, nodes, 1, per_node).permute(1, 2, 0, 3).expand(shape)
    return torch.cat([to_node, to_experts, to_own, to_ranks], dim=3).flatten(0, 1)


def to_device(values: Sequence, device: torch.device) -> Tensor:
    # A copy from pageable memory would wait for the stream. Torch's pinned allocator records an event on this
    # one, and does not reuse the block before the copy has run.
    host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def _to_host(table: Tensor, meanwhile: Callable[[], None] | None) -> np.ndarray:
    if table.is_cpu:
        return table.numpy()
    host = torch.empty(table.shape, dtype=table.dtype, device="cpu", pin_memory=table.is_cuda)
    host.copy_(table, non_blocking=table.is_cuda)
    # The host waits for an event, since waiting for the stream would wait for the work of `meanwhile` as well.
    copied = torch.cuda.current_stream(table.device).record_event() if table.is_cuda else None
    if meanwhile is not None:
        meanwhile()
    if copied is not None:
        copied.synchronize()
    return host.numpy()


def _agree(layout: Layout, said: dict[str, list[int]], id_ranges: np.ndarray, failure: Exception | None) -> Needs:
    """`said` has each field of `CallInfo` by rank. Every rank reads the same, so all of them raise or none does."""
    group = layout.hierarchy.flat
    if any(said["failed"]):
        reasons = group.gather_objects(None if failure is None else f"{type(failure).__name__}: {failure}")
        if failure is not None:
            raise failure
        culprit = said["failed"].index(1)
        raise ValueError(f"{layout.name}: the call on rank {group.ranks[culprit]} failed: {reasons[culprit]}")
    for field in ("top_k", "hidden_size", "dtype", "gate_dtype"):
        if len(set(said[field])) > 1:
            values = [DTYPES[code] for code in said[field]] if field.endswith("dtype") else said[field]
            group.require_equal(layout.name, field, values)
    if id_ranges.min() < -1 or id_ranges.max() >= layout.num_experts:
        for rank, (lowest, highest) in zip(group.ranks, id_ranges.tolist(), strict=True):
            check_id_range(layout, lowest, highest, rank)
    needs = Needs(
        tokens=any(said["tokens_need_grad"]),
        gates=any(said["gates_need_grad"]),
        experts=functools.reduce(operator.or_, said["experts_need_grad"]),
    )
    if any(needs) and not all(said["grad_enabled"]):
        group.require_equal(layout.name, "torch.is_grad_enabled()", list(map(bool, said["grad_enabled"])))
    return needs


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"tokens must be one of {', '.join(map(str, DTYPES))}, not {dtype}")


def check_id_range(layout: Layout, lowest: int, highest: int, rank: int) -> None:
    if lowest < -1 or highest >= layout.num_experts:
        raise ValueError(
            f"{layout.name}: rank {rank} routes to expert {lowest if lowest < -1 else highest}, but there are "
            f"{layout.num_experts} experts: ids run from 0 to {layout.num_experts - 1}, or are -1 for none"
        )
