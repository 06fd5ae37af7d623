"""The calls of PEFT's that write to a model's weights, and so must know that those are sharded or packed."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from .._compat.modules import uncompiled
from ..experts.stores.lora import peft_wrappers
from ..experts.stores.packed import unpack
from ..parallel.discovery import layers, stores_by_parameter


def adapt_merging(root: nn.Module, tuner: nn.Module) -> None:
    """Changes the methods by which `tuner`, the `base_model` of PEFT's model `root`, merges and unmerges adapters."""
    for names, method in (
        (("merge_adapter", "unmerge_adapter"), _on_shards),
        (("set_adapter", "disable_adapter_layers"), _after_unmerging),
        (("merge_and_unload", "unload"), _unload),
    ):
        for name in names:
            vars(tuner)[name] = functools.partial(method, root, tuner, name)


def _on_shards(root: nn.Module, tuner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """FSDP may still show the weights that it gathered for the last pass, and would drop a change to those."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return getattr(type(tuner), name)(tuner, *args, **kwargs)


def _after_unmerging(root: nn.Module, tuner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT would unmerge by itself, but at a time when FSDP shows a copy of the weights."""
    is_merged = any(vars(module).get("merged_adapters") for module in tuner.modules())
    if is_merged and any(isinstance(module, FSDPModule) for module in root.modules()):
        tuner.unmerge_adapter()
    return getattr(type(tuner), name)(tuner, *args, **kwargs)


def _unload(root: nn.Module, tuner: Any, name: str, *args: Any, **kwargs: Any) -> nn.Module:
    packed = [layer for layer in layers(root) if layer.packings is not None]
    wrappers = [wrapper for layer in packed for wrapper in peft_wrappers(layer.experts)]
    if any(name == "merge_and_unload" or wrapper.merged for wrapper in wrappers):
        # Under FSDP, the first layer raises, and PEFT has changed nothing by then.
        for layer in packed:
            unpack(layer, tuner.model.dtype)
            for wrapper in peft_wrappers(layer.experts):
                wrapper.add_merged_to_stack()
    model = _on_shards(root, tuner, name, *args, **kwargs)
    if isinstance(root, FSDPModule):
        _call_through(root, model)
    return model


def _call_through(root: nn.Module, model: nn.Module) -> None:
    """Has `root` gather the weights outside the blocks whenever `model` runs. It still owns them after an unload."""
    own_forward = vars(root)["forward_of_unloaded"] = model.forward
    register_fsdp_forward_method(root, "forward_of_unloaded")
    # `generate` reads the signature.
    model.forward = functools.update_wrapper(functools.partial(vars(root)["forward_of_unloaded"]), own_forward)


@functools.cache
def watch_hot_swaps() -> None:
    """Wraps PEFT's hot swap, which copies whole matrices over this rank's, and calls nothing on the model first."""
    from peft.utils import hotswap  # PEFT is slow to import.

    swap = hotswap.hotswap_adapter_from_state_dict
    hotswap.hotswap_adapter_from_state_dict = functools.update_wrapper(functools.partial(_swap_own_part, swap), swap)


def _swap_own_part(
    swap: Callable[..., None], model: nn.Module, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any
) -> None:
    stores, own = stores_by_parameter(model), dict(state_dict)
    for name, parameter in uncompiled(model).named_parameters():
        store = stores.get(parameter)
        if name not in own or store is None or not store.converts():
            continue
        if not store.is_whole(own[name], parameter):
            raise ValueError(
                f"a hot swap cannot change r on sharded experts, as {name} of shape {list(own[name].shape)} would: "
                "use load_adapter and set_adapter"
            )
        own[name] = store.local(own[name])
    swap(model, own, *args, **kwargs)
