"""Makes a model's routers follow given routes."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.autograd import is_in_backward
from ...layer.base import ExpertLayer
from ...routing.routing import GivenRoutes
from ..discovery import Model, stages
from .batches import Batch, Calls
from .columns import Columns, converted_layers
from .recomputation import FirstPasses, WaitingPasses
from .recording import check_names
from .requests import Queue, read_requests
from .sources import ArraySource, RecordedSource


@contextmanager
def replay_routes(model: Model, routes: object) -> Iterator[None]:
    """A context manager in which the routers follow the given routes, and choose for themselves where one is missing.

    Each forward pass takes the next routes, as many as it has sequences. It finds those by the model's arguments
    `attention_mask`, `position_ids` and `cu_seq_lens_q`, or by the `mask` of an `MoE`. The routers still compute the
    weights, and so get their gradients. The backward pass may come after the block.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        routes: A list with an item for each request, as vLLM or SGLang returns it. An item is expert ids
            `[tokens, layers, k]` or the same ids flat, as an array, a tensor, nested lists or base64, or it is None.
            It may lack the last token, and `layers` counts all decoder layers or only the MoE layers. `routes` may
            also be a padded array `[batch, length, layers, k]`, the dict from `record_routes`, or None for no routes.

    Yields:
        Nothing.

    Raises:
        ValueError: If the model has not been converted, or a dict names other layers. If the routes are faulty, do not
            fit or have run out, the forward pass raises it on every rank of the expert-parallel group.
        TypeError: If a router of your own takes no `expert_ids`.
    """
    with nullcontext() if routes is None else replaying(model, routes):
        yield


@contextmanager
def replaying(model: Model, routes: object, *, repeats: bool = False) -> Iterator[None]:
    """Does what `replay_routes` does. With `repeats`, arrays start again when they have run out.

    `routes` may be the `ValueError` that preparing them has raised, which the forward pass then raises on all ranks.
    """
    layers, columns, calls = converted_layers(model), Columns.of(model), Calls()
    if isinstance(routes, Mapping):
        check_names(routes, columns.names)
    source: _Source
    try:
        if isinstance(routes, ValueError):
            source = _Fault(routes)
        elif isinstance(routes, Mapping):
            source = RecordedSource(routes, columns)
        else:
            source = ArraySource(read_requests(routes, columns), columns, repeats)
    except ValueError as error:
        source = _Fault(error)
    holder = nn.ModuleList(stages(model))
    with calls.following(model, layers.values()), ExitStack() as blocks:
        for name, layer in layers.items():
            steering = _steerings.get(id(layer)) or _Steering(layer, holder)
            blocks.enter_context(steering.following(name, source, calls))
        yield
    source.finish()


def pad_routes(
    model: Model, routes: object, attention_mask: Tensor | None = None, *, position_ids: Tensor | None = None
) -> Tensor:
    """Lays the routes of requests out like their batch, so that they can be shuffled and split by row with it.

    Args:
        model: The model that will replay them.
        routes: A list with an item for each sequence, or a recording, as for `replay_routes`.
        attention_mask: `[batch, length]`, with 0 for padding, which may be on either side.
        position_ids: `[batch, length]`, for packed rows. Each sequence begins at a 0.

    Returns:
        Expert ids `[batch, length, MoE layers, k]` for `replay_routes`, on the CPU, with -1 for no route.

    Raises:
        ValueError: On this rank alone, if the routes are faulty or do not fit.
    """
    batch = Batch.of_arguments({"attention_mask": attention_mask, "position_ids": position_ids})
    if batch is None:
        raise ValueError("pad_routes needs the batch's attention_mask or position_ids, as a tensor [batch, length]")
    return padded(Columns.of(model), routes, batch)


def padded(columns: Columns, routes: object, batch: Batch) -> Tensor:
    if isinstance(routes, Mapping):
        check_names(routes, columns.names)
        queue = Queue(RecordedSource(routes, columns).requests(), columns)
    else:
        queue = Queue(read_requests(routes, columns), columns)
    ids = queue.take(batch)
    if queue.waiting:
        raise ValueError(f"there are more routes than a batch of {batch.rows} x {batch.length} tokens has sequences")
    return torch.from_numpy(ids).int()  # gloo and NCCL cannot send int16.


class _Fault:
    """Stands in for routes that could not be read. The error waits for a layer, which can tell the other ranks."""

    def __init__(self, error: ValueError) -> None:
        self._message = str(error)
        self._was_raised = False

    def take(self, name: str, x: Tensor, batch: Batch) -> GivenRoutes:
        self._was_raised = True
        raise ValueError(self._message)

    def finish(self) -> None:
        if not self._was_raised:
            raise ValueError(self._message)


_Source = ArraySource | RecordedSource | _Fault


class _Block(NamedTuple):
    """One layer's part in one `with` block."""

    name: str
    source: _Source
    calls: Calls
    first_passes: FirstPasses


class _Steering:
    """The hooks on one layer's router. They stay while a block is open, or a replayed pass may be recomputed."""

    def __init__(self, layer: ExpertLayer, model: nn.Module) -> None:
        self._blocks: list[_Block] = []
        self._waiting = WaitingPasses(on_end=self._remove_if_unused)
        self._handles = [*layer.steer_routes(model, self._choose), layer.announce_route_hooks()]
        self._key = id(layer)
        _steerings[self._key] = self

    @contextmanager
    def following(self, name: str, source: _Source, calls: Calls) -> Iterator[None]:
        block = _Block(name, source, calls, FirstPasses(self._waiting))
        self._blocks.append(block)
        try:
            yield
        finally:
            block.first_passes.close()
            self._blocks.remove(block)
            self._remove_if_unused()

    def _choose(self, x: Tensor, mask: Tensor | None) -> GivenRoutes | None:
        """Returns the routes for the layer's input `x`, or None to leave the choice to the router."""
        for block in reversed(self._blocks):
            if block.calls.is_first_pass():
                routes = block.source.take(block.name, x, block.calls.batch_of(x, mask))
                if block.calls.may_have_backward():
                    block.first_passes.add(routes)
                return routes
        if is_in_backward():
            return self._waiting.recomputed()
        self._remove_if_unused()
        return None

    def _remove_if_unused(self) -> None:
        self._waiting.drop_finished()
        if self._handles and not self._blocks and not self._waiting.passes:
            del _steerings[self._key]
            while self._handles:
                self._handles.pop().remove()


#: The steering of each layer that has one, by the layer's identity. The layer's hooks keep it alive.
_steerings: weakref.WeakValueDictionary[int, _Steering] = weakref.WeakValueDictionary()
