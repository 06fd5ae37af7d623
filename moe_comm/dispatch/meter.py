"""What a layer tells a listener about its calls."""

from typing import Protocol

from torch import Tensor

from ..comm.span import ExchangeMeter
from .plan import Plan
from .wire import Wire


class Meter(ExchangeMeter, Protocol):
    """Listens to one layer. A meter may launch work on the device, but never waits for it."""

    def entered(self) -> None:
        """Notes that a forward or a backward pass has reached the layer."""

    def left(self) -> None:
        """Notes that the pass goes on with the rest of the model."""

    def planned(self, plan: Plan, wire: Wire, ids: Tensor, kept: Tensor) -> None:
        """Notes a call, with its expert ids before and after drops, and before any lending."""

    def padded(self, index: Tensor) -> None:
        """Notes the gather index of a padded dispatch, in which -1 is padding."""
