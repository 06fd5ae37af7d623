"""Merging PEFT's adapters into dense weights without touching the model. PEFT does the sums itself, on a copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import WRAPPER_NAMES, children_of, copy_with, is_persistent
from .weights import Destination, Weight, whole_copy

#: These methods, and these options of LoRA, make a layer's output depend on more than one matrix can say.
_UNMERGEABLE_METHODS = ("ADAPTION_PROMPT", "POLY", "XLORA")
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "arrow_config")


def base_model_of(model: Any) -> nn.Module:
    """Returns the model inside PEFT's wrappers, and raises if its active adapters cannot be merged."""
    if not _is_of_peft(model):
        return model
    for name in model.active_adapters:
        _require_mergeable(name, model.peft_config[name])
    while _is_of_peft(model):
        children = children_of(model)
        model = children["base_model" if "base_model" in children else "model"]
    return model


def _is_of_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _require_mergeable(name: str, config: Any) -> None:
    causes = [option for option in _UNMERGEABLE_OPTIONS if getattr(config, option, None)]
    if config.is_prompt_learning or config.peft_type in _UNMERGEABLE_METHODS:
        causes.append(type(config).__name__)
    if causes:
        raise ValueError(
            f"the adapter {name!r} uses {causes[0]}, which cannot be merged into weights: save the adapter itself, "
            "with moe_comm.hf.save_pretrained"
        )


def named_tensors(
    module: nn.Module, prefix: str = "", adapted: tuple[nn.Module, str] | None = None
) -> Iterator[tuple[str, Tensor, tuple[nn.Module, str] | None]]:
    """Yields the entries that `module`'s state dict would have without any wrappers, as this rank holds them.

    Each comes with the outermost layer of PEFT's around it and that layer's prefix, or with None.
    """
    children = children_of(module)
    if adapted is None and "base_layer" in children:
        adapted = module, prefix
    if (inner := _wrapped(module, children)) is not None:
        yield from named_tensors(inner, prefix, adapted)
        return
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + name, parameter, adapted
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if is_persistent(module, name):
            yield prefix + name, buffer, adapted
    for name, child in children_of(module).items():
        yield from named_tensors(child, f"{prefix}{name}.", adapted)


def _wrapped(module: Any, children: dict[str, Any]) -> nn.Module | None:
    """Returns the module that stands for `module` in the merged model, if `module` is only a wrapper."""
    if "modules_to_save" in children and "original_module" in children:
        copies = children["modules_to_save"]
        active = [name for name in module.active_adapters if name in copies and not module.disable_adapters]
        return copies[active[0]] if active else children["original_module"]
    names = ("base_layer", "token_adapter", *WRAPPER_NAMES)
    return next((children[name] for name in names if name in children), None)


def has_unmerged_adapters(layer: nn.Module) -> bool:
    """Returns whether PEFT's `layer` computes with more than its base weights."""
    return any(map(_is_unmerged, _layers_in(layer)))


def _is_unmerged(layer: Any) -> bool:
    return not layer.merged and not layer.disable_adapters


def refuse_merged_and_disabled(model: nn.Module) -> None:
    """Raises if the base weights hold adapters that are switched off. PEFT takes those out only in the next pass."""
    if any(layer.merged and layer.disable_adapters for layer in _layers_in(model)):
        raise ValueError("the model's adapters are merged but disabled: call unmerge_adapter first, or enable them")


def _layers_in(layer: nn.Module) -> list[Any]:
    return [module for module in layer.modules() if "base_layer" in children_of(module)]


@dataclass(kw_only=True, eq=False)
class Adapted(Weight):
    """A dense tensor with adapters."""

    layer: nn.Module  # PEFT's layer
    prefix: str  # of that layer's tensors
    name: str
    base: Weight

    def unmerged(self) -> Weight | None:
        return self.base

    def read(self, dtype: torch.dtype, to: Destination) -> Tensor | None:
        layer = copy_with(self.layer, lambda tensor: whole_copy(tensor, torch.promote_types(tensor.dtype, dtype)))
        try:
            for part in _layers_in(layer):
                if _is_unmerged(part):  # A layer may have merged those inside it.
                    part.merge()
        except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
            kind = f"{type(self.layer).__module__}.{type(self.layer).__name__}"
            raise ValueError(f"PEFT cannot merge its {kind} into {self.name}: {error}") from error
        merged = next(tensor for name, tensor, _ in named_tensors(layer, self.prefix) if name == self.name)
        return to.deliver(merged.detach().to(dtype))
