"""Stacked experts as an ordinary differentiable function, for rows that are already ordered by expert."""

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import assert_async
from .._util.autocast import compute_dtype, without_autocast
from .._util.derivatives import first_order_only, refuse_batched, refuse_transforms
from ..kernels import Activation, ExpertInput, accumulation_dtype, dense_rows, select_kernels
from .choice import stacked_experts
from .stores.sharded import require_gathered
from .weights import ExpertWeights


def apply_experts(
    weights: ExpertWeights, activation: Activation, x: Tensor, counts: Tensor, gates: Tensor | None = None
) -> Tensor:
    """Checks the arguments of `Experts.forward`, and computes its result."""
    require_gathered(weights)
    experts, _, hidden = weights.up.shape
    if x.dim() != 2 or x.shape[1] != hidden or not x.is_floating_point():
        raise ValueError(f"x must be floats of shape [rows, hidden_size={hidden}], not {x.dtype} {list(x.shape)}")
    if not isinstance(counts, Tensor) or counts.shape != (experts,) or counts.is_floating_point():
        raise ValueError(f"counts must be a tensor of {experts} integers, one for each local expert, not {counts!r}")
    if gates is not None and (gates.shape != x.shape[:1] or gates.device != x.device):
        raise ValueError(f"weights must be [{len(x)}] on {x.device}, not {list(gates.shape)} on {gates.device}")
    fits = (counts >= 0).all() & (counts.sum() <= len(x))
    if not counts.is_cpu:
        assert_async(fits, "moe_comm: counts must not be negative, or add up to more than the rows")
    elif not fits:
        raise ValueError(f"counts must not be negative, or add up to more than the {len(x)} rows: {counts.tolist()}")

    x = dense_rows(x.to(compute_dtype(x)))
    if gates is None:
        gates = x.new_ones(len(x))
    gates = gates.to(accumulation_dtype(x.dtype)).contiguous()
    weights = weights.for_tokens(x)
    refuse_transforms([x, gates, *weights])
    offsets = counts.to(x.device).cumsum(0, dtype=torch.int32)
    return _Experts.apply(activation, offsets, x, gates, *weights)


def _rows(x: Tensor, offsets: Tensor, gates: Tensor) -> ExpertInput:
    in_order = torch.arange(len(x), dtype=torch.int32, device=x.device)
    return ExpertInput(select_kernels(None, x.device), x, None, in_order, offsets, gates)


def _without_padding(values: Tensor, rows: ExpertInput) -> Tensor:
    """Sets the rows of padding to zero, since the GEMMs leave them unwritten."""
    is_padding = rows.gather_index >= rows.offsets[-1]
    return values.masked_fill_(is_padding[:, None] if values.dim() == 2 else is_padding, 0)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, offsets: Tensor, x: Tensor, gates: Tensor, *weights: Any) -> Tensor:
        ctx.activation = activation
        rows = _rows(x, offsets, gates)
        with without_autocast(x.device):
            results, activations = stacked_experts(activation, (), 1, weights, kernels=rows.kernels).forward(rows)
        ctx.save_for_backward(offsets, activations, x, gates, *weights)
        return _without_padding(results, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched([grad])
        offsets, activations, x, gates, *weights = ctx.saved_tensors
        with torch.no_grad(), without_autocast(x.device):
            rows = _rows(x, offsets, gates)
            experts = stacked_experts(ctx.activation, ctx.needs_input_grad[4:], 1, weights, kernels=rows.kernels)
            grad_x, grad_gates = experts.input_gradients(
                rows,
                activations,
                _rows(dense_rows(grad), offsets, gates),
                for_tokens=ctx.needs_input_grad[2],
                defer=False,
                is_last=True,
            )
            if grad_x is not None:
                grad_x = _without_padding(grad_x, rows)
            grads = [grad_x, _without_padding(grad_gates, rows), *experts.weight_gradients()]
        inputs = [grad, x, gates, *(weight for weight in weights if weight is not None)]
        return None, None, *first_order_only(grads, inputs)
