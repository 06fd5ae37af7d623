"""Takes the attention mask to the experts, whose interface has none, so that padding stays off the wire."""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.autograd import is_recomputing
from .._compat.frames import running_module_calls
from .._compat.transformers import attends_eagerly
from ..layer.moe import MoE

_KEYWORD, _IGNORED_LABEL = "moe_comm_mask", -100


class Masks(NamedTuple):
    computed: Tensor | None = None  # the real tokens, and any padding whose result a loss reads
    counted: Tensor | None = None  # in the routers' losses and loads: the real tokens alone


class RealTokens:
    """The masks of one decoder layer's call.

    A recomputation needs its own micro-batch's, perhaps while the next one's forward pass runs. Where the checkpoint
    is around the decoder layer, that comes again as a keyword. Where it is inside, the output's gradient announces it.
    """

    def __init__(self) -> None:
        self._masks: dict[bool, Tensor | None] = {}  # by whether the pass is a recomputation
        self.compiled: Tensor | None = None  # The decoder sets it.
        self._gets_keyword = True  # Older decoders, such as Falcon's, pass no keywords on to their layers.

    def of(self, x: Tensor) -> Masks:
        """For the experts' input `x`. A compiled decoder layer computes all tokens."""
        is_compiled = torch.compiler.is_compiling() or is_recomputing() not in self._masks
        both = self.compiled if is_compiled else self._masks[is_recomputing()]
        if both is None or both[0].numel() != x.shape[:-1].numel():
            return Masks()
        computed, counted = both.reshape(2, *x.shape[:-1])
        return Masks(None if is_compiled else computed, counted)

    def take(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if not torch.compiler.is_compiling():
            if not is_recomputing():
                self._masks[False] = kwargs.get(_KEYWORD, self.compiled)
                if self._masks[False] is not None:
                    self._gets_keyword = _KEYWORD in kwargs
            else:
                self._masks[True] = kwargs.get(_KEYWORD) if self._gets_keyword else self._masks.get(True)
        # The decoder has usually set it already, since a compiled checkpoint may not assign to an attribute.
        if self.compiled is not kwargs.get(_KEYWORD):
            self.compiled = kwargs.get(_KEYWORD)
        return args, {key: value for key, value in kwargs.items() if key != _KEYWORD}

    def leave(self, block: nn.Module, args: tuple, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.compiled = None
        mask = self._masks.get(True) if is_recomputing() else self._masks.pop(False, None)
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(functools.partial(self._before_backward, mask))

    def _before_backward(self, mask: Tensor | None, gradient: Tensor) -> None:
        self._masks[True] = mask


def pass_masks_down(model: nn.Module, paths: Iterable[str]) -> dict[str, RealTokens]:
    """A reader for each of the experts' `paths`. Their decoder layer is a member of a list, which the decoder holds."""
    by_decoder: dict[nn.Module, dict[nn.Module, RealTokens]] = {}
    readers = {}
    for path in paths:
        parts, readers[path] = path.split("."), RealTokens()
        if depth := next((n for n in reversed(range(1, len(parts))) if parts[n].isdigit()), None):
            decoder, block = (model.get_submodule(".".join(parts[:end])) for end in (depth - 1, depth + 1))
            if _takes_mask_and_keywords(decoder):
                readers[path] = by_decoder.setdefault(decoder, {}).setdefault(block, readers[path])
    for decoder, by_block in by_decoder.items():
        place = list(inspect.signature(decoder.forward).parameters).index("attention_mask")
        decoder.register_forward_pre_hook(_AddMasks(place, list(by_block.values())), with_kwargs=True)
        for block, reader in by_block.items():
            block.register_forward_pre_hook(reader.take, with_kwargs=True)
            block.register_forward_hook(reader.leave, always_call=True)
    return readers


def _takes_mask_and_keywords(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return "attention_mask" in parameters and any(own.kind is own.VAR_KEYWORD for own in parameters.values())


@dataclass(eq=False)
class _AddMasks:
    place: int  # of the attention mask among the decoder's arguments
    readers: list[RealTokens]

    def __call__(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        mask, both = args[self.place] if len(args) > self.place else kwargs.get("attention_mask"), None
        given = [x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None]
        if given and isinstance(mask, Tensor) and mask.dim() == 2:
            real = mask[:, -given[0].shape[1] :] != 0  # Any earlier columns are for the cache.
            both = torch.stack([torch.ones_like(real) if torch.compiler.is_compiling() else _read(decoder, real), real])
        for reader in self.readers:
            reader.compiled = both
        return args, kwargs if both is None else {**kwargs, _KEYWORD: both}


def _read(decoder: nn.Module, real: Tensor) -> Tensor:
    """The positions whose results a loss may depend on."""
    for _, variables in running_module_calls():
        if isinstance(labels := variables.get("labels"), Tensor) and labels.shape == real.shape:
            # Where the loss reads a result of padding, as after padding on the left, the sequence goes whole.
            counted = labels.to(real.device) != _IGNORED_LABEL
            return real | ((counted | F.pad(counted[:, 1:], (0, 1))) & ~real).any(1, keepdim=True)
    # A loss outside the model may read the position before a sequence's first token. That attends to nothing,
    # but for eager attention, where it attends to all.
    before = F.pad(real[:, 1:], (0, 1)) & ~real
    return real | (before.any(1, keepdim=True) if attends_eagerly(decoder) else before)


def mask_layer(layer: MoE, reader: RealTokens) -> None:
    """For a layer with a router of ours, which its host calls without a mask."""
    hooks = _LayerHooks(reader)
    layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)
    layer.router.register_forward_pre_hook(hooks.before_router, with_kwargs=True)


@dataclass(eq=False)
class _LayerHooks:
    reader: RealTokens

    def before_layer(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, {"mask": self.reader.of(args[0]).computed, **kwargs} if args else kwargs

    def before_router(self, router: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, {"counted": self.reader.of(args[0]).counted, **kwargs} if args else kwargs
