"""From a rank's routing to the plan that all ranks follow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.tensors import assert_async
from ..kernels import Buckets, Kernels, select_kernels
from ..routing.capacity import capacity, positions_in_expert
from . import defaults
from .backend import Check
from .counts import DTYPES, CallInfo, Counts, check_id_range, exchange_counts
from .layout import Layout
from .lending import decision as rebalancing
from .padded import padded_plan
from .placement.expert_map import to_physical
from .plan import Choices, Chunk, Lending, Needs, Plan
from .wire import Wire

#: Takes the choices, and the likely length and number of the chunks.
Overlap = Callable[[Choices, int, int], None]


class Request(NamedTuple):
    """See `Backend.plan`."""

    wire: Wire
    needs: Needs
    whole: bool
    expert_parameters: int
    is_hidden: bool


def make_plan(
    layout: Layout, check: Check, ids: Tensor, gates: Tensor, request: Request, overlap: Overlap
) -> tuple[Plan, Choices]:
    """`overlap` is called while counts are on their way to the host."""
    kept = choices = choose(layout, ids, gates, len(ids))
    # A rank that is alone has at most tokens * k rows, so it need not count them.
    if layout.config.max_tokens is not None or (layout.ranks == 1 and not request.whole):
        plan = _plan_alone(layout, check, ids, request)
    else:
        plan, choices = _plan_by_counts(layout, check, _id_range(ids), kept, request, overlap)
    if layout.meter is not None:
        layout.meter.planned(plan, request.wire, ids, kept.ids)
    return plan, choices


def _plan_alone(layout: Layout, check: Check, ids: Tensor, request: Request) -> Plan:
    check.check()
    check_alone(layout, ids, len(ids))
    # No word comes from the others, so assume that they want all.
    needs = Needs(True, True, True) if layout.ranks > 1 and torch.is_grad_enabled() else request.needs
    longest = len(ids) if layout.ranks == 1 else layout.config.max_tokens or len(ids)
    return static_plan(layout, request.wire, ids.device, longest, needs, whole=request.whole)


def _plan_by_counts(
    layout: Layout, check: Check, id_range: Sequence[Tensor], choices: Choices, request: Request, overlap: Overlap
) -> tuple[Plan, Choices]:
    config, tokens, device, (wire, needs, whole, parameters, is_hidden) = (
        layout.config,
        len(choices.ids),
        choices.ids.device,
        request,
    )
    kernels, dtypes = select_kernels(config.kernels, device), (DTYPES.index(wire.dtype), DTYPES.index(wire.gate_dtype))
    compute = min(parameters, 2**31 - 1), torch.get_num_threads() if device.type == "cpu" else 0
    info = CallInfo(0, tokens, wire.top_k, wire.hidden, *dtypes, torch.is_grad_enabled(), *needs, *compute, is_hidden)
    slices = finest_slicing(layout, whole)
    length = max(-(-tokens // max(slices, 1)), 1)

    def chunks_for(longest: int, is_hidden: bool) -> int:
        return 1 if whole or (is_hidden and config.chunks is None) else chunk_count(layout, wire, device, longest)

    def while_counting() -> None:
        if layout.ranks > 1 and not config.padded:
            likely = chunks_for(tokens, is_hidden)  # if no rank has more tokens
            overlap(choices, length * slices // likely, likely)

    def count(**options: Any) -> Counts:
        return exchange_counts(layout, check, kernels, info, choices.ids, id_range, length, slices, **options)

    counts, lending = count(overlap=while_counting, with_loads=layout.may_lend and not whole), None
    layout.least_round_rows(wire.top_k)
    if (moves := rebalancing.moves_for(counts, wire)) and counts.loads is not None:
        layout, load = rebalancing.with_borrowed_slots(layout, wire.top_k), counts.loads[layout.hierarchy.flat.rank]
        lending = rebalancing.lending_for(layout, counts.loads, moves)
        choices = choices._replace(ids=rebalancing.to_slots(layout, kernels, choices.ids, load, moves, lending.shares))
        if not config.padded:
            counts = count()
    if config.padded:
        plan = static_plan(layout, wire, device, counts.longest, counts.needs, whole=whole)
        return plan if lending is None else _padded_with(plan, lending), choices

    if in_rounds := config.max_rows is not None and counts.busiest > config.max_rows:
        # Rare, and slow anyway, so this path may synchronise again.
        length = _tokens_per_round(layout, kernels, choices.ids, counts.longest, config.max_rows or 0)
        chunks = slices = -(-counts.longest // length)
        counts = count()
    else:
        chunks = chunks_for(counts.longest, counts.is_hidden)
    return Plan(_exact_chunks(counts, wire.top_k, length, chunks), counts.needs, in_rounds, lending), choices


def _padded_with(plan: Plan, lending: Lending) -> Plan:
    """No chunk has more rows for a stack of experts than the whole call."""
    own, borrowed = lending.rows
    chunks = [
        replace(chunk, expert_rows=min(chunk.expert_rows, own), borrowed_rows=min(chunk.expert_rows, borrowed))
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
        exchange_counts(
            layout, check, kernels, info, ids, _id_range(ids), 1, slices, failure=failure, with_loads=with_loads
        )
    else:
        check.check()  # With no counts to carry the fault, the others will time out, unless they have it too.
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


def check_alone(layout: Layout, ids: Tensor, tokens: int) -> None:
    """Checks a call that exchanges no counts, without reading the device."""
    group, max_tokens = layout.hierarchy.flat, layout.config.max_tokens
    if max_tokens is not None and tokens > max_tokens:
        raise ValueError(
            f"{layout.name}: rank {group.ranks[group.rank]} has {tokens} tokens, more than "
            f"max_tokens={max_tokens}: raise max_tokens, or leave it out to size buffers at each call"
        )
    if ids.is_cpu:
        lowest, highest = map(int, _id_range(ids))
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
    return layout.config.chunks or defaults.chunk_count(
        layout.hierarchy, layout.experts_per_rank, wire, device, longest
    )


def finest_slicing(layout: Layout, whole: bool) -> int:
    """Counts are exchanged before the chunk count is known, in slices that any chunk count can be made of."""
    if layout.config.padded:
        return 0
    return 1 if whole else layout.config.chunks or defaults.most_chunks(layout.hierarchy)


def _id_range(ids: Tensor) -> Sequence[Tensor]:
    """The lowest and the highest, as int32."""
    if ids.numel() == 0:
        return ids.new_zeros(2, dtype=torch.int32).unbind()
    return ids.aminmax() if ids.dtype == torch.int32 else ids.clamp(-(2**31), 2**31 - 1).int().aminmax()


def _exact_chunks(counts: Counts, top_k: int, length: int, chunks: int) -> list[Chunk]:
    levels, merged = counts.layout.levels(top_k), counts.sent.shape[1] // chunks
    parts = [slice(start, start + merged) for start in range(0, chunks * merged, merged)]
    return [
        Chunk(slice(part.start * length, part.stop * length), counts.hops(levels, part), own, borrowed_rows=borrowed)
        for part, (own, borrowed) in zip(parts, map(counts.expert_rows, parts), strict=True)
    ]


def _tokens_per_round(layout: Layout, kernels: Kernels, ids: Tensor, longest: int, max_rows: int) -> int:
    """A large number of tokens that every rank can send at a time, with no rank getting over `max_rows`."""
    loads = kernels.count(ids, Buckets(0, layout.slots_per_rank, layout.ranks), 1, longest)[:, 1].contiguous()
    if layout.ranks > 1:
        dist.all_reduce(loads, group=layout.hierarchy.flat.process_group)
    by_token = loads.cpu().numpy()
    length = longest
    while (most := np.add.reduceat(by_token, np.arange(0, longest, length)).max()) > max_rows:
        length = max(int(length * max_rows // most), 1)
    return length
