"""Ties a hand-written pass into a model's graph, as a chain of nodes with gaps for other work.

The forward pass runs outside autograd, and the nodes only mark its start and its end. In backward, the last node
starts the backward pass and the first one finishes it. Autograd runs nodes in the reverse order of their creation, so
whatever was computed in between, such as a shared expert, has its own backward pass while the gradients travel.

Each node hands the next an empty tensor, the ticket. That keeps their order the same on every rank, also on one whose
own inputs need no gradient, but which must still serve the others.

A zero-bubble pipeline asks for the inputs' gradients first, keeps the gradient that reached the first node, and later
calls that node again with it, for the weights' gradients. So the work that is left rides on that ticket's gradient.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._compat.autograd import after_backward, backward_retains_graph, backward_wants
from .._util.autocast import without_autocast
from .._util.derivatives import first_order_only, refuse_batched
from ..kernels import ExpertInput, dense_rows
from .call import Tensors
from .order import Turn
from .saved import LatestSkeleton, Skeleton, split_tensors
from .schedule import Pass, Phase, run

#: Makes the pass from its tag, what forward has saved, and the outputs' gradients. It returns the inputs' gradients.
#: If there are weights, but their gradients are not asked for yet, it also gets `postpone`. See `backward_pass`.
Backward = Callable[..., Pass[Tensors]]

_BEFORE_WEIGHTS = 3  # inputs of the first node: the anchor, the tokens and the gates


class Graph:
    """The nodes of one call. Unless `start` is called there are none, and the outputs need no gradient."""

    def __init__(self, turn: Turn, inputs: Tensors) -> None:
        self._backward, self._inputs = _BackwardPass(turn), inputs
        self._ticket: Tensor | None = None

    @property
    def has_started(self) -> bool:
        return self._ticket is not None

    def start(self, backward: Backward | None = None, *, sends_weight_gradients: bool = False) -> None:
        """Makes the first node. It takes every input, so a backward pass that wants any gradient finishes the pass.

        If `backward` is not known yet, a second call gives it.
        """
        if backward is not None:
            self._backward.make, self._backward.sends_weight_gradients = backward, sends_weight_gradients
        if self._ticket is None:
            anchor = torch.empty(0, device=self._backward.device, requires_grad=True)
            (ticket,) = _Node.apply(self._backward.finish, [], [], anchor, *self._inputs)
            self._ticket, self._inputs = ticket, ()
            if ticket.grad_fn is not None:
                self._backward.first_node = weakref.ref(ticket.grad_fn)

    def finish(self, outputs: Sequence[Tensor], saved: tuple = ()) -> Sequence[Tensor]:
        """Returns `outputs` as results of the last node. `saved` is a tree of what the backward pass needs.

        This node saves last, and always saves something. Activation checkpointing recomputes at the first use of a
        saved tensor, and stops after the last one is saved. So all ranks start and stop with nothing in flight.
        """
        # The outputs must not be views, as FSDP's hook on a view is lost when the view is changed in place.
        outputs = [output.detach() for output in outputs]
        if self._ticket is None:
            return outputs
        tensors, skeleton = split_tensors(saved)
        rest = skeleton if self._backward.turn.layout.config.transport is None else LatestSkeleton(skeleton, tensors)
        start = functools.partial(self._backward.start, rest)
        ticket, *outputs = _Node.apply(start, outputs, [self._ticket, *tensors], self._ticket)
        if ticket.grad_fn is not None:
            self._backward.turn.awaits_backward(ticket.grad_fn)
        return outputs

    def close(self) -> None:
        """Lets go of the ticket. It leads to the nodes, which must not lead back to it."""
        self._ticket, self._inputs = None, ()

    def for_modules(self, *, recomputes: bool) -> "_ModuleNodes":
        return _ModuleNodes(self, recomputes)


class _BackwardPass:
    """Holds the paused pass between one node's backward and the next one's."""

    make: Backward
    first_node: weakref.ref[Any]
    sends_weight_gradients: bool  # If they travel, all ranks must postpone them, or none.

    def __init__(self, turn: Turn) -> None:
        self.device, self.turn = turn.device, turn.without_cache()
        self._pass: Pass[Tensors] | None = None
        self._postponed: list[Any] = []

    @property
    def is_under_way(self) -> bool:
        return self._pass is not None

    def start(
        self, rest: Skeleton | LatestSkeleton, node: Any, grad_ticket: Tensor, grads: Sequence[Tensor]
    ) -> Tensors:
        refuse_batched(grads)
        # Reading the saved tensors comes first. It may start a recomputation, which other ranks have already started.
        saved = rest.filled(node.saved_tensors[1:])
        first_node: Any = self.first_node()
        weights = [edge for edge, _ in first_node.next_functions[_BEFORE_WEIGHTS:] if edge is not None]
        is_split = bool(weights) and not any(map(backward_wants, weights))
        if is_split:
            self.check_split()
        if (meter := self.turn.layout.meter) is not None:
            meter.entered()
        tag = self.turn.check_backward(", for the inputs only," if is_split and self.sends_weight_gradients else "")
        options = {"postpone": self._postponed.append} if is_split else {}
        a_pass = self._pass = self.make(tag, saved, grads, **options)

        def end() -> None:
            """An exception in another node, or a wish for only some gradients, may have left the pass unfinished."""
            a_pass.close()
            if self._pass is a_pass:
                self._pass = None

        after_backward(finished=end, failed=end)
        self.run_until(Phase.SENDING)
        return ()

    def check_split(self) -> None:
        """Raises if the weights' gradients, which this pass does not ask for, could not be found later."""
        fsdp = self.turn.order.fsdp
        if fsdp is not None and fsdp.loses_split_gradients():
            raise RuntimeError(
                "a schedule that splits the backward pass cannot find weights that FSDP has sharded again: "
                "call moe_comm.prepare_schedule(schedule), or pass reshard_after_forward=False"
            )

    def check_late_weight_gradients(self, *_: object) -> None:
        """Raises if weight gradients are computed after their pass has ended, and nothing would average them."""
        if not self.is_under_way and self.turn.order.replicas_need_hooks:
            raise RuntimeError(
                "a schedule that splits the backward pass bypasses the hooks that average gradients over replicas: "
                "call moe_comm.prepare_schedule(schedule)"
            )

    def run_until(self, phase: Phase) -> Any:
        assert self._pass is not None
        return run(self._pass, self.device, until=phase)

    def finish(self, node: Any, grad_ticket: Tensor, grads: Sequence[Tensor]) -> Tensors:
        if self._pass is None:
            with without_autocast(self.device):
                return self._finish_later(vars(grad_ticket).get(__name__), len(node.needs_input_grad[4:]))
        found = run(self._pass, self.device)
        if (meter := self.turn.layout.meter) is not None:
            meter.left()
        if self._postponed:
            vars(grad_ticket)[__name__] = [self._postponed.pop()]
        return found

    def _finish_later(self, postponed: list[Any] | None, inputs: int) -> Tensors:
        if postponed is None and inputs < _BEFORE_WEIGHTS:  # The way from the weights of a module leads through here.
            return [None] * inputs
        if not postponed:
            raise RuntimeError(
                "an MoE layer's weight gradients can follow its input gradients once, from the very gradient that "
                "reached its node in that pass: otherwise, ask for them from the layer's output"
            )
        self.check_late_weight_gradients()
        return [None, None, *postponed.pop()(self.turn.check_weight_gradients)]


class _ModuleNodes:
    """Puts two more nodes round each chunk's experts, if those are modules. See `experts.per_module.Autograd`."""

    def __init__(self, graph: Graph, recomputes: bool) -> None:
        # The graph is held weakly, since its backward pass holds the experts, and they hold these nodes.
        self._graph = weakref.proxy(graph)
        self._recomputes, self._has_recorded = recomputes, False
        self._gradients: Any = None

    def record(self, function: Callable[[Tensor, Tensor], Tensor], rows: ExpertInput) -> Tensor:
        graph = self._graph
        if graph._ticket is None:
            results = function(rows.gather(), rows.gates)
            if results.requires_grad:
                raise RuntimeError(
                    "an expert uses a tensor that needs a gradient, but neither the layer's input nor any of its "
                    "parameters does, so no backward pass was planned: pass x.requires_grad_()"
                )
            return results
        backward, is_last_in_backward = graph._backward, not self._has_recorded
        self._has_recorded = True
        at_hand = [rows]  # The rows stay only while they are needed: in forward, and again in backward to recompute.

        def before_experts(node: Any, grad_ticket: Tensor, grads: Sequence[Tensor]) -> Tensors:
            if not backward.is_under_way:  # Only the weights' gradients are asked for, from inside another chunk.
                return [None]
            if backward_retains_graph():  # Otherwise the weights' gradients cannot follow later.
                _watch_for_split(backward, node)
            rows, grad = backward.run_until(Phase.EXPERTS)
            at_hand[:] = [rows]
            return [grad.gather()]

        def after_experts(node: Any, grad_ticket: Tensor, grads: Sequence[Tensor]) -> Tensors:
            if not backward.is_under_way:
                return ()
            at_hand.clear()
            self._gradients = dense_rows(grads[0].detach()), grads[1].detach()
            if is_last_in_backward:
                backward.run_until(Phase.RETURNING)
            return ()

        def run_experts(ticket: Tensor) -> tuple[Tensor, Tensor]:
            if not at_hand:
                raise RuntimeError(
                    "experts that are modules cannot be recomputed for their weights' gradients alone: leave out "
                    "max_rows and keep_exchanged_rows, or use a schedule that does not split the backward pass"
                )
            ticket, *inputs = _Node.apply(after_experts, [at_hand[0].gather(), at_hand[0].gates.detach()], [], ticket)
            return ticket, function(*inputs)

        if self._recomputes:
            # The hooks hide this from a checkpoint round the layer, whose recomputation may leave the experts out.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                ticket, results = checkpoint(run_experts, graph._ticket, use_reentrant=False)
        else:
            ticket, results = run_experts(graph._ticket)
        at_hand.clear()
        (graph._ticket,) = _Node.apply(before_experts, [], [], ticket, results)
        return dense_rows(results.detach())

    def gradients(self) -> tuple[Tensor, Tensor]:
        gradients, self._gradients = self._gradients, None
        return gradients


def _watch_for_split(backward: _BackwardPass, before_experts: Any) -> None:
    """Makes the checks of a split pass for experts that are modules, whose weights only their own nodes lead to."""
    (after_experts, _), (results, _) = before_experts.next_functions
    consumers: dict[Any, list[Any]] = {after_experts: [], results: []}
    unvisited = [] if results in (None, after_experts) else [results]
    while unvisited:
        node = unvisited.pop()
        for source, _ in node.next_functions:
            if source is not None and source not in consumers:
                unvisited.append(source)
            consumers.setdefault(source, []).append(node)
    weights = [node for node in consumers if hasattr(node, "variable")]
    if not weights or any(map(backward_wants, weights)):
        return
    backward.check_split()
    # The nodes that depend on the rows belong to this call alone, whereas autocast shares a weight's cast among calls.
    unvisited = [after_experts]
    while unvisited:
        for node in consumers.pop(unvisited.pop(), ()):
            node.register_prehook(backward.check_late_weight_gradients)
            unvisited.append(node)


class _Node(torch.autograd.Function):
    """Computes nothing. It returns a new ticket and `outputs`, and calls `on_backward` for its inputs' gradients."""

    @staticmethod
    def forward(
        ctx: Any, on_backward: Any, outputs: list[Tensor], saved: Tensors, ticket: Tensor, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.on_backward, ctx.ticket = on_backward, ticket
        ctx.save_for_backward(*saved)
        return torch.empty_like(ticket), *outputs

    @staticmethod
    def backward(ctx: Any, grad_ticket: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, None, grad_ticket, *_needed_gradients(ctx, grad_ticket, grads)
        with torch.no_grad():  # The caller has asked for `create_graph=True`.
            found = _needed_gradients(ctx, grad_ticket, grads)
        return None, None, None, *first_order_only([grad_ticket, *found], [ctx.ticket, grad_ticket, *grads])


def _needed_gradients(node: Any, grad_ticket: Tensor, grads: Sequence[Tensor]) -> list[Tensor | None]:
    pairs = zip(node.on_backward(node, grad_ticket, grads), node.needs_input_grad[4:], strict=True)
    return [grad if needed else None for grad, needed in pairs]
