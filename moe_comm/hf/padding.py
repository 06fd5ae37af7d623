"""Takes the attention mask to the experts, whose interface has none, so that padding stays off the wire.

Padding never counts in a router's loss or load. It is left uncomputed only where no loss can read its result, which
is known from the model's `labels`, or because the model is generating. A further loss may read more than the labels
say, so the backward pass checks that no gradient comes to the padding that was left out.
"""

import functools
import inspect
import math
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.autograd import innermost_pack_hook, is_recomputing
from .._compat.compiler import is_capturing
from ..layer.moe import MoE
from ..parallel.discovery import layers
from ..parallel.routes.batches import real_tokens
from .router_watch import note_aux_loss, watch_aux_loss

_KEYWORD = "moe_comm_mask"
_PURPOSE = "_moe_comm_purpose"
_IGNORED_LABEL = -100

_Arguments = tuple[tuple, dict[str, Any]]


class Masks(NamedTuple):
    computed: Tensor | None = None  # the real tokens, and any padding whose result a loss may read
    counted: Tensor | None = None  # the real tokens alone, which count in the routers' losses and loads


class RealTokens:
    """Holds the masks of one decoder layer's call, each pair stacked in the order of `Masks`.

    A recomputation needs the masks of its own micro-batch, perhaps while the next one's forward pass runs. If the
    checkpoint is around the decoder layer, they come again as a keyword. If it is inside, a hook on the gradient of
    the layer's output brings them.
    """

    def __init__(self) -> None:
        self._masks: dict[bool, Tensor | None] = {}  # The key says whether the pass is a recomputation.
        self.from_decoder: Tensor | None = None
        self._gets_keyword = True  # Older decoders, such as Falcon's, pass no keywords on to their layers.
        self.is_first = False  # whether no earlier layer of the decoder has experts

    def of(self, x: Tensor) -> Masks:
        """Returns the masks for the experts' input `x`. A compiled decoder layer computes all tokens."""
        is_compiled = torch.compiler.is_compiling() or is_recomputing() not in self._masks
        both = self.from_decoder if is_compiled else self._masks[is_recomputing()]
        if both is None or both[0].numel() != x.shape[:-1].numel():
            return Masks()
        computed, counted = both.reshape(2, *x.shape[:-1])
        return Masks(None if is_compiled else computed, counted)

    def before_block(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> _Arguments:
        """Takes the masks out of the decoder layer's keywords."""
        if not torch.compiler.is_compiling():
            if not is_recomputing():
                self._masks[False] = kwargs.get(_KEYWORD, self.from_decoder)
                if self._masks[False] is not None:
                    self._gets_keyword = _KEYWORD in kwargs
            else:
                self._masks[True] = kwargs.get(_KEYWORD) if self._gets_keyword else self._masks.get(True)
        # A compiled checkpoint may not assign to an attribute, so the decoder has usually set this one already.
        if self.from_decoder is not kwargs.get(_KEYWORD):
            self.from_decoder = kwargs.get(_KEYWORD)
        return args, {key: value for key, value in kwargs.items() if key != _KEYWORD}

    def after_block(self, block: nn.Module, args: tuple, output: object) -> None:
        """Leaves the masks with the output, for a recomputation inside the decoder layer."""
        if torch.compiler.is_compiling():
            return
        self.from_decoder = None
        masks = self._masks.get(True) if is_recomputing() else self._masks.pop(False, None)
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(functools.partial(self._before_backward, masks))
            # The residual stream takes every gradient down to the lowest layer that gets one, so one check is enough.
            is_lowest = self.is_first or not (args and isinstance(args[0], Tensor) and args[0].requires_grad)
            if is_lowest and masks is not None and masks[0].shape == hidden.shape[:2]:
                hidden.register_hook(functools.partial(_refuse_gradient_of_skipped, masks[0]))

    def _before_backward(self, masks: Tensor | None, gradient: Tensor) -> None:
        self._masks[True] = masks


#: Each entry says whether a loss has read skipped padding, once the device has passed the entry's event.
_verdicts: deque[tuple[Tensor, torch.Event | None]] = deque()


def _refuse_gradient_of_skipped(computed: Tensor, gradient: Tensor) -> None:
    """Raises if a loss has read a position that was not `computed`. A GPU tells a pass later, since nothing waits."""
    if is_capturing(gradient.device):
        return
    largest = torch.linalg.vector_norm(gradient.detach().flatten(2), math.inf, dim=2)
    was_read = ((largest > 0) & ~computed.to(largest.device)).any()  # The NaN from an overflow does not count.
    on_host = was_read.to("cpu", non_blocking=True)
    event = None
    if not was_read.is_cpu:
        event = torch.Event(was_read.device)
        event.record(torch.accelerator.current_stream(was_read.device))
    _verdicts.append((on_host, event))
    while _verdicts and (_verdicts[0][1] is None or _verdicts[0][1].query()):
        if _verdicts.popleft()[0]:
            _verdicts.clear()
            raise RuntimeError(
                "a loss reads the model's results for padding, which the experts skipped because the labels ignore "
                "it: mask that loss too, or call the model without labels and compute the whole loss from its logits"
            )


class _Purpose:
    """Holds what the model's call under way says about the results that will be read. It is empty between calls."""

    def __init__(self) -> None:
        self.is_generating = False
        self._labels: Tensor | None = None
        self._checkpoint: object = None

    @contextmanager
    def labelled(self, labels: Tensor) -> Iterator[None]:
        before = self._labels, self._checkpoint
        self._labels = labels
        self._checkpoint = innermost_pack_hook()
        try:
            yield
        finally:
            self._labels, self._checkpoint = before

    def positions_read(self, real: Tensor) -> Tensor:
        """Returns the positions whose results a loss may depend on."""
        labels = self._labels
        if labels is None and self.is_generating:
            return real
        # A checkpoint that begins after the labels were seen would be recomputed without them.
        if labels is None or labels.shape != real.shape or innermost_pack_hook() is not self._checkpoint:
            return torch.ones_like(real)
        if is_capturing(real.device):  # A CUDA graph's replays could not be checked, so they compute all padding.
            return torch.ones_like(real)
        has_label = labels.to(real.device) != _IGNORED_LABEL
        is_read = has_label | F.pad(has_label[:, 1:], (0, 1))  # A causal loss reads the position before each label.
        # A convolution or a recurrent layer may pass on any position that comes before a real token.
        is_passed_on = real.flip(1).cumsum(1).flip(1) > 0
        # If the loss itself reads a result of padding, the sequence goes whole.
        return is_passed_on | (is_read & ~real).any(1, keepdim=True)


@contextmanager
def generating(model: nn.Module) -> Iterator[None]:
    """Keeps padding off the wire while `model` generates, since nothing then reads its results."""
    purpose = vars(model).get(_PURPOSE) or _Purpose()
    before, purpose.is_generating = purpose.is_generating, True
    try:
        yield
    finally:
        purpose.is_generating = before


def pass_masks_down(model: nn.Module, paths: Iterable[str]) -> dict[str, RealTokens]:
    """Hooks the decoders of `model`, and returns a reader for each of the experts' `paths`.

    A decoder layer is the innermost module on a path that is a member of a list. Its decoder holds that list.
    """
    by_decoder: dict[str, dict[nn.Module, RealTokens]] = {}
    readers = {}
    for path in paths:
        readers[path] = RealTokens()
        parts = path.split(".")
        numbered = [depth for depth in range(1, len(parts)) if parts[depth].isdigit()]
        if not numbered:
            continue
        decoder_path = ".".join(parts[: numbered[-1] - 1])
        block = model.get_submodule(".".join(parts[: numbered[-1] + 1]))
        if _takes_mask_and_keywords(model.get_submodule(decoder_path)):
            readers[path] = by_decoder.setdefault(decoder_path, {}).setdefault(block, readers[path])
    purpose = vars(model).setdefault(_PURPOSE, _Purpose())
    for decoder_path, by_block in by_decoder.items():
        decoder = model.get_submodule(decoder_path)
        next(iter(by_block.values())).is_first = True
        add_masks = _AddMasks(_place_of("attention_mask", decoder), list(by_block.values()), purpose)
        decoder.register_forward_pre_hook(add_masks, with_kwargs=True)
        for block, reader in by_block.items():
            block.register_forward_pre_hook(reader.before_block, with_kwargs=True)
            block.register_forward_hook(reader.after_block, always_call=True)
        parts = decoder_path.split(".")
        for depth in range(len(parts)):
            _watch_labels(model.get_submodule(".".join(parts[:depth])), purpose)
    return readers


def _takes_mask_and_keywords(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return "attention_mask" in parameters and any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _place_of(name: str, module: nn.Module) -> int:
    return list(inspect.signature(module.forward).parameters).index(name)


def _watch_labels(model: nn.Module, purpose: _Purpose) -> None:
    """Wraps the `forward` of a model that takes labels. A hook would not do, since PEFT calls `forward` itself."""
    if "forward" in vars(model) or "labels" not in inspect.signature(model.forward).parameters:
        return
    place = _place_of("labels", model)

    @functools.wraps(type(model).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        if torch.compiler.is_compiling() or not isinstance(labels, Tensor) or not _labels_decide(self, kwargs):
            output = type(self).forward(self, *args, **kwargs)
        else:
            with vars(self)[_PURPOSE].labelled(labels):
                output = type(self).forward(self, *args, **kwargs)
        note_aux_loss(self, args, output)
        return output

    if converted := layers(model):  # A model that is being upcycled has no layer yet, and no loss of its own.
        watch_aux_loss(model, converted[0])
    vars(model)[_PURPOSE] = purpose
    model.forward = types.MethodType(forward, model)  # A deep copy binds a method to the copied model.


def _labels_decide(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether the labels say which results of this call will be read, and a backward pass can confirm that."""
    if kwargs.get("shift_labels") is not None:  # transformers' loss then ignores the labels.
        return False
    if kwargs.get("output_hidden_states") or getattr(getattr(model, "config", None), "output_hidden_states", False):
        return False
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters())


@dataclass(eq=False)
class _AddMasks:
    """The decoder's hook, which adds the masks to the keywords that it passes on to its layers."""

    place: int  # of the attention mask among the decoder's arguments
    readers: list[RealTokens]
    purpose: _Purpose

    def __call__(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> _Arguments:
        mask = args[self.place] if len(args) > self.place else kwargs.get("attention_mask")
        inputs = [x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None]
        both = self._stacked_masks(mask, *inputs[0].shape[:2]) if inputs and inputs[0].dim() > 1 else None
        for reader in self.readers:
            reader.from_decoder = both
        return args, kwargs if both is None else {**kwargs, _KEYWORD: both}

    def _stacked_masks(self, mask: object, batch: int, length: int) -> Tensor | None:
        is_plain = isinstance(mask, Tensor) and mask.dim() == 2
        if not is_plain and self.purpose.is_generating:  # A static cache's mask does not end with this call's tokens.
            return None
        real = real_tokens(mask, batch, length)
        if real is None:
            return None
        may_skip = is_plain and not torch.compiler.is_compiling()
        return torch.stack([self.purpose.positions_read(real) if may_skip else torch.ones_like(real), real])


def mask_layer(layer: MoE, reader: RealTokens) -> None:
    """Gives the masks to an upcycled layer and its router, since the model calls that layer without any."""
    hooks = _LayerHooks(reader)
    layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True)
    layer.router.register_forward_pre_hook(hooks.before_router, with_kwargs=True)


@dataclass(eq=False)
class _LayerHooks:
    reader: RealTokens

    def before_layer(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> _Arguments:
        if args:
            kwargs = {"mask": self.reader.of(args[0]).computed, **kwargs}
        return args, kwargs

    def before_router(self, router: nn.Module, args: tuple, kwargs: dict[str, Any]) -> _Arguments:
        if args:
            kwargs = {"counted": self.reader.of(args[0]).counted, **kwargs}
        return args, kwargs
