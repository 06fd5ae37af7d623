"""What the two passes of one call of a layer have in common."""

import enum
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.modes import is_profiling
from ..comm.activity import Activity
from ..comm.span import NOTHING
from ..dispatch.arrival import Arrival, expert_inputs, order_by_expert
from ..dispatch.layout import Layout
from ..dispatch.network import Network, Reply
from ..dispatch.plan import Choices, Chunk, Plan
from ..dispatch.transport import Batch, Delivery
from ..dispatch.wire import Wire
from ..experts.choice import stacked_experts
from ..experts.interface import LocalExperts
from ..experts.weights import AnyActivation
from ..kernels import ExpertInput, Kernels, select_kernels
from ..kernels.packing import Packings
from .schedule import ChunkWork, Schedule

Tensors = Sequence[Tensor | None]


class SavePolicy(enum.Enum):
    """How much the forward pass saves of each chunk. The backward pass computes the rest again."""

    NOTHING = enum.auto()
    EXCHANGED_ROWS = enum.auto()  # the chunk's arrival
    ACTIVATIONS = enum.auto()  # that, and the experts' activations

    @classmethod
    def of(cls, plan: Plan, *, only_rows: bool = False) -> "SavePolicy":
        if plan.in_rounds or not any(plan.needs):
            return cls.NOTHING
        return cls.EXCHANGED_ROWS if only_rows else cls.ACTIVATIONS


class Inputs(NamedTuple):
    """The call's tensors. They are detached, and saved for the backward pass under every policy."""

    tokens: Tensor  # [tokens, hidden]
    gates: Tensor  # [tokens, k]
    choices: Choices
    weights: Tensors  # of stacked experts

    def of(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the chunk's tokens, expert ids and gates."""
        if chunk.positions is None and chunk.tokens.start == 0 and chunk.tokens.stop >= self.tokens.shape[0]:
            return self.tokens, self.choices.ids, self.gates
        return self.tokens[chunk.tokens], self.choices.of(chunk), self.gates[chunk.tokens]


#: What the forward pass has saved of one chunk: its arrival, and the activations of each stack of experts.
SavedChunk = tuple[Arrival, list[Tensor | None]]


@dataclass(slots=True)
class LayerCall:
    """One planned call. It holds no tensor, since autograd keeps it for as long as the loss lives."""

    layout: Layout
    plan: Plan
    wire: Wire
    device: torch.device
    kernels: Kernels
    policy: SavePolicy
    experts: Callable[[Tensors], LocalExperts]  # from their weights

    @property
    def sends_weight_gradients(self) -> bool:
        return self.plan.lending is not None or self.layout.has_redundant_experts

    def network(self, tag: int, activity: Activity, reply: Reply | None = None) -> Network:
        return self.layout.network(self.wire, self.device, tag, activity, reply)

    def prepare(self, tag: int, ids: Tensor, foreseen: Any = None) -> Sequence[Any]:
        """Returns the transport's handle for each chunk."""
        batch = Batch(self.plan.chunks, ids, self.plan.in_rounds, foreseen)
        return self.layout.transport.prepare(self.network(tag, Activity.DISPATCH), batch)

    def schedule(self, chunks: Sequence[ChunkWork]) -> Schedule:
        is_spread = self.layout.ranks > 1
        # The hand-overs must not depend on the plan. Replicas plan apart, but FSDP's collectives join them.
        hands_over = is_spread and self.layout.transport.supports_chunks
        return Schedule(chunks, overlaps=is_spread and not self.plan.in_rounds, hands_over=hands_over)

    def order_by_expert(self, chunk: Chunk, delivery: Delivery, ids: Tensor, gates: Tensor) -> Arrival:
        return order_by_expert(self.layout, self.kernels, self.plan, chunk, delivery, ids, gates)

    def expert_inputs(self, chunk: Chunk, arrival: Arrival, sent: Tensor, rows: Tensor | None) -> list[ExpertInput]:
        return expert_inputs(self.layout, self.kernels, chunk, arrival, sent, rows)

    def computing(self) -> AbstractContextManager:
        """Returns the context for the experts' GEMMs."""
        if self.layout.meter is None and not is_profiling():
            return NOTHING
        return self.layout.span(Activity.EXPERTS).timed()


def gradient_scale(layout: Layout) -> float:
    """An expert sums gradients from every rank's loss, and the model's loss is their mean."""
    return 1 if layout.sums_gradients else 1 / layout.ranks


def stacked_experts_for(
    layout: Layout,
    activation: AnyActivation,
    packings: Packings | None,
    trainable: Sequence[bool],
    policy: SavePolicy,
    tokens: Tensor,
) -> Callable[[Tensors], LocalExperts]:
    config = layout.config
    return functools.partial(
        stacked_experts,
        activation,
        trainable,
        gradient_scale(layout),
        kernels=select_kernels(config.kernels, tokens.device),
        packings=packings,
        dtype=tokens.dtype,
        gemm=config.gemm,
        is_padded=config.padded and layout.ranks > 1,
        saves=policy is SavePolicy.ACTIVATIONS,
    )


class ByToken:
    """A result with one row for each token, which the chunks fill in."""

    def __init__(self, like: Tensor, plan: Plan) -> None:
        self._like, self._is_whole = like, len(plan.chunks) == 1
        # Chunks that are cut by position in expert each cover every token, and their results add up.
        self._adds = not self._is_whole and plan.chunks[0].positions is not None
        if self._adds:
            self._total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
        else:
            self._total = like.new_empty(like.shape)

    def part(self, chunk: Chunk) -> Tensor:
        """Returns the tensor for the chunk's rows. Once it is filled, pass it to `collect`."""
        if self._is_whole:
            return self._total
        return self._like.new_empty(self._like.shape) if self._adds else self._total[chunk.tokens]

    def collect(self, part: Tensor) -> None:
        if self._adds:
            self._total += part

    def total(self) -> Tensor:
        return self._total.to(self._like.dtype) if self._adds else self._total
