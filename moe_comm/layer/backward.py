"""The backward pass, which mirrors `forward.py`: combine's backward, the experts' gradients, dispatch's backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..dispatch.plan import Chunk
from ..kernels import dense_rows
from .call import ByToken, Inputs, LayerCall, Tensors
from .schedule import ChunkSteps, Pass, Pause, Schedule, Stage
from .stacks import Stacks


def backward_pass(
    call: LayerCall,
    step: int,
    saved: tuple[Inputs, list[Tensors]],
    grad_outputs: Sequence[Tensor],
    postpone: Callable[[Any], None] | None = None,
) -> Pass[Tensors]:
    """Returns the gradients of the tokens, of the gates, and of each of the experts' weights.

    With `postpone`, the weights' are None, and it is given the function that computes them.
    """
    call, (inputs, by_chunk) = replace(call, backend=call.backend.for_step(step)), saved
    plan, needs, stacks = call.plan, call.plan.needs, Stacks(call, inputs.weights)
    is_split = postpone is not None
    grad = dense_rows(grad_outputs[0].detach().reshape(inputs.tokens.shape))
    outs = ByToken(inputs.tokens if needs.tokens else None, plan), ByToken(inputs.gates if needs.gates else None, plan)
    # Last to first, as autograd goes through experts that are modules.
    chunks = [
        _backward_chunk(call, chunk, inputs, by_chunk[number] if call.policy else None, stacks, is_split, grad, *outs)
        for number, chunk in reversed(list(enumerate(plan.chunks)))
    ]
    with stacks, Schedule(chunks, plan.hops, returns=needs.inputs, one_at_a_time=plan.in_rounds) as schedule:
        yield from schedule.send(stacks.lend)
        yield from schedule.compute()
        # No other rank waits for these. So they come after all that others do wait for, and hide its journey.
        grad_weights = [None] * len(inputs.weights) if is_split else stacks.weight_gradients(step)
        yield from schedule.finish()
        if postpone is None:
            stacks.add_others_gradients(grad_weights, step)
        else:
            postpone(stacks.postponed_gradients)
    return [*(out.total() for out in outs), *grad_weights]


def _backward_chunk(
    call: LayerCall,
    chunk: Chunk,
    inputs: Inputs,
    saved: Any,
    stacks: Stacks,
    is_split: bool,
    grad_out: Tensor,
    grad_tokens: ByToken,
    grad_gates: ByToken,
) -> ChunkSteps:
    backend, plan, needs = call.backend, call.plan, call.plan.needs
    count = 1 + (plan.lending is not None and any(plan.lending.borrow))  # of the stacks
    if saved is None:
        activations, handle = [None] * count, (yield from backend.dispatch(chunk, *inputs.of(chunk)))
    else:
        activations, handle = saved[:count], backend.restore(chunk, saved[count:])
    grads = yield from backend.combine_backward(handle, grad_out[chunk.tokens], needs)
    rows = handle.expert_inputs(inputs.tokens[chunk.tokens])

    yield Pause(Stage.EXPERTS, (rows[0], grads[0]))
    # Deferring keeps every chunk's operands alive, which room for the worst case cannot afford.
    is_mostly_padding = chunk.even_load is not None and chunk.expert_rows > 2 * chunk.even_load
    defer, is_last = (
        (plan.hops > 0 or is_split) and not plan.in_rounds and not is_mostly_padding,
        chunk is plan.chunks[0],
    )
    options, by_stack = {"for_tokens": needs.tokens, "defer": defer, "is_last": is_last}, []
    for number, experts in enumerate(stacks):
        with call.computing():
            by_stack.append(experts.input_gradients(rows[number], activations[number], grads[number], **options))

    if needs.inputs:
        returning = backend.dispatch_backward(handle, by_stack, grad_tokens.part(chunk), grad_gates.part(chunk))
        del handle, rows, grads, by_stack  # Their memory can serve the next chunk while this one travels.
        yield from returning
        grad_tokens.collect()
        grad_gates.collect()
