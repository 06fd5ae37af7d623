"""Private parts of `nn.Module` and of its wrappers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import nn

from .lookup import private

_CHECKPOINT_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
private("torch.nn:Module._apply")

#: What `torch.compile` and `checkpoint_wrapper` add to the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", private(f"{_CHECKPOINT_WRAPPER}:_CHECKPOINT_WRAPPED_MODULE"))


def uncompiled(module: nn.Module) -> nn.Module:
    # Looked up here, since importing the compiler takes seconds that `moe-comm plan` has no use for.
    return module._orig_mod if isinstance(module, torch._dynamo.eval_frame.OptimizedModule) else module


def unwrapped(module: nn.Module) -> Any:
    """Out of its compiled and checkpoint wrappers."""
    inner = next((child for name, child in module.named_children() if name in WRAPPER_NAMES), None)
    return module if inner is None else unwrapped(inner)


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    """`nn.MultiheadAttention` and `nn.Transformer` keep theirs under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


class ConvertibleModule(nn.Module):
    """A module that is told when `to`, `bfloat16`, `to_empty` and the like replace its tensors."""

    def while_converting(self) -> AbstractContextManager:
        return nullcontext()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self.while_converting():
            return super()._apply(*args, **kwargs)
