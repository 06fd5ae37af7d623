"""Where the sequences lie in a batch, as the arguments of a model's call tell it."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..._compat.autograd import backward_id, is_reentrant_first_pass
from ..discovery import Model, stages

_MASKED_SCORE = -1e3  # An additive attention mask hides a position with any value below this.
_INPUTS = {"input_ids", "inputs_embeds"}

is_idle = ContextVar("moe_comm_is_idle", default=False)


@contextmanager
def idle_passes() -> Iterator[None]:
    """Marks passes that only serve other ranks' tokens, so that they are neither recorded nor replayed."""
    token = is_idle.set(True)
    try:
        yield
    finally:
        is_idle.reset(token)


def real_tokens(mask: Any, batch: int, length: int, *, come_first: bool = False) -> Tensor | None:
    """Returns `[batch, length]`, which is false for the padding in an attention mask, or None if it shows none.

    The mask's last columns are those of the tokens, and any others are for the cache, unless the tokens `come_first`.
    """
    if isinstance(mask, Mapping):  # Each type of layer has a mask, and all of them hide the padding.
        found = (real_tokens(of_type, batch, length, come_first=come_first) for of_type in mask.values())
        return next((real for real in found if real is not None), None)
    if hasattr(mask, "mask_mod"):
        from torch.nn.attention.flex_attention import create_mask  # This import takes seconds.

        queries, keys = mask.seq_lengths
        mask = create_mask(mask.mask_mod, batch, 1, queries, keys, device=mask.kv_indices.device)
    if not isinstance(mask, Tensor) or mask.dim() < 2 or mask.shape[0] not in (1, batch) or mask.shape[-1] < length:
        return None
    mask = mask[..., :length] if come_first else mask[..., -length:]
    if mask.dim() == 2:
        return (mask != 0).expand(batch, length)
    strongest = mask.amax(tuple(range(1, mask.dim() - 1)))  # Padding is what no position attends to.
    real = strongest > _MASKED_SCORE if mask.is_floating_point() else strongest != 0
    return real.expand(batch, length)


@dataclass(eq=False)
class Batch:
    """The tokens of one forward pass."""

    rows: int
    length: int
    tokens: Tensor | None = None  # [rows, length]
    real: Tensor | None = None  # [rows, length], false for padding
    positions: Tensor | None = None  # [rows or 1, length], which start again with each packed sequence
    boundaries: Tensor | None = None  # where packed sequences begin and end, counted through all rows
    cached: int | None = None  # how many earlier positions the cache holds, if the pass has a cache

    @property
    def size(self) -> int:
        return self.rows * self.length

    @classmethod
    def of_arguments(cls, arguments: Mapping[str, Any]) -> Self | None:
        """Reads a model's arguments by the names that transformers gives them. Returns None if they show no batch."""
        tokens, mask, positions = map(arguments.get, ("input_ids", "attention_mask", "position_ids"))
        shown = (tokens, arguments.get("inputs_embeds"), mask, positions)
        shape = next((value.shape for value in shown if isinstance(value, Tensor) and value.dim() > 1), None)
        if shape is None:
            return None
        batch = cls(*shape[:2])
        if isinstance(tokens, Tensor) and tokens.dim() == 2:
            batch.tokens = tokens.clone()  # A loop may refill its buffer before a recording is replayed.
        for name in ("cache", "past_key_values"):
            if (count_cached := getattr(arguments.get(name), "get_seq_length", None)) is not None:
                batch.cached = int(count_cached())
        # A static cache's mask has columns for later tokens too, so it is read only while the cache is empty.
        if not batch.cached or (isinstance(mask, Tensor) and mask.dim() == 2):
            batch.real = real_tokens(mask, batch.rows, batch.length, come_first=batch.cached == 0)
        if isinstance(positions, Tensor):
            if positions.dim() == 3 and len(positions) == 4:  # Models for images put the text's positions first.
                positions = positions[0]
            if positions.shape in ((batch.rows, batch.length), (1, batch.length)):
                batch.positions = positions
        boundaries = (arguments.get(name) for name in ("cu_seq_lens_q", "cu_seqlens"))
        batch.boundaries = next((value for value in boundaries if isinstance(value, Tensor)), None)
        return batch

    @functools.cached_property
    def flat_tokens(self) -> np.ndarray | None:
        return None if self.tokens is None else self.tokens.cpu().numpy().ravel()

    def sequences(self, *, with_filling: bool = False) -> list[np.ndarray]:
        """Returns the places of each sequence's tokens, counted through all rows. This waits for the device."""
        shape = self.rows, self.length
        real = np.ones(shape, bool) if self.real is None else self.real.cpu().numpy()
        begins = np.zeros(self.size + 1, bool)
        if self.boundaries is not None and (boundaries := self.boundaries.cpu().numpy())[-1] == self.size:
            begins[boundaries] = True
        if self.positions is not None:
            begins[:-1] |= np.broadcast_to(self.positions.cpu().numpy() == 0, shape).ravel()
        sequences: list[np.ndarray] = []
        for row in range(self.rows):
            places = row * self.length + np.flatnonzero(real[row])
            packed = np.split(places, np.flatnonzero(begins[places[1:]]) + 1)
            sequences += packed if with_filling else self._without_filling(packed)
        return sequences

    def _without_filling(self, packed: list[np.ndarray]) -> list[np.ndarray]:
        """A packed row has no mask, so collators fill it up with sequences that hold nothing but the padding token."""
        tokens = self.flat_tokens
        if tokens is None or len(packed) == 1:
            return packed
        last = tokens[packed[-1][-1]]
        unlike_last = [number for number, places in enumerate(packed) if (tokens[places] != last).any()]
        return packed[: unlike_last[-1] + 1] if unlike_last else packed


class Calls:
    """Follows the calls of a model, to tell its layers what batch they are part of."""

    def __init__(self) -> None:
        self._backward = backward_id()
        self._batches: list[Batch | None] = []  # of the calls under way, from the outermost
        self._has_gradients = True

    @contextmanager
    def following(self, model: Model, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Hooks the model and its decoder, since PEFT and some losses call the one without the other."""
        inside = set(layers)
        with ExitStack() as hooks:
            for stage in stages(model):
                for module in stage.modules():
                    if module is not stage and (module in inside or inside.isdisjoint(module.modules())):
                        continue
                    names = list(inspect.signature(module.forward).parameters)
                    if module is stage or not _INPUTS.isdisjoint(names):
                        begin = torch.compiler.disable(functools.partial(self._begin, names))
                        end = torch.compiler.disable(self._end)
                        hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True, prepend=True))
                        hooks.enter_context(module.register_forward_hook(end, always_call=True))
            yield

    def is_first_pass(self) -> bool:
        """Whether the pass under way is the user's own, and neither a recomputation nor an idle one."""
        return backward_id() == self._backward and not is_idle.get()

    def may_have_backward(self) -> bool:
        return self._has_gradients or not self._batches

    def _begin(self, names: list[str], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not self.is_first_pass():
            return
        if not self._batches:
            self._has_gradients = torch.is_grad_enabled() or is_reentrant_first_pass()
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if args and isinstance(args[0], Tensor) and args[0].dtype in (torch.int32, torch.int64):
            arguments.setdefault("input_ids", args[0])  # A user's own model names its tokens as it likes.
        self._batches.append(Batch.of_arguments(arguments))

    def _end(self, *_: object) -> None:
        if self.is_first_pass() and self._batches:
            self._batches.pop()

    def batch(self) -> Batch | None:
        """Returns the batch of the outermost call under way that shows padding or packing, or else of any call."""
        known = [batch for batch in self._batches if batch is not None]
        for batch in known:
            if batch.real is not None or batch.positions is not None or batch.boundaries is not None:
                return batch
        return known[0] if known else None

    def batch_of(self, x: Tensor, mask: Tensor | None) -> Batch:
        """Returns the batch for a layer's input `x`. The layer's own shape and `mask` say what the model did not."""
        batch = self.batch()
        if batch is None or batch.size != x.shape[:-1].numel():
            batch = Batch(x.shape[:-2].numel(), x.shape[-2] if x.dim() > 1 else 1)
        if batch.real is None and mask is not None and mask.numel() == batch.size:
            batch.real = mask.reshape(batch.rows, batch.length)
        return batch
