"""Which call of which layer a pass belongs to, so that ranks can tell when they are out of step."""

import weakref
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ..dispatch.layout import Layout
from ..dispatch.meter import Activity
from ..distributed.lockstep import check_in_step
from ..torch_compat import backward_will_run, is_in_backward
from . import recompute


class CallOrder:
    """Numbers the calls of one layer or dispatcher, which all ranks of its group must make alike."""

    def __init__(self, name: str = "MoE") -> None:
        self.name = name
        self._calls = self._copies = 0
        self._awaiting_backward: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by autograd node

    def take_turn(self, layout: Layout, device: torch.device, doing: str = "forward pass") -> "Turn":
        """Raises on every rank unless all of them are about to make this call."""
        cached = recompute.next_entry()
        if cached is not None and cached.is_filled:  # Nothing will be sent.
            return Turn(self, layout, doing, 0, 0, cached)
        claim = f"the {doing} of {self.name}"
        if is_in_backward():
            calls = sorted(call for node, call in self._awaiting_backward.items() if backward_will_run(node))
            claim = f"the recomputation of {claim}" + (f", for call {', '.join(map(str, calls))}" if calls else "")
        step = _check(layout, Activity.COUNTS, claim, device)
        self._calls += 1
        return Turn(self, layout, doing, self._calls, step, cached)

    def __deepcopy__(self, memo: dict) -> Self:
        """A copy of a model, such as a reference policy, is another model."""
        self._copies += 1
        return type(self)(f"copy {self._copies} of {self.name}")

    def __reduce__(self) -> tuple:
        return type(self), (self.name,)


@dataclass(frozen=True)
class Turn:
    """One call, at which all ranks have arrived."""

    order: CallOrder
    layout: Layout
    doing: str
    number: int
    step: int  # from `check_in_step`
    cached: recompute.Entry | None = None  # under `keep_exchanged_rows`

    def without_cache(self) -> Self:
        return self if self.cached is None else replace(self, cached=None)

    def awaits_backward(self, node: Any) -> None:
        """Lets a recomputation say which call it is for."""
        if self.layout.ranks > 1:
            self.order._awaiting_backward[node] = self.number

    def take_backward_turn(self, device: torch.device) -> int:
        """Raises on every rank unless all of them are about to run this call's backward pass. Returns the step."""
        of_what = "" if self.doing == "forward pass" else f" ({self.doing})"
        claim = f"the backward pass of call {self.number}{of_what} of {self.order.name}"
        return _check(self.layout, Activity.COMBINE_BACKWARD, claim, device)


def _check(layout: Layout, following: Activity, claim: str, device: torch.device) -> int:
    """This is where ranks wait for a late one, so a trace counts the time towards the exchange that follows."""
    if layout.ranks == 1:
        return 0
    with layout.span(following).timed():
        return check_in_step(layout.hierarchy.flat, claim, device)
