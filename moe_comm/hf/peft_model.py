"""The calls of PEFT's that write to a model's weights, and so must know that those are sharded or packed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from .._util.dtensors import holding_whole
from ..experts.stores.lora import peft_wrappers
from ..parallel.discovery import layers
from ..parallel.unpacking import unpack_experts
from .fsdp_arguments import reshard

_MERGING = ("merge", "unmerge")  # the methods of PEFT's layers


def adapt_merging(root: nn.Module, tuner: nn.Module) -> None:
    """Changes the methods by which `tuner`, the `base_model` of PEFT's model `root`, merges and unmerges adapters."""
    if not hasattr(type(tuner), "merge_and_unload"):
        return
    for names, method in (
        (("merge_adapter", "unmerge_adapter"), _on_shards),
        (("set_adapter", "disable_adapter_layers"), _after_unmerging),
        (("merge_and_unload", "unload"), _unload),
    ):
        for name in filter(functools.partial(hasattr, type(tuner)), names):
            vars(tuner)[name] = functools.partial(method, root, tuner, name)


def _on_shards(root: nn.Module, tuner: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
    reshard(root)
    with _merging_whole_weights(tuner):
        return getattr(type(tuner), name)(tuner, *args, **kwargs)


@contextmanager
def _merging_whole_weights(tuner: nn.Module) -> Iterator[None]:
    """Has PEFT's dense layers gather their weights while they merge. On FSDP's shards, some fail or lose the sum."""
    uses_fsdp = any(layer.order.fsdp is not None for layer in layers(tuner))
    dense = [module for module in tuner.modules() if uses_fsdp and _can_merge(module) and not layers(module)]
    for module in dense:
        vars(module).update({name: functools.partial(_on_whole, module, getattr(module, name)) for name in _MERGING})
    try:
        yield
    finally:
        for module in dense:
            for name in _MERGING:
                del vars(module)[name]


def _can_merge(module: nn.Module) -> bool:
    return "merged_adapters" in vars(module)


def _on_whole(module: nn.Module, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with holding_whole(module):
        method(*args, **kwargs)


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
        reshard(root)
        for layer in packed:
            unpack_experts(layer, tuner.model.dtype)
            for wrapper in peft_wrappers(layer.experts):
                wrapper.add_merged_to_stack()
    model = _on_shards(root, tuner, name, *args, **kwargs)
    if isinstance(root, FSDPModule):
        _call_through(root, model)
    return model


def _call_through(root: nn.Module, model: Any) -> None:
    """Has `root` gather the weights outside the blocks whenever `model` runs. It still owns them after an unload."""
    own_forward = vars(root)["forward_of_unloaded"] = model.forward
    register_fsdp_forward_method(root, "forward_of_unloaded")
    # `generate` reads the signature.
    model.forward = functools.update_wrapper(functools.partial(vars(root)["forward_of_unloaded"]), own_forward)
    if hasattr(model, "generate"):
        vars(model)["generate"] = functools.partial(_generate_through, root, model.generate)


def _generate_through(root: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    root.unshard()  # transformers runs the vision tower before the first forward pass.
    return generate(*args, **kwargs)
