"""Mixture-of-Experts all-to-all dispatch for PyTorch."""

from typing import TYPE_CHECKING

from ._util.lazy import on_first_use

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .public import *  # noqa: F403
else:
    __getattr__, __dir__ = on_first_use(__name__)
