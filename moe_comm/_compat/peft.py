"""Private parts of PEFT."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .lookup import require

Tensors = dict[str, Tensor]


@functools.cache
def convert_chosen_lora_tensors(convert: Callable[[nn.Module, Tensors], Tensors]) -> None:
    """Has `convert` called with the model and the entries that PEFT picks from its state dict to save a LoRA.

    `get_peft_model_state_dict` is a plain function that tells the model nothing, so this must be process-wide.
    """
    from peft.tuners.lora import LoraModel

    owner: Any = LoraModel
    require("peft", owner, "_get_adapter_state_dict")
    choose = owner._get_adapter_state_dict.__func__

    def choose_and_convert(tuner: type, model: nn.Module, *args: Any, **kwargs: Any) -> Tensors:
        return convert(model, choose(tuner, model, *args, **kwargs))

    owner._get_adapter_state_dict = classmethod(choose_and_convert)


def convert_before_comparing_shapes(convert: Callable[[nn.Module, Tensors], Tensors]) -> None:
    """Has `convert` called with the model and an adapter's tensors, before PEFT drops those of another shape."""
    from peft.utils import save_and_load

    owner: Any = save_and_load
    require("peft", owner, "_find_mismatched_keys")
    compare = owner._find_mismatched_keys

    def convert_and_compare(model: nn.Module, tensors: Tensors, ignore_mismatched_sizes: bool = False) -> object:
        converted = convert(model, tensors) if ignore_mismatched_sizes else tensors
        return compare(model, converted, ignore_mismatched_sizes=ignore_mismatched_sizes)

    owner._find_mismatched_keys = convert_and_compare
