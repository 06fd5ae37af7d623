"""Records a model's routes and replays them, so that training follows the experts that sampling used."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .._compat.autograd import is_recomputing, is_reentrant_first_pass
from ..layer.base import ExpertLayer
from .discovery import Model, named_layers, stages, unconverted_experts

_is_idle = ContextVar("moe_comm_is_idle", default=False)


@contextmanager
def idle_passes() -> Iterator[None]:
    """Marks passes that only serve other ranks' tokens, so that they are neither recorded nor replayed."""
    token = _is_idle.set(True)
    try:
        yield
    finally:
        _is_idle.reset(token)


@contextmanager
def record_routes(model: Model) -> Iterator[dict[str, list[Tensor]]]:
    """A context manager that records which experts every MoE layer chooses, for `replay_routes`.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.

    Yields:
        A dict from layer names to lists. Each forward pass appends its expert ids, which are `[..., k]` for an `x` of
        `[..., hidden]`, and `[tokens, k]` in a transformers model.

    Raises:
        ValueError: If `model` is a transformers model that has not been converted.
    """

    def note(passes: list[Tensor], ids: Tensor) -> None:
        if not (is_recomputing() or _is_idle.get()):
            passes.append(ids)

    found = _layers(model)
    routes: dict[str, list[Tensor]] = {name: [] for name in found}
    with ExitStack() as hooks:
        for name, layer in found.items():
            hooks.enter_context(layer.watch_routes(functools.partial(note, routes[name])))
        yield routes


@contextmanager
def replay_routes(model: Model, routes: Mapping[str, Sequence[Tensor] | Tensor] | Any) -> Iterator[None]:
    """A context manager in which each forward pass takes the next of the recorded routes.

    The routers still compute the weights, and so get their gradients.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        routes: A dict from layer names to expert ids `[..., k]`, as `record_routes` gives it. Each value is a list with
            a tensor for each pass, or a single tensor for one pass. It may also be an array `[..., tokens, layers, k]`
            for one pass, as inference servers return it, or a list of such arrays.

    Yields:
        Nothing.

    Raises:
        ValueError: If the layer names are not the model's. A forward pass raises it if the routes have run out or do
            not fit.
        TypeError: If a router of your own takes no `expert_ids`.
        RuntimeError: If a checkpointed layer is recomputed while several of its passes await their backward.
    """
    found = _layers(model)
    by_layer = routes if isinstance(routes, Mapping) else _by_layer(list(found), routes)
    if set(found) != set(by_layer):
        raise ValueError(f"the routes are for layers {sorted(by_layer)}, but the model has {sorted(found)}")
    with ExitStack() as replays:
        for name, layer in found.items():
            replays.callback(_Replay(name, layer, nn.ModuleList(stages(model)), by_layer[name]).close)
        yield


def _layers(model: Model) -> dict[str, ExpertLayer]:
    if problem := unconverted_experts(model):
        raise ValueError(problem)
    return named_layers(model)


def _by_layer(names: list[str], routes: Any) -> dict[str, list[Tensor]]:
    """Splits the arrays that inference servers return, `[..., tokens, layers, k]`, into each layer's passes."""
    arrays = [routes] if isinstance(routes, Tensor | np.ndarray) else routes
    passes = [_as_tensor(array) for array in arrays]
    for ids in passes:
        if ids.dim() < 3 or ids.shape[-2] != len(names):
            raise ValueError(f"routes must be [tokens, {len(names)} MoE layers, k], not {list(ids.shape)}")
    return {name: [ids.select(-2, number) for ids in passes] for number, name in enumerate(names)}


def _as_tensor(ids: Tensor | ArrayLike) -> Tensor:
    if isinstance(ids, Tensor):
        return ids
    return torch.from_numpy(np.asarray(ids).astype(np.int64, casting="same_kind"))


class _Replay:
    """Chooses one layer's ids from the recorded passes.

    A checkpointed layer may be recomputed after the context has ended, and needs the same routes then. So the
    hooks stay until no backward pass can be pending, which is at the next forward pass that has gradients.
    """

    def __init__(self, name: str, layer: ExpertLayer, model: nn.Module, passes: Sequence[Tensor] | Tensor) -> None:
        self._name = name
        self._layer = layer
        self._remaining: list[Tensor] | None = [passes] if isinstance(passes, Tensor) else list(passes)  # until closed
        self._awaiting_backward: list[Tensor] = []
        self._recomputed = False
        self._handles = layer.steer_routes(model, self)
        layer.replays += 1

    def close(self) -> None:
        self._remaining = None
        self._layer.replays -= 1
        if not self._awaiting_backward:
            self._remove()

    def _remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __call__(self, x: Tensor) -> Tensor | None:
        """Returns the ids for the layer's input `x`, or None to leave the choice to the router."""
        if _is_idle.get():
            return None
        has_backward = torch.is_grad_enabled() or is_reentrant_first_pass()
        if is_recomputing():
            if len(self._awaiting_backward) != 1:
                raise RuntimeError(
                    f"layer {self._name!r} is being recomputed, and cannot tell which of its replayed passes this "
                    "is: under activation checkpointing, run each pass's backward before the next forward"
                )
            self._recomputed = True
            return self._awaiting_backward[0]
        if self._remaining is None:
            if has_backward:
                self._remove()
            return None
        ids = self._next(x, self._remaining)
        if has_backward:
            if self._recomputed:  # The pass that was waiting has had its backward pass.
                self._awaiting_backward = []
            self._awaiting_backward.append(ids)
            self._recomputed = False
        return ids

    def _next(self, x: Tensor, remaining: list[Tensor]) -> Tensor:
        if not remaining:
            raise ValueError(f"layer {self._name!r} has run more forward passes than there are recorded routes")
        ids = remaining.pop(0)
        if ids.shape[:-1].numel() != x.shape[:-1].numel():
            raise ValueError(f"layer {self._name!r} has routes of shape {list(ids.shape)} for x of {list(x.shape)}")
        # Routes that were stored come on the CPU, where a check costs no wait. On a GPU, the router's gather asserts.
        if ids.is_cpu:
            num_experts = self._layer.num_experts
            wrong = ids[(ids < -1) | (ids >= num_experts)]
            if len(wrong):
                raise ValueError(f"a route of layer {self._name!r} names expert {wrong[0]}, of {num_experts}")
        # The ids are copied, since those that were recorded in inference mode could not be saved for the backward pass.
        return ids.to(x.device, torch.int64, copy=True).reshape(-1, ids.shape[-1])
