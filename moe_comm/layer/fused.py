"""The fast path, for the built-in experts: both passes, written out by hand."""

import enum
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.all_to_all import Trip, dense_rows
from ..dispatch.layout import Layout
from ..dispatch.meter import Activity
from ..dispatch.plan import Chunk, Plan
from ..dispatch.planner import Choices
from ..dispatch.wire import Wire
from ..experts.grouped import AnyActivation, ExpertWeights, FeedForward, WeightGrads
from ..kernels import Permutation, select_kernels
from ..placement.expert_map import sum_redundant_gradients
from .autograd import Tensors
from .schedule import Pipeline, Steps


class Keep(enum.IntEnum):
    """How much forward leaves for backward, which computes the rest again."""

    NOTHING = 0
    EXCHANGED_ROWS = 1
    PRE_ACTIVATIONS = 2  # and the exchanged rows


class Inputs(NamedTuple):
    tokens: Tensor  # [tokens, hidden]
    weights: Tensor  # [tokens, k]
    ids: Tensor  # [tokens, k]
    places: Tensor | None
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None

    @property
    def experts(self) -> ExpertWeights:
        return ExpertWeights(self.up, self.down, self.up_bias, self.down_bias)

    def choices(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        return Choices(self.ids, self.places).of(chunk), self.weights[chunk.tokens]


@dataclass
class FusedExperts:
    """One call's `Operation`. What it saves is its inputs, and then an equally long list for each chunk."""

    layout: Layout
    plan: Plan
    wire: Wire
    device: torch.device
    activation: AnyActivation
    trainable: Sequence[bool]  # for each of the ExpertWeights
    keep: Keep

    def __post_init__(self) -> None:
        self.kernels = select_kernels(self.layout.config.kernels, self.device)
        self._computing = self.layout.span(Activity.EXPERTS).timed
        if self.plan.in_rounds:
            self.keep = Keep.NOTHING

    def forward(self, *arguments: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        inputs = Inputs(*arguments)
        out = _ByToken(inputs.tokens, self.plan)
        kept: list[list[Tensor | None]] = [[] for _ in self.plan.chunks]
        pipeline = self._pipeline(
            [self._forward_chunk(inputs, *chunk, out) for chunk in zip(self.plan.chunks, kept, strict=True)]
        )
        pipeline.start()
        yield
        pipeline.advance()
        pipeline.finish()
        return (out.total(),), [*inputs, *(tensor for tensors in kept for tensor in tensors)]

    def _forward_chunk(self, inputs: Inputs, chunk: Chunk, kept: list[Tensor | None], out: "_ByToken") -> Steps:
        trip, tokens = self.trip(chunk), inputs.tokens[chunk.tokens]
        trip.expect_back(self.wire.from_experts(), backward=False)
        received = yield from trip.outbound(tokens, inputs.choices(chunk))
        with self._computing():
            rows, pre = self._experts(inputs, trip).forward(trip.held(tokens, received).gather)
        if self.keep:
            kept += [received, pre if self.keep == Keep.PRE_ACTIVATIONS else None, *_flatten(trip.permutations)]
        inbound = trip.inbound(rows, out.part(chunk))
        del rows, pre, received
        yield from inbound
        out.collect()

    def backward(self, saved: Any, *grad_outputs: Tensor) -> Generator[None, None, Tensors]:
        inputs, kept = Inputs(*saved[: len(Inputs._fields)]), saved[len(Inputs._fields) :]
        chunks, needs, grad = self.plan.chunks, self.plan.needs, dense_rows(grad_outputs[0])
        grad_tokens = _ByToken(inputs.tokens if needs.tokens else None, self.plan)
        grad_weights = _ByToken(inputs.weights if needs.gates else None, self.plan)
        # An expert sums gradients from every rank's loss, and the model's loss is the mean of those.
        grads = WeightGrads(self.trainable, 1 / self.layout.ranks)
        returns = bool(self.plan.depth) and (needs.tokens or needs.gates)
        # Nobody waits for the weights' gradients. They are left until all that others do wait for is on the
        # wire, and then hide it.
        postponed: list[Callable[[], None]] = []
        postpones = returns and not self.plan.in_rounds

        def backward_chunk(number: int) -> Steps:
            chunk, share = chunks[number], len(kept) // len(chunks)
            trip, tokens = self.trip(chunk), inputs.tokens[chunk.tokens]
            if returns:
                trip.expect_back(self.wire.from_experts(rows=needs.tokens, weights=needs.gates), backward=True)
            if self.keep:
                received, pre, *permutations = kept[number * share : (number + 1) * share]
                trip.permutations = _unflatten(permutations)
            else:
                received, pre = (yield from trip.outbound(tokens, inputs.choices(chunk))), None
            grad_received = yield from trip.outbound(grad[chunk.tokens])
            experts, gather_tokens = self._experts(inputs, trip), trip.held(tokens, received).gather
            with self._computing():
                grad_rows, grad_gates = experts.backward(
                    trip.held(grad[chunk.tokens], grad_received).gather,
                    gather_tokens,
                    experts.pre_activations(gather_tokens) if pre is None else pre,
                    grads,
                    first_chunk=number == 0,
                    for_tokens=needs.tokens,
                    postponed=postponed if postpones else None,
                )
            if needs.tokens or needs.gates:
                outs = grad_tokens.part(chunk), grad_weights.part(chunk)
                inbound = trip.inbound(grad_rows, outs[0], grad_gates, outs[1], backward=True)
                del grad_rows, grad_received, outs
                yield from inbound
                grad_tokens.collect()
                grad_weights.collect()

        pipeline = self._pipeline([backward_chunk(number) for number in range(len(chunks))], returns)
        pipeline.start()
        yield  # Nothing of ours can run before the first gradients arrive, so this is the time for other work.
        pipeline.advance()
        with self._computing():
            while postponed:
                postponed.pop(0)()
        pipeline.finish()
        return [grad_tokens.total(), grad_weights.total(), None, None, *self._over_copies(grads.result())]

    def _over_copies(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        layout, present = self.layout, [grad for grad in grads if grad is not None]
        if layout.has_redundant_experts and present:
            sum_redundant_gradients(
                layout.experts_by_rank, layout.hierarchy.flat, layout.span(Activity.COPIES), present
            )
        return grads

    def trip(self, chunk: Chunk) -> Trip:
        return Trip(self.layout, chunk, self.wire, self.kernels, self.device)

    def _experts(self, inputs: Inputs, trip: Trip) -> FeedForward:
        return FeedForward(self.kernels, self.activation, inputs.experts, trip.permutations[-1])

    def _pipeline(self, chunks: list[Steps], returns: bool = True) -> Pipeline:
        return Pipeline(chunks, self.plan.depth, returns=returns, one_at_a_time=self.plan.in_rounds)


class _ByToken:
    """A result with one row per token, which chunks fill in. With `like=None`, nobody wants it."""

    def __init__(self, like: Tensor | None, plan: Plan) -> None:
        self._like = like
        # Chunks that split the experts' queues each cover every token, and their results add up.
        self._adds = plan.chunks[0].places is not None
        self._parts: list[Tensor] = []
        self._total: Any = None
        if like is not None and self._adds:
            self._total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
        elif like is not None:
            self._total = like.new_empty(like.shape)

    def part(self, chunk: Chunk) -> Tensor | None:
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


def _flatten(permutations: list[Permutation]) -> list[Tensor | None]:
    return [tensor for permutation in permutations for tensor in permutation[:3]] + [permutations[-1].gates]


def _unflatten(tensors: list[Tensor]) -> list[Permutation]:
    *hops, experts = (tensors[start : start + 3] for start in range(0, len(tensors) - 1, 3))
    return [*(Permutation(*hop, None) for hop in hops), Permutation(*experts, tensors[-1])]  # type: ignore[call-arg]
