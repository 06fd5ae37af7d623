"""Counting a whole model's parameters on a rank that holds only some of its experts."""

import functools
from typing import Any

from torch import nn

from .._compat.model_initialisers import is_transformers_model
from .discovery import Model, layers, stages


def count_parameters(model: Model, *, only_trainable: bool = False) -> int:
    """Counts the values in a model's parameters, with the experts of all ranks. One rank may call it alone.

    A sum over `model.parameters()` would see only this rank's experts.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds. Other ranks' stages do not count.
        only_trainable: Whether to leave out frozen parameters.

    Returns:
        The number that a single process would count, under any layout.
    """
    parameters = {parameter for stage in stages(model) for parameter in stage.parameters()}
    seen = sum(parameter.numel() for parameter in parameters if parameter.requires_grad or not only_trainable)
    return seen + _held_elsewhere(model, only_trainable)


def count_whole_in_frameworks(model: nn.Module) -> None:
    """Makes the methods by which transformers and PEFT count parameters, and so FLOPs, take in all ranks' experts."""
    for module in model.modules():
        if is_transformers_model(module) and layers(module):
            vars(module).setdefault("num_parameters", functools.partial(_num_parameters, module))
        if hasattr(type(module), "get_nb_trainable_parameters"):
            vars(module).setdefault("get_nb_trainable_parameters", functools.partial(_trainable_and_all, module))


def _held_elsewhere(model: Model, only_trainable: bool) -> int:
    return sum(layer.store.values_elsewhere(only_trainable) for layer in dict.fromkeys(layers(model)))


def _num_parameters(model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    return type(model).num_parameters(model, only_trainable, *args, **kwargs) + _held_elsewhere(model, only_trainable)


def _trainable_and_all(model: Any) -> tuple[int, int]:
    trainable, total = type(model).get_nb_trainable_parameters(model)
    return trainable + _held_elsewhere(model, True), total + _held_elsewhere(model, False)
