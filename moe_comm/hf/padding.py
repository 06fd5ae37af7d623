"""Takes the attention mask to the experts, whose interface has none, so that padding stays off the wire."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..torch_compat import is_recomputing, running_module_calls
from .compat import attends_eagerly

_KEYWORD, _IGNORED_LABEL = "moe_comm_mask", -100


class RealTokens:
    """The mask of one decoder layer's call.

    A recomputation needs its own micro-batch's, perhaps while the next one's forward pass runs. Where the checkpoint
    is around the decoder layer, that comes again as a keyword. Where it is inside, the output's gradient announces it.
    """

    def __init__(self) -> None:
        self._masks: dict[bool, Tensor | None] = {}  # by whether the pass is a recomputation

    def of(self, x: Tensor) -> Tensor | None:
        """For the experts' input `x`."""
        mask = None if torch.compiler.is_compiling() else self._masks.get(is_recomputing())
        return None if mask is None or mask.numel() != x.shape[:-1].numel() else mask.reshape(x.shape[:-1])

    def take(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if not torch.compiler.is_compiling():
            self._masks[is_recomputing()] = kwargs.get(_KEYWORD)
        return args, {key: value for key, value in kwargs.items() if key != _KEYWORD}

    def leave(self, block: nn.Module, args: tuple, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        mask = self._masks.get(True) if is_recomputing() else self._masks.pop(False, None)
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(functools.partial(self._before_backward, mask))

    def _before_backward(self, mask: Tensor | None, gradient: Tensor) -> None:
        self._masks[True] = mask


def pass_masks_down(model: nn.Module, readers: dict[str, RealTokens]) -> None:
    """`readers` are by the experts' paths. Their decoder layer is a member of a list, which the decoder holds."""
    decoders, blocks = set(), set()
    for path, reader in readers.items():
        parts = path.split(".")
        if depth := next((n for n in reversed(range(1, len(parts))) if parts[n].isdigit()), None):
            decoder, block = (model.get_submodule(".".join(parts[:end])) for end in (depth - 1, depth + 1))
            if block not in blocks and _takes_mask_and_keywords(decoder):
                block.register_forward_pre_hook(reader.take, with_kwargs=True)
                block.register_forward_hook(reader.leave, always_call=True)
                decoders.add(decoder)
                blocks.add(block)
    for decoder in decoders:
        decoder.register_forward_pre_hook(_add_mask, with_kwargs=True)


def _takes_mask_and_keywords(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return "attention_mask" in parameters and any(own.kind is own.VAR_KEYWORD for own in parameters.values())


def _add_mask(decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    mask = kwargs.get("attention_mask")
    inputs = next((x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
    if torch.compiler.is_compiling() or inputs is None or not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    real = mask[:, -inputs.shape[1] :] != 0  # Any earlier columns are for the cache.
    for _, variables in running_module_calls():
        if isinstance(labels := variables.get("labels"), Tensor) and labels.shape == real.shape:
            # Where the loss reads a result of padding, as after padding on the left, the sequence goes whole.
            counted = labels.to(real.device) != _IGNORED_LABEL
            real = real | ((counted | F.pad(counted[:, 1:], (0, 1))) & ~real).any(1, keepdim=True)
            break
    else:
        # A loss outside the model may read the position before a sequence's first token. That attends to nothing,
        # but for eager attention, where it attends to all.
        before = F.pad(real[:, 1:], (0, 1)) & ~real
        real = real | (before.any(1, keepdim=True) if attends_eagerly(decoder) else before)
    return args, {**kwargs, _KEYWORD: real}
