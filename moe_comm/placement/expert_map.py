"""Experts that are not laid out in runs: which slot serves a choice, and how copies of one expert stay equal.

Every rank has equally many slots, numbered through the ranks. Past `to_physical`, dispatch takes a slot for an expert.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch.exchange import Exchange
from ..dispatch.meter import Span
from ..distributed.topology import Group

#: Each rank's experts, in rising order.
ExpertMap = tuple[tuple[int, ...], ...]


def contiguous_map(num_experts: int, ranks: int) -> ExpertMap:
    count = num_experts // ranks
    return tuple(tuple(range(rank * count, (rank + 1) * count)) for rank in range(ranks))


def instances(expert_map: ExpertMap) -> Counter[int]:
    return Counter(expert for held in expert_map for expert in held)


def to_physical(expert_map: ExpertMap, ids: Tensor, rank: int) -> Tensor:
    """An expert's copies take tokens in turn. Ids out of range stay harmless until they are reported."""
    slots, counts = _slot_table(expert_map, ids.device)
    rows = ids.clamp(-1, len(slots) - 2)
    if slots.shape[1] == 1:
        return slots[rows, 0]
    turns = torch.arange(rank, rank + len(ids), device=ids.device)[:, None]
    return slots[rows, turns % counts[rows]]


@functools.lru_cache(1024)  # Copying it to a GPU at each call would stall the host.
def _slot_table(expert_map: ExpertMap, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each expert's slots, and how many it has. The last row serves the id -1."""
    by_expert: list[list[int]] = [[] for _ in instances(expert_map)]
    for slot, expert in enumerate(expert for held in expert_map for expert in held):
        by_expert[expert].append(slot)
    by_expert.append([-1])
    most = max(map(len, by_expert))
    table = [slots + [-1] * (most - len(slots)) for slots in by_expert]
    counts = list(map(len, by_expert))
    return torch.tensor(table, dtype=torch.int32, device=device), torch.tensor(counts, device=device)


def sum_redundant_gradients(expert_map: ExpertMap, group: Group, span: Span, grads: Sequence[Tensor]) -> None:
    """Gives each copy of an expert the sum of all its copies' `grads`, in place, and with the same bits."""
    slots, send = _common_slots(expert_map, group.rank, grads[0].device)
    exchanges = []
    for grad in grads:
        rows = grad.index_select(0, slots).flatten(1)
        exchanges.append(Exchange(group, torch.empty_like(rows), send, span).start(rows, send))
    for grad, exchange in zip(grads, exchanges, strict=True):
        parts = exchange.wait().view(-1, *grad.shape[1:]).split(send)
        grad.index_fill_(0, slots, 0)
        for own_slots, part in zip(slots.split(send), parts, strict=True):  # In rank order, wherever it is summed.
            if len(part):
                grad.index_add_(0, own_slots, part)


@functools.lru_cache(1024)
def _common_slots(expert_map: ExpertMap, rank: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """For each rank in turn, this one included: this rank's slots of the copied experts that both hold."""
    counts = instances(expert_map)
    copied = [(slot, expert) for slot, expert in enumerate(expert_map[rank]) if counts[expert] > 1]
    common = [[slot for slot, expert in copied if expert in held] for held in expert_map]
    slots = torch.tensor([slot for slots in common for slot in slots], dtype=torch.int64, device=device)
    return slots, list(map(len, common))


def migrate(stack: Tensor, old: ExpertMap, new: ExpertMap, group: Group, span: Span) -> Tensor:
    """This rank's experts under `new`, from its `stack` under `old`. Every member of `group` calls it."""
    if old == new:
        return stack
    holders: dict[int, list[int]] = {}
    for rank, held in enumerate(old):
        for expert in held:
            holders.setdefault(expert, []).append(rank)

    def source(expert: int, taker: int) -> int:
        return taker if taker in holders[expert] else holders[expert][taker % len(holders[expert])]

    me = group.rank
    leaving = [[old[me].index(e) for e in held if source(e, taker) == me] for taker, held in enumerate(new)]
    arriving = [[slot for slot, e in enumerate(new[me]) if source(e, me) == giver] for giver in range(group.size)]
    outgoing = stack[[slot for slots in leaving for slot in slots]].contiguous()
    incoming = stack.new_empty(len(new[me]), *stack.shape[1:])
    if stack.is_meta:
        return incoming
    rows = [tensor.view(len(tensor), stack[0].numel()).view(torch.uint8) for tensor in (incoming, outgoing)]
    Exchange(group, rows[0], list(map(len, arriving)), span).start(rows[1], list(map(len, leaving))).wait()
    return incoming[torch.tensor([slot for slots in arriving for slot in slots], device=stack.device).argsort()]
