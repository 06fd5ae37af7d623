"""Checks that the ranks of a group are about to do the same thing, before any of their tensors move.

Back ends pair collectives by their order alone. Ranks that are in different layers or passes would mix unrelated
rows if the sizes happen to match, and hang if they do not. The check is between hosts, so it never waits for a GPU.
"""

import warnings
import zlib
from datetime import timedelta
from typing import Any

import torch

from ..torch_compat import default_timeout, uses_cuda_graph_trees
from .groups import Group

_TAG = 0x73746570
_TEXT_BYTES = 248
_CLAIM_BYTES = _TEXT_BYTES + 8  # a text, its checksum in case it was cut short, and the rank that it is from
_CONNECTING = timedelta(seconds=60)

_latest_model = 0


class Lockstep:
    """One process group's checks. Every member makes each of them, so their counters agree."""

    def __init__(self, group: Group) -> None:
        self._checks = 0
        self._timeout = default_timeout()
        self._outgoing, self._incoming = bytearray(2 * _CLAIM_BYTES), bytearray(2 * _CLAIM_BYTES)
        with torch.inference_mode(False):
            self._buffers = [[torch.frombuffer(data, dtype=torch.uint8)] for data in (self._outgoing, self._incoming)]
        self.is_on = group.uses_gloo or _connect_by_gloo(group)

    def check(self, group: Group, doing: str) -> int:
        """The ranks find the least and the greatest claim by dissemination, in log2(ranks) rounds of one message."""
        self._checks += 1
        text, distance = doing.encode(), 1
        claim = text[:_TEXT_BYTES].ljust(_TEXT_BYTES) + zlib.crc32(text).to_bytes(4)
        least = greatest = claim + group.ranks[group.rank].to_bytes(4)
        while self.is_on and distance < group.size:
            self._outgoing[:] = least + greatest
            try:
                self._swap(group, (group.rank + distance) % group.size, (group.rank - distance) % group.size)
            except RuntimeError as error:
                raise group.lost_rank(doing, error) from error
            theirs = bytes(self._incoming)
            least, greatest = min(least, theirs[:_CLAIM_BYTES]), max(greatest, theirs[_CLAIM_BYTES:])
            distance *= 2
        if least[:-4] != greatest[:-4]:
            first, second = sorted((least, greatest), key=lambda claim: claim[-4:])
            raise ValueError(
                f"the ranks are out of step: {_in_words(first)}, but {_in_words(second)}. Every rank must call the "
                "same MoE layers in the same order, if only with no tokens, and run their backward passes likewise"
            )
        return self._checks

    def _swap(self, group: Group, target: int, source: int) -> None:
        incoming = _link(group, source, group.rank).recv(self._buffers[1], source, _TAG)
        outgoing = _link(group, group.rank, target).send(self._buffers[0], target, _TAG)
        incoming.wait(self._timeout)
        outgoing.wait(self._timeout)


def _lockstep_of(group: Group) -> Lockstep:
    """The first time, all members must ask at the same point."""
    state = group.state
    if state.lockstep is None:
        state.lockstep = Lockstep(group)
    return state.lockstep


def check_in_step(group: Group, doing: str, device: torch.device) -> int:
    """Raises on every member unless all are `doing` the same. Returns the step: a number that is new each time."""
    if group.size == 1:
        return 0
    lockstep = _lockstep_of(group)
    if device.type == "cuda" and (torch.cuda.is_current_stream_capturing() or uses_cuda_graph_trees(device)):
        lockstep.is_on = False  # A rank that replays a CUDA graph runs no Python, and would keep the others waiting.
    return lockstep.check(group, doing)


def connect_hosts(group: Group) -> None:
    """Does now what the first check would have to. All members call it."""
    if group.size > 1:
        _lockstep_of(group)
        if group.carries_tokens and group.uses_gloo:
            group.twin()


def number_model(group: Group) -> int:
    """A number that tells apart models whose layers have the same names. All members call it."""
    global _latest_model
    _latest_model = max(group.gather_objects(_latest_model)) + 1
    return _latest_model


def _link(group: Group, sender: int, receiver: int) -> Any:
    """Like rows, claims use one connection for each direction. `dispatch/exchange.py` says why."""
    if not group.uses_gloo or (group.carries_tokens and receiver < sender):
        return group.twin()
    return group.process_group


def _connect_by_gloo(group: Group) -> bool:
    """NCCL may find a network where gloo does not. Such a job still runs, though unchecked."""
    if "fake" in group.backends:  # It has no other ranks.
        return False
    group.gather_objects(None)  # Once all have arrived, a short timeout is safe.
    problem = None
    try:
        group.twin(_CONNECTING)
    except RuntimeError as error:
        problem = str(error)
    if problem := next(filter(None, group.gather_objects(problem)), None):
        warnings.warn(
            "moe_comm cannot check that ranks stay in step, as gloo cannot connect their hosts: "
            f"set GLOO_SOCKET_IFNAME to an interface that joins them. gloo said: {problem}",
            stacklevel=2,
        )
    return problem is None


def _in_words(claim: bytes) -> str:
    return f"rank {int.from_bytes(claim[-4:])} is in {claim[:_TEXT_BYTES].decode(errors='ignore').rstrip()}"
