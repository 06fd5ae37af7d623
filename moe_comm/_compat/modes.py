"""Torch's dispatch modes and its profiler's state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from .lookup import private, require

is_profiling = private("torch.autograd:_profiler_enabled")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")

_dispatch_mode_stack = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_disable_modes = private("torch.utils._python_dispatch:_disable_current_modes")
_push_mode = private("torch.utils._python_dispatch:_push_mode")
_pop_mode = private("torch.utils._python_dispatch:_pop_mode")


def dispatch_modes() -> AbstractContextManager:
    """Returns a context that puts another thread under this thread's modes, such as a counter of FLOPs."""
    modes = _dispatch_mode_stack()

    @contextmanager
    def under_them() -> Iterator[None]:
        for mode in modes:
            _push_mode(mode)
        try:
            yield
        finally:
            for mode in reversed(modes):
                _pop_mode(getattr(mode, "_mode_key", None))

    return under_them()


def unseen_by_modes() -> AbstractContextManager:
    """Returns a context that hides operations which are no part of the model from all dispatch modes.

    Selective checkpointing matches saved results to a recomputation's operations by counting them. One that ran in only
    one of the two passes would shift the count, and give wrong gradients.
    """
    return _disable_modes() if _dispatch_mode_stack() else nullcontext()


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an ATen operation changes in place."""
    require("torch", operation, "_schema")
    formal = operation._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False), **kwargs)
    return [given.get(argument.name) for argument in formal if argument.is_write]
