"""The ways to load an adapter that do more than `load_state_dict`, which keeps this rank's experts by itself."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from .._compat.lookup import MissingNameError
from .._compat.modules import uncompiled
from .._compat.peft import convert_before_comparing_shapes
from ..experts.stores.base import ExpertStore
from ..experts.stores.lora import keep_local_matrices, peft_wrappers
from ..parallel.discovery import layers, stores_by_parameter


@functools.cache
def watch_peft_loads() -> None:
    """Wraps two functions of PEFT's, which call nothing on the model first. They treat other models as before."""
    from peft.utils import hotswap  # PEFT is slow to import.

    swap = hotswap.hotswap_adapter_from_state_dict
    hotswap.hotswap_adapter_from_state_dict = functools.update_wrapper(functools.partial(_swap_own_part, swap), swap)
    with suppress(MissingNameError):  # Only `ignore_mismatched_sizes` needs this.
        convert_before_comparing_shapes(_as_state_dicts_show)


def _swap_own_part(
    swap: Callable[..., None], model: nn.Module, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any
) -> None:
    """A hot swap would copy whole matrices over this rank's."""
    own = dict(state_dict)
    for name, parameter, store in _of_spread_experts(uncompiled(model), state_dict):
        if not store.is_whole(own[name], parameter):
            raise ValueError(
                f"a hot swap cannot change r on sharded experts, as {name} of shape {list(own[name].shape)} would: "
                "use load_adapter and set_adapter"
            )
        own[name] = store.local(own[name])
    swap(model, own, *args, **kwargs)


def _as_state_dicts_show(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict shows `lora_B` with a dimension for the experts, which PEFT would take for a mismatch."""
    found = _of_spread_experts(model, tensors)
    fitting = [name for name, parameter, store in found if store.is_whole(tensors[name], parameter)]
    shown = model.state_dict() if fitting else {}
    return tensors | {name: tensors[name].reshape(shown[name].shape) for name in fitting}


def _of_spread_experts(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor, ExpertStore]]:
    """Yields the name, the parameter and the store for each of `tensors` of which this rank keeps only a part."""
    stores = stores_by_parameter(model)
    for name, parameter in model.named_parameters():
        if name in tensors and parameter in stores and stores[parameter].converts():
            yield name, parameter, stores[parameter]


def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for transformers' method, which assigns whole matrices. So new adapters stay whole until it returns."""
    spread = {layer: layer.spread_over for layer in layers(model) if layer.spread_over is not None}
    earlier = set(getattr(model, "peft_config", ()))
    for layer in spread:
        layer.spread_over = None
    try:
        return type(model).load_adapter(model, *args, **kwargs)
    finally:
        for layer, topology in spread.items():
            layer.spread_over = topology
            for wrapper in peft_wrappers(layer.experts):
                for adapter in wrapper.r.keys() - earlier:
                    keep_local_matrices(layer, wrapper, adapter)
                wrapper.follow_layout()
