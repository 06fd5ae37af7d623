"""What the two passes of one call of a layer have in common."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.activity import Activity
from ..dispatch.backend import Backend
from ..dispatch.layout import Layout
from ..dispatch.plan import Choices, Chunk, Plan
from ..experts.choice import stacked_experts
from ..experts.interface import LocalExperts
from ..experts.weights import AnyActivation
from ..kernels import select_kernels

Tensors = Sequence[Tensor | None]


class SavePolicy(enum.IntEnum):
    """How much forward saves of each chunk. Backward computes the rest again."""

    NOTHING = 0
    EXCHANGED_ROWS = 1  # the handle
    ACTIVATIONS = 2  # and the experts' activations

    @classmethod
    def of(cls, plan: Plan, *, only_rows: bool = False) -> "SavePolicy":
        if plan.in_rounds or not any(plan.needs):
            return cls.NOTHING
        return cls.EXCHANGED_ROWS if only_rows else cls.ACTIVATIONS


@dataclass(frozen=True)
class LayerCall:
    """Holds no tensor, since autograd keeps it for as long as the loss lives."""

    layout: Layout
    plan: Plan
    backend: Backend
    policy: SavePolicy
    experts: Callable[[Tensors], LocalExperts]  # from their weights

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self.layout.span(Activity.EXPERTS).timed(), self.backend.beside_exchanges():
            yield


def gradient_scale(layout: Layout) -> float:
    """An expert sums gradients from every rank's loss, and the model's loss is their mean."""
    return 1 if layout.sums_gradients else 1 / layout.ranks


def stacked_experts_for(
    layout: Layout, activation: AnyActivation, trainable: Sequence[bool], policy: SavePolicy, device: torch.device
) -> Callable[[Tensors], LocalExperts]:
    config, saves = layout.config, policy == SavePolicy.ACTIVATIONS
    kernels, is_padded = select_kernels(config.kernels, device), config.padded and layout.ranks > 1
    settings = activation, trainable, gradient_scale(layout)
    return functools.partial(
        stacked_experts, *settings, kernels=kernels, gemm=config.gemm, is_padded=is_padded, saves=saves
    )


class Inputs(NamedTuple):
    """Detached, and saved for backward under every policy."""

    tokens: Tensor  # [tokens, hidden]
    gates: Tensor  # [tokens, k]
    choices: Choices
    weights: Tensors  # of stacked experts

    def of(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """The chunk's tokens, expert ids and gates."""
        return self.tokens[chunk.tokens], self.choices.of(chunk), self.gates[chunk.tokens]


class ByToken:
    """A result with one row per token, which chunks fill in. With `like=None`, nobody wants it."""

    def __init__(self, like: Tensor | None, plan: Plan) -> None:
        self._like = like
        # Chunks that are cut by position in expert each cover every token, and their results add up.
        self._adds = plan.chunks[0].positions is not None
        self._parts: list[Tensor] = []
        self._total: Any = None
        if like is not None and self._adds:
            self._total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
        elif like is not None:
            self._total = like.new_empty(like.shape)

    def part(self, chunk: Chunk) -> Any:
        """Where the chunk is to put its rows."""
        if self._like is None:
            return None
        if not self._adds:
            return self._total[chunk.tokens]
        self._parts.append(self._like.new_empty(self._like.shape))
        return self._parts[-1]

    def collect(self) -> None:
        """Takes in the oldest part, now filled. Chunks finish in the order in which they start."""
        if self._parts:
            self._total += self._parts.pop(0)

    def total(self) -> Any:
        return None if self._like is None else self._total.to(self._like.dtype)
