"""What transformers keeps to itself about the way from a model's files to its weights."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .lookup import require


def keys_kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Returns regular expressions for the weights that `model`'s family holds in fp32 when it is loaded in `dtype`."""
    require("transformers", model, "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    keys = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        keys += model._keep_in_fp32_modules or ()
    return [key.replace("*", ".*") for key in keys]


def rules_of_load(model: Any) -> list[Any] | None:
    """Returns the rules by which `model`'s files became its weights, or None if its family's plain rules apply.

    They do to a model that was dequantised as it loaded. transformers 5.27 sees to that itself. 5.17 keeps the rules
    of the load, and reversing them writes wrong weights.
    """
    rules = vars(model).get("_weight_conversions")
    operations = [operation for rule in rules or () for operation in getattr(rule, "operations", ())]
    return None if any(type(operation).__name__.endswith("Dequantize") for operation in operations) else rules


def loaded_by(rules: list[Any], config: Any, get_parameter: Callable[[str], Tensor]) -> Any:
    """Returns all that `revert_weight_conversion` reads of a model that `rules` have loaded."""
    return SimpleNamespace(_weight_conversions=rules, config=config, get_parameter=get_parameter)
