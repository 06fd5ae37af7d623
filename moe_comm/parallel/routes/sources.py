"""Hands each layer its routes for one forward pass after another, from servers' arrays or from a recording."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...routing.routing import GivenRoutes
from .batches import Batch
from .columns import Columns
from .recording import Recorded, recorded_batch, recorded_requests
from .requests import Queue, Request


class ArraySource:
    """The first layer of a pass lines the requests up with its batch, and copies all layers' routes to the device."""

    def __init__(self, requests: Iterable[Request], columns: Columns, repeats: bool = False) -> None:
        self._columns = columns
        self._queue = Queue(requests, columns)
        self._repeated = list(self._queue.waiting) if repeats else []
        self._ready: dict[str, list[GivenRoutes]] = {name: [] for name in columns.names}
        self._latest: Batch | None = None

    def take(self, name: str, x: Tensor, batch: Batch) -> GivenRoutes:
        if not self._ready[name]:
            self._line_up(name, batch, x.device)
        routes = self._ready[name].pop(0)
        _check_size(name, routes.ids, x)
        return routes._replace(ids=routes.ids.to(x.device))

    def _line_up(self, name: str, batch: Batch, device: torch.device) -> None:
        if batch is self._latest and (self._queue.has_split_a_batch or self._repeated):
            raise ValueError(
                f"layer {name!r} runs several times in one call of the model, but an array has one route for each "
                "layer: give a dict that lists each layer's routes for one run after another"
            )
        if not self._queue.waiting:
            self._queue.waiting.extend(self._repeated)
        ids, self._latest = self._queue.take(batch), batch
        has_gaps = bool((ids[..., 0] < 0).any())
        by_layer = torch.from_numpy(ids).flatten(0, 1).to(device).unbind(1)
        for ready, of_layer in zip(self._ready.values(), by_layer, strict=True):
            ready.append(GivenRoutes(of_layer, has_gaps))

    def finish(self) -> None:
        if self._queue.has_split_a_batch and self._queue.waiting:
            warnings.warn(
                f"replay_routes has the routes of {len(self._queue.waiting)} requests left, which no forward pass "
                "took: check that the list has one item for each sequence",
                stacklevel=2,
            )


class RecordedSource:
    """Gives the recorded passes as they are while they fit. If one does not, it goes on with their sequences."""

    def __init__(self, routes: Recorded, columns: Columns) -> None:
        self._columns = columns
        self._passes = {name: _as_passes(routes[name]) for name in columns.names}
        self._sequences: ArraySource | None = None
        self._fitting: Batch | None = None  # the latest batch that was found to be laid out like the recorded one

    def take(self, name: str, x: Tensor, batch: Batch) -> GivenRoutes:
        passes = self._passes[name]
        if self._sequences is None:
            if not passes:
                raise ValueError(f"layer {name!r} has run more forward passes than there are recorded routes")
            if not self._fits(passes, batch) and (requests := self.requests()):
                self._sequences = ArraySource(requests, self._columns)
        if self._sequences is not None:
            return self._sequences.take(name, x, batch)
        ids = passes.pop(0)
        _check_size(name, ids, x)
        if ids.is_floating_point():
            raise ValueError(f"the routes of layer {name!r} must be expert ids, but are {ids.dtype}")
        # The ids are copied, since those that were recorded in inference mode could not be saved for the backward pass.
        ids = ids.to(torch.int64, copy=True).reshape(-1, ids.shape[-1])
        # Routes that were stored come on the CPU, where a check costs no wait. On a GPU, the router's gather asserts.
        choices = self._columns.choices[self._columns.names.index(name)]
        if ids.is_cpu and len(wrong := ids[(ids < -1) | (ids >= choices)]):
            raise ValueError(f"a route of layer {name!r} names expert {wrong[0]}, of {choices}")
        return GivenRoutes(ids.to(x.device), has_gaps=False)

    def requests(self) -> list[Request]:
        found = recorded_requests(list(self._passes.values()))
        check = self._columns.checked
        return [each._replace(ids=check(each.ids, "the recording")) for each in found if each.ids is not None]

    def _fits(self, passes: list[Tensor], batch: Batch) -> bool:
        """Whether the next pass has its tokens in the same places as `batch`."""
        if passes[0].shape[:-1].numel() != batch.size:
            return False
        recorded = recorded_batch(passes[0])
        if recorded is None or batch is self._fitting:
            return True
        if recorded.rows != batch.rows:  # The prompts of a generation may have this many tokens by chance.
            following = recorded_batch(passes[1]) if len(passes) > 1 else None
            if recorded.real is not None or (following is not None and following.length == 1):
                return False
        elif not _have_same_padding(recorded, batch):
            return False
        self._fitting = batch
        return True

    def finish(self) -> None:
        """A recording may hold more passes than are replayed."""


def _as_passes(ids: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Returns one layer's passes as tensors, since a recording may have been stored as NumPy's arrays."""
    passes = [ids] if isinstance(ids, Tensor | np.ndarray) else ids
    return [each if isinstance(each, Tensor) else torch.tensor(each) for each in passes]


def _have_same_padding(recorded: Batch, batch: Batch) -> bool:
    if recorded.real is None or batch.real is None:
        return True
    return torch.equal(recorded.real.to(batch.real.device), batch.real)


def _check_size(name: str, ids: Tensor, x: Tensor) -> None:
    if ids.shape[:-1].numel() != x.shape[:-1].numel():
        raise ValueError(f"layer {name!r} has routes of shape {list(ids.shape)} for x of {list(x.shape)}")
