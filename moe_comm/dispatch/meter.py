"""What dispatch tells a listener about itself."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._compat.modes import is_profiling
from ..comm.activity import Activity
from ..comm.groups import Group
from .plan import Plan
from .wire import Wire

_NOTHING = nullcontext()


class Meter(Protocol):
    """Listens to one layer. It may launch work on the device, but never waits for it."""

    def entered(self) -> None:
        """A forward or a backward pass has reached the layer."""

    def left(self) -> None:
        """That pass goes on with the rest of the model."""

    def planned(self, plan: Plan, wire: Wire, ids: Tensor, kept: Tensor) -> None:
        """A call, with its expert ids before and after drops, and before any lending."""

    def padded(self, index: Tensor) -> None:
        """The gather index of a padded dispatch, in which -1 is padding."""

    def started(self, activity: Activity, group: Group, send: Sequence[int], row_bytes: int) -> None: ...

    def finished(self) -> None:
        """An exchange that `started` has been waited for."""

    def timing(self, activity: Activity) -> AbstractContextManager:
        """Around time in which the device does nothing else."""


class Span(NamedTuple):
    """One activity of one layer. Its text is alike on all ranks."""

    layer: str
    activity: Activity
    level: str
    meter: Meter | None

    def __str__(self) -> str:
        return f"{self.layer}: {self.activity} {self.level}".rstrip()

    def timed(self) -> AbstractContextManager:
        timing = _NOTHING if self.meter is None else self.meter.timing(self.activity)
        return self._in_profile(timing) if is_profiling() else timing

    @contextmanager
    def _in_profile(self, timing: AbstractContextManager) -> Iterator[None]:
        with torch.profiler.record_function(str(self)), timing:
            yield
