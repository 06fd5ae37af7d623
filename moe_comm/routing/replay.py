"""Recording a model's routes and replaying them, so that training follows the experts that sampling used."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.discovery import Model, named
from ..layer.moe import MoE
from ..torch_compat import is_recomputing, is_reentrant_first_pass
from .routing import Routing


@contextmanager
def record_routes(model: Model) -> Iterator[dict[str, list[Tensor]]]:
    """A context in which the experts that every `MoE` layer chooses are noted, for `replay_routes`.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.

    Yields:
        By layer name, a list that gets the expert ids of each forward pass: `[..., k]`, for an `x` of `[..., hidden]`.
    """
    routes: dict[str, list[Tensor]] = {}
    with ExitStack() as hooks:
        for name, layer in named(model, MoE):
            passes = routes[name] = []

            def note(router: nn.Module, args: tuple, routing: Routing, passes: list[Tensor] = passes) -> None:
                if not is_recomputing():
                    passes.append(routing.expert_ids.reshape(*args[0].shape[:-1], routing.expert_ids.shape[1]))

            hooks.enter_context(layer.router.register_forward_hook(torch.compiler.disable(note)))
        yield routes


@contextmanager
def replay_routes(model: Model, routes: Mapping[str, Sequence[Tensor] | Tensor]) -> Iterator[None]:
    """A context in which each forward pass takes the next of the recorded routes.

    The routers still compute the weights, and so get their gradients.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        routes: By layer name, expert ids `[..., k]`: a list with a tensor for each pass, or one tensor for one pass.

    Yields:
        Nothing.

    Raises:
        ValueError: If the names are not the model's. In a pass, if the routes have run out or do not fit.
        TypeError: If a router's `forward` takes no `expert_ids`.
        RuntimeError: If a checkpointed layer is recomputed while several of its passes await their backward.
    """
    found = dict(named(model, MoE))
    if set(found) != set(routes):
        raise ValueError(f"the routes are for layers {sorted(routes)}, but the model has {sorted(found)}")
    for name, layer in found.items():
        if "expert_ids" not in signature(layer.router.forward).parameters:
            raise TypeError(f"the router of layer {name!r} cannot replay routes: its forward lacks expert_ids=")
    replays = [_Replay(name, layer, routes[name]) for name, layer in found.items()]
    try:
        yield
    finally:
        for replay in replays:
            replay.close()


class _Replay:
    """One router's pre-hook.

    A checkpointed layer may be recomputed after the context has ended, and needs the same routes then. So the
    hook stays until backward can no longer be pending, which is at the next pass that has gradients.
    """

    def __init__(self, name: str, layer: MoE, passes: Sequence[Tensor] | Tensor) -> None:
        self._name, self._num_experts, self._layer = name, layer.num_experts, layer
        layer.replays += 1
        self._remaining: list[Tensor] | None = [passes] if isinstance(passes, Tensor) else list(passes)
        self._awaiting_backward: list[Tensor] = []
        self._recomputed = False
        self._handle = layer.router.register_forward_pre_hook(self, with_kwargs=True)

    def close(self) -> None:
        self._remaining = None
        self._layer.replays -= 1
        if not self._awaiting_backward:
            self._handle.remove()

    @torch.compiler.disable
    def __call__(self, router: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        has_backward = torch.is_grad_enabled() or is_reentrant_first_pass()
        if is_recomputing():
            if len(self._awaiting_backward) != 1:
                raise RuntimeError(
                    f"layer {self._name!r} is being recomputed, and cannot tell which of its replayed passes this "
                    "is: under activation checkpointing, run each pass's backward before the next forward"
                )
            self._recomputed = True
            return args, {**kwargs, "expert_ids": self._awaiting_backward[0]}
        if self._remaining is None:
            if has_backward:
                self._handle.remove()
            return args, kwargs
        ids = self._next(args[0], self._remaining)
        if has_backward:
            self._awaiting_backward = [ids] if self._recomputed else [*self._awaiting_backward, ids]
            self._recomputed = False
        return args, {**kwargs, "expert_ids": ids}

    def _next(self, x: Tensor, remaining: list[Tensor]) -> Tensor:
        if not remaining:
            raise ValueError(f"layer {self._name!r} has run more forward passes than there are recorded routes")
        ids = remaining.pop(0)
        if ids.shape[:-1].numel() != x.shape[:-1].numel():
            raise ValueError(f"layer {self._name!r} has routes of shape {list(ids.shape)} for x of {list(x.shape)}")
        # Routes that were stored come on the host, where looking is free. On a GPU, the gather asserts.
        if ids.is_cpu and len(wrong := ids[(ids < -1) | (ids >= self._num_experts)]):
            raise ValueError(f"a route of layer {self._name!r} names expert {wrong[0]}, of {self._num_experts}")
        # A copy, since routes that were recorded in inference mode could not be saved for backward.
        return ids.to(x.device, torch.int64, copy=True).view(-1, ids.shape[-1])
