"""Making PEFT's own `save_pretrained` and `get_peft_model_state_dict` give the adapters of all ranks' experts."""

import sys
from contextlib import suppress

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.lookup import MissingNameError
from .._compat.peft import convert_chosen_lora_tensors
from .._util.dtensors import gathered
from ..checkpoint.errors import require_all_ranks
from ..experts.stores.base import ExpertStore
from ..experts.stores.lora import peft_wrappers
from ..layer.base import ExpertLayer
from ..parallel.discovery import layers, plain_name, stores_by_parameter


def before_state_dict(layer: ExpertLayer, *_: object) -> None:
    """A hook that prepares PEFT for a state dict of `layer`'s model, from which it may be about to pick an adapter."""
    if layer.spread_over is None:
        return
    if peft_wrappers(layer.experts):
        convert_chosen_lora_tensors(_made_whole)
    elif "peft" in sys.modules:
        with suppress(MissingNameError):  # Dense adapters need this only for the error of a rank that saves alone.
            convert_chosen_lora_tensors(_made_whole)


def _made_whole(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns `tensors` as a single process has them. If any is sharded, every rank must call it."""
    if not any(layer.spread_over is not None for layer in layers(model)):
        return tensors
    _require_all_for_sharded(tensors)
    stores = stores_by_parameter(model)
    of_experts = {plain_name(name): parameter for name, parameter in model.named_parameters() if parameter in stores}
    result = dict(tensors)
    for name, tensor in tensors.items():
        if (parameter := of_experts.get(plain_name(name))) is not None:
            result[name] = _whole(name, tensor, parameter, stores[parameter])
    return result


def _require_all_for_sharded(tensors: dict[str, Tensor]) -> None:
    if any(isinstance(tensor, DTensor) for tensor in tensors.values()):
        require_all_ranks("save the adapters")


def _whole(name: str, tensor: Tensor, parameter: Tensor, store: ExpertStore) -> Tensor:
    if store.converts() and not store.is_whole(tensor, parameter):
        raise ValueError(
            f"the state_dict has only this rank's experts of {name}: leave state_dict out, and save on every rank"
        )
    store.check_order(name, tensor, parameter)
    return store.in_published_shape(gathered(tensor).cpu())
