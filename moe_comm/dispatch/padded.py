"""Plans with equal splits. They follow from the largest token count alone, so no routing can overflow them."""

from ..pricing.dispatch import capacity
from .layout import Layout
from .plan import Chunk, Needs, Plan


def padded_plan(layout: Layout, longest: int, top_k: int, chunks: int, needs: Needs) -> Plan:
    """Returns the plan for ranks of at most `longest` tokens, in up to `chunks` chunks, or in rounds if need be."""
    factor, max_rows = layout.config.capacity_factor, layout.config.max_rows
    limit = longest if factor is None else capacity(factor, longest, top_k, layout.num_experts)
    slots = layout.ranks * layout.slots_per_rank

    def chunk(tokens: range, per_expert: int, positions: range | None = None) -> Chunk:
        rows = min(len(tokens) * layout.least_round_rows(top_k), per_expert * slots)
        return Chunk(
            tokens=slice(tokens.start, tokens.stop),
            most_tokens=len(tokens),
            expert_rows=rows,
            most_per_expert=per_expert,
            positions=positions,
            even_load=min(len(tokens) * top_k, rows) if layout.ranks > 1 else None,
        )

    def by_tokens(step: int) -> list[Chunk]:
        return [chunk(part, limit) for part in _cut(longest, step)]

    def by_positions(step: int) -> list[Chunk]:
        return [chunk(range(longest), len(part), part) for part in _cut(limit, step)]

    # Any slice of the tokens might fill an expert's whole capacity, so where capacity is the tighter bound, cutting
    # by tokens would multiply the padding. Cutting by position in expert adds none there. A user's transport
    # sizes its buffers by the tokens alone.
    levels = layout.levels(top_k) if layout.config.transport is None else []
    tight = [limit * level.buckets.width < longest for level in levels]
    cut_positions = any(tight) and all(tight)
    whole = chunk(range(longest), limit)
    if max_rows is not None and whole.expert_rows > max_rows:
        if cut_positions and max_rows >= slots:
            return Plan(by_positions(max_rows // slots), needs, in_rounds=True)
        return Plan(by_tokens(max_rows // layout.least_round_rows(top_k)), needs, in_rounds=True)
    if chunks == 1 or (any(tight) and not cut_positions):  # Each way of cutting would pad one of the two hops.
        return Plan([whole], needs)
    parts = by_positions(-(-limit // chunks)) if cut_positions else by_tokens(-(-longest // chunks))
    fits = max_rows is None or sum(part.expert_rows for part in parts) <= max_rows
    return Plan(parts if fits else [whole], needs)


def _cut(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, max(length, 1), max(step, 1))]
