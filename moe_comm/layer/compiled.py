"""The fast path as two `torch.library` operations, for static shapes under `torch.compile`.

They run the same code as eager mode. The compiler sees neither kernels nor collectives, so it cannot reorder
the pipeline, or give two ranks different orders.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch.layout import Layout
from ..dispatch.plan import Needs
from ..dispatch.planner import Choices, check_alone, choose, static_plan
from ..experts.grouped import ExpertWeights
from ..kernels import Activation
from ..torch_compat import without_autocast
from .eager import wire_for
from .fused import FusedExperts, Inputs, Keep
from .schedule import run_to_end

# A compiled graph cannot make a tensor that needs a gradient.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def run_static(
    layout: Layout, experts: ExpertWeights, activation: Activation, tokens: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The routed output. Padding up to `max_tokens` gives the operations one shape, whatever the batch."""
    assert layout.config.max_tokens is not None
    count, trains = tokens.shape[0], torch.is_grad_enabled()
    padding = (0, 0, 0, layout.config.max_tokens - count)
    floats = [F.pad(tokens, padding), F.pad(weights, padding), *(w for w in experts if w is not None)]
    # The compiler drops an operation whose results are empty or unwanted, but this rank must serve the others.
    is_idle = layout.ranks > 1 and count == 0
    if trains and layout.ranks > 1 and (is_idle or not any(tensor.requires_grad for tensor in floats)):
        floats[0] = floats[0] + _ANCHOR
    ids = F.pad(ids, padding, value=-1)
    out = _forward(floats, ids, count, layout.key, activation.function, activation.gated, trains)[0]
    if is_idle:
        torch._assert_async(out[0, 0] == 0, "moe_comm: padding has a result")
    # Not a slice, which would fail in tracing on too many tokens, before the operation could say why.
    return F.pad(out, (0, 0, 0, -padding[3]))


def _operation(
    floats: Sequence[Tensor], key: str, activation: Activation, trains: bool, trainable: Sequence[bool] = ()
) -> FusedExperts:
    layout, (tokens, weights, *_) = Layout.from_key(key), floats
    wire = wire_for(layout, tokens, weights)
    plan = static_plan(layout, wire, tokens.device, layout.config.max_tokens or 0, Needs(trains, trains, trains))
    keep = Keep.PRE_ACTIVATIONS if trains else Keep.NOTHING
    return FusedExperts(layout, plan, wire, tokens.device, activation, [*trainable, False, False][:4], keep)


def _inputs(floats: Sequence[Tensor], choices: Choices) -> Inputs:
    tokens, weights, up, down, *biases = floats
    return Inputs(tokens.contiguous(), weights.contiguous(), *choices, up, down, *(biases or (None, None)))


@torch.library.custom_op("moe_comm::routed_experts", mutates_args=())
def _forward(
    floats: list[Tensor], ids: Tensor, count: int, key: str, function: str, gated: bool, trains: bool
) -> list[Tensor]:
    """Returns the output, and then what the chunks keep for backward."""
    operation = _operation(floats, key, Activation(function, gated), trains)
    check_alone(operation.layout, ids, count)
    inputs = _inputs(floats, choose(operation.layout, ids, floats[1], count))
    with without_autocast(ids.device):
        outputs, saved = run_to_end(operation.forward(*inputs))
    return [*outputs, *(tensor for tensor in saved[len(inputs) :] if tensor is not None)]


@_forward.register_fake
def _forward_shapes(
    floats: list[Tensor], ids: Tensor, count: int, key: str, function: str, gated: bool, trains: bool
) -> list[Tensor]:
    operation, (tokens, weights, up, *_) = _operation(floats, key, Activation(function, gated), trains), floats
    outputs = [tokens.new_empty(tokens.shape)]

    def permutation(size: int, rows: int, buckets: int) -> list[Tensor]:
        return [ids.new_empty(shape, dtype=torch.int32) for shape in ((size,), (rows, ids.shape[1]), (buckets,))]

    for chunk in operation.plan.chunks if operation.keep else ():
        received = operation.trip(chunk).wire.to_experts(with_metadata=True).empty(chunk.received_rows, ids.device)
        outputs += [received, tokens.new_empty(chunk.expert_rows, up.shape[1])]
        held = chunk.tokens.stop - chunk.tokens.start
        for hop in chunk.hops:
            outputs += permutation(sum(hop.send), held, hop.level.group.size)
            held += sum(hop.receive)
        outputs += [*permutation(chunk.expert_rows, held, up.shape[0]), weights.new_empty(chunk.expert_rows)]
    return outputs


@torch.library.custom_op("moe_comm::routed_experts_backward", mutates_args=())
def _backward(
    grad: Tensor,
    floats: list[Tensor],
    kept: list[Tensor],
    ids: Tensor,
    count: int,
    key: str,
    function: str,
    gated: bool,
    trainable: list[bool],
) -> list[Tensor]:
    """Returns the gradients of tokens and weights, and then those of the trainable expert weights."""
    operation = _operation(floats, key, Activation(function, gated), True, trainable)
    choices = Choices(ids) if operation.keep else choose(operation.layout, ids, floats[1], count)
    with without_autocast(ids.device):
        grads = run_to_end(operation.backward([*_inputs(floats, choices), *kept], grad))
    return [tensor for tensor in grads if tensor is not None]


@_backward.register_fake
def _backward_shapes(grad: Tensor, floats: list[Tensor], *arguments: Any) -> list[Tensor]:
    wanted = [True, True, *arguments[-1]]
    return [tensor.new_empty(tensor.shape) for tensor, wants in zip(floats, wanted, strict=True) if wants]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    floats, ids, *ctx.settings, _ = inputs
    ctx.trainable = [tensor.requires_grad for tensor in floats[2:]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(ids, *floats, *output[1:])


def _differentiate(ctx: Any, grad_outputs: list[Tensor]) -> tuple:
    (ids, *saved), wanted = ctx.saved_tensors, [True, True, *ctx.trainable]
    floats, kept = saved[: len(wanted)], saved[len(wanted) :]
    grads = iter(_backward(grad_outputs[0], floats, kept, ids, *ctx.settings, ctx.trainable))
    return [next(grads) if wants else None for wants in wanted], *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
