"""One token's forward pass, from top to bottom: route, dispatch, experts, combine.

`route` picks its experts. `dispatch_and_combine` plans the call and runs `forward_pass`, in which the token's chunk
goes through `_forward_chunk`. The shared expert runs while the first exchanges are in flight.
"""

import functools
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.autograd import innermost_pack_hook
from .._util.autocast import autocast_dtype, without_autocast
from .._util.derivatives import refuse_transforms
from ..comm.lockstep import OutOfStepError
from ..dispatch.all_to_all import AllToAll
from ..dispatch.plan import Chunk, Needs, Plan
from ..experts.interface import LocalExperts
from ..experts.per_module import ModuleExperts
from ..experts.weights import AnyActivation, ExpertWeights
from ..kernels import accumulation_dtype
from ..routing.routing import Routing, check_routing, distinct_choices
from . import recompute
from .autograd import Graph
from .backward import backward_pass
from .base import ExpertLayer
from .call import ByToken, Inputs, LayerCall, SavePolicy, Tensors, gradient_scale, stacked_experts_for
from .interleaving import is_paired
from .schedule import ChunkSteps, Pass, Pause, Schedule, Stage, run_to_end, run_until
from .stacks import Stacks

SharedExpert = Callable[[], Tensor | None]


class Routed(NamedTuple):
    tokens: Tensor  # [tokens, hidden], in the dtype that the experts compute in
    ids: Tensor  # [tokens, k]: distinct experts, or -1
    gates: Tensor  # [tokens, k], in at least fp32
    loss: Tensor | None
    stacked: tuple[ExpertWeights, AnyActivation] | None  # None if the experts are a list of modules


def forward(
    layer: ExpertLayer,
    x: Tensor,
    mask: Tensor | None,
    router: Callable[[], Routing],
    shared: SharedExpert,
    instead_of_router: Callable[[], None] | None = None,
) -> Tensor:
    """The sum of the routed experts' weighted results and the shared expert's, shaped like `x`."""
    routed = route(layer, x, mask, router, instead_of_router)
    out, shared_out = dispatch_and_combine(layer, routed, (*x.shape[:-1], routed.tokens.shape[1]), shared)
    out = layer.after_combine(out, mask)
    return out if shared_out is None else out + shared_out


def route(
    layer: ExpertLayer,
    x: Tensor,
    mask: Tensor | None,
    router: Callable[[], Routing],
    instead_of_router: Callable[[], None] | None,
) -> Routed:
    """Checks the call, and picks each token's experts. If one rank's call is at fault, every rank raises.

    If the call is too faulty to route, `instead_of_router` makes the collectives that other ranks' routers wait in.
    """
    try:
        tokens = layer.checked_tokens(layer.before_dispatch(x, mask), mask)
        stacked = layer.checked_experts(tokens)
        instead_of_router = None
        routing = router()
        check_routing(routing, tokens)
    except OutOfStepError:  # from a router that counts with the other ranks, which know already
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as failure:
        if instead_of_router is not None:
            instead_of_router()
        layer.report_failure(failure, x)
    ids, gates = distinct_choices(routing, mask, layer.dispatch.kernels)
    return Routed(tokens, ids, gates.to(accumulation_dtype(tokens.dtype)), routing.loss, stacked)


@torch.compiler.disable
def dispatch_and_combine(
    layer: ExpertLayer, routed: Routed, shape: tuple[int, ...], shared: SharedExpert
) -> tuple[Tensor, Tensor | None]:
    """The routed experts' output, and the shared expert's."""
    tokens, device, meter = routed.tokens, routed.tokens.device, layer.layout.meter
    if meter is not None:
        meter.entered()
    gates = layer.router_loss.record(routed.loss, routed.gates, shares_graph=layer.has_builtin_router)
    weights: Tensors = () if routed.stacked is None else routed.stacked[0]
    refuse_transforms([tokens, gates, *weights])

    turn = layer.order.next_turn(layer.layout, device)
    graph, cached, needs = Graph(turn), turn.cached, _needs(layer, tokens, gates, weights)
    shared_outs: list[Tensor | None] = []

    def run_shared_early() -> None:
        if needs.experts:
            graph.start([tokens, gates, *weights])
        if needs.experts or not torch.is_grad_enabled():  # Then no other rank's word can change the order.
            shared_outs.append(shared())

    with closing(graph), layer.in_call(bool(needs.experts)):
        if cached is not None and cached.is_filled:  # A recomputation under `keep_exchanged_rows` sends nothing.
            call, choices = cached.plan
        else:
            backend = AllToAll(layer.layout, layer.layout.wire(tokens, gates), device)
            size = sum(weight.shape[1:].numel() for weight in weights if weight is not None)
            # Under a checkpoint, both passes must have the same chunks, and only one of them may be paired.
            is_hidden = is_paired() and innermost_pack_hook() is None
            plan, choices = backend.plan(
                routed.ids, gates, needs, turn, expert_parameters=size, is_hidden=is_hidden, overlap=run_shared_early
            )
            policy = SavePolicy.of(plan, only_rows=cached is not None and cached.keeps_rows)
            call = LayerCall(layer.layout, plan, backend, policy, _experts(layer, routed, graph, plan, policy))
        inputs = Inputs(tokens.detach(), gates.detach(), choices, [None if w is None else w.detach() for w in weights])
        steps = forward_pass(call, inputs)
        if cached is not None:
            steps = recompute.through(cached, steps, (call, choices), device)

        if has_backward := any(call.plan.needs):
            sends = call.plan.lending is not None or call.layout.has_redundant_experts
            graph.start([tokens, gates, *weights], functools.partial(backward_pass, call), sends_weight_gradients=sends)
        with closing(steps):
            with without_autocast(device):
                run_until(steps, Stage.SENDING)
            # A recomputation stops at its last saved tensor. That must not be the shared expert's, with rows in flight.
            if not shared_outs and (has_backward or not torch.is_grad_enabled()):
                shared_outs.append(shared())
            with without_autocast(device):
                out, saved = run_to_end(steps)
            (out,) = graph.finish([out.view(shape)], (inputs, saved))
    shared_out = shared_outs[0] if shared_outs else shared()
    if meter is not None:
        meter.left()
    return out, shared_out


def forward_pass(call: LayerCall, inputs: Inputs) -> Pass[tuple[Tensor, list[Tensors]]]:
    """Returns the output, `[tokens, hidden]`, and what each chunk has saved."""
    plan, stacks, out = call.plan, Stacks(call, inputs.weights), ByToken(inputs.tokens, call.plan)
    saved: list[Tensors] = []
    chunks = [_forward_chunk(call, chunk, inputs, stacks, out, saved) for chunk in plan.chunks]
    with stacks, Schedule(chunks, plan.hops, returns=True, one_at_a_time=plan.in_rounds) as schedule:
        yield from schedule.send(stacks.lend)
        yield from schedule.compute()
        yield from schedule.finish()
    return out.total(), saved


def _forward_chunk(
    call: LayerCall, chunk: Chunk, inputs: Inputs, stacks: Stacks, out: ByToken, saved: list[Tensors]
) -> ChunkSteps:
    tokens, ids, gates = inputs.of(chunk)
    handle = yield from call.backend.dispatch(chunk, tokens, ids, gates, combine_follows=True)

    yield Pause(Stage.EXPERTS)
    computed = []
    for number, experts in enumerate(stacks):
        with call.computing():
            computed.append(experts.forward(handle.expert_inputs(tokens)[number]))
    results, activations = zip(*computed, strict=True)
    if call.policy:
        saved.append(
            [*(own if call.policy == SavePolicy.ACTIVATIONS else None for own in activations), *handle.tensors()]
        )

    combine = call.backend.combine(handle, results, out.part(chunk))
    del handle, computed, results, activations  # Their memory can serve the next chunk while this one travels.
    yield from combine
    out.collect()


def _needs(layer: ExpertLayer, tokens: Tensor, gates: Tensor, weights: Tensors) -> Needs:
    if not torch.is_grad_enabled():
        return Needs()
    if weights:
        trainable = sum(1 << number for number, w in enumerate(weights) if w is not None and w.requires_grad)
    else:
        trainable = any(parameter.requires_grad for parameter in layer.experts.parameters())
    return Needs(tokens.requires_grad, gates.requires_grad, trainable)


def _experts(
    layer: ExpertLayer, routed: Routed, graph: Graph, plan: Plan, policy: SavePolicy
) -> Callable[[Any], LocalExperts]:
    if routed.stacked is not None:
        weights, activation = routed.stacked
        trainable = [weight is not None and weight.requires_grad for weight in weights]
        if plan.lending is not None:  # A lender may train what this rank has frozen.
            trainable = plan.needs.of_weights(len(weights))
        return stacked_experts_for(layer.layout, activation, trainable, policy, routed.tokens.device)
    modules = layer.expert_modules() or [nn.Identity()]
    autograd = graph.for_modules(recomputes=policy != SavePolicy.ACTIVATIONS)
    experts = ModuleExperts(modules, gradient_scale(layer.layout), autocast_dtype(routed.tokens.device), autograd)
    return lambda _: experts
