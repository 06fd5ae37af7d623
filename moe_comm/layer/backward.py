"""The backward pass, which mirrors `forward.py`: combine's backward, the experts' gradients, dispatch's backward."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from torch import Tensor

from ..comm.activity import Activity
from ..dispatch.network import Reply
from ..dispatch.plan import Chunk
from ..dispatch.results import ExpertResults
from ..kernels import dense_rows
from .call import ByToken, Inputs, LayerCall, SavedChunk, SavePolicy, Tensors
from .schedule import ChunkWork, Pass, Pause, Phase
from .stacks import Stacks


class _Gradients(NamedTuple):
    out: Tensor  # given
    tokens: ByToken | None  # None if no rank wants it
    gates: ByToken | None


def backward_pass(
    call: LayerCall,
    tag: int,
    saved: tuple[Inputs, list[SavedChunk]],
    grad_outputs: Sequence[Tensor],
    postpone: Callable[[Any], None] | None = None,
) -> Pass[Tensors]:
    """Returns the gradients of the tokens, of the gates, and of each of the experts' weights.

    With `postpone`, the weights' gradients are None, and `postpone` is given the function that computes them.
    """
    inputs, saved_chunks = saved
    plan, stacks, is_split = call.plan, Stacks(call, tag, inputs.weights), postpone is not None
    grads = _Gradients(
        out=dense_rows(grad_outputs[0].detach().reshape(inputs.tokens.shape)),
        tokens=ByToken(inputs.tokens, plan) if plan.needs.tokens else None,
        gates=ByToken(inputs.gates, plan) if plan.needs.gates else None,
    )
    handles: Sequence[Any] = [None] * len(plan.chunks)
    kept: Sequence[SavedChunk | None] = saved_chunks
    if call.policy is SavePolicy.NOTHING:
        handles, kept = call.prepare(tag, inputs.choices.ids), [None] * len(plan.chunks)
    chunks = [
        _backward_chunk(call, tag, chunk, handle, of_chunk, inputs, stacks, grads, is_split)
        for chunk, handle, of_chunk in zip(plan.chunks, handles, kept, strict=True)
    ]
    chunks.reverse()  # Autograd goes through experts that are modules from the last chunk to the first.
    with closing(stacks), call.schedule(chunks) as schedule:
        yield from schedule.send(stacks.lend)
        yield from schedule.compute()
        # No other rank waits for the weights' gradients. So they come last, and hide the journey of the others.
        grad_weights = [None] * len(inputs.weights) if is_split else stacks.weight_gradients()
        yield from schedule.finish()
        if postpone is None:
            stacks.add_others_gradients(grad_weights)
        else:
            postpone(stacks.postponed_gradients)
    grad_tokens = None if grads.tokens is None else grads.tokens.total()
    grad_gates = None if grads.gates is None else grads.gates.total()
    return [grad_tokens, grad_gates, *grad_weights]


def _backward_chunk(
    call: LayerCall,
    tag: int,
    chunk: Chunk,
    handle: Any,
    saved: SavedChunk | None,
    inputs: Inputs,
    stacks: Stacks,
    grads: _Gradients,
    is_split: bool,
) -> ChunkWork:
    """If nothing was saved, the chunk is dispatched again, with the `handle` that the transport has prepared."""
    transport, plan, needs = call.layout.transport, call.plan, call.plan.needs
    tokens, grad_out = inputs.tokens, grads.out
    if len(plan.chunks) > 1:
        tokens, grad_out = tokens[chunk.tokens], grad_out[chunk.tokens]
    if saved is None:
        _, ids, gates = inputs.of(chunk)
        delivery = yield from transport.dispatch(call.network(tag, Activity.DISPATCH), handle, tokens, ids, gates)
        arrival = call.order_by_expert(chunk, delivery, ids, gates)
        activations: list[Tensor | None] = [None] * len(arrival.by_expert)
        del delivery
    else:
        arrival, activations = saved

    reply = Reply(Activity.DISPATCH_BACKWARD, rows=needs.tokens, gates=needs.gates) if needs.inputs else None
    network = call.network(tag, Activity.COMBINE_BACKWARD, reply)
    delivered = yield from transport.combine_backward(network, arrival.handle, grad_out)
    rows = call.expert_inputs(chunk, arrival, tokens, arrival.rows)
    grad_results = call.expert_inputs(chunk, arrival, grad_out, delivered)

    yield Pause(Phase.EXPERTS, (rows[0], grad_results[0]))
    # Deferring keeps every chunk's operands alive, which room for the worst case cannot afford.
    is_mostly_padding = chunk.even_load is not None and chunk.expert_rows > 2 * chunk.even_load
    defer = (call.layout.ranks > 1 or is_split) and not plan.in_rounds and not is_mostly_padding
    computed = []
    for number, experts in enumerate(stacks):
        with call.computing():
            computed.append(
                experts.input_gradients(
                    rows[number],
                    activations[number],
                    grad_results[number],
                    for_tokens=needs.tokens,
                    defer=defer,
                    is_last=chunk is plan.chunks[0],
                )
            )
    if not needs.inputs:
        return

    out_tokens = None if grads.tokens is None else grads.tokens.part(chunk)
    out_gates = None if grads.gates is None else grads.gates.part(chunk)
    by_expert = ExpertResults(call.kernels, arrival.by_expert, *zip(*computed, strict=True))
    returning = transport.dispatch_backward(network.turned_back(), arrival.handle, by_expert, out_tokens, out_gates)
    del arrival, delivered, rows, grad_results, computed  # Their memory can serve the next chunk.
    yield from returning
    for total, part in ((grads.tokens, out_tokens), (grads.gates, out_gates)):
        if total is not None and part is not None:
            total.collect(part)
