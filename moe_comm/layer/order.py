"""Which call of which layer a pass belongs to, so that ranks can tell when they are out of step."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .._compat.autograd import backward_will_run, innermost_pack_hook, is_in_backward, is_reentrant_first_pass
from .._compat.ddp import active_ddp
from .._compat.fsdp import FsdpUnits
from ..comm.activity import Activity
from ..comm.lockstep import Checked, check_in_step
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

    def __init__(self, name: str = "MoE") -> None:
        self.name = name
        self.replicas_need_hooks = False  # If so, gradients that bypass autograd's hooks would go unaveraged.
        self.fsdp: FsdpUnits | None = None  # the unit that holds its experts
        self._title = name  # In the checks, this tells a copy from the other copies.
        self._calls = 0
        self._copies = _Copies(name)
        self._place: int | None = None  # among the copies, until the ranks have agreed on this one's title
        self._awaiting_backward: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by autograd node

    def next_turn(self, layout: Layout, device: torch.device, doing: str = "forward pass") -> "Turn":
        """Returns the call that is about to be made. Unless it is replayed from the recompute cache, `check` it."""
        calls = _watched.get()
        if calls is not None and (torch.is_grad_enabled() or is_reentrant_first_pass()):
            was_checkpointed = self in calls and calls.pop(self).is_checkpointed  # The latest call comes last.
            is_checkpointed = innermost_pack_hook() is not None or is_reentrant_first_pass()
            calls[self] = Circumstances(is_checkpointed or was_checkpointed, active_ddp())
        return Turn(self, layout, device, doing, self._calls + 1, cached=recompute.next_entry())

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

    @property
    def is_replayed(self) -> bool:
        return self.cached is not None and self.cached.is_filled

    def without_cache(self) -> Self:
        return self if self.cached is None else replace(self, cached=None)

    def check(self, counts: np.ndarray | None = None, details: str = "") -> np.ndarray | None:
        """Raises on every rank unless all of them are about to make this call."""
        title = self.order._title if self.order._place is None else self._title_of_copy()
        claim = f"the {self.doing} of {title}"
        if is_in_backward():
            calls = sorted(call for node, call in self.order._awaiting_backward.items() if backward_will_run(node))
            claim = f"the recomputation of {claim}"
            if calls:
                claim += f", for call {', '.join(map(str, calls))}"
        self.tag, received, any_flag, self.are_alike = self._check(Activity.COUNTS, claim, counts, details)
        if any_flag:
            self.order.flag = True
        self.order._calls, self.order._title, self.order._place = self.number, title, None
        return received

    def _title_of_copy(self) -> str:
        """Numbers a copy at its first call. Its place serves only if all ranks have made equally many copies."""
        copies, claim = self.order._copies, f"the first {self.doing} of {self.order.name}"
        checked = self._check(Activity.COUNTS, claim, details=str(copies.count))
        if checked.are_alike:
            return f"copy {self.order._place} of {copies.original}"
        return f"{self.order.name} that first ran in turn {checked.tag}"

    def awaits_backward(self, node: Any) -> None:
        """Lets a recomputation say which call it is for."""
        if self.layout.ranks > 1:
            self.order._awaiting_backward[node] = self.number

    def check_backward(self, which: str = "") -> int:
        """Raises on every rank unless all of them are about to run this call's backward pass. Returns its tag."""
        of_what = "" if self.doing == "forward pass" else f" ({self.doing})"
        claim = f"the backward pass{which} of call {self.number}{of_what} of {self.order._title}"
        return self._check(Activity.COMBINE_BACKWARD, claim).tag

    def check_weight_gradients(self) -> int:
        """Does the same as `check_backward`, for weight gradients that were asked for after those of the inputs."""
        claim = f"the weight gradients of call {self.number} of {self.order._title}"
        return self._check(Activity.LENT_GRADIENTS, claim).tag

    def _check(self, following: Activity, claim: str, counts: np.ndarray | None = None, details: str = "") -> Checked:
        """This is where ranks wait for a late one, so a trace counts the time towards the exchange that follows."""
        if self.layout.ranks == 1:
            return Checked()
        with self.layout.span(following).timed():
            flag = self.order.flag and not is_in_backward()
            return check_in_step(self.layout.hierarchy.flat, claim, self.device, counts, flag, details=details)
