"""Checks that the ranks of a group are about to do the same thing, before any of their tensors move.

Back ends pair collectives by their order alone. Ranks that are in different layers or passes would mix unrelated
rows if the sizes happen to match, and hang if they do not. The check is between hosts, so it never waits for a GPU.
"""

import warnings
import zlib
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch

from .._compat.compiler import uses_cuda_graph_trees
from .._compat.process_groups import default_timeout
from .groups import Group
from .roll_call import answer_for

_CHECK_TAG = 0x73746570  # It keeps the checks' messages apart from those of tokens.
# A claim says what a rank is doing. It has a text, the checksum of that text in case it was cut short, a flag, the
# checksum of any details, and the number of the rank. Ranks are in step if their claims are equal up to the flag.
_TEXT_BYTES = 244
_FLAG_AT = _TEXT_BYTES + 4
_RANK_AT = _FLAG_AT + 5
_CLAIM_BYTES = _RANK_AT + 3
_MESSAGE_BYTES = 4 * _CLAIM_BYTES  # Every message has this size, since gloo aborts on one that is longer than expected.
_CONNECTING = timedelta(seconds=60)

_latest_model = 0


class OutOfStepError(ValueError):
    """The ranks of a group are doing different things. Every one of them raises it at once."""


class Lockstep:
    """One process group's checks. Every member makes each of them, so their counters agree."""

    def __init__(self, group: Group) -> None:
        self.tag = 0  # the number of checks so far
        self._timeout = default_timeout()
        self._bytes = np.zeros((2, group.size, _MESSAGE_BYTES), np.uint8)  # outgoing and incoming, for each member
        with torch.inference_mode(False):
            self._messages = [[[message] for message in side] for side in torch.from_numpy(self._bytes)]
        self.is_on = group.uses_gloo or _connect_by_gloo(group)
        if self.is_on:
            answer_for(group, self)

    def tell_all(self, group: Group, claim: bytes, counts: np.ndarray | None) -> tuple[list[bytes], np.ndarray | None]:
        """Returns every member's claim. The messages also carry each member its row of `counts`, if that fits."""
        outgoing, incoming = self._bytes
        outgoing[:, :_CLAIM_BYTES] = np.frombuffer(claim, np.uint8)
        end = _CLAIM_BYTES + (0 if counts is None else counts[0].nbytes)
        if counts is not None and end <= _MESSAGE_BYTES:
            outgoing[:, _CLAIM_BYTES:end] = counts.view(np.uint8)
        peers = [*range(group.rank + 1, group.size), *range(group.rank)]
        self._swap(group, peers, peers)
        incoming[group.rank] = outgoing[group.rank]
        claims = [message[:_CLAIM_BYTES].tobytes() for message in incoming]
        if counts is None or end > _MESSAGE_BYTES:
            return claims, None
        return claims, incoming[:, _CLAIM_BYTES:end].copy().view(counts.dtype)

    def disseminate(self, group: Group, claim: bytes) -> list[bytes]:
        """Returns the least and the greatest claim, for which each member sends log2(members) messages."""
        outgoing, incoming = self._bytes
        least = greatest = claim
        distance = 1
        while distance < group.size:
            target, source = (group.rank + distance) % group.size, (group.rank - distance) % group.size
            outgoing[target, : 2 * _CLAIM_BYTES] = np.frombuffer(least + greatest, np.uint8)
            self._swap(group, [target], [source])
            theirs = incoming[source, : 2 * _CLAIM_BYTES].tobytes()
            least, greatest = min(least, theirs[:_CLAIM_BYTES]), max(greatest, theirs[_CLAIM_BYTES:])
            distance *= 2
        return [least, greatest]

    def _swap(self, group: Group, targets: list[int], sources: list[int]) -> None:
        outgoing, incoming = self._messages
        upward, downward = _links(group)
        works = [(upward if peer < group.rank else downward).recv(incoming[peer], peer, _CHECK_TAG) for peer in sources]
        works += [
            (downward if peer < group.rank else upward).send(outgoing[peer], peer, _CHECK_TAG) for peer in targets
        ]
        for work in works:
            work.wait(self._timeout)


class Checked(NamedTuple):
    """What the members learn from a check that they pass."""

    tag: int = 0  # for the messages that follow: new with each check, and the same on every member
    counts: np.ndarray | None = None  # the rows that came from each member, if the check could carry them
    any_flag: bool = False
    are_alike: bool = True  # False if their flags or their details are known to differ


def _lockstep_of(group: Group) -> Lockstep:
    """Returns the group's checks. The first time, all members must ask at the same point."""
    state = group.state
    if state.lockstep is None:
        state.lockstep = Lockstep(group)
    return state.lockstep


def check_in_step(
    group: Group,
    doing: str,
    device: torch.device,
    counts: np.ndarray | None = None,
    flag: bool = False,
    details: str = "",
) -> Checked:
    """Raises on every member unless all are `doing` the same.

    They also learn whether any has set its `flag`, and whether their `details` differ.

    Where tokens are on CPUs, a layer's `counts`, `[members, n]`, take the same way as the check would. They then
    share its messages, so that the check costs nothing.
    """
    if group.size == 1:
        return Checked(any_flag=flag)
    lockstep = _lockstep_of(group)
    lockstep.tag += 1
    if device.type == "cuda" and (torch.cuda.is_current_stream_capturing() or uses_cuda_graph_trees(device)):
        lockstep.is_on = False  # A rank that replays a CUDA graph runs no Python, and would keep the others waiting.
    if not lockstep.is_on:
        return Checked(lockstep.tag, any_flag=flag)
    text = doing.encode()
    claim = (
        text[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        + zlib.crc32(text).to_bytes(4)
        + bytes([flag])
        + zlib.crc32(details.encode()).to_bytes(4)
        + group.ranks[group.rank].to_bytes(3)
    )
    try:
        if device.type == "cpu" and group.carries_tokens and group.uses_gloo:
            claims, received = lockstep.tell_all(group, claim, counts)
        else:
            claims, received = lockstep.disseminate(group, claim), None
    except RuntimeError as error:
        raise group.lost_rank(doing, error) from error
    least, greatest = min(claims), max(claims)
    if least[:_FLAG_AT] != greatest[:_FLAG_AT]:
        first, second = sorted((least, greatest), key=lambda claim: claim[_RANK_AT:])
        raise OutOfStepError(
            f"the ranks are out of step: {_in_words(first)}, but {_in_words(second)}. Every rank must call the "
            "same MoE layers in the same order, if only with no tokens, and run their backward passes likewise"
        )
    return Checked(lockstep.tag, received, bool(greatest[_FLAG_AT]), least[:_RANK_AT] == greatest[:_RANK_AT])


def connect_hosts(group: Group) -> None:
    """Opens the connections now that the first check would otherwise open. All members call it."""
    if group.size > 1:
        _lockstep_of(group)
        if group.carries_tokens and group.uses_gloo:
            group.twin()


def number_model(group: Group) -> int:
    """Returns a number that tells apart models whose layers have the same names. All members call it."""
    global _latest_model
    _latest_model = max(group.gather_objects(_latest_model)) + 1
    return _latest_model


def _links(group: Group) -> tuple[Any, Any]:
    """Returns the connections towards higher and towards lower ranks. Tokens have two, so that both can run at once."""
    if not group.uses_gloo:
        return group.twin(), group.twin()
    if group.carries_tokens:
        return group.process_group, group.twin()
    return group.process_group, group.process_group


def _connect_by_gloo(group: Group) -> bool:
    """Returns whether gloo connects the members. If only NCCL finds a network, the job runs unchecked."""
    if "fake" in group.backends:  # A dry run's back end has no other ranks.
        return False
    group.gather_objects(None)  # Once all have arrived, a short timeout is safe.
    problem = None
    try:
        group.twin(_CONNECTING)
    except RuntimeError as error:
        problem = str(error)
    problems = [theirs for theirs in group.gather_objects(problem) if theirs is not None]
    if problems:
        warnings.warn(
            "moe_comm cannot check that ranks stay in step, as gloo cannot connect their hosts: "
            f"set GLOO_SOCKET_IFNAME to an interface that joins them. gloo said: {problems[0]}",
            stacklevel=2,
        )
    return not problems


def _in_words(claim: bytes) -> str:
    doing = claim[:_TEXT_BYTES].decode(errors="ignore").rstrip()
    return f"rank {int.from_bytes(claim[_RANK_AT:])} is in {doing}"
