"""How the models of transformers and torchtitan initialise one module. Neither library is imported for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .lookup import require


def is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def framework_initialiser(module: nn.Module, model: Any, device: torch.device) -> Callable[[], object] | None:
    """Returns the function with which a framework initialises `module` alone, or None if no framework owns it.

    `model` is the innermost transformers model that `module` is in, if any.
    """
    if hasattr(type(module), "init_states"):
        return functools.partial(_init_states_without_children, module, device)
    if model is None:
        return None
    require("transformers", model, "_init_weights")
    return functools.partial(model._init_weights, module)


def _init_states_without_children(module: Any, device: torch.device) -> None:
    """Hides the children from torchtitan's `init_states`, for which all their tensors would have to be whole."""
    vars(module)["children"] = lambda: iter(())
    try:
        module.init_states(buffer_device=device)
    finally:
        del vars(module)["children"]
