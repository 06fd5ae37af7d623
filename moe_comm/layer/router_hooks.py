"""The hooks that record and replay the routes of an `MoE`'s router.

They come and go between a checkpointed pass and its recomputation, which must save the same tensors. So they are
harmless: the layer takes the same steps with them as without them.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._compat.modules import HarmlessHook
from ..routing.routing import Routing, distinct_choices, missing_routes
from ..routing.top_k import TopKRouter
from .base import ChooseRoutes


def watch_router(router: nn.Module, note: Callable[[Tensor], None]) -> list[RemovableHandle]:
    @torch.compiler.disable
    def after(_: nn.Module, args: tuple, routing: Routing) -> None:
        note(routing.expert_ids.reshape(*args[0].shape[:-1], routing.expert_ids.shape[1]))

    return [router.register_forward_hook(HarmlessHook(after), prepend=True)]


def steer_router(router: nn.Module, choose: ChooseRoutes, kernels: str | None) -> list[RemovableHandle]:
    parameters = signature(router.forward).parameters
    if "expert_ids" not in parameters:
        raise TypeError(f"the router {type(router).__name__} cannot replay routes: its forward lacks expert_ids=")

    @torch.compiler.disable
    def before(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        routes = choose(args[0], kwargs.get("mask")) if module is router else None  # A copy has the hook too.
        if routes is None:
            return None
        ids = routes.ids.long()
        if "chooses_for" in parameters and ids.shape[1] == getattr(router, "top_k", None):
            return args, {**kwargs, "expert_ids": ids, "chooses_for": missing_routes(ids)}
        if routes.has_gaps:
            with torch.no_grad():  # A router of the user's own has to be asked for its choice first.
                own = router.forward(*args, **kwargs).expert_ids
            if own.shape != ids.shape:
                raise ValueError(f"the routes have {ids.shape[1]} experts for a token, the router {own.shape[1]}")
            ids = own.where(missing_routes(ids)[:, None], ids)
        return args, {**kwargs, "expert_ids": ids}

    @torch.compiler.disable
    def after(_: nn.Module, args: tuple, kwargs: dict[str, Any], routing: Routing) -> Routing:
        """The layer relies on a `TopKRouter` to name no expert twice, but a given route may."""
        if "expert_ids" in kwargs and isinstance(router, TopKRouter):
            distinct = Routing(*distinct_choices(routing, None, kernels), routing.loss)
            if routing.notes is not None:
                distinct.notes = routing.notes._replace(counts=None)
            return distinct
        return routing

    return [
        router.register_forward_pre_hook(HarmlessHook(before), with_kwargs=True),
        router.register_forward_hook(HarmlessHook(after), with_kwargs=True),
    ]
