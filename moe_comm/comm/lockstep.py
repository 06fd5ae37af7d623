"""Checks that the ranks of a group are doing the same thing.

Back ends pair collectives by their order alone. Ranks that are in different layers or passes would mix unrelated
rows if the sizes happen to match, and hang if they do not. The check is between hosts, so it never waits for a GPU.

A group on gloo has a `Lockstep`, whose hosts wait for their collectives anyway. Any other has a `Ledger`.
"""

import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from .._compat.process_groups import cpu_backend, default_timeout, sparse_gloo_group
from .claims import (
    CHECK_TAG,
    CLAIM_BYTES,
    FLAG_AT,
    RANK_AT,
    Checked,
    count_host_rounds,
    extreme_claims,
    make_claim,
    out_of_step,
    rounds_of,
)
from .groups import Group
from .ledger import Ledger
from .roll_call import answer_for

_MESSAGE_BYTES = 4 * CLAIM_BYTES  # Every message has this size, since gloo aborts on one that is longer than expected.
_CONNECTING = timedelta(seconds=60)

#: The checks on gloo that have been sent and have not passed, by the tag of the exchanges that follow them.
unread_checks: dict[int, "UnreadCheck"] = {}
_latest_model = 0


class Lockstep:
    """The checks of one process group on gloo. Every member makes each of them, so their counters agree."""

    is_on = True

    def __init__(self, group: Group) -> None:
        self.tag = 0  # the number of checks so far
        self._group, self._timeout = group, default_timeout()
        self._link = cpu_backend(group.process_group)
        self._unread: UnreadCheck | None = None
        # Where the members exchange tokens, each tells all others directly, and the counts can share those messages.
        self._peers = [*range(group.rank + 1, group.size), *range(group.rank)] if group.carries_tokens else []
        if self._peers:
            _, self._twin = group.gloo_links()
            self._outgoing, self._incoming = np.zeros((2, group.size, _MESSAGE_BYTES), np.uint8)
            with torch.inference_mode(False):
                self._sent = [[message] for message in torch.from_numpy(self._outgoing)]
                self._received = [[message] for message in torch.from_numpy(self._incoming)]

    def check(
        self, doing: str, device: torch.device, counts: np.ndarray | None = None, flag: bool = False, details: str = ""
    ) -> Checked:
        """Makes a check, and waits for its verdict. The messages carry each member its row of `counts` if that fits."""
        if self._unread is not None:
            self._unread.read()
        self.tag += 1
        group, claim = self._group, make_claim(self._group, doing, flag, details)
        end = CLAIM_BYTES if counts is None else CLAIM_BYTES + counts[0].nbytes
        carries = counts is not None and end <= _MESSAGE_BYTES and bool(self._peers)
        if not carries:
            count_host_rounds(1 if self._peers else rounds_of(group))
        elif counts is not None:
            self._outgoing[:, CLAIM_BYTES:end] = counts.view(np.uint8)
        if self._peers:
            least, greatest = self.hear_all(self._tell_all(claim, doing), doing)
        else:
            try:
                least, greatest = extreme_claims(self._link, group, claim, self._timeout)
            except RuntimeError as error:
                raise group.lost_rank(doing, error) from error
        if least[:FLAG_AT] != greatest[:FLAG_AT]:
            raise out_of_step((least, greatest))
        received = None
        if carries and counts is not None:
            received = self._incoming[:, CLAIM_BYTES:end].copy().view(counts.dtype)
        return Checked(self.tag, received, bool(greatest[FLAG_AT]), least[:RANK_AT] == greatest[:RANK_AT])

    def send_ahead(self, doing: str) -> int:
        """Makes a check whose verdict the first `AllToAll` with the returned tag reads, before it waits for rows.

        The tag depends on `doing`, so ranks that are out of step cannot receive each other's rows.
        """
        if self._unread is not None:
            self._unread.read()
        self.tag += 1
        works = self._tell_all(make_claim(self._group, doing), doing)
        tag = zlib.crc32(doing.encode(), self.tag)
        unread_checks[tag] = self._unread = UnreadCheck(self, doing, tag, works)
        return tag

    def _tell_all(self, claim: bytes, doing: str) -> list[dist.Work]:
        """Starts the messages. Each direction has a connection of its own, as it has for tokens."""
        rank, upward, downward = self._group.rank, self._link, self._twin
        self._outgoing[:, :CLAIM_BYTES] = np.frombuffer(claim, np.uint8)
        self._incoming[rank] = self._outgoing[rank]
        works = []
        try:
            for peer in self._peers:
                works.append((upward if peer < rank else downward).recv(self._received[peer], peer, CHECK_TAG))
            for peer in self._peers:
                works.append((downward if peer < rank else upward).send(self._sent[peer], peer, CHECK_TAG))
        except RuntimeError as error:
            raise self._group.lost_rank(doing, error) from error
        return works

    def hear_all(self, works: list[dist.Work], doing: str) -> tuple[bytes, bytes]:
        """Waits for the messages of the latest check, and returns the least and the greatest claim."""
        self._unread = None
        try:
            for work in works:
                work.wait(self._timeout)
        except RuntimeError as error:
            raise self._group.lost_rank(doing, error) from error
        claims = list(map(bytes, self._incoming[:, :CLAIM_BYTES]))
        return min(claims), max(claims)


class UnreadCheck:
    """A check that has been sent ahead. If it fails, it stays in `unread_checks` for good.

    Attributes:
        exchanges: What the exchanges with its tag wait for. gloo cannot take those back, so they must stay alive.
    """

    def __init__(self, lockstep: Lockstep, doing: str, tag: int, works: list[dist.Work]) -> None:
        self.exchanges: list[Sequence[Callable[[], object]]] = []
        self._lockstep, self._doing, self._tag = weakref.proxy(lockstep), doing, tag
        self._works: list[dist.Work] | None = works
        self._claims = b"", b""

    def read(self) -> None:
        """Raises `OutOfStepError` unless the check has passed."""
        if self._works is not None:
            works, self._works = self._works, None
            self._claims = self._lockstep.hear_all(works, self._doing)
        if self._claims[0][:FLAG_AT] != self._claims[1][:FLAG_AT]:
            raise out_of_step(self._claims)
        unread_checks.pop(self._tag, None)
        self.exchanges.clear()  # They lead back here, and a cycle would keep their buffers alive.


def checks_of(group: Group) -> Lockstep | Ledger:
    """Returns the checks of a group of several ranks. The first time, all members must ask at the same point."""
    state = group.state
    if state.lockstep is None:
        state.lockstep = Lockstep(group) if is_all_gloo(group) else _open_ledger(group)
        if "fake" not in group.backends:
            answer_for(group, state.lockstep)
    return state.lockstep


def is_all_gloo(group: Group) -> bool:
    return group.uses_gloo and "nccl" not in group.backends


def check_in_step(group: Group, doing: str, device: torch.device) -> None:
    """Raises on every member unless all are `doing` the same. On GPUs, that may wait until the pass under way ends."""
    if group.size > 1:
        checks = checks_of(group)
        if not (isinstance(checks, Ledger) and checks.post(doing, device)):
            checks.check(doing, device)


def any_flag(group: Group, doing: str, device: torch.device, flag: bool) -> bool:
    """Waits for all members, raises unless they are `doing` the same, and returns whether any has set its `flag`."""
    return checks_of(group).check(doing, device, flag=flag).any_flag if group.size > 1 else flag


def connect_hosts(group: Group) -> None:
    """Opens the connections now that the first check would otherwise open. All members call it."""
    if group.size > 1:
        checks_of(group)
        if group.carries_tokens and group.uses_gloo:
            group.gloo_links()


def number_model(group: Group) -> int:
    """Returns a number that tells apart models whose layers have the same names. All members call it."""
    global _latest_model
    _latest_model = max(group.gather_objects(_latest_model)) + 1
    return _latest_model


def _open_ledger(group: Group) -> Ledger:
    """Connects the members by gloo. If only NCCL finds a network, the job runs unchecked."""
    if "fake" in group.backends:  # A dry run's back end has no other ranks.
        return Ledger(group, None)
    assert group.process_group is not None
    group.gather_objects(None)  # Once all have arrived, a short timeout is safe.
    link = problem = None
    try:
        store = dist.PrefixStore("moe_comm ledger", group.process_group.get_group_store())
        link = sparse_gloo_group(store, group.rank, group.size, _CONNECTING)
        extreme_claims(link, group, make_claim(group, ""), _CONNECTING)  # This opens every socket that it will use.
    except RuntimeError as error:
        problem = str(error)
    problems = [theirs for theirs in group.gather_objects(problem) if theirs is not None]
    if problems:
        warnings.warn(
            "moe_comm cannot check that ranks stay in step, as gloo cannot connect their hosts: "
            f"set GLOO_SOCKET_IFNAME to an interface that joins them. gloo said: {problems[0]}",
            stacklevel=2,
        )
        return Ledger(group, None, is_on=False)
    return Ledger(group, link)
