"""Plans one call and runs it, with other work in the gap while its first exchanges are in flight."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..dispatch.layout import Layout
from ..dispatch.plan import Needs
from ..dispatch.planner import make_plan
from ..dispatch.wire import Wire
from ..experts.grouped import AnyActivation, ExpertWeights
from . import per_module
from .autograd import Operation, launch
from .fused import FusedExperts, Inputs, Keep
from .recompute import current_memo

Meanwhile = Callable[[], Tensor | None]


def wire_for(layout: Layout, tokens: Tensor, weights: Tensor) -> Wire:
    return Wire(tokens.dtype, tokens.shape[1], weights.shape[1], weights.dtype, layout.config.wire_dtype)


def _needs(tokens: Tensor, weights: Tensor, experts: bool) -> Needs:
    return Needs(tokens.requires_grad, weights.requires_grad, experts) if torch.is_grad_enabled() else Needs()


@torch.compiler.disable
def run_stacked(
    layout: Layout,
    experts: ExpertWeights,
    activation: AnyActivation,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    meanwhile: Meanwhile,
) -> tuple[Tensor, Tensor | None]:
    """The routed output of the built-in experts, and the result of `meanwhile`."""
    trainable = [tensor is not None and tensor.requires_grad for tensor in experts]
    memo = current_memo()
    operation: Operation
    if memo is not None and memo.is_replaying:
        operation, choices, needs = memo.replay()
    else:
        wire = wire_for(layout, tokens, weights)
        plan, choices = make_plan(layout, ids, weights, wire, _needs(tokens, weights, any(trainable)))
        needs = plan.needs
        keep = Keep.NOTHING if not any(needs) else Keep.EXCHANGED_ROWS if memo else Keep.PRE_ACTIVATIONS
        operation = FusedExperts(layout, plan, wire, tokens.device, activation, trainable, keep)
        if memo is not None:
            operation = memo.record(operation, choices, needs)
    finish = launch(operation, Inputs(tokens, weights, *choices, experts.up, experts.down, *experts[2:]), any(needs))
    return _around(lambda: finish()[0], meanwhile, any(needs))


@torch.compiler.disable
def run_modules(
    layout: Layout,
    experts: Sequence[nn.Module],
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    meanwhile: Meanwhile,
) -> tuple[Tensor, Tensor | None]:
    """The routed output of this rank's `experts`, which may be any modules, and the result of `meanwhile`."""
    trainable = any(parameter.requires_grad for expert in experts for parameter in expert.parameters())
    wire, needs = wire_for(layout, tokens, weights), _needs(tokens, weights, trainable)
    plan, choices = make_plan(layout, ids, weights, wire, needs)
    with_grad = torch.set_grad_enabled(any(plan.needs))
    finish = with_grad(per_module.start)(layout, plan, choices, experts, tokens, weights)
    return _around(with_grad(finish), meanwhile, any(plan.needs))


def _around(finish: Callable[[], Tensor], meanwhile: Meanwhile, has_backward: bool) -> tuple[Tensor, Tensor | None]:
    if torch.is_grad_enabled() and not has_backward:
        # A recomputation stops at its last saved tensor. Were that in `meanwhile`, nobody would wait.
        return finish(), meanwhile()
    result = meanwhile()
    return finish(), result
