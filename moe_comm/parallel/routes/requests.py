"""Lines the routes of requests up with the tokens of batches, through padding and packing."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._util.served_routes import split_requests
from .batches import Batch
from .columns import Columns

UNKNOWN_TOKEN = -1


class Request(NamedTuple):
    """The routes of one request, or those of a whole batch with its padding."""

    ids: np.ndarray | None  # [tokens, MoE layers, k], or [rows, length, MoE layers, k]
    number: int
    #: The tokens, if the routes were recorded. They may then go on past the sequence's end, as `generate` does.
    tokens: np.ndarray | None = None


def read_requests(routes: object, columns: Columns) -> list[Request]:
    requests = []
    for number, value in enumerate(split_requests(routes)):
        ids = columns.read(value, f"item {number} of the routes")
        if ids is not None and ids.ndim > 4:
            ids = ids.reshape(-1, *ids.shape[-3:])
        requests.append(Request(ids, number))
    return requests


class Queue:
    """The requests that no batch has taken yet."""

    def __init__(self, requests: Iterable[Request], columns: Columns) -> None:
        self.waiting = deque(requests)
        self.has_split_a_batch = False  # whether the latest batch took a request for each of its sequences
        self._columns = columns
        top_ks = {request.ids.shape[-1] for request in self.waiting if request.ids is not None}
        if len(top_ks) > 1:
            raise ValueError(f"the routes have {sorted(top_ks)} experts for a token: give the routes of one model")
        self._top_k = next(iter(top_ks), columns.top_k or 1)

    def take(self, batch: Batch) -> np.ndarray:
        """Returns `[rows, length, MoE layers, k]` for `batch`, with -1 where a route is missing."""
        ids = np.full((batch.rows, batch.length, len(self._columns.names), self._top_k), -1, self._columns.dtype)
        first = self.waiting[0] if self.waiting else Request(None, 0)
        self.has_split_a_batch = False
        if first.ids is not None and first.tokens is None and _covers(first.ids, batch):
            self.waiting.popleft()
            ids[:] = first.ids.reshape(ids.shape)
        elif first.ids is not None and first.ids.ndim == 4:
            self._take_rows(batch, ids)
        elif batch.size:
            self.has_split_a_batch = True
            self._take_requests(batch, ids.reshape(batch.size, *ids.shape[2:]))
        return ids

    def _take_rows(self, batch: Batch, ids: np.ndarray) -> None:
        """Takes the first rows of a padded array. Its other rows are left for the next micro-batches."""
        request = self.waiting.popleft()
        assert request.ids is not None
        rows, length = request.ids.shape[:2]
        if rows < batch.rows or batch.length - length not in (0, 1):
            raise ValueError(
                f"routes of shape {list(request.ids.shape)} do not fit a batch of {batch.rows} x {batch.length} "
                "tokens: give a list with each request's own array, or pad that with moe_comm.pad_routes"
            )
        ids[:, :length] = request.ids[: batch.rows]
        if rows > batch.rows:
            self.waiting.appendleft(request._replace(ids=request.ids[batch.rows :]))
        if batch.real is not None and batch.length > 1:
            _refuse_other_side(ids[..., 0].max(2) >= 0, batch.real)

    def _take_requests(self, batch: Batch, ids: np.ndarray) -> None:
        sequences = batch.sequences(with_filling=True)
        # A sequence of one repeated token looks like the filling of a packed row, but may have routes of its own.
        if len(sequences) != len(self.waiting) or not all(map(_has_length_for, self.waiting, sequences)):
            sequences = batch.sequences()
        if len(sequences) > len(self.waiting):
            raise ValueError(
                f"a batch of {batch.rows} x {batch.length} tokens has {len(sequences)} sequences, but "
                f"{self._what_is_left()}: give one array for each sequence, or None for one that has no routes"
            )
        for number, places in enumerate(sequences):
            request = _without_padding(self.waiting.popleft(), batch, places)
            if request.ids is not None:
                _check_fit(request, batch, places, number)
                ids[places[: len(request.ids)]] = request.ids[: len(places)]

    def _what_is_left(self) -> str:
        if not self.waiting:
            return "the model has run more forward passes than there are routes"
        ids = self.waiting[0].ids
        first = "" if ids is None else f", beginning with routes of shape {list(ids.shape)}"
        return f"routes are left for only {len(self.waiting)}{first}"


def _covers(ids: np.ndarray, batch: Batch) -> bool:
    """Whether `ids` are for the whole batch, where they or the batch are flat."""
    if ids.ndim == 3:
        return len(ids) == batch.size
    return ids.shape[0] * ids.shape[1] == batch.size and 1 in (len(ids), batch.rows)


def _without_padding(request: Request, batch: Batch, places: np.ndarray) -> Request:
    """Cuts routes that were padded like their row, as in a data set of padded examples, down to the `places`."""
    ids = request.ids
    if ids is None or request.tokens is not None or ids.ndim != 3 or len(ids) != batch.length:
        return request
    columns = places % batch.length
    has_routes_elsewhere = (np.delete(ids, columns, axis=0) >= 0).any()
    return request if has_routes_elsewhere else request._replace(ids=ids[columns])


def _has_length_for(request: Request, places: np.ndarray) -> bool:
    if request.ids is None:
        return True
    lacking = len(places) - len(request.ids)
    return request.ids.ndim == 3 and lacking <= 1 and (lacking >= 0 or request.tokens is not None)


def _check_fit(request: Request, batch: Batch, places: np.ndarray, number: int) -> None:
    assert request.ids is not None
    if not _has_length_for(request, places):
        raise ValueError(
            f"request {request.number} has routes of shape {list(request.ids.shape)}, but sequence {number} of the "
            f"batch has {len(places)} tokens, and needs a route for each, or for all but the last. Keep the routes in "
            "the batch's order, cut them as the tokens were cut, and pass the model its attention_mask or position_ids"
        )
    if request.tokens is not None and batch.flat_tokens is not None:
        recorded, tokens = request.tokens[: len(places)], batch.flat_tokens[places[: len(request.tokens)]]
        if ((recorded != tokens) & (recorded != UNKNOWN_TOKEN)).any():
            raise ValueError(
                f"sequence {number} of the batch has other tokens than recorded sequence {request.number}: replay "
                "the sequences in their order and with their attention_mask, and record without beam search"
            )


def _refuse_other_side(has_route: np.ndarray, mask: Tensor) -> None:
    """Raises if routes lie on a row's padding at one end, and are missing for its tokens at the other."""
    real = mask.cpu().numpy()
    ends_early = ~real[:, 0] & has_route[:, 0] & real[:, -2] & ~has_route[:, -2]
    begins_late = real[:, 0] & ~has_route[:, 0] & (~real & has_route).any(1) & (has_route.sum(1) == real.sum(1) - 1)
    if (is_shifted := ends_early | begins_late).any():
        raise ValueError(
            f"row {is_shifted.argmax()} of the routes is padded on the other side than its tokens: give a list with "
            "each request's own array, or pad that with moe_comm.pad_routes"
        )
