"""Dispatch and combine as two differentiable verbs, for people with their own experts."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._util.derivatives import refuse_transforms
from .._util.validation import require_positive_int
from ..comm.activity import Activity
from ..comm.lockstep import check_in_step, connect_hosts, number_model
from ..comm.topology import Topology
from ..dispatch.arrival import Arrival, expert_inputs, order_by_expert
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.network import Network
from ..dispatch.plan import Needs, Plan
from ..dispatch.planner import Request, make_plan, report_failure
from ..dispatch.results import ExpertResults
from ..dispatch.transport import Batch, Transfer
from ..kernels import dense_rows
from ..routing.routing import Routing, check_routing, distinct_choices
from .autograd import Backward, Graph
from .call import Tensors
from .order import CallOrder, Turn
from .schedule import Pass, Phase, as_pass, run

T = TypeVar("T")


@dataclass(frozen=True)
class ExpertBatch:
    """This rank's experts' rows, ordered by expert. In padded mode, rows of zeros follow the last expert's.

    Attributes:
        tokens: `[rows, hidden]`, with a row for each pair of a token and one of this rank's experts.
        weights: `[rows]`, the router's weight for each pair.
        counts: `[local experts]`, how many rows each expert has. It stays on the device.
    """

    tokens: Tensor
    weights: Tensor
    counts: Tensor


class Pending(Generic[T]):
    """An exchange in flight. Every rank must call `wait`."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @torch.compiler.disable
    def wait(self) -> T:
        """Returns the result, as often as it is called. On a GPU the stream waits, and the host does not."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Dispatcher:
    """Takes tokens to experts that are spread over ranks, and their results back, for experts of your own.

    Every rank must build it, and make the same calls on it in the same order. Begin each batch with `plan`.

    Args:
        num_experts: The number of experts over all ranks of an expert-parallel group. Each rank holds a contiguous
            range of them, which `local_experts` gives.
        topology: The `Topology` that defines those groups.
        config: The dispatch options. A batch is delivered in one piece, so `chunks` has no effect and `max_rows` is
            refused. So are `rebalance=True` and a `Gemms` object, because a dispatcher never sees the experts' weights.

    Raises:
        ValueError: If the ranks pass different values.
    """

    def __init__(self, num_experts: int, topology: Topology, config: DispatchConfig = DispatchConfig()) -> None:
        group = topology.experts.flat
        group.require_same("Dispatcher", {"num_experts": num_experts, **config.settings()})
        require_positive_int(num_experts=num_experts)
        if config.max_rows is not None:
            raise ValueError(
                f"max_rows={config.max_rows} needs several rounds, but a Dispatcher hands over all rows at once: "
                "leave it out, or give your experts to MoE as a list of modules"
            )
        if config.rebalance:
            raise ValueError(
                "rebalance=True lends experts' weights, which a Dispatcher never sees: leave it out, or use MoE"
            )
        if not isinstance(config.gemm, str | None):
            raise ValueError(
                f"gemm={type(config.gemm).__name__}() would never be called, since a Dispatcher computes no experts: "
                "leave it out, or use MoE"
            )
        self.num_experts, self.topology, self.config = num_experts, topology, config
        self._layout = Layout(num_experts, topology.experts, config, "Dispatcher")
        self._order = CallOrder(f"Dispatcher {number_model(group)}")
        self._has_compared_rows = False
        connect_hosts(group)

    @property
    def local_experts(self) -> range:
        """The experts whose rows this rank receives."""
        first = self._layout.own_experts.first
        return range(first, first + self._layout.held_experts)

    @torch.compiler.disable
    def plan(self, routing: Routing) -> "DispatchPlan":
        """Exchanges the counts for one batch. Unless `max_tokens` is set, this waits for the device.

        Args:
            routing: The expert ids and weights of this rank's tokens, both `[tokens, k]`.

        Returns:
            A `DispatchPlan`, with the methods `dispatch` and `combine`.

        Raises:
            ValueError: On every rank, if one has a faulty routing or the ranks are out of step. The faulty rank
                itself gets a `TypeError` if `routing` is not a `Routing`.
        """
        device = getattr(getattr(routing, "expert_ids", None), "device", None) or self.topology.device
        turn = self._order.next_turn(self._layout, device, "planning")
        try:
            check_routing(routing)
        except (TypeError, ValueError) as failure:
            report_failure(self._layout, turn, failure, device, whole=True)
        ids, gates = distinct_choices(routing, None, self.config.kernels)
        if turn.cached is not None and turn.cached.is_filled:
            number, plan, ids = turn.cached.plan
            return DispatchPlan(self, number, plan, ids, gates.contiguous())
        unknown_tokens = torch.empty(0, 0, dtype=torch.float32, device="meta")
        request = Request(self._layout.wire(unknown_tokens, gates), Needs(tokens=torch.is_grad_enabled()), whole=True)
        _, plan, choices, _ = make_plan(self._layout, turn, ids, gates, request)
        if turn.cached is not None:
            turn.cached.fill(plan=(turn.number, plan, choices.ids))
        return DispatchPlan(self, turn.number, plan, choices.ids, gates.contiguous())

    def _compare_rows(self, x: Tensor) -> None:
        """The counts have left before a plan sees any rows, so the ranks compare those here, once, as it is slow."""
        if not self._has_compared_rows:
            self._layout.hierarchy.flat.require_same("Dispatcher", {"hidden_size": x.shape[-1], "dtype": x.dtype})
            self._has_compared_rows = True


class DispatchPlan:
    """The routes of one batch, from `Dispatcher.plan`. `combine` is the transpose of `dispatch`."""

    def __init__(self, dispatcher: Dispatcher, number: int, plan: Plan, ids: Tensor, gates: Tensor) -> None:
        self._dispatcher, self._layout = dispatcher, dispatcher._layout
        self._number, self._plan, self._chunk = number, plan, plan.chunks[0]
        self._ids, self._gates = ids, gates
        self._arrived: tuple[Arrival, torch.dtype, torch.Size] | None = None

    @torch.compiler.disable
    def dispatch(self, x: Tensor) -> Pending[ExpertBatch]:
        """Starts sending tokens to their experts, as soon as all ranks have arrived.

        Args:
            x: `[..., hidden]`, with as many tokens as the routing. Its width and dtype must agree across ranks.

        Returns:
            A `Pending`, whose `wait()` gives an `ExpertBatch`.

        Raises:
            ValueError: If `x` does not fit the routing, or the ranks are out of step.
        """
        if x.dim() < 2 or x.shape[:-1].numel() != len(self._ids) or x.device != self._ids.device:
            raise ValueError(
                f"the plan is for {len(self._ids)} tokens on {self._ids.device}, "
                f"but x has shape {list(x.shape)} on {x.device}"
            )
        turn, tokens = self._take_turn("dispatch"), dense_rows(x.flatten(0, -2))
        self._dispatcher._compare_rows(x)
        layout, plan, chunk = self._layout, self._plan, self._chunk
        network = self._network(tokens, turn.tag, Activity.DISPATCH)
        kernels, tokens_shape, gates_shape = network.kernels, tokens.shape, self._gates.shape
        arrivals: list[Arrival] = []  # It gets one, without its rows, once those have arrived.

        def forward(tokens: Tensor, ids: Tensor, gates: Tensor) -> Transfer[Arrival]:
            (handle,) = layout.transport.prepare(network, Batch(plan.chunks, ids))
            delivery = yield from layout.transport.dispatch(network, handle, tokens, ids, gates)
            return order_by_expert(layout, kernels, plan, chunk, delivery, ids, gates)

        def backward(tag: int, saved: Any, grads: Sequence[Tensor]) -> Pass[Tensors]:
            outs = grads[0].new_empty(tokens_shape), grads[1].new_empty(gates_shape)
            by_expert = ExpertResults(kernels, arrivals[0].by_expert, [dense_rows(grads[0])], [grads[1].contiguous()])
            back = replace(network, started=[], tag=tag, activity=Activity.DISPATCH_BACKWARD)
            transfer = layout.transport.dispatch_backward(back, arrivals[0].handle, by_expert, *outs)
            yield from as_pass(transfer, layout.transport, starts_all=True)
            return outs

        sending = as_pass(forward(tokens.detach(), self._ids, self._gates.detach()), layout.transport, starts_all=False)
        started = _Started(turn, sending, [tokens, self._gates], backward)

        def batch() -> ExpertBatch:
            if started.has_more_to_start:
                doing = f"the wait for the {turn.doing} of {turn.order.name}"
                check_in_step(layout.hierarchy.flat, doing, x.device)
            with closing(started.graph):
                arrival = started.wait()
                (rows,) = expert_inputs(layout, kernels, chunk, arrival, tokens.detach(), arrival.rows)
                arrivals.append(arrival._replace(rows=None))
                self._arrived = arrivals[0], x.dtype, x.shape[:-1]
                gathered, gates = started.graph.finish([rows.gather(), rows.gates.clone()])
            offsets = rows.offsets.long()
            return ExpertBatch(gathered, gates, offsets.diff(prepend=offsets.new_zeros(1))[: layout.held_experts])

        return Pending(batch)

    @torch.compiler.disable
    def combine(self, rows: Tensor) -> Pending[Tensor]:
        """Starts summing the experts' results into the tokens that they came from. It applies no weights.

        Args:
            rows: `[rows, width]`, ordered like the batch's tokens. Rows of padding are ignored.

        Returns:
            A `Pending`, whose `wait()` gives `[..., width]`, with the leading shape and the dtype of `x`.

        Raises:
            RuntimeError: If no dispatch of this plan has been waited for.
            ValueError: If `rows` does not fit the batch, or the ranks are out of step.
        """
        if self._arrived is None:
            raise RuntimeError("combine follows the routes that dispatch found: call dispatch(x).wait() first")
        if rows.dim() != 2 or len(rows) != self._chunk.expert_rows:
            raise ValueError(
                f"combine takes one row for each of the batch's {self._chunk.expert_rows}, "
                f"but got shape {list(rows.shape)}"
            )
        arrival, dtype, leading_shape = self._arrived
        turn, layout, chunk = self._take_turn("combine"), self._layout, self._chunk
        rows = dense_rows(rows.to(dtype))  # Weighting made bf16 rows fp32, which would double the bytes.
        network, out = self._network(rows, turn.tag, Activity.COMBINE), rows.new_empty(len(self._ids), rows.shape[1])

        def forward(results: ExpertResults) -> Transfer[Tensor]:
            yield from layout.transport.combine(network, arrival.handle, results, out)
            return out

        def backward(tag: int, saved: Any, grads: Sequence[Tensor]) -> Pass[Tensors]:
            grad = dense_rows(grads[0].detach().flatten(0, -2))
            back = replace(network, started=[], tag=tag, activity=Activity.COMBINE_BACKWARD)
            transfer = layout.transport.combine_backward(back, arrival.handle, grad)
            delivered = yield from as_pass(transfer, layout.transport, starts_all=False)
            (grad_rows,) = expert_inputs(layout, network.kernels, chunk, arrival, grad, delivered)
            return [grad_rows.gather()]

        returning = forward(ExpertResults(network.kernels, arrival.by_expert, [rows.detach()]))
        started = _Started(turn, as_pass(returning, layout.transport, starts_all=True), [rows], backward)
        shape = (*leading_shape, rows.shape[1])

        def combined() -> Tensor:
            with closing(started.graph):
                result = started.wait()
                if turn.cached is not None:  # The caller may change the output in place.
                    result = result.clone()
                return started.graph.finish([result.view(shape)])[0]

        return Pending(combined)

    def _take_turn(self, verb: str) -> Turn:
        dispatcher = self._dispatcher
        turn = dispatcher._order.next_turn(dispatcher._layout, self._ids.device, f"{verb} for call {self._number}")
        if not turn.is_replayed:
            turn.check()
        return turn

    def _network(self, rows: Tensor, tag: int, activity: Activity) -> Network:
        check_dtype(rows.dtype)
        return self._layout.network(self._layout.wire(rows, self._gates), rows.device, tag, activity)


class _Started(Generic[T]):
    """A pass that has run to its pause, or whose result the recompute cache holds."""

    def __init__(self, turn: Turn, a_pass: Pass[T], inputs: list[Tensor], backward: Backward) -> None:
        refuse_transforms(inputs)
        self._turn, self._pass, self._is_replayed = turn, a_pass, turn.is_replayed
        self.graph = Graph(turn, inputs)
        if torch.is_grad_enabled():
            self.graph.start(backward)
        self.has_more_to_start = False if self._is_replayed else run(a_pass, turn.device, until=Phase.SENDING)

    def wait(self) -> T:
        cached = self._turn.cached
        if cached is not None and self._is_replayed:
            return cached.output
        result = run(self._pass, self._turn.device)
        if cached is not None:
            cached.fill(output=result)
        return result
