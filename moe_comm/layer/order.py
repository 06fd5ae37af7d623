"""Which call of which layer a pass belongs to, so that ranks can tell when they are out of step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .._compat.autograd import backward_will_run, innermost_pack_hook, is_in_backward, is_reentrant_first_pass
from .._compat.ddp import active_ddp
from .._compat.fsdp import FsdpUnits
from .._compat.modes import is_profiling
from ..comm.activity import Activity
from ..comm.claims import Checked
from ..comm.groups import Group
from ..comm.ledger import Ledger
from ..comm.lockstep import Lockstep, check_in_step, checks_of
from ..dispatch.all_to_all import AllToAllTransport
from ..dispatch.layout import Layout
from . import recompute


class Circumstances(NamedTuple):
    """The circumstances of a call that will have a backward pass."""

    is_checkpointed: bool
    ddp: Any  # the wrapper that it runs in, if any


_watched: ContextVar[dict["CallOrder", Circumstances] | None] = ContextVar("moe_comm_watched_calls", default=None)


@contextmanager
def watch_calls(calls: dict["CallOrder", Circumstances]) -> Iterator[None]:
    token = _watched.set(calls)
    try:
        yield
    finally:
        _watched.reset(token)


@dataclass
class _Copies:
    """Counts the deep copies that this rank has made of one layer, and of its copies."""

    original: str
    count: int = 0


class CallOrder:
    """Numbers the calls of one layer or dispatcher, which all ranks of its group must make alike."""

    #: The audit sets this before a forward pass. After the pass's check, it says whether any rank had set it.
    flag = False
    #: Where the check's verdict comes only when the model's forward pass ends, this is called then if any rank had.
    on_late_flag: Callable[[], None] | None = None
    #: The ranks that FSDP joins, if the backward pass is to be checked among all of them too.
    stage: Group | None = None

    def __init__(self, name: str = "MoE") -> None:
        self.name = name
        self.replicas_need_hooks = False  # If so, gradients that bypass autograd's hooks would go unaveraged.
        self.fsdp: FsdpUnits | None = None  # the unit that holds its experts
        self._title = name  # In the checks, this tells a copy from the other copies.
        self._calls = 0
        self._copies = _Copies(name)
        self._place: int | None = None  # among the copies, until the ranks have agreed on this one's title
        # The number of each call and the words for its adapters, by its autograd node.
        self._awaiting_backward: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()
        self._checks: tuple[Group, weakref.ref[Lockstep | Ledger]] | None = None

    def next_turn(self, layout: Layout, device: torch.device, doing: str = "forward pass") -> "Turn":
        """Returns the call that is about to be made. Unless it is replayed from the recompute cache, `check` it."""
        calls = _watched.get()
        if calls is not None and (torch.is_grad_enabled() or is_reentrant_first_pass()):
            was_checkpointed = self in calls and calls.pop(self).is_checkpointed  # The latest call comes last.
            is_checkpointed = innermost_pack_hook() is not None or is_reentrant_first_pass()
            calls[self] = Circumstances(is_checkpointed or was_checkpointed, active_ddp())
        return Turn(self, layout, device, doing, self._calls + 1, cached=recompute.next_entry())

    def checks(self, group: Group) -> Lockstep | Ledger:
        """Returns the group's checks, which must not outlive its process group."""
        checks = self._checks[1]() if self._checks is not None and self._checks[0] is group else None
        if checks is None:
            checks = checks_of(group)
            self._checks = group, weakref.ref(checks)
        return checks

    def __deepcopy__(self, memo: dict) -> Self:
        """A copy of a model, such as a reference policy, is another model."""
        self._copies.count += 1
        copy = type(self)(f"a copy of {self._copies.original}")
        copy._copies, copy._place = self._copies, self._copies.count
        copy.replicas_need_hooks = self.replicas_need_hooks
        return copy

    def __reduce__(self) -> tuple:
        return type(self), (self.name,)


@dataclass
class Turn:
    """One call. It is a `dispatch.counts.Check`."""

    order: CallOrder
    layout: Layout
    device: torch.device
    doing: str
    number: int
    tag: int = 0
    are_alike: bool = True
    cached: recompute.Entry | None = None  # under `keep_exchanged_rows`
    adapters: str = ""  # Names LoRA's adapters. A rank's experts apply them to every rank's tokens.
    has_other_adapters: bool = False  # After the check, it says whether this recomputation is unlike its first pass.

    @property
    def is_replayed(self) -> bool:
        return self.cached is not None and self.cached.is_filled

    def without_cache(self) -> Self:
        return self if self.cached is None else replace(self, cached=None)

    def check(self, counts: np.ndarray | None = None, details: str = "", waits: bool = False) -> np.ndarray | None:
        """Raises on every rank unless all of them are about to make this call.

        On GPUs, the error may come only when the pass ends, unless the call sends `counts` or `waits`.
        """
        order, group, received = self.order, self.layout.hierarchy.flat, None
        if group.size > 1:
            title, claim, flag = self._claim()
            checks = order.checks(group)
            ledger = checks if isinstance(checks, Ledger) and counts is None and not waits else None
            if ledger is not None and ledger.post(claim, self.device, f"in {title}", flag, details, order.on_late_flag):
                self.tag, order.flag = checks.tag, False
            else:
                checked = self._wait_for(checks, Activity.COUNTS, claim, counts, flag, details)
                self.tag, received, any_flag, self.are_alike = checked
                order.flag |= any_flag
            order._title, order._place = title, None
        elif self.adapters and is_in_backward():
            self._compare_with_first_passes()
        order._calls = self.number
        return received

    def post(self, width: int) -> int | None:
        """Makes a check that rides with a message of `width` counts, and returns the digest for that message.

        On gloo, and on one rank, it returns None, and `check` must follow. Otherwise, `confirm` must.
        """
        order, group = self.order, self.layout.hierarchy.flat
        if group.size == 1 or (group.uses_gloo and self.device.type == "cpu"):
            return None
        checks = order.checks(group)
        if not isinstance(checks, Ledger):
            return None
        title, claim, flag = self._claim()
        digest = checks.digest(claim, self.device, flag, width)
        self.tag, order._title, order._place = checks.tag, title, None
        return digest

    def confirm(self, digests: list[int]) -> None:
        """Raises on every rank unless the `digests` that came from all of them show that they are in step."""
        checks = self.order.checks(self.layout.hierarchy.flat)
        assert isinstance(checks, Ledger)
        self.order.flag |= checks.confirm(digests)
        self.order._calls = self.number

    def _claim(self) -> tuple[str, str, bool]:
        """Returns the layer's title, the words for this call, and its flag."""
        title = self.order._title if self.order._place is None else self._title_of_copy()
        claim = f"the {self.doing} of {title}"
        if self.adapters:
            claim += f" with the adapters {self.adapters}"
        if not is_in_backward():
            return title, claim, self.order.flag
        claim = f"the recomputation of {claim}"
        if calls := self._compare_with_first_passes():
            claim += f", for call {', '.join(map(str, calls))}"
        return title, claim, False

    def _compare_with_first_passes(self) -> list[int]:
        """Sets `has_other_adapters`, and returns the numbers of the calls that this recomputation may be for."""
        calls = dict(call for node, call in self.order._awaiting_backward.items() if backward_will_run(node))
        self.has_other_adapters = bool(calls) and self.adapters not in calls.values()
        return sorted(calls)

    def _title_of_copy(self) -> str:
        """Numbers a copy at its first call. Its place serves only if all ranks have made equally many copies."""
        copies, claim = self.order._copies, f"the first {self.doing} of {self.order.name}"
        checks = self.order.checks(self.layout.hierarchy.flat)
        checked = self._wait_for(checks, Activity.COUNTS, claim, details=str(copies.count))
        if checked.are_alike:
            return f"copy {self.order._place} of {copies.original}"
        return f"{self.order.name} that first ran in turn {checked.tag}"

    def awaits_backward(self, node: Any) -> None:
        """Lets a recomputation say which call it is for."""
        if self.layout.hierarchy.flat.size > 1 or self.adapters:
            self.order._awaiting_backward[node] = self.number, self.adapters

    def check_backward(self, which: str = "") -> int:
        """Raises on every rank unless all of them run this call's backward pass. Returns the tag for its exchanges.

        The error may come only when the pass waits for its first exchange, or on GPUs, when `backward` ends.
        """
        order = self.order
        of_what = "" if self.doing == "forward pass" else f" ({self.doing})"
        claim = f"the backward pass{which} of call {self.number}{of_what} of {order._title}"
        tag = self._check_in_backward(Activity.COMBINE_BACKWARD, claim)
        if order.stage is not None:  # This comes second, so that its verdict includes the first one's.
            check_in_step(order.stage, f"the backward pass of {order.name}", self.device)
        return tag

    def check_weight_gradients(self) -> int:
        """Does the same as `check_backward`, for weight gradients that were asked for after those of the inputs."""
        claim = f"the weight gradients of call {self.number} of {self.order._title}"
        return self._check_in_backward(Activity.LENT_GRADIENTS, claim)

    def _check_in_backward(self, following: Activity, claim: str) -> int:
        group = self.layout.hierarchy.flat
        if group.size == 1:
            return 0
        checks = self.order.checks(group)
        if isinstance(checks, Ledger):
            if checks.post(claim, self.device, self.order._title):
                return checks.tag
        elif following is Activity.COMBINE_BACKWARD and self.device.type == "cpu":
            # Until the verdict is read, only tagged messages may travel, and those of FSDP or other transports are not.
            is_tagged = self.order.fsdp is None and type(self.layout.transport) is AllToAllTransport
            if is_tagged:
                return checks.send_ahead(claim)
        return self._wait_for(checks, following, claim).tag

    def _wait_for(
        self,
        checks: Lockstep | Ledger,
        following: Activity,
        claim: str,
        counts: np.ndarray | None = None,
        flag: bool = False,
        details: str = "",
    ) -> Checked:
        """This is where ranks wait for a late one, so a trace counts the time towards the exchange that follows."""
        if self.layout.meter is None and not is_profiling():
            return checks.check(claim, self.device, counts, flag, details)
        with self.layout.span(following).timed():
            return checks.check(claim, self.device, counts, flag, details)
