"""Private parts of `nn.Module` and of its wrappers."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .lookup import is_missing, private, require


def _checkpoint_wrapper_names() -> list[str]:
    """Returns the name under which `checkpoint_wrapper` holds a module. Without that function, nothing is so held."""
    wrap = private("torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper")
    if is_missing(wrap):
        return []
    return [name for name, _ in wrap(nn.Identity()).named_children()]


#: What `torch.compile` and `checkpoint_wrapper` add to the names of the modules that they wrap.
WRAPPER_NAMES = ("_orig_mod", *_checkpoint_wrapper_names())
_global_forward_hooks = [
    private("torch.nn.modules.module:_global_forward_pre_hooks"),
    private("torch.nn.modules.module:_global_forward_hooks"),
]


def uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` has wrapped, or `module` itself if it is no such wrapper."""
    if torch.compiler.is_compiling():  # The compiler cannot trace a look-up by name.
        return getattr(module, "_orig_mod", module)
    # The class is looked up here, since importing the compiler takes seconds that `moe-comm plan` has no use for.
    if not isinstance(module, private("torch._dynamo.eval_frame:OptimizedModule")):
        return module
    require("torch", module, "_orig_mod")
    return module._orig_mod


def unwrapped(module: nn.Module) -> Any:
    """Returns the module inside any compiled and checkpoint wrappers."""
    inner = next((child for name, child in module.named_children() if name in WRAPPER_NAMES), None)
    return module if inner is None else unwrapped(inner)


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    """Returns `reset_parameters`, if there is one. `nn.MultiheadAttention` and `nn.Transformer` make it private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


class HarmlessHook(functools.partial):
    """A hook after which a module's result still has all the properties that its `forward` promises."""


def runs_only_forward_of(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Returns whether calling `module` runs the `forward` of `kind`, with no forward hook but `HarmlessHook`s."""
    own = vars(module)
    if type(module).forward is not kind.forward or "forward" in own or any(_global_forward_hooks):
        return False
    before, after = own.get("_forward_pre_hooks"), own.get("_forward_hooks")
    if before is None or after is None:  # If torch keeps its hooks elsewhere one day, the answer is no.
        return False
    return not (before or after) or all(isinstance(hook, HarmlessHook) for hook in (*before.values(), *after.values()))


def is_persistent(module: nn.Module, name: str) -> bool:
    """Returns whether a state dict holds `module`'s own buffer `name`."""
    require("torch", module, "_non_persistent_buffers_set")
    return name not in module._non_persistent_buffers_set


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns `module`'s children under all of their names. `named_children` lists a shared one only once."""
    require("torch", module, "_modules")
    return {name: child for name, child in module._modules.items() if child is not None}


def copy_with(module: nn.Module, values_for: Callable[[Tensor], Tensor]) -> nn.Module:
    """Returns a copy of `module` whose frozen parameters hold what `values_for` gives for the original's.

    Buffers and other objects are shared. `copy.deepcopy` would copy those too, and FSDP forbids it.
    """
    require("torch", module, "_parameters")
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = nn.Parameter(values_for(parameter), requires_grad=False)
    for name, child in children_of(module).items():
        twin._modules[name] = copy_with(child, values_for)
    return twin


class ConvertibleModule(nn.Module):
    """A module that is told when `to`, `bfloat16`, `to_empty` and the like replace its tensors."""

    def __init__(self) -> None:
        require("torch", nn.Module, "_apply")
        super().__init__()

    def while_converting(self) -> AbstractContextManager:
        """Returns the context that each conversion runs in."""
        return nullcontext()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with self.while_converting():
            return super()._apply(*args, **kwargs)
