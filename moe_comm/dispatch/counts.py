"""The one exchange of counts that sizes every chunk, and carries faults to all ranks."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..comm.activity import Activity
from ..comm.exchange import AllToAll
from ..kernels import Destinations, Kernels
from ..kernels.interface import EXPERT_ROWS, OWN_EXPERT_ROWS, RANK_ROWS
from .layout import Layout
from .plan import Chunk, Needs, RowCounts

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

#: Every rank gets all ranks' loads, so their number grows with the square of the ranks. The device adds up any more.
_MOST_LOADS_FOR_HOST = 1 << 15


class Check(Protocol):
    """Makes sure that all ranks are in the same call. Planning makes the check before anything is sent."""

    tag: int  # Once the check is made, this number tells the call's messages from all others.
    are_alike: bool  # Once the check is made, this is false if the ranks are known to have given different `details`.

    def check(self, counts: np.ndarray | None = None, details: str = "", waits: bool = False) -> np.ndarray | None:
        """If the check can carry `counts`, `[ranks, n]`, to those ranks, it returns the rows that came from them."""

    def post(self, width: int) -> int | None:
        """Returns the digest, if the check rides with a message of `width` counts. That takes the place of `check`."""

    def confirm(self, digests: list[int]) -> None:
        """Ends the check that `post` began, given every rank's digest."""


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
    digest: int = 0  # from `Check.post`


class MessageForm(NamedTuple):
    """The parts of the row that one rank sends to another: its `CallInfo`, its ids' range, its loads and its counts."""

    to: Destinations
    loads_start: int
    table_start: int
    width: int


class Counts(NamedTuple):
    """What a rank knows after the exchange."""

    layout: Layout
    longest: int  # the most tokens on any rank
    needs: Needs
    table: np.ndarray  # [sent or received, destination or source, slice, column]
    loads: np.ndarray  # [source, part], where a part is a physical expert, or else a rank, or there are none
    total_loads: np.ndarray  # [part]
    rows_by_rank: list[int]  # the expert rows, if there are loads
    expert_parameters: int
    cpu_threads: int
    is_hidden: bool  # on all ranks

    def chunks(self, count: int, length: int, longest_length: int) -> list[Chunk]:
        """Merges the slices into `count` chunks. A slice has `length` tokens here, and `longest_length` at most."""
        inside = self.layout.hierarchy.inside_node
        _, _, slices, columns = self.table.shape
        merged = slices // count
        sent, received = self.table.reshape(2, -1, len(inside.ranks), count, merged, columns).sum(4)
        chunks = []
        for number, totals in enumerate(received.sum((0, 1)).tolist()):
            chunk = Chunk(
                tokens=slice(number * merged * length, (number + 1) * merged * length),
                most_tokens=min(merged * longest_length, self.longest),
                expert_rows=totals[OWN_EXPERT_ROWS],
                counts=RowCounts(sent[:, :, number], received[:, :, number], inside.rank),
                borrowed_rows=totals[EXPERT_ROWS] - totals[OWN_EXPERT_ROWS],
            )
            chunks.append(chunk)
        return chunks


def message_form(layout: Layout, slices: int, with_loads: bool) -> MessageForm:
    """Returns the form with each physical expert's load if `with_loads`, or else each rank's if `max_rows` needs it."""
    loads = 0
    if with_loads:
        loads = layout.physical_experts
    elif layout.config.max_rows is not None:
        loads = layout.ranks
    per_node = len(layout.hierarchy.inside_node.ranks)
    return _form(layout.ranks, per_node, layout.slots_per_rank, layout.experts_per_rank, loads, slices)


@functools.lru_cache(maxsize=1024)
def _form(ranks: int, per_node: int, slots: int, own_slots: int, loads: int, slices: int) -> MessageForm:
    loads_start = len(CallInfo._fields) + 2
    return MessageForm(
        to=Destinations(ranks=ranks, per_node=per_node, slots=slots, own_slots=own_slots, loads=loads),
        loads_start=loads_start,
        table_start=loads_start + loads,
        width=loads_start + loads + slices * (RANK_ROWS + per_node),
    )


def exchange_counts(
    layout: Layout,
    check: Check,
    kernels: Kernels,
    info: CallInfo,
    ids: Tensor,
    given_ids: Tensor,
    length: int,
    slices: int,
    *,
    with_loads: bool = False,
    meanwhile: Callable[[], None] | None = None,
    failure: Exception | None = None,
) -> Counts:
    """Counts `ids` in `slices` slices of `length` tokens, and tells each rank the part that concerns it.

    This is the layer's one wait for the device. It raises on every rank if any rank's call is at fault, as when one of
    its `given_ids` is no expert. `meanwhile` queues work behind the copy to the host, so the device does not run dry.
    """
    ranks, group, form = layout.ranks, layout.hierarchy.flat, message_form(layout, slices, with_loads)
    digest = check.post(form.width)
    if digest is not None:
        info = info._replace(digest=digest)
    # One buffer has the rows that are sent, those that arrive, and one for their sum, so one copy reads them all.
    buffer = ids.new_empty(2 * ranks + 1, form.width)
    message = buffer[:ranks]
    kernels.count_message(info, ids, given_ids, form.to, length, slices, message)
    carried = None
    if digest is None:
        carried = check.check(message.numpy() if message.is_cpu else None)
    if carried is not None:
        buffer.numpy()[ranks:-1] = carried
        layout.traffic.add(group, [1] * ranks, carried[0].nbytes)
        if layout.meter is not None:
            layout.meter.started(Activity.COUNTS, group, [1] * ranks, carried[0].nbytes)
            layout.meter.finished()
    elif ranks > 1:
        ones = [1] * ranks
        AllToAll(group, buffer[ranks:-1], ones, layout.span(Activity.COUNTS), check.tag).start(message, ones).wait()
    else:
        buffer[1:2] = message
    is_summed = ranks * form.to.loads > _MOST_LOADS_FOR_HOST
    if is_summed:
        torch.sum(buffer[ranks:-1], 0, dtype=buffer.dtype, out=buffer[-1])
    rows = _to_host(buffer, meanwhile)

    received = rows[ranks:-1]
    *fields, lowest_ids, highest_ids = received[:, : form.loads_start].T.tolist()
    said = dict(zip(CallInfo._fields, fields, strict=True))
    if digest is not None:
        check.confirm(said["digest"])
    needs = _agree(layout, said, failure)
    if min(lowest_ids) < -1 or max(highest_ids) >= layout.num_experts:
        for rank, lowest, highest in zip(group.ranks, lowest_ids, highest_ids, strict=True):
            check_id_range(layout, lowest, highest, rank)
    loads = received[:, form.loads_start : form.table_start]
    total_loads = rows[-1, form.loads_start : form.table_start] if is_summed else loads.sum(0)
    return Counts(
        layout=layout,
        longest=max(said["tokens"]),
        needs=needs,
        table=rows[:-1, form.table_start :].reshape(2, ranks, slices, RANK_ROWS + form.to.per_node),
        loads=loads,
        total_loads=total_loads,
        rows_by_rank=total_loads.reshape(ranks, form.to.loads // ranks).sum(1).tolist(),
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
        _agree(layout, dict(zip(CallInfo._fields, gathered.T.tolist(), strict=True)), failure)
    if failure is not None:
        raise failure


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


def _agree(layout: Layout, said: dict[str, list[int]], failure: Exception | None) -> Needs:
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
