"""From a rank's routing to the plan that all ranks follow."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels import Buckets, Kernels, select_kernels
from ..placement.expert_map import to_physical
from ..routing.capacity import capacity, positions_in_expert
from ..torch_compat import assert_async
from . import defaults
from .backend import Check
from .counts import DTYPES, CallInfo, Counts, check_id_range, exchange_counts
from .layout import Layout
from .padded import padded_plan
from .plan import Choices, Chunk, Needs, Plan
from .wire import Wire

#: Takes the choices, and the likely length and number of the chunks.
Overlap = Callable[[Choices, int, int], None]


def make_plan(
    layout: Layout, check: Check, ids: Tensor, gates: Tensor, wire: Wire, needs: Needs, whole: bool, overlap: Overlap
) -> tuple[Plan, Choices]:
    """See `Backend.plan`. `overlap` is called while counts are on their way to the host."""
    choices = choose(layout, ids, gates, len(ids))
    plan = _plan(layout, check, ids, choices, wire, needs, whole, overlap)
    if layout.meter is not None:
        layout.meter.planned(plan, wire, ids, choices.ids)
    return plan, choices


def _plan(
    layout: Layout, check: Check, ids: Tensor, choices: Choices, wire: Wire, needs: Needs, whole: bool, overlap: Overlap
) -> Plan:
    config, tokens = layout.config, len(ids)
    # A rank that is alone has at most tokens * k rows, so it need not count them.
    if config.max_tokens is not None or (layout.ranks == 1 and not whole):
        check.check()
        check_alone(layout, ids, tokens)
        if layout.ranks > 1 and torch.is_grad_enabled():
            needs = Needs(True, True, True)  # No word comes from the others, so assume that they want all.
        longest = tokens if layout.ranks == 1 else config.max_tokens or tokens
        return static_plan(layout, wire, ids.device, longest, needs, whole=whole)

    kernels = select_kernels(config.kernels, ids.device)
    dtypes = DTYPES.index(wire.dtype), DTYPES.index(wire.gate_dtype)
    info = CallInfo(0, tokens, wire.top_k, wire.hidden, *dtypes, torch.is_grad_enabled(), *needs)
    id_range, slices = _id_range(ids), finest_slicing(layout, whole)
    length = max(-(-tokens // max(slices, 1)), 1)

    def while_counting() -> None:
        if layout.ranks > 1 and not config.padded:
            likely = 1 if whole else chunk_count(layout, wire, ids.device, tokens)  # if no rank has more tokens
            overlap(choices, length * slices // likely, likely)

    counts = exchange_counts(layout, check, kernels, info, choices.ids, id_range, length, slices, while_counting)
    if config.padded:
        return static_plan(layout, wire, ids.device, counts.longest, counts.needs, whole=whole)

    layout.least_round_rows(wire.top_k)
    if config.max_rows is not None and counts.busiest > config.max_rows:
        # Rare, and slow anyway, so this path may synchronise again.
        length = _tokens_per_round(layout, kernels, choices.ids, counts.longest, config.max_rows)
        slices = -(-counts.longest // length)
        counts = exchange_counts(layout, check, kernels, info, choices.ids, id_range, length, slices)
        return Plan(_exact_chunks(counts, wire.top_k, length, slices), counts.needs, in_rounds=True)
    chunks = 1 if whole else chunk_count(layout, wire, ids.device, counts.longest)
    return Plan(_exact_chunks(counts, wire.top_k, length, chunks), counts.needs)


def report_failure(
    layout: Layout, check: Check, failure: Exception, device: torch.device, *, whole: bool = False
) -> NoReturn:
    """Raises `failure`, and takes this rank's place in the exchange of counts, so that the others raise too."""
    if layout.ranks > 1 and layout.config.max_tokens is None:
        ids = torch.empty(0, 1, dtype=torch.int32, device=device)
        kernels, slices = select_kernels("torch", device), finest_slicing(layout, whole)
        exchange_counts(layout, check, kernels, CallInfo(failed=1), ids, _id_range(ids), 1, slices, failure=failure)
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
        Chunk(slice(part.start * length, part.stop * length), counts.hops(levels, part), counts.expert_rows(part))
        for part in parts
    ]


def _tokens_per_round(layout: Layout, kernels: Kernels, ids: Tensor, longest: int, max_rows: int) -> int:
    """A large number of tokens that every rank can send at a time, with no rank getting over `max_rows`."""
    loads = kernels.count(ids, Buckets(0, layout.experts_per_rank, layout.ranks), 1, longest)[:, 1].contiguous()
    if layout.ranks > 1:
        dist.all_reduce(loads, group=layout.hierarchy.flat.process_group)
    by_token = loads.cpu().numpy()
    length = longest
    while (most := np.add.reduceat(by_token, np.arange(0, longest, length)).max()) > max_rows:
        length = max(int(length * max_rows // most), 1)
    return length
