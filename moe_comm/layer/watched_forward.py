"""Notes the calls of a module's `forward` method, which pass by the module's hooks."""

import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

#: Libraries read these attributes of a method when they inspect or wrap it.
_OF_A_METHOD = {"__func__", "__self__", "__name__", "__qualname__", "__code__", "__annotations__"}


class WatchedForward:
    """Stands in a module's attributes for its `forward` method, and calls `begin` and `end` around that method.

    It refers to the module weakly, so that `del model` still frees the weights at once.
    """

    def __init__(self, module: nn.Module, begin: Callable[[nn.Module], None], end: Callable[[nn.Module], None]) -> None:
        self._module = weakref.ref(module)
        self._begin = begin
        self._end = end

    def __reduce__(self) -> tuple:
        return WatchedForward, (self._alive(), self._begin, self._end)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._alive()
        self._begin(module)
        try:
            return type(module).forward(module, *args, **kwargs)
        finally:
            self._end(module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self._alive()
        return types.MethodType(type(module).forward, module)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def _alive(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("the model has been deleted: keep the model itself, and not only its forward method")
        return module


def is_watched(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), WatchedForward)
