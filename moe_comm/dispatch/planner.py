"""From a rank's routing to the plan that all ranks follow. All that is not moving rows happens here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.tensors import assert_async
from ..kernels import Buckets, Kernels, select_kernels
from ..pricing.dispatch import capacity
from ..routing.capacity import positions_in_expert
from . import defaults
from .counts import DTYPES, CallInfo, Check, agree_without_counts, check_id_range, exchange_counts
from .layout import Layout
from .lending import decision
from .padded import padded_plan
from .placement.physical import to_physical
from .plan import Choices, Lending, Needs, Plan
from .wire import Wire

_LARGEST_INT32 = 2**31 - 1

#: Takes the ids, the likely length of a chunk and the likely number of chunks, and returns `Planned.foreseen`.
WhileCounting = Callable[[Tensor, int, int], Any]


class Request(NamedTuple):
    """What a rank asks of a plan."""

    wire: Wire
    needs: Needs  # this rank's own
    whole: bool = False  # A `Dispatcher` wants one chunk, which is sized exactly unless it is padded.
    expert_parameters: int = 0  # the size of one expert, if the caller can lend them
    weight_bytes: tuple[int, ...] = ()  # what one expert has in each weight, which is the same on all ranks
    is_hidden: bool = False  # Another micro-batch computes while the tokens travel, so chunks would only add launches.


class Planned(NamedTuple):
    layout: Layout  # In a call that lends, it has slots for the borrowed experts.
    plan: Plan
    choices: Choices
    foreseen: Any = None  # from `Transport.while_counting`


def make_plan(
    layout: Layout,
    check: Check,
    ids: Tensor,
    gates: Tensor,
    request: Request,
    while_counting: WhileCounting | None = None,
) -> Planned:
    """Agrees with the other ranks on chunks and sizes. `ids` and `gates` are `[tokens, k]`.

    `while_counting` is called if the host has to wait for counts that are on their way from a device.
    """
    if ids.dtype != torch.int32:  # An id that is out of range must stay so.
        ids = ids.clamp(-_LARGEST_INT32 - 1, _LARGEST_INT32).int()
    choices = choose(layout, ids, gates, ids.shape[0])
    # A rank that is alone has at most tokens * k rows, so it need not count them.
    if layout.config.max_tokens is not None or (layout.ranks == 1 and not request.whole):
        planned = Planned(layout, _plan_alone(layout, check, ids, request), choices)
    else:
        planned = _plan_by_counts(layout, check, ids.contiguous(), choices, request, while_counting)
    if layout.meter is not None:
        layout.meter.planned(planned.plan, request.wire, ids, choices.ids)
    return planned


def _plan_alone(layout: Layout, check: Check, ids: Tensor, request: Request) -> Plan:
    longest, needs = ids.shape[0], request.needs
    check_static_call(layout, check, ids, call_info(request, longest, ids.device))
    if layout.ranks > 1:
        longest = layout.config.max_tokens or longest
        if torch.is_grad_enabled():  # The other ranks do not say which gradients they want, so all are computed.
            needs = Needs(tokens=True, gates=True, experts=True)
    return static_plan(layout, request.wire, ids.device, longest, needs, whole=request.whole)


def _plan_by_counts(
    layout: Layout,
    check: Check,
    given_ids: Tensor,
    choices: Choices,
    request: Request,
    while_counting: WhileCounting | None,
) -> Planned:
    config, wire, ids = layout.config, request.wire, choices.ids
    tokens, device = ids.shape[0], ids.device
    kernels, info = select_kernels(config.kernels, device), call_info(request, tokens, device)
    slices = finest_slicing(layout, request.whole)
    length = _slice_length(tokens, slices)
    likely_chunks = _chunks_for(layout, request, device, tokens, request.is_hidden)  # if no rank has more tokens
    foreseen = None

    def meanwhile() -> None:
        nonlocal foreseen
        if config.padded or while_counting is None:
            return
        foreseen = while_counting(ids, length * slices // likely_chunks, likely_chunks)

    with_loads = layout.may_lend and not request.whole
    counts = exchange_counts(
        layout, check, kernels, info, ids, given_ids, length, slices, with_loads=with_loads, meanwhile=meanwhile
    )
    if config.max_rows is not None:
        layout.least_round_rows(wire.top_k)  # It refuses a limit that no round could keep.

    lending = None
    if with_loads and (moves := decision.moves_for(counts, wire, request.weight_bytes)):
        layout, foreseen = decision.with_borrowed_slots(layout, wire.top_k), None
        lending = decision.lending_for(layout, counts.loads, moves)
        ids = decision.to_slots(layout, kernels, ids, counts.loads[layout.hierarchy.flat.rank], moves, lending.shares)
        choices = choices._replace(ids=ids)
        if not config.padded:
            counts = exchange_counts(layout, check, kernels, info, ids, given_ids, length, slices)

    if config.padded:
        plan = static_plan(layout, wire, device, counts.longest, counts.needs, whole=request.whole)
        return Planned(layout, plan if lending is None else _padded_with(plan, lending), choices)
    if config.max_rows is not None and max(counts.rows_by_rank) > config.max_rows:
        # Rounds are rare, and slow anyway, so this path may wait for the device again.
        length = _tokens_per_round(layout, kernels, ids, counts.longest, config.max_rows)
        rounds = -(-counts.longest // length)
        counts = exchange_counts(layout, check, kernels, info, ids, given_ids, length, rounds)
        plan = Plan(counts.chunks(rounds, length, length), counts.needs, in_rounds=True, lending=lending)
        return Planned(layout, plan, choices)
    if counts.longest == tokens and counts.is_hidden == request.is_hidden:
        chunks = counts.chunks(likely_chunks, length, length)
    else:
        count = _chunks_for(layout, request, device, counts.longest, counts.is_hidden)
        chunks = counts.chunks(count, length, _slice_length(counts.longest, slices))
    return Planned(layout, Plan(chunks, counts.needs, lending=lending), choices, foreseen)


def call_info(request: Request, tokens: int, device: torch.device) -> CallInfo:
    wire, needs = request.wire, request.needs
    return CallInfo(
        tokens=tokens,
        top_k=wire.top_k,
        hidden_size=wire.hidden,
        dtype=DTYPES.index(wire.dtype),
        gate_dtype=DTYPES.index(wire.gate_dtype),
        grad_enabled=torch.is_grad_enabled(),
        tokens_need_grad=needs.tokens,
        gates_need_grad=needs.gates,
        experts_need_grad=needs.experts,
        expert_parameters=min(request.expert_parameters, _LARGEST_INT32),
        cpu_threads=torch.get_num_threads() if device.type == "cpu" else 0,
        is_hidden=request.is_hidden,
    )


def _padded_with(plan: Plan, lending: Lending) -> Plan:
    """No chunk has more rows for a stack of experts than the whole call has."""
    own_rows, borrowed_rows = lending.rows
    chunks = [
        replace(
            chunk, expert_rows=min(chunk.expert_rows, own_rows), borrowed_rows=min(chunk.expert_rows, borrowed_rows)
        )
        for chunk in plan.chunks
    ]
    return replace(plan, chunks=chunks, lending=lending)


def report_failure(
    layout: Layout, check: Check, failure: Exception, device: torch.device, *, whole: bool = False
) -> NoReturn:
    """Raises `failure`, and takes this rank's place in the exchange of counts, so that the others raise too."""
    if layout.ranks > 1 and layout.config.max_tokens is None:
        ids = torch.empty(0, 1, dtype=torch.int32, device=device)
        kernels, slices = select_kernels("torch", device), finest_slicing(layout, whole)
        info, with_loads = CallInfo(failed=1), layout.may_lend and not whole
        exchange_counts(layout, check, kernels, info, ids, ids, 1, slices, with_loads=with_loads, failure=failure)
    else:
        agree_without_counts(layout, check, CallInfo(failed=1), failure)
    raise failure


def choose(layout: Layout, ids: Tensor, gates: Tensor, tokens: int) -> Choices:
    """Applies the capacity that goes with a batch of `tokens` tokens, and then the placement."""
    positions = None
    if layout.config.capacity_factor is not None:
        positions = positions_in_expert(ids, gates)
        limit = capacity(layout.config.capacity_factor, tokens, ids.shape[1], layout.num_experts)
        ids = ids.masked_fill(positions >= limit, -1)
    if layout.expert_map is not None:
        ids = to_physical(layout.expert_map, ids, layout.hierarchy.flat.rank)
    return Choices(ids.int().contiguous(), positions)


def check_static_call(layout: Layout, check: Check, ids: Tensor, info: CallInfo) -> None:
    """Checks a call that exchanges no counts, without reading the device. A fault raises on every rank."""
    try:
        _check_own_tokens(layout, ids, info.tokens)
    except ValueError as failure:
        report_failure(layout, check, failure, ids.device)
    agree_without_counts(layout, check, info)


def _check_own_tokens(layout: Layout, ids: Tensor, tokens: int) -> None:
    group, max_tokens = layout.hierarchy.flat, layout.config.max_tokens
    if max_tokens is not None and tokens > max_tokens:
        raise ValueError(
            f"{layout.name}: rank {group.ranks[group.rank]} has {tokens} tokens, more than "
            f"max_tokens={max_tokens}: raise max_tokens, or leave it out to size buffers at each call"
        )
    if ids.is_cpu:
        lowest, highest = map(int, ids.aminmax()) if ids.numel() else (0, 0)
        check_id_range(layout, lowest, highest, group.ranks[group.rank])
    else:
        in_range = (ids.clamp(-1, layout.num_experts - 1) == ids).all()
        assert_async(in_range, f"moe_comm: an expert id is outside -1 to {layout.num_experts - 1}")


def static_plan(
    layout: Layout, wire: Wire, device: torch.device, longest: int, needs: Needs, *, whole: bool = False
) -> Plan:
    chunks = 1 if whole else chunk_count(layout, wire, device, longest)
    return padded_plan(layout, longest, wire.top_k, chunks, needs)


def chunk_count(layout: Layout, wire: Wire, device: torch.device, longest: int) -> int:
    if not layout.transport.supports_chunks:
        return 1
    if layout.config.chunks is not None:
        return layout.config.chunks
    return defaults.chunk_count(layout.hierarchy, layout.experts_per_rank, wire, device, longest)


def _chunks_for(layout: Layout, request: Request, device: torch.device, longest: int, is_hidden: bool) -> int:
    if request.whole or (is_hidden and layout.config.chunks is None):
        return 1
    return chunk_count(layout, request.wire, device, longest)


def finest_slicing(layout: Layout, whole: bool) -> int:
    """Counts are exchanged before the chunk count is known, in slices that any chunk count can be made of."""
    if layout.config.padded:
        return 0
    if whole or not layout.transport.supports_chunks:
        return 1
    return layout.config.chunks or defaults.most_chunks(layout.hierarchy)


def _slice_length(tokens: int, slices: int) -> int:
    return max(-(-tokens // max(slices, 1)), 1)


def _tokens_per_round(layout: Layout, kernels: Kernels, ids: Tensor, longest: int, max_rows: int) -> int:
    """Returns a large number of tokens that every rank can send at a time, with no rank getting over `max_rows`."""
    loads = kernels.count(ids, Buckets(0, layout.slots_per_rank, layout.ranks), 1, longest)[:, 1].contiguous()
    if layout.ranks > 1:
        dist.all_reduce(loads, group=layout.hierarchy.flat.process_group)
    by_token = loads.cpu().numpy()
    length = longest
    while (most := np.add.reduceat(by_token, np.arange(0, longest, length)).max()) > max_rows:
        length = max(int(length * max_rows // most), 1)
    return length
