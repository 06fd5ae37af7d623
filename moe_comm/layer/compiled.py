"""The layer as two `torch.library` operations, for static shapes under `torch.compile`.

They run the same passes as eager mode. The compiler sees neither kernels nor collectives, so it cannot reorder the
schedule, or give two ranks different orders.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.compiler import uses_cuda_graphs
from .._compat.tensors import assert_async
from .._util.derivatives import first_order_only
from ..comm.activity import Activity
from ..dispatch.all_to_all import empty_delivery
from ..dispatch.arrival import Arrival
from ..dispatch.hops import path_of
from ..dispatch.layout import Layout
from ..dispatch.plan import Choices, Needs, Plan
from ..dispatch.planner import Request, call_info, check_static_call, choose, static_plan
from ..dispatch.transport import Batch
from ..dispatch.wire import Wire
from ..kernels import Activation, Permutation, select_kernels
from ..routing.routing import Routing
from . import first_passes
from .backward import backward_pass
from .base import ExpertLayer, layer_marked_by
from .call import Inputs, LayerCall, SavedChunk, SavePolicy, stacked_experts_for
from .compiled_form import (
    Form,
    clamp_as_floats,
    form_from,
    notes_as_arguments,
    notes_from,
    packings_as_text,
    present_weights,
)
from .forward import forward_pass, route
from .order import CallOrder, Turn
from .saved import Skeleton, split_tensors
from .schedule import run
from .shared_expert import SharedExpert

_anchors: dict[str, Tensor] = {}
# Only tensors pass from a compiled forward pass to its backward pass, so a call's turn is found by one's memory.
_turns: weakref.WeakKeyDictionary[torch.UntypedStorage, Turn] = weakref.WeakKeyDictionary()


def forward(
    layer: ExpertLayer,
    x: Tensor,
    mask: Tensor | None,
    router: Callable[[], Routing],
    shared: SharedExpert,
    instead_of_router: Callable[[], None] | None = None,
    is_distinct: bool = False,
) -> Tensor:
    """Does what `forward.forward` does. Padding up to `max_tokens` gives the operations one shape for any batch."""
    tokens, ids, gates, loss, stacked, notes = route(layer, x, mask, router, instead_of_router, is_distinct)
    layout, mark = layer.layout, layer.mark()
    count, trains = tokens.shape[0], torch.is_grad_enabled()
    assert stacked is not None
    assert layout.config.max_tokens is not None
    weights, activation, packings = stacked
    assert isinstance(activation, Activation)
    gates = layer.router_loss.record_compiled(loss, gates, layer.training, _note_attached_loss, mark)

    padding = (0, 0, 0, layout.config.max_tokens - count)
    floats = [F.pad(tokens, padding), F.pad(gates, padding), *(w for w in weights if w is not None)]
    # The compiler drops an operation whose results are empty or unwanted, but this rank must serve the others.
    is_idle = layout.ranks > 1 and count == 0
    if trains and layout.ranks > 1 and (is_idle or not any(tensor.requires_grad for tensor in floats)):
        floats[0] = floats[0] + _anchors[_make_anchor(tokens.device)]
    ids = F.pad(ids, padding, value=-1)
    form = clamp_as_floats(activation), present_weights(weights), "" if packings is None else packings_as_text(packings)
    settings = layout.key, activation.function, activation.gated, trains
    out = _forward(floats, ids, mark, count, *settings, *form, *notes_as_arguments(notes))[0]
    if is_idle:
        assert_async(out[0, 0] == 0, "moe_comm: padding has a result")
    # A slice would fail in tracing on too many tokens, before the operation could say why.
    out = F.pad(out, (0, 0, 0, -padding[3])).view(*x.shape[:-1], tokens.shape[1])
    out, shared_out = layer.after_combine(out, mask), shared()
    # The output must not be a view, for the reason that `Graph.finish` gives.
    return out.clone() if shared_out is None else out + shared_out


@torch.compiler.assume_constant_result
def _make_anchor(device: torch.device) -> str:
    """A compiled graph cannot make a tensor that needs a gradient, so this runs while it is traced."""
    if str(device) not in _anchors:
        _anchors[str(device)] = torch.zeros((), device=device, requires_grad=True)
    return str(device)


def _call(layout: Layout, floats: Sequence[Tensor], form: Form, trains: bool, trainable: Sequence[bool]) -> LayerCall:
    tokens, gates, *_ = floats
    wire, device = layout.wire(tokens, gates), tokens.device
    needs = Needs(tokens=trains, gates=trains, experts=trains)
    plan = static_plan(layout, wire, device, layout.config.max_tokens or 0, needs)
    policy = SavePolicy.of(plan)
    return LayerCall(
        layout=layout,
        plan=plan,
        wire=wire,
        device=device,
        kernels=select_kernels(layout.config.kernels, device),
        policy=policy,
        experts=stacked_experts_for(layout, form.activation, form.packings, trainable, policy, tokens),
    )


def _empty_saved(layout: Layout, plan: Plan, wire: Wire, width: int, device: torch.device) -> list[SavedChunk]:
    """Returns what the forward pass saves, in empty tensors. `width` is that of the experts' pre-activations."""
    if SavePolicy.of(plan) is SavePolicy.NOTHING:
        return []

    def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    saved: list[SavedChunk] = []
    for chunk in plan.chunks:
        held, rows, handle = chunk.most_tokens, None, None
        if layout.ranks > 1:
            rows, _, _, handle = empty_delivery(wire, path_of(chunk, layout.levels(wire.top_k)), held, device)
            held += len(rows)
        by_expert = Permutation(
            gather_index=empty(chunk.expert_rows),
            scatter_index=empty(held, wire.top_k),
            offsets=empty(layout.own_experts.count),
            gates=empty(chunk.expert_rows, dtype=wire.gate_dtype),
        )
        saved.append((Arrival(rows, [by_expert], handle), [empty(chunk.expert_rows, width, dtype=wire.dtype)]))
    return saved


@functools.lru_cache(64)
def _skeleton(key: str, wire: Wire, device: torch.device) -> Skeleton:
    """Returns what the forward pass saves beside its tensors, which are all that reach the backward operation."""
    layout = Layout.from_key(key)
    plan = static_plan(layout, wire, device, layout.config.max_tokens or 0, Needs(tokens=True))
    return split_tensors(_empty_saved(layout, plan, wire, 0, torch.device("meta")))[1]


def _inputs(floats: Sequence[Tensor], form: Form, choices: Choices) -> Inputs:
    tokens, gates, *weights = floats
    return Inputs(tokens.contiguous(), gates.contiguous(), choices, form.in_their_places(weights, None))


def _layout_and_order(key: str, layer: ExpertLayer | None) -> tuple[Layout, CallOrder]:
    """An exported graph may outlive its layer."""
    if layer is not None and layer.layout.key == key:
        return layer.layout, layer.order
    return Layout.from_key(key), CallOrder("a compiled MoE layer")


@torch.library.custom_op("moe_comm::routed_experts", mutates_args=())
def _forward(
    floats: list[Tensor],
    ids: Tensor,
    mark: Tensor,
    count: int,
    key: str,
    function: str,
    gated: bool,
    trains: bool,
    clamp: list[float] | None = None,
    present: int = 0,
    packings: str = "",
    noted: str = "",
    losses: Tensor | None = None,
    logits: Tensor | None = None,
    counted: Tensor | None = None,
) -> list[Tensor]:
    """Returns the output, a ticket that stands for this call, and what the chunks have saved."""
    layer = layer_marked_by(mark)
    layout, order = _layout_and_order(key, layer)
    turn = order.next_turn(layout, ids.device)
    if layer is not None and present:
        turn.adapters = layer.store.adapters_in_use()
    is_seen = bool(noted) and not uses_cuda_graphs(ids.device)  # The replays of a CUDA graph run no Python.
    is_counted = layer is not None and layer.tally.begin_call(layout, is_seen, trains)
    if turn.cached is not None and turn.cached.is_filled:
        turn, outputs = turn.cached.plan, [tensor.clone() for tensor in turn.cached.output]
    else:
        info = call_info(Request(layout.wire(floats[0], floats[1]), Needs(tokens=trains)), count, ids.device)
        if layer is not None and layer.audit is not None:
            layer.audit.before_call(layer, trains)
        check_static_call(layout, turn, ids, info._replace(grad_enabled=trains))
        if layer is not None:
            if layer.order.flag and layer.audit is not None:
                layer.audit.after_flagged_call(layer)
            layer.router_loss.count_compiled_call()
        form = form_from(function, gated, clamp, present, packings)
        call = _call(layout, floats, form, trains, ())
        inputs = _inputs(floats, form, choose(layout, ids, floats[1], count))
        # An operation's results must not share memory, so each chunk makes its own permutations, as a round does.
        batch = Batch(call.plan.chunks, inputs.choices.ids, in_rounds=True)
        handles = layout.transport.prepare(call.network(turn.tag, Activity.DISPATCH), batch)
        out, saved = run(forward_pass(call, turn.tag, handles, inputs), ids.device)
        if layer is not None and is_counted:
            notes = notes_from(noted, losses, logits, counted)
            layer.tally.note(layout, call.plan, ids[:count], inputs.choices.ids[:count], notes)
        outputs = [out, ids.new_empty(1), *split_tensors(saved)[0]]
        if turn.cached is not None:  # The cache takes copies, as the compiler reuses an operation's results.
            turn.cached.fill(plan=turn.without_cache(), output=[tensor.clone() for tensor in outputs])
    if layer is not None and (record := first_passes.active.get()) is not None:
        record.note(order, [floats[0][:count], outputs[0][:count]])
    _turns[outputs[1].untyped_storage()] = turn.without_cache()
    return outputs


@_forward.register_fake
def _forward_shapes(
    floats: list[Tensor],
    ids: Tensor,
    mark: Tensor,
    count: int,
    key: str,
    function: str,
    gated: bool,
    trains: bool,
    clamp: list[float] | None = None,
    present: int = 0,
    packings: str = "",
    noted: str = "",
    losses: Tensor | None = None,
    logits: Tensor | None = None,
    counted: Tensor | None = None,
) -> list[Tensor]:
    form = form_from(function, gated, clamp, present, packings)
    call = _call(Layout.from_key(key), floats, form, trains, ())
    tokens, _, up, *_ = floats
    width = up.shape[1] if form.packings is None else form.packings.up.rows
    saved = _empty_saved(call.layout, call.plan, call.wire, width, tokens.device)
    return [tokens.new_empty(tokens.shape), ids.new_empty(1), *split_tensors(saved)[0]]


@torch.library.custom_op("moe_comm::routed_experts_backward", mutates_args=())
def _backward(
    grad: Tensor,
    floats: list[Tensor],
    saved: list[Tensor],
    ids: Tensor,
    mark: Tensor,
    count: int,
    key: str,
    function: str,
    gated: bool,
    clamp: list[float] | None,
    present: int,
    packings: str,
    trainable: list[bool],
) -> list[Tensor]:
    """Returns the gradients of the tokens and the gates, and then those of the trainable weights."""
    ticket, *saved = saved
    layout, order = _layout_and_order(key, layer_marked_by(mark))
    # Offloading moves the ticket, on all ranks alike.
    turn = _turns.get(ticket.untyped_storage()) or Turn(order, layout, ids.device, "forward pass", 0)
    tag = turn.check_backward()
    form = form_from(function, gated, clamp, present, packings)
    call = _call(layout, floats, form, True, form.in_their_places(trainable, False))
    by_chunk = _skeleton(key, call.wire, ids.device).filled(saved)
    dispatches_again = call.policy is SavePolicy.NOTHING
    choices = choose(layout, ids, floats[1], count) if dispatches_again else Choices(ids)
    grads = run(backward_pass(call, tag, (_inputs(floats, form, choices), by_chunk), [grad]), ids.device)
    return [tensor for tensor in grads if tensor is not None]


@_backward.register_fake
def _backward_shapes(grad: Tensor, floats: list[Tensor], *arguments: Any) -> list[Tensor]:
    wanted = [True, True, *arguments[-1]]
    return [tensor.new_empty(tensor.shape) for tensor, wants in zip(floats, wanted, strict=True) if wants]


def _set_up_backward(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    floats, ids, mark, *settings, _, clamp, present, packings = inputs[:-4]  # The last four are the router's notes.
    ctx.settings = *settings, clamp, present, packings
    ctx.trainable = [tensor.requires_grad for tensor in floats[2:]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(ids, mark, *floats, *output[1:])


def _differentiate(ctx: Any, grad_outputs: list[Tensor]) -> tuple:
    ids, mark, *tensors = ctx.saved_tensors
    wanted = [True, True, *ctx.trainable]
    floats, saved = tensors[: len(wanted)], tensors[len(wanted) :]
    with torch.no_grad():
        found = _backward(grad_outputs[0], floats, saved, ids, mark, *ctx.settings, ctx.trainable)
    grads = iter(first_order_only(found, [grad_outputs[0], *floats]))
    return [next(grads) if wants else None for wants in wanted], *[None] * (len(ctx.needs_input_grad) - 1)


_forward.register_autograd(_differentiate, setup_context=_set_up_backward)


@torch.library.custom_op("moe_comm::note_attached_loss", mutates_args=("figure",))
def _note_attached_loss(figure: Tensor, loss: Tensor, mark: Tensor) -> None:
    """This is an operation, so that it decides each time that a compiled graph runs, and not once when it is traced."""
    if (layer := layer_marked_by(mark)) is not None:
        layer.router_loss.note_attached(figure, loss)
