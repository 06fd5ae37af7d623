"""Carries the routes that a `rollout_func` returns into the batches of TRL's `GRPOTrainer`, which would drop them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from .._compat.trl import GrpoOverrides, require_overridden
from ..comm.failures import raising_together
from ..comm.groups import world_group
from ..parallel.discovery import layers
from ..parallel.routes.replay import replay_routes
from .trainer_routes import ROUTES

RolloutFunction = Callable[..., dict[str, Any]]


class ReplayedRollouts(GrpoOverrides):
    """The part of the mixin that replays a rollout's routes wherever the trainer computes its log-probabilities."""

    #: The routes of each completion, from when they arrive until they are part of a batch.
    _rollout_routes: list[object] | None = None

    @property
    def rollout_func(self) -> RolloutFunction | None:
        """The user's function that generates. What it returns under `routed_experts` is replayed."""
        return self._rollout_func

    @rollout_func.setter
    def rollout_func(self, function: RolloutFunction | None) -> None:
        self._rollout_func = None if function is None else functools.partial(self._roll_out, function)

    def _roll_out(self, function: RolloutFunction, *args: Any, **kwargs: Any) -> dict[str, Any]:
        rollout = function(*args, **kwargs)
        routes = rollout.get(ROUTES)
        with raising_together(world_group(), ValueError):
            if routes is not None:
                require_overridden(self, GrpoOverrides)
                completions = len(rollout.get("completion_ids", ()))
                if not isinstance(routes, list | tuple) or len(routes) != completions:
                    raise ValueError(f"rollout_func's {ROUTES} must be a list with an item for each of its completions")
                self._rollout_routes = list(routes)
        return rollout

    def _finish_rollout(self, generate_and_score: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            batch = generate_and_score()
            if self._rollout_routes is not None:
                batch[ROUTES] = _of_attended(self._rollout_routes, batch["completion_mask"])
            return batch
        finally:
            self._rollout_routes = None

    def _scoring(self, model: nn.Module, completion_mask: Tensor) -> AbstractContextManager:
        """The old policy and the reference take the same routes as the policy, so that only their weights differ."""
        if self._rollout_routes is None or not layers(model):
            return nullcontext()
        return replay_routes(model, _of_attended(self._rollout_routes, completion_mask))


def _of_attended(routes: list[object], completion_mask: Tensor) -> list[object]:
    """Drops the routes of completions that TRL has masked whole, as it may those that were cut short."""
    is_attended = completion_mask.any(dim=1).tolist()
    return [item if attended else None for item, attended in zip(routes, is_attended, strict=True)]
