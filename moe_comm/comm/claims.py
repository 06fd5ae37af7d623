"""A rank's claim about what it is doing, and the way in which a group learns of all its members' claims."""

import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist

from .groups import Group

CHECK_TAG = 0x73746570  # It keeps the checks' messages apart from those of tokens.
# A claim has a text, the checksum of that text in case it was cut short, a flag, the checksum of any details, and the
# number of the rank. Ranks are in step if their claims are equal up to the flag.
_TEXT_BYTES = 244
FLAG_AT = _TEXT_BYTES + 4
RANK_AT = FLAG_AT + 5
CLAIM_BYTES = RANK_AT + 3

_host_rounds = 0


class Link(Protocol):
    """A gloo back end. Torch's type for it lacks these methods."""

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> dist.Work: ...

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> dist.Work: ...


class OutOfStepError(ValueError):
    """The ranks of a group are doing different things. Every one of them raises it."""


class Checked(NamedTuple):
    """What the members learn from a check that they pass."""

    tag: int = 0  # for the messages that follow: new with each check, and the same on every member
    counts: np.ndarray | None = None  # the rows that came from each member, if the check could carry them
    any_flag: bool = False
    are_alike: bool = True  # False if their flags or their details are known to differ


def make_claim(group: Group, doing: str, flag: bool = False, details: str = "") -> bytes:
    text = doing.encode()
    return (
        text[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        + zlib.crc32(text).to_bytes(4)
        + bytes([flag])
        + zlib.crc32(details.encode()).to_bytes(4)
        + group.ranks[group.rank].to_bytes(3)
    )


def both_sides(claims: tuple[bytes, bytes], verb: str) -> str:
    """Puts two claims that differ into words."""
    return ", but ".join(
        f"rank {int.from_bytes(claim[RANK_AT:])} {verb} {claim[:_TEXT_BYTES].decode(errors='ignore').rstrip()}"
        for claim in sorted(claims, key=lambda claim: claim[RANK_AT:])
    )


def out_of_step(claims: tuple[bytes, bytes]) -> OutOfStepError:
    return OutOfStepError(
        f"the ranks are out of step: {both_sides(claims, 'is in')}. Every rank must call the same MoE layers in the "
        "same order, if only with no tokens, and run their backward passes likewise"
    )


def disseminate(
    link: Link,
    group: Group,
    own: np.ndarray,
    merge: Callable[[np.ndarray, np.ndarray], np.ndarray],
    timeout: timedelta,
) -> np.ndarray:
    """Returns all members' arrays merged into one, for which each member talks to 2 log2(members) others.

    The arrays have one size, and `merge` must give the same result however often it meets a member's array.
    """
    for step in range(rounds_of(group)):
        theirs = np.empty_like(own)
        receiving = link.recv([torch.from_numpy(theirs)], (group.rank - 2**step) % group.size, CHECK_TAG)
        sending = link.send([torch.from_numpy(own)], (group.rank + 2**step) % group.size, CHECK_TAG)
        receiving.wait(timeout)
        sending.wait(timeout)
        own = merge(own, theirs)
    return own


def extreme_claims(link: Link, group: Group, claim: bytes, timeout: timedelta) -> tuple[bytes, bytes]:
    """Returns the least and the greatest of the members' claims."""

    def merge(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return _as_rows(min(ours[0].tobytes(), theirs[0].tobytes()), max(ours[1].tobytes(), theirs[1].tobytes()))

    least, greatest = disseminate(link, group, _as_rows(claim, claim), merge, timeout)
    return least.tobytes(), greatest.tobytes()


def _as_rows(least: bytes, greatest: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(least + greatest), np.uint8).reshape(2, CLAIM_BYTES)


def rounds_of(group: Group) -> int:
    return (group.size - 1).bit_length()


def count_host_rounds(rounds: int) -> None:
    global _host_rounds
    _host_rounds += rounds


def host_rounds() -> int:
    """Returns the rounds of messages between hosts that this rank's checks have started and waited for at once.

    That leaves out a verdict that was asked for earlier and is only read, and a check that carries a layer's counts.
    """
    return _host_rounds
