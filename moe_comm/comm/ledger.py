"""The check that ranks are in step, for a back end that queues its collectives on a device, as NCCL does.

A check only writes an entry into the group's ledger. A thread compares the ranks' ledgers over gloo, many entries at a
time, and the verdict is read when the model's forward pass or the backward pass ends. A layer that exchanges counts
needs no verdict, since a checksum of the whole ledger travels with those.

Ranks that are out of step have by then queued collectives that pair up wrongly, and those may hang or corrupt memory.
A host can be waiting for its device anywhere, also in the user's code. So the thread logs the error and aborts the
process groups, which ends every such wait, and the next check or verdict raises the error.
"""

import functools
import itertools
import logging
import os
import queue
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._compat.autograd import at_end_of_backward, is_in_backward
from .._compat.compiler import uses_cuda_graphs
from .._compat.process_groups import abort_process_groups, default_timeout
from .claims import (
    CHECK_TAG,
    FLAG_AT,
    Checked,
    Link,
    both_sides,
    count_host_rounds,
    disseminate,
    extreme_claims,
    make_claim,
    out_of_step,
    rounds_of,
)
from .groups import Group, breakdown

_COMPARES_EVERY = 0.5  # seconds, unless a verdict is wanted sooner
_CLOSES_WITHIN = 10.0  # seconds
_ENTRIES_AT_ONCE = 256
# An entry begins with four numbers: the checksum of its texts, what the rank sends before it reads the verdict, its
# flag, and whether it stops checking. The texts `doing` and `details` follow.
_CHECKSUM, _SENDS, _FLAG, _STOPS = range(4)
_Entry = tuple[int, int, bool, bool, str, str]
_NOTHING, _ANYTHING = 0, -1  # Any other value of `_SENDS` is the width of a message of counts.

#: The ledgers of all process groups that exist.
ledgers: list["Ledger"] = []
#: While a model's forward pass is under way, this has the functions to call at its end if a check has had a flag.
_in_forward: ContextVar[dict[Callable[[], None], tuple["Ledger", int]] | None] = ContextVar(
    "moe_comm_in_forward", default=None
)
_compared_more = threading.Condition()
_logger = logging.getLogger("moe_comm")


def begin_forward() -> None:
    """Lets checks put off their verdicts until `end_forward`."""
    _in_forward.set({})


def end_forward(*, has_failed: bool = False) -> None:
    """Raises unless the ranks were in step throughout the forward pass, so that no wrong result is handed on."""
    watchers = _in_forward.get() or {}
    _in_forward.set(None)
    if has_failed:
        return
    read_verdicts()
    for on_flag, (ledger, number) in watchers.items():
        if ledger.has_flag_since(number):
            on_flag()


def read_verdicts() -> None:
    """Raises unless the ranks were in step in all checks so far."""
    if breakdown.error is not None:  # The ledgers have gone with their process groups.
        raise breakdown.error
    for ledger in ledgers[:]:
        ledger.read_verdict()


class Ledger:
    """One process group's checks. Entries are numbered from 1, and every member makes each of them.

    Args:
        link: The members' connection by gloo. A dry run has none, and every verdict is good.
    """

    def __init__(self, group: Group, link: Link | None, *, is_on: bool = True) -> None:
        self.tag = 0  # the number of checks so far
        self.is_on = is_on  # whether checks still make entries
        self._group, self._link, self._timeout = group, link, default_timeout()
        # The thread that runs the model writes these.
        self._entries: dict[int, _Entry] = {}  # by number, until they have been compared
        self._entered = 0
        self._awaited: dict[int, list[tuple[Ledger, int]]] = {}  # See `_await_token_ledgers`.
        self._checksum = 0  # of all entries
        self._due = 0  # the latest entry that needs a verdict
        self._asked = 0  # the latest entry that the comparing thread has been woken for
        self._passed = 0  # the latest entry that is known to be in step
        self._topic = ""  # of the latest entry
        self._final_topics: set[str] = set()  # A verdict has been read after each of these.
        # The comparing thread writes these.
        self._is_comparing = link is not None
        self._compared = 0
        self._flagged = 0  # the latest entry in which any member set its flag
        self._unlike = 0  # the latest entry whose details differed
        self._harmless_error: Exception | None = None  # The ranks were out of step, but their collectives paired up.

        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._watch, name="moe_comm ledger", daemon=True)
        if link is not None:
            self._thread.start()
        ledgers.append(self)
        weakref.finalize(group.process_group, self._close, os.getpid())  # This also runs at exit.
        _read_verdicts_before_steps()

    def check(
        self, doing: str, device: torch.device, counts: np.ndarray | None = None, flag: bool = False, details: str = ""
    ) -> Checked:
        """Makes a check, and waits for its verdict. It carries no `counts`."""
        if not self._enter(doing, details, flag, _NOTHING, device):
            return Checked(self.tag, any_flag=flag)
        self._wait()
        if self._unlike == self._due:
            self._checksum = 0
        return Checked(self.tag, None, flag or self._flagged == self._due, self._unlike != self._due)

    def post(
        self,
        doing: str,
        device: torch.device,
        topic: str = "",
        flag: bool = False,
        details: str = "",
        on_flag: Callable[[], None] | None = None,
    ) -> bool:
        """Makes a check whose verdict is read when the pass under way ends. Outside a pass, it only returns False.

        Args:
            topic: A text that is the same in every step, if `doing` is not.
            on_flag: It is called at the end of a forward pass if any member has set its `flag`.
        """
        watchers = _in_forward.get()
        if not self.is_on or (device.type == "cpu" and self._group.uses_gloo):  # gloo aborts if sizes do not match.
            return False
        if is_in_backward():
            at_end_of_backward(self.read_verdict)
        elif watchers is None:
            return False
        elif on_flag is not None:
            watchers[on_flag] = self, self._entered + 1
        self._enter(doing, details, flag, _ANYTHING, device)
        # Steps repeat. So the verdict that will end this pass is asked for now, and travels while the pass goes on.
        self._topic = topic or doing
        if self._topic in self._final_topics:
            self._asked = self._due
            self._wake.put(None)
        return True

    def digest(self, doing: str, device: torch.device, flag: bool, width: int) -> int:
        """Makes a check, and returns the number that must travel with a message of `width` counts to every member."""
        if not self._enter(doing, "", flag, width, device):
            return int(flag)
        return self._checksum >> 2 << 1 | flag

    def confirm(self, digests: list[int]) -> bool:
        """Raises unless the members' `digests` show that they are in step. Returns whether any has set its flag."""
        if breakdown.error is not None:
            raise breakdown.error
        if self._link is None or min(digests) >> 1 == max(digests) >> 1 == self._checksum >> 2:
            self._passed = self._due
            return bool(max(digests) & 1)
        if self.is_on:
            self._wait()
        if self.is_on:
            raise RuntimeError(
                f"ranks {list(self._group.ranks)} are in step, but the counts that arrived are not those that they "
                "sent: some of them have started a collective of their own on the experts' process group"
            )
        return any(digest & 1 for digest in digests)

    def read_verdict(self) -> None:
        if breakdown.error is not None:
            raise breakdown.error
        if self._passed < self._due:
            self._final_topics.add(self._topic)
            self._wait()

    def has_flag_since(self, number: int) -> bool:
        self._wait()
        return self.is_on and self._flagged >= number

    def _enter(self, doing: str, details: str, flag: bool, sends: int, device: torch.device) -> bool:
        """Counts a check, and returns whether it needs a verdict."""
        if breakdown.error is not None:
            raise breakdown.error
        self.tag += 1
        if not self.is_on:
            return False
        # A rank that replays a CUDA graph runs no Python. Its last entry tells the others, and they all stop there.
        stops = device.type == "cuda" and uses_cuda_graphs(device)
        text = (doing + details).encode()
        self._checksum = zlib.crc32(text, self._checksum)
        if self._link is not None:
            self._entries[self._entered + 1] = zlib.crc32(text) >> 1, sends, flag, stops, doing, details
            if not self._group.carries_tokens:
                awaited = self._awaited[self._entered + 1] = []
                for other in ledgers:
                    if other._group.carries_tokens and other._passed < other._due:
                        awaited.append((other, other._due))
        self._entered += 1
        if stops:
            self.is_on = False
            self._wake.put(None)
            return False
        self._due = self._entered
        return True

    def _wait(self) -> None:
        if self._asked < self._due:
            self._asked = self._due
            self._wake.put(None)
            count_host_rounds(rounds_of(self._group))
        if not self._has_verdict():
            with _compared_more:
                _compared_more.wait_for(self._has_verdict)
        if breakdown.error is not None:
            raise breakdown.error
        self._passed = self._due
        if self._harmless_error is not None:
            self._checksum = 0
            try:
                raise self._harmless_error
            finally:
                self._harmless_error = None

    def _has_verdict(self) -> bool:
        return self._compared >= self._due or not self._is_comparing or breakdown.error is not None

    def _watch(self) -> None:
        try:
            while self._is_comparing and breakdown.error is None:
                with suppress(queue.Empty):
                    self._wake.get(timeout=_COMPARES_EVERY)
                goal = self._entered
                while self._compared < goal and self._is_comparing and breakdown.error is None:
                    self._compare()
                    with _compared_more:
                        _compared_more.notify_all()
        except RuntimeError as error:
            self._hang_up()
            self._after_losing_a_rank(error)

    def _compare(self) -> None:
        """Compares the entries that all members have made, up to the first that differs. It waits for all members."""
        assert self._link is not None
        first = self._compared + 1
        count = min(self._entered - self._compared, _ENTRIES_AT_ONCE)
        own = np.zeros((_ENTRIES_AT_ONCE + 1, 4), np.int32)
        own[:count] = [self._entries[number][:4] for number in range(first, first + count)]
        own[-1, :2] = count, self._await_token_ledgers(range(first, first + count))
        least, negated = disseminate(self._link, self._group, np.stack([own, -own]), np.minimum, self._timeout)
        count, cleared = least[-1, :2].tolist()
        least, greatest = least[:count], -negated[:count]

        unusual = np.flatnonzero((least[:, _CHECKSUM] != greatest[:, _CHECKSUM]) | (greatest[:, _STOPS] == 1))
        last = int(unusual[0]) if len(unusual) else cleared - 1
        if len(flagged := np.flatnonzero(greatest[: last + 1, _FLAG])):
            self._flagged = first + int(flagged[-1])
        if len(unusual) and greatest[last, _STOPS]:
            self.is_on = self._is_comparing = False
        elif len(unusual):
            self._explain(first + last, is_harmless=least[last, _SENDS] == greatest[last, _SENDS] != _ANYTHING)
        for number in range(first, first + last + 1):
            del self._entries[number]
            self._awaited.pop(number, None)
        self._compared = first + last

    def _await_token_ledgers(self, numbers: range) -> int:
        """Returns how many of these entries may pass, because this rank's exchanges of tokens before them have passed.

        Replicas reduce their gradients together, so none may pass a check while another's tokens have gone astray.
        The wait is short, since a rank that is out of step in these very entries may never make those exchanges.
        """

        def may_pass(number: int) -> bool:
            awaited = self._awaited.get(number, ())
            return all(other._compared >= due or not other._is_comparing for other, due in awaited)

        for other, _ in self._awaited.get(numbers[-1], ()):
            other._wake.put(None)
        with _compared_more:
            _compared_more.wait_for(lambda: may_pass(numbers[-1]), _COMPARES_EVERY)
            return len(list(itertools.takewhile(may_pass, numbers))) if self._is_comparing else 0

    def _explain(self, number: int, *, is_harmless: bool) -> None:
        """Finds the words for an entry that differs. That is harmless if all members send the same, and then wait."""
        assert self._link is not None
        *_, doing, details = self._entries[number]
        error: ValueError
        claims = extreme_claims(self._link, self._group, make_claim(self._group, doing), self._timeout)
        if claims[0][:FLAG_AT] != claims[1][:FLAG_AT]:
            error = out_of_step(claims)
        elif is_harmless:
            self._unlike = number
            return
        else:
            claims = extreme_claims(self._link, self._group, make_claim(self._group, details), self._timeout)
            error = ValueError(f"in {doing}, {both_sides(claims, 'has')}")
        if is_harmless:
            self._harmless_error = error
        else:
            _break_down(error)

    def _after_losing_a_rank(self, error: RuntimeError) -> None:
        """A rank may have left because its work is done, so that is an error only once a check goes unanswered."""
        while self._is_comparing and breakdown.error is None:
            number = self._due
            time.sleep(_COMPARES_EVERY)
            is_needed = self._passed < number or self._asked == number
            if self._is_comparing and self._compared < number and is_needed:
                *_, doing, _ = self._entries[number]
                _break_down(self._group.lost_rank(doing, error))

    def _hang_up(self) -> None:
        """Ends every wait on the link, here and on the other members. gloo closes a link when a wait times out."""
        assert self._link is not None
        for step in range(rounds_of(self._group)):
            for distance in (2**step, -(2**step)):  # The socket to a member that has gone raises before any wait.
                peer = (self._group.rank + distance) % self._group.size
                with suppress(RuntimeError):
                    self._link.recv([torch.empty(1, device="cpu")], peer, CHECK_TAG + 1).wait(timedelta(milliseconds=1))

    def stop(self) -> None:
        """Ends the checks here, and lets the other members know."""
        self.is_on = self._is_comparing = False
        if self._link is not None:
            self._wake.put(None)
            self._hang_up()

    def _close(self, process: int) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        ledgers.remove(self)
        if os.getpid() == process:  # A forked child shares its parent's sockets, and has no thread.
            self.stop()
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(_CLOSES_WITHIN)


def _break_down(cause: Exception) -> None:
    """Makes every check raise from now on, and frees a host that waits for a collective which will never end."""
    error = type(cause)(f"{cause}. The ranks' collectives no longer pair up, so their process groups are aborted")
    with _compared_more:
        if breakdown.error is not None:
            return
        breakdown.error = error
        # The host may next call something of torch's, whose error would say only that a communicator was aborted.
        _logger.error("%s", error)
        for ledger in ledgers[:]:
            ledger.stop()
        _compared_more.notify_all()
    abort_process_groups()


@functools.cache
def _read_verdicts_before_steps() -> None:
    """An optimizer may step inside the backward pass, or after one that has raised."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        read_verdicts()
