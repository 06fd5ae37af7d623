"""Stacks that hold packed bytes. The other stores shard, move and save them as they do any stack.

What is particular to them is here: they never train, and their bytes mean nothing without their `Packing`.
"""

import warnings
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...kernels.packing import Packing, Packings, decode
from .base import Owner
from .lora import peft_wrappers

#: The version of the order of the bytes in a packed stack.
PACKING_VERSION = 1
_LABEL = "_packed_v"
_NO_TRAINING = (
    "packed experts are frozen, and cannot be trained themselves: add LoRA to them with PEFT's target_parameters, or "
    "load the model without expert_format"
)


class _PackedStack(nn.Parameter):
    """A parameter of packed bytes. It has the same values and operators as any other."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "requires_grad":
            _refuse_gradient(bool(value))
        if name == "data" and isinstance(value, Tensor):
            # PEFT's cast_mixed_precision_params casts every frozen parameter. Floats of 16 bits hold bytes exactly.
            value = value.to(torch.uint8)
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        _refuse_gradient(mode)
        return self


def is_label(name: str) -> bool:
    """Returns whether `name`, a key of a state dict, is the label of a packed stack and not a tensor of the model."""
    return _LABEL in name.rpartition(".")[2]


def labelled_stack(label: str) -> str:
    """Returns the key of the stack whose label has the key `label`."""
    return label.rpartition(_LABEL)[0]


def mark_packed(layer: Owner, packings: Packings) -> None:
    """Tells `layer` the format of the bytes that its experts' module has been given in place of its two stacks."""
    layer.packings = packings
    module = _module_of(layer)
    for (name, stack), packing in zip(_packed_stacks(module).items(), packings, strict=True):
        # The format is in the key, so that any tool that loads a state dict sees another format as a missing entry.
        module.register_buffer(_label(name, packing), stack.new_zeros(1))
    module.register_load_state_dict_pre_hook(_require_labels)
    refuse_training(layer)


def refuse_training(layer: Owner) -> None:
    """Makes unfreezing a packed stack name the remedy. Torch's own error speaks only of the dtype."""
    if layer.packings is None:
        return
    for stack in _packed_stacks(_module_of(layer)).values():
        if isinstance(stack, DTensor):  # A DTensor must keep its class.
            vars(stack)["requires_grad_"] = _refuse_gradient
        else:
            stack.__class__ = _PackedStack


def warn_if_experts_cannot_learn(model: nn.Module, layers: Sequence[Owner]) -> None:
    """Warns if a model is about to train as it was loaded, since its user may take that for a full fine-tuning."""
    if not any(layer.packings is not None for layer in layers):
        return
    of_experts = {parameter for layer in layers for parameter in layer.experts.parameters()}
    if all(parameter.requires_grad != (parameter in of_experts) for parameter in model.parameters()):
        warnings.warn(f"only the dense parameters will train, since {_NO_TRAINING}", stacklevel=3)


def unpack(layer: Owner, dtype: torch.dtype) -> None:
    """Replaces the layer's packed stacks with frozen ones of `dtype`, which have the same values."""
    if layer.packings is None:
        return
    module = _module_of(layer)
    stacks = _packed_stacks(module)
    if any(isinstance(stack, DTensor) for stack in stacks.values()):
        raise ValueError(
            f"{layer.layout.name}: FSDP has sharded these packed experts, so they cannot be decoded in place: write "
            "the model with moe_comm.hf.save_pretrained(model, path, merge_adapters=True), and load that"
        )
    for (name, stack), packing in zip(stacks.items(), layer.packings, strict=True):
        values = decoded(stack.detach(), packing, dtype, is_transposed=layer.is_transposed)
        setattr(module, name, nn.Parameter(values, requires_grad=False))
        delattr(module, _label(name, packing))
    layer.packings = None


def decoded(packed: Tensor, packing: Packing, dtype: torch.dtype, *, is_transposed: bool = False) -> Tensor:
    """Returns the values of a packed stack. It decodes one expert at a time, so it needs little further memory."""
    shape = (packing.columns, packing.rows) if is_transposed else (packing.rows, packing.columns)
    values = packed.new_empty(len(packed), *shape, dtype=dtype)
    if not packed.is_meta:
        upright = values.mT if is_transposed else values
        for expert in range(len(packed)):
            decode(packed[expert : expert + 1], packing, upright[expert : expert + 1])
    return values


def _module_of(layer: Owner) -> nn.Module:
    wrappers = peft_wrappers(layer.experts)
    return wrappers[-1].base_layer if wrappers else layer.experts


def _packed_stacks(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the stack of the up-projection, and then that of the down-projection."""
    stacks = {name: stack for name, stack in module.named_parameters(recurse=False) if stack.dtype == torch.uint8}
    return dict(sorted(stacks.items(), key=lambda item: item[0] == "down_proj"))


def _label(name: str, packing: Packing) -> str:
    return (
        f"{name}{_LABEL}{PACKING_VERSION}_{packing.format}_{packing.parts}x{packing.rows // packing.parts}x"
        f"{packing.columns}_blocks_{packing.block[0]}x{packing.block[1]}_"
        f"{str(packing.scale_dtype).removeprefix('torch.')}{'_divided' if packing.divides else ''}"
    )


def _require_labels(module: nn.Module, state: dict[str, object], prefix: str, *_: object) -> None:
    """Raises before a stack is loaded from bytes of another format, even if the load is not strict."""
    for label, _buffer in module.named_buffers(prefix.removesuffix("."), recurse=False):
        if is_label(label) and labelled_stack(label) in state and label not in state:
            raise RuntimeError(
                f"the state dict's {labelled_stack(label)} is not packed as the model's is, since it lacks {label}: "
                "load the model from the same checkpoint, and with the same expert_format, as the one that was saved"
            )


def _refuse_gradient(requires_grad: bool = True) -> None:
    if requires_grad:
        raise ValueError(_NO_TRAINING)
