"""Dispatch and combine as two differentiable verbs, for people with their own experts."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..dispatch.all_to_all import Trip, dense_rows
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.plan import Chunk, Needs
from ..dispatch.planner import make_plan, report_failure
from ..dispatch.wire import Wire
from ..distributed.topology import Topology
from ..kernels import Kernels, select_kernels
from ..routing.routing import Routing, check_routing, distinct_choices
from ..validation import require_positive_int
from .autograd import Pending, Tensors, launch
from .schedule import pause_once


@dataclass(frozen=True)
class ExpertBatch:
    """This rank's experts' rows, ordered by expert. In padded mode, rows of zeros follow the last expert's."""

    tokens: Tensor  # [rows, hidden]
    weights: Tensor  # [rows]
    counts: Tensor  # [local experts], on the device


class Dispatcher:
    """Plans the exchanges that take tokens to `num_experts` experts, spread over the topology's ranks.

    Every rank must build it, and make the same calls on it in the same order. A batch comes whole, so
    `config.chunks` has no effect here.
    """

    def __init__(self, num_experts: int, topology: Topology, config: DispatchConfig = DispatchConfig()) -> None:
        topology.experts.flat.require_same("Dispatcher", {"num_experts": num_experts, **vars(config)})
        require_positive_int(num_experts=num_experts)
        if config.max_rows is not None:
            raise ValueError(
                f"max_rows={config.max_rows} needs several rounds, but a Dispatcher hands over all rows at once: "
                "leave it out, or give your experts to MoE as a list of modules"
            )
        self.num_experts, self.topology, self.config = num_experts, topology, config
        self._layout = Layout(num_experts, topology.experts, config, "Dispatcher")
        self._has_compared_rows = False

    @property
    def local_experts(self) -> range:
        """The experts whose rows this rank receives."""
        own = self._layout.own_experts
        return range(own.first, own.first + own.count)

    def plan(self, routing: Routing) -> "DispatchPlan":
        try:
            check_routing(routing)
        except (TypeError, ValueError) as failure:
            report_failure(self._layout, failure, self.topology.device, whole=True)
        ids, weights = distinct_choices(routing)
        unknown_tokens = Wire(torch.float32, 0, ids.shape[1], weights.dtype)
        needs = Needs(tokens=torch.is_grad_enabled())
        plan, choices = make_plan(self._layout, ids, weights, unknown_tokens, needs, whole=True)
        return DispatchPlan(self._layout, plan.chunks[0], choices.ids, weights.contiguous(), self._compare_rows)

    def _compare_rows(self, x: Tensor) -> None:
        """Only once, as it stops the host. The counts have left before a plan sees any rows."""
        if not self._has_compared_rows:
            self._layout.hierarchy.flat.require_same("Dispatcher", {"hidden_size": x.shape[-1], "dtype": x.dtype})
            self._has_compared_rows = True


class DispatchPlan:
    """The routes of one batch. `combine` is the transpose of `dispatch`."""

    def __init__(
        self, layout: Layout, chunk: Chunk, ids: Tensor, weights: Tensor, check: Callable[[Tensor], None] | None = None
    ) -> None:
        self._layout, self._chunk, self._ids, self._weights, self._check = layout, chunk, ids, weights, check
        self._kernels: Kernels = select_kernels(layout.config.kernels, ids.device)
        self._arrived: Trip | None = None
        self._leading_shape = ids.shape[:1]

    def dispatch(self, x: Tensor) -> Pending[ExpertBatch]:
        """Starts sending `x`, `[..., hidden]`, to the experts. Its width and dtype must agree across ranks."""
        if x.dim() < 2 or x.shape[:-1].numel() != len(self._ids) or x.device != self._ids.device:
            raise ValueError(
                f"the plan is for {len(self._ids)} tokens on {self._ids.device}, "
                f"but x has shape {list(x.shape)} on {x.device}"
            )
        if self._check is not None:
            self._check(x)
        trip, self._leading_shape = self._trip(x), x.shape[:-1]
        inputs = (dense_rows(x.flatten(0, -2)), self._weights, self._ids)
        finish = launch(_Dispatch(trip), inputs, torch.is_grad_enabled())

        def batch() -> ExpertBatch:
            tokens, weights = finish()
            self._arrived, ends = trip, trip.permutations[-1].offsets.long()
            return ExpertBatch(tokens, weights, ends.diff(prepend=ends.new_zeros(1)))

        return Pending(batch)

    def combine(self, rows: Tensor) -> Pending[Tensor]:
        """Starts summing `rows`, which are ordered like the batch's tokens, into the tokens that they came from."""
        if self._arrived is None:
            raise RuntimeError("combine follows the routes that dispatch found: call dispatch(x).wait() first")
        if rows.dim() != 2 or len(rows) != self._chunk.expert_rows:
            raise ValueError(
                f"combine takes one row for each of the batch's {self._chunk.expert_rows}, "
                f"but got shape {list(rows.shape)}"
            )
        rows = rows.to(self._arrived.wire.dtype)  # Weighting made bf16 rows fp32, which would double the bytes.
        trip = self._trip(rows)
        trip.permutations = self._arrived.permutations
        finish = launch(_Combine(trip, len(self._ids)), (dense_rows(rows),), torch.is_grad_enabled())
        shape = (*self._leading_shape, rows.shape[1])
        return Pending(lambda: finish()[0].view(shape))

    def _trip(self, rows: Tensor) -> Trip:
        check_dtype(rows.dtype)
        narrow = self._layout.config.wire_dtype
        wire = Wire(rows.dtype, rows.shape[-1], self._ids.shape[1], self._weights.dtype, narrow)
        return Trip(self._layout, self._chunk, wire, self._kernels, rows.device)


def _to_experts(trip: Trip, rows: Tensor, choices: Any = None) -> Generator[None, None, Tensor]:
    received = yield from pause_once(trip.outbound(rows, choices), min(len(trip.chunk.hops), 1))
    return trip.held(rows, received).gather(trip.permutations[-1].gather_index)


@dataclass
class _Dispatch:
    trip: Trip

    def forward(self, *inputs: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        x, weights, ids = inputs
        self._shapes = x.shape, weights.shape
        tokens = yield from _to_experts(self.trip, x, (ids, weights))
        # The trip must not hold an output, whose graph holds the trip.
        permutation = self.trip.permutations[-1]
        self.trip.permutations[-1] = permutation._replace(gates=None)
        assert permutation.gates is not None
        return (tokens, permutation.gates), ()

    def backward(self, saved: Any, *grads: Tensor) -> Generator[None, None, Tensors]:
        grad_x, grad_weights = (grad.new_empty(shape) for grad, shape in zip(grads, self._shapes, strict=True))
        steps = self.trip.inbound(dense_rows(grads[0]), grad_x, grads[1], grad_weights, backward=True)
        yield from pause_once(steps, len(self.trip.chunk.hops))
        return grad_x, grad_weights, None


@dataclass
class _Combine:
    trip: Trip
    tokens: int

    def forward(self, *inputs: Any) -> Generator[None, None, tuple[tuple[Tensor, ...], Tensors]]:
        (rows,) = inputs
        out = rows.new_empty(self.tokens, rows.shape[1])
        yield from pause_once(self.trip.inbound(rows, out), len(self.trip.chunk.hops))
        return (out,), ()

    def backward(self, saved: Any, *grads: Tensor) -> Generator[None, None, Tensors]:
        return [(yield from _to_experts(self.trip, dense_rows(grads[0])))]
