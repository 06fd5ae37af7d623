"""Names a stretch of a layer's time, for errors, for torch's profiler and for a recording."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Protocol

import torch

from .._compat.modes import is_profiling
from .activity import Activity
from .groups import Group
from .traffic import Traffic

NOTHING = nullcontext()


class ExchangeMeter(Protocol):
    """Listens to one layer's exchanges. A meter may launch work on the device, but never waits for it."""

    def started(self, activity: Activity, group: Group, send: Sequence[int], row_bytes: int) -> None:
        """Notes that `send[i]` rows have begun to travel to member i of `group`."""

    def finished(self) -> None:
        """Notes that a started exchange has been waited for."""

    def timing(self, activity: Activity) -> AbstractContextManager:
        """Returns a context for time in which the device does nothing but `activity`."""


class Span(NamedTuple):
    """One activity of one layer. Its text is the same on all ranks."""

    layer: str
    activity: Activity
    level: str
    meter: ExchangeMeter | None
    traffic: Traffic | None = None

    def __str__(self) -> str:
        return f"{self.layer}: {self.activity} {self.level}".rstrip()

    def timed(self) -> AbstractContextManager:
        timing = NOTHING if self.meter is None else self.meter.timing(self.activity)
        return self._in_profile(timing) if is_profiling() else timing

    @contextmanager
    def _in_profile(self, timing: AbstractContextManager) -> Iterator[None]:
        with torch.profiler.record_function(str(self)), timing:
            yield
