"""Runs an algorithm's steps as sends and receives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.groups import Group, HierarchicalGroup
from ..pricing.algorithms import segments_of, steps_of
from ..pricing.steps import Nodes, Step, staggered
from .call import Call
from .rounding import Rounding

_TAG = 0x6D6F65  # It keeps these messages apart from others on the same gloo group.
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Part(NamedTuple):
    """Some blocks of the buffer: `length` of them, from `first` on, and `stride` apart."""

    first: int
    length: int
    stride: int

    def of(self, buffer: Tensor, blocks: int) -> Tensor:
        if self.stride > 1:  # Only collectives whose blocks are all equal have strides.
            return buffer.view(blocks, -1)[self.first :: self.stride][: self.length]
        block = -(-len(buffer) // blocks)  # The last blocks may be short, or empty.
        return buffer[self.first * block : (self.first + self.length) * block]


class _Turn(NamedTuple):
    """One rank's share of a step."""

    sends: list[tuple[int, _Part]]
    receives: list[tuple[int, _Part]]
    reduces: bool
    swaps: bool  # whether what arrives may land on what is still leaving


def run_steps(call: Call, flat: Tensor, hierarchy: HierarchicalGroup, wire: Rounding | None) -> Tensor:
    """Returns the collective's result. Broadcast, reduce and all-reduce may overwrite `flat`, and the others do not."""
    group = hierarchy.flat
    name = call.collective
    if name == "all_gather":
        buffer = flat.new_empty(len(flat) * group.size)
        buffer.view(group.size, -1)[group.rank].copy_(flat)
    else:
        dtype = flat.dtype if wire is None else torch.promote_types(flat.dtype, torch.float32)
        buffer = flat.to(dtype, copy=name in ("reduce_scatter", "all_to_all"))

    turns = _turns(name, call.algorithm, hierarchy.node_sizes, call.root, group.rank)
    size = len(buffer) * (buffer.dtype if wire is None else wire.dtype).itemsize
    backend = "gloo" if buffer.is_cpu else "nccl"
    segments = buffer.tensor_split(segments_of(name, call.algorithm, hierarchy.node_sizes, size, backend))
    # An average is best taken once the sum is whole, but a sum in fp16 can overflow where its average would not.
    last_sum = -1 if buffer.dtype == torch.float16 else len([turn for turn in turns if turn.reduces]) - 1
    if call.op == "avg" and last_sum < 0:
        buffer.div_(group.size)
    for together in staggered(len(turns), len(segments)):
        _take([(turns[number], segments[segment]) for segment, number in together], group, call.op, wire)
        for segment, number in together:
            if call.op == "avg" and number == last_sum:
                segments[segment].div_(group.size)

    result = buffer.view(group.size, -1)[group.rank] if name == "reduce_scatter" else buffer
    # An all-reduce has rounded its whole result already, in sending it to the other ranks.
    if wire is not None and wire.dtype == flat.dtype and name != "all_reduce":
        return wire.narrow(result)
    return result.to(flat.dtype, copy=name == "reduce_scatter")


def _take(turns: list[tuple[_Turn, Tensor]], group: Group, op: str, wire: Rounding | None) -> None:
    """Takes several turns in one exchange, each on its own segment of the buffer."""
    outgoing, arrivals = [], []
    for turn, segment in turns:
        parts = dict.fromkeys(part for _, part in turn.sends)  # A part for several ranks is packed once.
        packed = {part: _pack(part.of(segment, group.size), wire, turn.reduces) for part in parts}
        outgoing += [(peer, packed[part]) for peer, part in turn.sends]
        for peer, part in turn.receives:
            place = part.of(segment, group.size)
            landing = place
            if wire is not None or turn.reduces or turn.swaps or not place.is_contiguous():
                landing = place.new_empty(place.shape, dtype=place.dtype if wire is None else wire.dtype)
            arrivals.append((peer, landing, place, turn.reduces))
    _exchange([(peer, landing) for peer, landing, _, _ in arrivals], outgoing, group)
    for _, landing, place, reduces in arrivals:
        if reduces:
            _COMBINE[op](place, landing, out=place)
        elif landing is not place:
            place.copy_(landing)


def _pack(values: Tensor, wire: Rounding | None, reduces: bool) -> Tensor:
    if wire is None:
        return values.contiguous()
    narrow = wire.narrow(values).contiguous()
    if not reduces:
        values.copy_(narrow)  # Otherwise this rank would end with more digits than the others.
    return narrow


def _exchange(incoming: list[tuple[int, Tensor]], outgoing: list[tuple[int, Tensor]], group: Group) -> None:
    """Receives and sends the messages, and waits for them.

    On NCCL this is one grouped call, whose wait holds up the current stream and not the host.
    Receives come first: gloo sends only to a peer that has said it is ready, and that notice would otherwise queue
    behind this rank's own data.
    """
    operations = [
        dist.P2POp(operation, values, group=group.process_group, group_peer=peer, tag=_TAG)
        for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
        for peer, values in messages
        if values.numel()
    ]
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()


@functools.lru_cache(maxsize=256)
def _turns(collective: str, algorithm: str, nodes: Nodes, root: int, rank: int) -> list[_Turn]:
    turns = []
    for step in steps_of(collective, algorithm, nodes, root):
        sends = _messages(step, step.source == rank, peers=step.target, firsts=step.first)
        receives = _messages(step, step.target == rank, peers=step.source, firsts=step.into)
        turns.append(_Turn(sends, receives, step.reduces, swaps=bool((step.first != step.into).any())))
    return turns


def _messages(step: Step, is_mine: np.ndarray, peers: np.ndarray, firsts: np.ndarray) -> list[tuple[int, _Part]]:
    """Returns the peer and the part of each of the step's messages that `is_mine` selects."""
    return [
        (int(peers[message]), _Part(first=int(firsts[message]), length=int(step.count[message]), stride=step.stride))
        for message in np.flatnonzero(is_mine)
    ]
