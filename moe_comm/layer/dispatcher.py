"""Dispatch and combine as two differentiable verbs, for people with their own experts."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._util.autocast import without_autocast
from .._util.derivatives import refuse_transforms
from .._util.validation import require_positive_int
from ..comm.lockstep import check_in_step, connect_hosts, number_model
from ..comm.topology import Topology
from ..dispatch.all_to_all import AllToAll
from ..dispatch.backend import Backend, Handle, Transfer
from ..dispatch.config import DispatchConfig
from ..dispatch.counts import check_dtype
from ..dispatch.layout import Layout
from ..dispatch.plan import Chunk, Needs
from ..dispatch.planner import report_failure
from ..kernels import dense_rows
from ..routing.routing import Routing, check_routing, distinct_choices
from .autograd import Graph
from .call import Tensors
from .order import CallOrder, Turn
from .schedule import Pass, Stage, as_pass, run_to_end, run_until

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
            number, chunk, ids = turn.cached.plan
            return DispatchPlan(self, number, chunk, ids, gates.contiguous())
        unknown_tokens = torch.empty(0, 0, dtype=torch.float32, device="meta")
        backend = AllToAll(self._layout, self._layout.wire(unknown_tokens, gates), ids.device)
        plan, choices = backend.plan(ids, gates, Needs(tokens=torch.is_grad_enabled()), turn, whole=True)
        if turn.cached is not None:
            turn.cached.fill(plan=(turn.number, plan.chunks[0], choices.ids))
        return DispatchPlan(self, turn.number, plan.chunks[0], choices.ids, gates.contiguous())

    def _compare_rows(self, x: Tensor) -> None:
        """Only once, as it stops the host. The counts have left before a plan sees any rows."""
        if not self._has_compared_rows:
            self._layout.hierarchy.flat.require_same("Dispatcher", {"hidden_size": x.shape[-1], "dtype": x.dtype})
            self._has_compared_rows = True


class DispatchPlan:
    """The routes of one batch, from `Dispatcher.plan`. `combine` is the transpose of `dispatch`."""

    def __init__(self, dispatcher: Dispatcher, number: int, chunk: Chunk, ids: Tensor, gates: Tensor) -> None:
        self._dispatcher, self._number, self._chunk, self._ids, self._gates = dispatcher, number, chunk, ids, gates
        self._arrived: tuple[Handle, torch.dtype, torch.Size] | None = None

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
        turn, tokens, hops = self._take_turn("dispatch"), dense_rows(x.flatten(0, -2)), len(self._chunk.hops)
        self._dispatcher._compare_rows(x)
        backend, shape, gates_shape = self._backend(tokens, turn), tokens.shape, self._gates.shape
        handles: list[Handle] = []  # One, once the rows have arrived.

        def backward(step: int, saved: Any, grads: Sequence[Tensor]) -> Pass[Tensors]:
            outs = grads[0].new_empty(shape), grads[1].new_empty(gates_shape)
            transfer = backend.for_step(step).dispatch_backward(handles[0], [(dense_rows(grads[0]), grads[1])], *outs)
            yield from as_pass(transfer, hops)
            return outs

        transfer = backend.dispatch(self._chunk, tokens.detach(), self._ids, self._gates.detach())
        graph, wait = _start(turn, as_pass(transfer, min(hops, 1)), [tokens, self._gates], backward)

        def batch() -> ExpertBatch:
            if hops > 1 and not turn.is_replayed:  # The second hop has yet to start.
                check_in_step(
                    turn.layout.hierarchy.flat, f"the wait for the {turn.doing} of {turn.order.name}", x.device
                )
            with closing(graph):
                handle = wait()
                (rows,) = handle.expert_inputs(tokens.detach())
                handles.append(handle.without_rows())
                self._arrived, offsets = (handles[0], x.dtype, x.shape[:-1]), rows.offsets.long()
                gathered, gates = graph.finish([rows.gather(), rows.gates.clone()])
            return ExpertBatch(gathered, gates, offsets.diff(prepend=offsets.new_zeros(1))[: turn.layout.held_experts])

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
        (handle, dtype, leading_shape), turn, hops = self._arrived, self._take_turn("combine"), len(self._chunk.hops)
        rows = dense_rows(rows.to(dtype))  # Weighting made bf16 rows fp32, which would double the bytes.
        backend, out = self._backend(rows, turn), rows.new_empty(len(self._ids), rows.shape[1])

        def forward(results: Tensor) -> Transfer[Tensor]:
            yield from backend.combine(handle, [results], out)
            return out

        def backward(step: int, saved: Any, grads: Sequence[Tensor]) -> Pass[Tensors]:
            grad = dense_rows(grads[0].detach().flatten(0, -2))
            arrived = yield from as_pass(backend.for_step(step).combine_backward(handle, grad), min(hops, 1))
            return [arrived[0].gather()]

        graph, wait = _start(turn, as_pass(forward(rows.detach()), hops), [rows], backward)
        shape = (*leading_shape, rows.shape[1])

        def combined() -> Tensor:
            with closing(graph):
                result = wait()
                return graph.finish([(result if turn.cached is None else result.clone()).view(shape)])[0]

        return Pending(combined)

    def _take_turn(self, verb: str) -> Turn:
        dispatcher = self._dispatcher
        turn = dispatcher._order.next_turn(dispatcher._layout, self._ids.device, f"{verb} for call {self._number}")
        if not turn.is_replayed:
            turn.check()
        return turn

    def _backend(self, rows: Tensor, turn: Turn) -> Backend:
        check_dtype(rows.dtype)
        layout = self._dispatcher._layout
        return AllToAll(layout, layout.wire(rows, self._gates), rows.device, turn.step)


def _start(turn: Turn, steps: Pass[T], inputs: list[Tensor], backward: Any) -> tuple[Graph, Callable[[], T]]:
    """Runs `steps` to their pause, unless their result is cached. Returns the function that gives the result."""
    refuse_transforms(inputs)
    device, cached = inputs[0].device, turn.cached
    graph = Graph(turn)
    if torch.is_grad_enabled():
        graph.start(inputs, backward)
    if cached is not None and cached.is_filled:
        return graph, lambda: cached.output
    with without_autocast(device):
        run_until(steps, Stage.SENDING)

    def wait() -> T:
        with without_autocast(device):
            result = run_to_end(steps)
        if cached is not None:
            cached.fill(output=result)
        return result

    return graph, wait
