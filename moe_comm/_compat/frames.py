"""Finds the modules whose calls are on the stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from .lookup import private

_MODULE_CALL = private("torch.nn:Module._call_impl").__code__


def running_module_calls() -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each module whose call is under way, from the inside out, with a dict that lasts as long as that call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == "forward":  # Some callers skip `__call__`.
            variables = frame.f_locals
            if isinstance(module := variables.get("self"), nn.Module):
                yield module, variables
        frame = frame.f_back
