"""How the models of transformers and torchtitan initialise one module. Neither library is imported for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def hosts_initialiser(module: nn.Module, model: Any, device: torch.device) -> Callable[[], object] | None:
    """`model` is the innermost transformers model that `module` is in, if any."""
    if hasattr(type(module), "init_states"):
        return functools.partial(_init_own_states, module, device)
    return None if model is None else functools.partial(model._init_weights, module)


def _init_own_states(module: Any, device: torch.device) -> None:
    """torchtitan's method would go through all the children, whose tensors would then be whole at the same time."""
    vars(module)["children"] = lambda: iter(())
    try:
        module.init_states(buffer_device=device)
    finally:
        del vars(module)["children"]
