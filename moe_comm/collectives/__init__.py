"""The six collectives, their algorithms, and the model that prices them."""

from typing import TYPE_CHECKING

from .._util.lazy import on_first_use

if TYPE_CHECKING:
    from .public import *  # noqa: F403
else:
    __getattr__, __dir__ = on_first_use(__name__)
