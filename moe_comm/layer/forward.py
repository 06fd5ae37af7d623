"""One token's forward pass, from top to bottom: route, dispatch, experts, combine.

`route` picks its experts. `dispatch_and_combine` plans the call, runs `forward_pass`, and attaches the result to the
model's graph. In that pass, the token's chunk goes through `_forward_chunk`.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.autograd import innermost_pack_hook
from .._util.autocast import autocast_dtype
from .._util.derivatives import refuse_transforms
from ..comm.activity import Activity
from ..comm.claims import OutOfStepError
from ..dispatch.all_to_all import FirstHops
from ..dispatch.network import Reply
from ..dispatch.plan import Choices, Chunk, Needs, Plan
from ..dispatch.planner import Request, make_plan
from ..dispatch.results import ExpertResults
from ..experts.interface import LocalExperts
from ..experts.per_module import ModuleExperts
from ..experts.weights import ExpertWeights, Stacked
from ..kernels import accumulation_dtype, select_kernels
from ..routing.notes import RouterNotes
from ..routing.routing import Routing, check_routing, distinct_choices, notes_of
from . import first_passes, recompute
from .autograd import Graph
from .backward import backward_pass
from .base import ExpertLayer
from .call import ByToken, Inputs, LayerCall, SavedChunk, SavePolicy, Tensors, gradient_scale, stacked_experts_for
from .interleaving import are_both_passes_paired
from .order import Turn
from .schedule import ChunkWork, Pass, Pause, Phase, run
from .shared_expert import SharedExpert, SharedExpertRun
from .stacks import Stacks

_COMBINE = Reply(Activity.COMBINE)
_BEFORE_EXPERTS = Pause(Phase.EXPERTS)
_UP_A, _DOWN_A = map(ExpertWeights._fields.index, ("up_a", "down_a"))


class Routed(NamedTuple):
    tokens: Tensor  # [tokens, hidden], in the dtype that the experts compute in
    ids: Tensor  # [tokens, k]: distinct experts, or -1
    gates: Tensor  # [tokens, k], in at least fp32
    loss: Tensor | None
    stacked: Stacked | None  # None if the experts are a list of modules
    notes: RouterNotes | None = None  # in training mode


def forward(
    layer: ExpertLayer,
    x: Tensor,
    mask: Tensor | None,
    router: Callable[[], Routing],
    shared: SharedExpert,
    instead_of_router: Callable[[], None] | None = None,
    is_distinct: bool = False,
) -> Tensor:
    """Returns the sum of the routed experts' weighted results and the shared expert's, shaped like `x`."""
    routed = route(layer, x, mask, router, instead_of_router, is_distinct)
    out, shared_out = dispatch_and_combine(layer, routed, (*x.shape[:-1], routed.tokens.shape[1]), shared)
    out = layer.after_combine(out, mask)
    return out if shared_out is None else out + shared_out


def route(
    layer: ExpertLayer,
    x: Tensor,
    mask: Tensor | None,
    router: Callable[[], Routing],
    instead_of_router: Callable[[], None] | None,
    is_distinct: bool,
) -> Routed:
    """Checks the call, and picks each token's experts. If one rank's call is at fault, every rank raises.

    If the call is too faulty to route, `instead_of_router` makes the collectives that other ranks' routers wait in.
    `is_distinct` says that the router's ids are in range and masked and have no repeats, and that its gates are dense.
    """
    try:
        tokens = layer.checked_tokens(layer.before_dispatch(x, mask), mask)
        stacked = layer.checked_experts(tokens)
        instead_of_router = None
        routing = router()
        check_routing(routing, tokens)
    except OutOfStepError:  # A router that counts with the other ranks has raised it on all of them.
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as failure:
        if instead_of_router is not None:
            instead_of_router()
        layer.report_failure(failure, x)
    if is_distinct:
        ids, gates = routing.expert_ids.int(), routing.weights
    else:
        ids, gates = distinct_choices(routing, mask, layer.dispatch.kernels)
    notes = notes_of(routing, is_distinct or layer.makes_its_routing) if layer.training else None
    return Routed(tokens, ids, gates.to(accumulation_dtype(tokens.dtype)), routing.loss, stacked, notes)


@torch.compiler.disable
def dispatch_and_combine(
    layer: ExpertLayer, routed: Routed, shape: tuple[int, ...], shared_expert: SharedExpert
) -> tuple[Tensor, Tensor | None]:
    """Returns the routed experts' output, and the shared expert's."""
    tokens, device, meter = routed.tokens, routed.tokens.device, layer.layout.meter
    if meter is not None:
        meter.entered()
    notes = layer.begin_tally(routed.notes, device)
    gates = layer.router_loss.record(routed.loss, routed.gates, shares_graph=layer.has_builtin_router)
    weights: Tensors = () if routed.stacked is None else routed.stacked.weights
    refuse_transforms([tokens, gates, *weights])

    turn, needs = layer.order.next_turn(layer.layout, device), _needs(layer, tokens, gates, weights)
    if routed.stacked is not None and (weights[_UP_A] is not None or weights[_DOWN_A] is not None):
        turn.adapters = layer.store.adapters_in_use()
    graph = Graph(turn, [tokens, gates, *weights])
    shared = SharedExpertRun(shared_expert, graph, layer.layout, device)
    if layer.audit is not None:
        layer.audit.before_call(layer, bool(needs.experts))
    with closing(graph):
        if needs.experts:  # All ranks train the same experts, so they know of the backward pass before they plan.
            graph.start()
        tokens, gates = tokens.detach(), gates.detach()
        detached = Routed(tokens, routed.ids, gates, None, routed.stacked)
        call, choices, handles = _plan(layer, detached, needs, turn, graph, shared)
        if turn.has_other_adapters:
            raise RuntimeError(
                f"{layer.layout.name} is recomputed with other adapters than its forward pass had, so its gradients "
                "would be wrong: call backward before you switch, scale or disable an adapter"
            )
        if any(call.plan.needs):
            graph.start(functools.partial(backward_pass, call), sends_weight_gradients=call.sends_weight_gradients)

        inputs = Inputs(tokens, gates, choices, [None if w is None else w.detach() for w in weights])
        a_pass = forward_pass(call, turn.tag, handles, inputs)
        if turn.cached is not None:
            a_pass = recompute.through(turn.cached, a_pass, (call, choices), device)
        with closing(a_pass):
            run(a_pass, device, until=Phase.SENDING)
            shared.at(Phase.SENDING)
            out, saved = run(a_pass, device)
        if (record := first_passes.active.get()) is not None:
            record.note(layer.order, [tokens, out, shared.output])

        (out,) = graph.finish([out.view(shape)], (inputs, saved))
    if layer.order.flag and layer.audit is not None:
        layer.audit.after_flagged_call(layer)
    shared.at(Phase.FINISHED)
    if notes is not None:
        layer.tally.note(call.layout, call.plan, routed.ids, choices.ids, notes)
    if meter is not None:
        meter.left()
    return out, shared.output


def forward_pass(
    call: LayerCall, tag: int, handles: Sequence[Any], inputs: Inputs
) -> Pass[tuple[Tensor, list[SavedChunk]]]:
    """Returns the output, `[tokens, hidden]`, and what each chunk has saved."""
    stacks, out = Stacks(call, tag, inputs.weights), ByToken(inputs.tokens, call.plan)
    saved: list[SavedChunk] = []
    chunks = [
        _forward_chunk(call, tag, chunk, handle, inputs, stacks, out, saved)
        for chunk, handle in zip(call.plan.chunks, handles, strict=True)
    ]
    with closing(stacks), call.schedule(chunks) as schedule:
        yield from schedule.send(stacks.lend)
        yield from schedule.compute()
        yield from schedule.finish()
    return out.total(), saved


def _forward_chunk(
    call: LayerCall,
    tag: int,
    chunk: Chunk,
    handle: Any,
    inputs: Inputs,
    stacks: Stacks,
    out: ByToken,
    saved: list[SavedChunk],
) -> ChunkWork:
    transport, network = call.layout.transport, call.network(tag, Activity.DISPATCH, _COMBINE)
    tokens, ids, gates = inputs.of(chunk)
    delivery = yield from transport.dispatch(network, handle, tokens, ids, gates)
    arrival = call.order_by_expert(chunk, delivery, ids, gates)
    rows = call.expert_inputs(chunk, arrival, tokens, arrival.rows)

    yield _BEFORE_EXPERTS
    computed = []
    for number, experts in enumerate(stacks):
        with call.computing():
            computed.append(experts.forward(rows[number]))
    results, activations = zip(*computed, strict=True)
    if call.policy is SavePolicy.ACTIVATIONS:
        saved.append((arrival, list(activations)))
    elif call.policy is SavePolicy.EXCHANGED_ROWS:
        saved.append((arrival, [None] * len(activations)))

    part, by_expert = out.part(chunk), ExpertResults(call.kernels, arrival.by_expert, results)
    combine = transport.combine(network.turned_back(), arrival.handle, by_expert, part)
    del delivery, arrival, rows, computed, results, activations  # Their memory can serve the next chunk.
    yield from combine
    out.collect(part)


def _plan(
    layer: ExpertLayer, routed: Routed, needs: Needs, turn: Turn, graph: Graph, shared: SharedExpertRun
) -> tuple[LayerCall, Choices, Sequence[Any]]:
    """Returns the call, the routing that it follows, and the transport's handle for each chunk."""
    if turn.cached is not None and turn.cached.is_filled:  # A recomputation under `keep_exchanged_rows` sends nothing.
        call, choices = turn.cached.plan
        return call, choices, ()
    tokens, gates, device = routed.tokens, routed.gates, routed.tokens.device
    parameters, weight_bytes = (0, ()) if routed.stacked is None else _size_of_an_expert(routed.stacked)
    request = Request(
        wire=layer.layout.wire(tokens, gates),
        needs=needs,
        expert_parameters=parameters,
        weight_bytes=weight_bytes,
        # Under a checkpoint, both passes must have the same chunks, and only one of them may be paired.
        is_hidden=are_both_passes_paired() and innermost_pack_hook() is None,
    )

    def while_counting(ids: Tensor, length: int, chunks: int) -> Any:
        """Queues what needs no counts, so that the device has work while the host waits for them."""
        network = layer.layout.network(request.wire, device, turn.tag, Activity.DISPATCH)
        foreseen = layer.layout.transport.while_counting(network, ids, length, chunks)
        if isinstance(foreseen, FirstHops) and layer.layout.config.max_rows is None:  # A bound on memory comes first.
            foreseen.pack_first_chunk(network, tokens, ids, gates)
        shared.at(Phase.COUNTING)
        return foreseen

    layout, plan, choices, foreseen = make_plan(layer.layout, turn, routed.ids, gates, request, while_counting)
    policy = SavePolicy.of(plan, only_rows=turn.cached is not None and turn.cached.keeps_rows)
    call = LayerCall(
        layout=layout,
        plan=plan,
        wire=request.wire,
        device=device,
        kernels=select_kernels(layout.config.kernels, device),
        policy=policy,
        experts=_experts(layer, routed, graph, plan, policy),
    )
    return call, choices, call.prepare(turn.tag, choices.ids, foreseen)


def _size_of_an_expert(stacked: Stacked) -> tuple[int, tuple[int, ...]]:
    """Returns the number of values that one expert multiplies with, and its bytes in each of the weights."""
    parameters, weight_bytes = 0, []
    for weight in stacked.weights:
        values = 0 if weight is None else weight.shape[1:].numel()
        weight_bytes.append(0 if weight is None else values * weight.itemsize)
        parameters += values
    for packing in stacked.packings or ():  # So far, the sum has a packed matrix's bytes in place of its values.
        parameters += packing.rows * packing.columns - packing.nbytes
    return parameters, tuple(weight_bytes)


def _needs(layer: ExpertLayer, tokens: Tensor, gates: Tensor, weights: Tensors) -> Needs:
    if not torch.is_grad_enabled():
        return Needs()
    if weights:
        trainable = sum([1 << number for number, w in enumerate(weights) if w is not None and w.requires_grad])
    else:
        trainable = any(parameter.requires_grad for parameter in layer.experts.parameters())
    return Needs(tokens.requires_grad, gates.requires_grad, trainable)


def _experts(
    layer: ExpertLayer, routed: Routed, graph: Graph, plan: Plan, policy: SavePolicy
) -> Callable[[Tensors], LocalExperts]:
    if routed.stacked is not None:
        weights, activation, packings = routed.stacked
        trainable = [weight is not None and weight.requires_grad for weight in weights]
        if plan.lending is not None:  # A lender may train what this rank has frozen.
            trainable = plan.needs.of_weights(len(weights))
        return stacked_experts_for(layer.layout, activation, packings, trainable, policy, routed.tokens)
    modules = layer.expert_modules() or [nn.Identity()]
    autograd = graph.for_modules(recomputes=policy is not SavePolicy.ACTIVATIONS)
    experts = ModuleExperts(modules, gradient_scale(layer.layout), autocast_dtype(routed.tokens.device), autograd)
    return lambda _: experts
