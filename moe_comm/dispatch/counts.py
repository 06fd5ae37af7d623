"""The one exchange of counts that sizes every hop of every chunk, and carries faults to all ranks."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..comm.activity import Activity
from ..kernels import Buckets, Kernels
from .backend import Check, Work
from .exchange import Exchange
from .layout import Layout
from .plan import Hop, Level, Needs

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# The columns of a slice's counts, as a source tells them to a destination.
_NODE_ROWS, EXPERT_ROWS, _OWN_EXPERT_ROWS, _RANK_ROWS = range(4)  # and one for each further rank of that node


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


@dataclass(frozen=True)
class Counts:
    layout: Layout
    longest: int  # the most tokens on any rank
    needs: Needs
    busiest: int  # the most expert rows on any rank, if max_rows is set
    sent: np.ndarray  # [destination, slice, column]
    received: np.ndarray  # [source, slice, column]
    loads: np.ndarray | None = None  # [source, physical expert], if they were asked for
    expert_parameters: int = 0
    cpu_threads: int = 0
    is_hidden: bool = False  # on all ranks

    def expert_rows(self, slices: slice) -> tuple[int, int]:
        """Those of this rank's own experts, and of borrowed ones."""
        every, own = self.received[:, slices, EXPERT_ROWS : _OWN_EXPERT_ROWS + 1].sum((0, 1)).tolist()
        return own, every - own

    def hops(self, levels: list[Level], slices: slice) -> list[Hop]:
        inside = self.layout.hierarchy.inside_node
        # Both [node, local rank, column].
        sent, received = (
            table[:, slices].sum(1).reshape(-1, inside.size, table.shape[2]) for table in (self.sent, self.received)
        )
        rows_for_me = received[:, :, _RANK_ROWS + inside.rank]
        if len(levels) == 2:
            relayed = received[:, inside.rank]  # This rank relays for those with its own local index.
            splits = [
                (sent[:, 0, _NODE_ROWS], relayed[:, _NODE_ROWS]),
                (relayed[:, _RANK_ROWS:].sum(0), rows_for_me.sum(0)),
            ]
        else:
            splits = [(sent[:, 0, _RANK_ROWS:].ravel(), rows_for_me.ravel())][: len(levels)]
        hops = []
        for level, (send, receive) in zip(levels, splits, strict=True):
            hop = Hop(level, send.tolist(), receive.tolist())
            hop.send[level.group.rank] = hop.receive[level.group.rank] = 0
            hops.append(hop)
        return hops


def exchange_counts(
    layout: Layout,
    check: Check,
    kernels: Kernels,
    info: CallInfo,
    ids: Tensor,
    id_range: Sequence[Tensor],
    length: int,
    slices: int,
    overlap: Work = lambda: None,
    failure: Exception | None = None,
    *,
    with_loads: bool = False,
) -> Counts:
    """Counts `ids` in `slices` slices of `length` tokens, and tells each rank the part that concerns it.

    This is the layer's one host synchronisation. It raises on every rank if any rank's call is at fault.
    `overlap` queues work behind the copy to the host, so that the device does not run dry.
    """
    ranks, columns = layout.ranks, _RANK_ROWS + layout.hierarchy.inside_node.size
    message = count_message(layout, kernels, info, ids, id_range, length, slices, with_loads)
    carried = check.check(message.numpy() if message.is_cpu else None)
    if carried is not None:
        both = np.stack([message.numpy(), carried])
        if layout.meter is not None:
            layout.meter.started(Activity.COUNTS, layout.hierarchy.flat, [1] * ranks, carried[0].nbytes)
            layout.meter.finished()
    elif ranks > 1:
        ones, span = [1] * ranks, layout.span(Activity.COUNTS)
        exchange = Exchange(layout.hierarchy.flat, torch.empty_like(message), ones, span, check.step)
        both = _to_host(torch.stack([message, exchange.start(message, ones).wait()]), overlap)
    else:
        both = _to_host(message.expand(2, -1, -1), overlap)

    fields, table_start = len(info), both.shape[2] - slices * columns
    infos = CallInfo(*both[1, :, :fields].T.tolist())  # Each field is now a list, by rank.
    needs = _agree(layout, infos, both[1, :, fields : fields + 2], failure)
    sent, received = both[:, :, table_start:].reshape(2, ranks, slices, columns)
    loads_start = table_start - with_loads * layout.physical_experts
    busiest = int(both[1, :, fields + 2 : loads_start].sum(0).max()) if layout.config.max_rows else 0
    loads = both[1, :, loads_start:table_start] if with_loads else None
    longest, parameters, threads = map(max, (infos.tokens, infos.expert_parameters, infos.cpu_threads))  # type: ignore[arg-type]
    return Counts(layout, longest, needs, busiest, sent, received, loads, parameters, threads, all(infos.is_hidden))  # type: ignore[arg-type]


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
    """A row for each rank: the call's info, the range of its ids, the ranks' and the experts' loads, and the counts."""
    table = count_table(layout, kernels, ids, length, slices)
    shared = [to_device(info, ids.device), *(bound[None] for bound in id_range)]
    if layout.config.max_rows:
        shared.append(table[:, :, EXPERT_ROWS].sum(1, dtype=torch.int32))
    if with_loads:
        shared.append(kernels.count(ids, Buckets(0, 1, layout.physical_experts), max(len(ids), 1), 1)[0, 1])
    return torch.cat([*(part.expand(layout.ranks, -1) for part in shared), table.flatten(1)], dim=1)


def count_table(layout: Layout, kernels: Kernels, ids: Tensor, length: int, slices: int) -> Tensor:
    """`[destination, slice, column]`."""
    ranks, per_node = layout.ranks, layout.hierarchy.inside_node.size
    if slices == 0:
        return ids.new_empty(ranks, 0, _RANK_ROWS + per_node)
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


def _to_host(table: Tensor, overlap: Work) -> np.ndarray:
    if table.is_cpu:
        return table.numpy()
    host = torch.empty(table.shape, dtype=table.dtype, device="cpu", pin_memory=table.is_cuda)
    host.copy_(table, non_blocking=table.is_cuda)
    # An event, since waiting for the stream would wait for the overlapped work as well.
    copied = torch.cuda.current_stream(table.device).record_event() if table.is_cuda else None
    overlap()
    if copied is not None:
        copied.synchronize()
    return host.numpy()


def _agree(layout: Layout, infos: tuple, id_ranges: np.ndarray, failure: Exception | None) -> Needs:
    """Every rank reads the same infos, so all of them raise or none does."""
    group, said = layout.hierarchy.flat, dict(zip(CallInfo._fields, infos, strict=True))
    if any(said["failed"]):
        reasons = group.gather_objects(failure and f"{type(failure).__name__}: {failure}")
        if failure is not None:
            raise failure
        culprit = said["failed"].index(1)
        raise ValueError(f"{layout.name}: the call on rank {group.ranks[culprit]} failed: {reasons[culprit]}")
    for field in ("top_k", "hidden_size"):
        group.require_equal(layout.name, field, said[field])
    for field in ("dtype", "gate_dtype"):
        group.require_equal(layout.name, field, [DTYPES[code] for code in said[field]])
    for rank, (lowest, highest) in zip(group.ranks, id_ranges.tolist(), strict=True):
        check_id_range(layout, lowest, highest, rank)
    weights = functools.reduce(operator.or_, said["experts_need_grad"])
    needs = Needs(any(said["tokens_need_grad"]), any(said["gates_need_grad"]), weights)
    if any(needs):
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
