"""Moving experts' tensors from the ranks of one expert map to those of another."""

import torch
from torch import Tensor

from ...comm.exchange import AllToAll
from ...comm.groups import Group
from ...comm.span import Span
from .expert_map import ExpertMap


def migrate(stack: Tensor, old: ExpertMap, new: ExpertMap, group: Group, span: Span) -> Tensor:
    """Returns this rank's experts under `new`, from its `stack` under `old`. Every member of `group` calls it."""
    if old == new:
        return stack
    ranks_of: dict[int, list[int]] = {}
    for rank, held in enumerate(old):
        for expert in held:
            ranks_of.setdefault(expert, []).append(rank)

    def source(expert: int, target: int) -> int:
        return target if target in ranks_of[expert] else ranks_of[expert][target % len(ranks_of[expert])]

    me = group.rank
    leaving = [[old[me].index(e) for e in held if source(e, target) == me] for target, held in enumerate(new)]
    arriving = [[index for index, e in enumerate(new[me]) if source(e, me) == peer] for peer in range(group.size)]
    outgoing = stack[[index for indices in leaving for index in indices]].contiguous()
    incoming = stack.new_empty(len(new[me]), *stack.shape[1:])
    if stack.is_meta:
        return incoming
    rows = [tensor.view(len(tensor), stack.shape[1:].numel()).view(torch.uint8) for tensor in (incoming, outgoing)]
    AllToAll(group, rows[0], list(map(len, arriving)), span).start(rows[1], list(map(len, leaving))).wait()
    order = [index for indices in arriving for index in indices]
    return incoming[sorted(range(len(order)), key=order.__getitem__)]
