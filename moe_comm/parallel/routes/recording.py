"""Records a model's routes, and joins the passes of `generate` into each sequence's routes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ...layer.base import ExpertLayer
from ..discovery import Model, convertible_experts, layers, named, named_layers, stages
from . import steering
from .batches import Batch, Calls
from .columns import numbering_of
from .requests import UNKNOWN_TOKEN, Request

Recorded = Mapping[str, Sequence[Tensor] | Tensor]

# The batches are kept beside the ids, so that a recording stays a plain dict, which users may slice and save.
_batches = WeakTensorKeyDictionary()


def recorded_batch(ids: Tensor) -> Batch | None:
    """Returns the batch that `ids` were recorded for. A copy of them has none."""
    return _batches.get(ids)


@contextmanager
def record_routes(model: Model) -> Iterator[dict[str, list[Tensor]]]:
    """A context manager that records which experts every MoE layer chooses, for `replay_routes` or `split_routes`.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds. A transformers model need not have
            been converted.

    Yields:
        A dict from layer names to lists. Each forward pass appends its expert ids, which are `[..., k]` for an `x` of
        `[..., hidden]`, and `[tokens, k]` in a transformers model. `generate` makes a pass for each new token.
    """
    found, calls, holder = _routed_modules(model), Calls(), nn.ModuleList(stages(model))
    routes: dict[str, list[Tensor]] = {name: [] for name in found}

    def note(passes: list[Tensor], ids: Tensor) -> None:
        if calls.is_first_pass():
            passes.append(ids)
            if (batch := calls.batch()) is not None and batch.size == ids.shape[:-1].numel():
                _batches[ids] = batch

    with calls.following(model, found.values()), ExitStack() as hooks:
        for name, module in found.items():
            note_layer = functools.partial(note, routes[name])
            if isinstance(module, ExpertLayer):
                handles = [*module.watch_routes(holder, note_layer), module.announce_route_hooks()]
            else:
                handles = steering.watch(steering.block_of(module, holder), module, note_layer)
            for handle in handles:
                hooks.enter_context(handle)
        yield routes


def _routed_modules(model: Model) -> Mapping[str, nn.Module]:
    """Returns the MoE layers, and the experts of transformers that have not been converted."""
    stock = {name: each for name, each in convertible_experts(named(model, nn.Module)).items() if not layers(each)}
    return {**named_layers(model), **stock}


def split_routes(model: Model, routes: Recorded, lengths: Sequence[int] | Tensor | None = None) -> list[np.ndarray]:
    """Turns what `record_routes` has recorded into an array for each sequence, as an inference server returns it.

    Args:
        model: The model that was recorded.
        routes: The dict that `record_routes` gave. It may hold several calls of the model or of `generate`.
        lengths: The number of tokens in each sequence, with its prompt and without padding. Give it after `generate`,
            which goes on feeding a finished sequence until the whole batch has finished.

    Returns:
        For each sequence, its expert ids `[tokens, decoder layers, k]`, with -1 for dense layers. With `lengths`, each
        array is one token short.

    Raises:
        ValueError: If `routes` is not a recording of this model's calls, or `lengths` does not fit it.
    """
    found = _routed_modules(model)
    check_names(routes, list(found))
    passes = [list(routes[name]) for name in found]
    if not passes or not all(map(recorded_batch, passes[0])):
        raise ValueError("the routes do not tell their sequences: give the tensors from record_routes, and no copies")
    arrays = [request.ids for request in recorded_requests(passes) if request.ids is not None]
    if lengths is not None:
        counts = [max(int(length) - 1, 0) for length in lengths]
        if len(counts) != len(arrays) or any(count > len(ids) for count, ids in zip(counts, arrays, strict=True)):
            raise ValueError(f"lengths does not fit the recorded sequences, which have {list(map(len, arrays))} routes")
        arrays = [ids[:count] for count, ids in zip(counts, arrays, strict=True)]
    numbering = numbering_of(model, found)
    served = [np.full((len(ids), numbering.decoder_layers, ids.shape[2]), -1, np.int32) for ids in arrays]
    for whole, ids in zip(served, arrays, strict=True):
        whole[:, numbering.numbers] = ids
    return served


def check_names(routes: Recorded, names: list[str]) -> None:
    if set(names) != set(routes):
        raise ValueError(f"the routes are for layers {sorted(routes)}, but the model has {sorted(names)}")


def recorded_requests(by_layer: list[list[Tensor]]) -> list[Request]:
    """Returns the sequences in each layer's passes. It returns none if it cannot tell how the passes go together."""
    shapes = [[(ids.shape[:-1].numel(), ids.shape[-1]) for ids in passes] for passes in by_layer]
    if not shapes[0] or any(other != shapes[0] for other in shapes) or len({k for _, k in shapes[0]}) > 1:
        return []
    sizes = [size for size, _ in shapes[0]]
    joined = torch.stack([torch.cat([ids.flatten(0, -2) for ids in passes]).int() for passes in by_layer], 1)
    by_pass = np.split(joined.cpu().numpy(), np.cumsum(sizes)[:-1])
    batches = [batch for ids in by_layer[0] if (batch := recorded_batch(ids)) is not None]
    if len(batches) < len(by_pass):
        return _joined_by_size(by_pass)
    requests: list[Request] = []
    for pieces in _generations(batches, by_pass):
        batch, ids = _joined(pieces)
        tokens = np.full(batch.size, UNKNOWN_TOKEN) if batch.flat_tokens is None else batch.flat_tokens
        for places in batch.sequences():
            requests.append(Request(ids[places], len(requests), tokens[places]))
    return requests


class _Piece(NamedTuple):
    """One pass of a generation."""

    start: int  # the position of its first token
    batch: Batch
    ids: np.ndarray  # [rows * length, layers, k]

    @property
    def end(self) -> int:
        return self.start + self.batch.length


def _generations(batches: list[Batch], by_pass: list[np.ndarray]) -> list[list[_Piece]]:
    """Puts the passes that go on with the same sequences together."""
    generations: list[list[_Piece]] = []
    for batch, ids in zip(batches, by_pass, strict=True):
        start = _start_after(generations[-1][-1], batch) if generations else None
        if start is None:
            generations.append([_Piece(batch.cached or 0, batch, ids)])
        else:
            generations[-1].append(_Piece(start, batch, ids))
    return generations


def _start_after(previous: _Piece, batch: Batch) -> int | None:
    """Returns the position at which `batch` goes on with the sequences of the `previous` pass, if it does."""
    if batch.rows != previous.batch.rows:
        return None
    if batch.cached is not None:  # After rejected guesses, speculative decoding goes on from before the end.
        return batch.cached if 0 < batch.cached <= previous.end else None
    if batch.length == 1:  # A user's own model has a cache that the arguments do not show.
        return previous.end
    # Without a cache, each pass has all tokens again, and one more.
    old, new = previous.batch.tokens, batch.tokens
    return 0 if old is not None and new is not None and torch.equal(old, new[:, :-1]) else None


def _joined(pieces: list[_Piece]) -> tuple[Batch, np.ndarray]:
    """Returns one batch of the whole sequences, and its ids `[rows * length, layers, k]`."""
    first = pieces[0]
    if len(pieces) == 1 and first.start == 0:
        return first.batch, first.ids
    shape = first.batch.rows, max(piece.end for piece in pieces)
    ids = np.full((*shape, *first.ids.shape[1:]), -1, np.int32)
    tokens, real = torch.full(shape, UNKNOWN_TOKEN, device="cpu"), torch.ones(shape, dtype=torch.bool, device="cpu")
    for piece in pieces:
        columns = slice(piece.start, piece.end)
        ids[:, columns] = piece.ids.reshape(shape[0], -1, *ids.shape[2:])
        if piece.batch.tokens is not None:
            tokens[:, columns] = piece.batch.tokens
        if piece.batch.real is not None:
            real[:, columns] = piece.batch.real
    return Batch(*shape, tokens, real), ids.reshape(-1, *ids.shape[2:])


def _joined_by_size(by_pass: list[np.ndarray]) -> list[Request]:
    """Joins each prompt's pass with the passes of one token for each row that follow it. The padding stays."""
    requests: list[Request] = []
    while by_pass:
        rows = len(by_pass[1]) if len(by_pass) > 1 else 0
        if not rows or len(by_pass[0]) % rows:
            return []
        end = next((place for place in range(2, len(by_pass)) if len(by_pass[place]) != rows), len(by_pass))
        pieces = [ids.reshape(rows, -1, *ids.shape[1:]) for ids in by_pass[:end]]
        requests.append(Request(np.concatenate(pieces, 1), len(requests)))
        by_pass = by_pass[end:]
    return requests
