"""The router's projection, in at least fp32 whatever the model's dtype."""

from typing import Any

import torch
from torch import Tensor

from .._util.autocast import autocast_dtype, without_autocast
from ..kernels import accumulation_dtype


def router_logits(tokens: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `tokens @ weight.T`, with masked tokens read as zeros, so that a NaN in padding reaches no gradient."""
    if mask is None and tokens.dtype == weight.dtype == torch.float32 and autocast_dtype(tokens.device) is None:
        return torch.mm(tokens, weight.T)  # Nothing is copied, so plain autograd saves no more than `_Logits` would.
    return _Logits.apply(tokens, weight, mask)


def _operands(tokens: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if mask is not None:
        tokens = tokens.masked_fill(~mask[:, None], 0)
    if tokens.device.type in ("cuda", "meta") and tokens.dtype == weight.dtype == torch.bfloat16:
        return tokens, weight  # Tensor cores multiply bf16 exactly, and add in fp32.
    dtype = accumulation_dtype(torch.promote_types(tokens.dtype, weight.dtype))
    return tokens.to(dtype), weight.to(dtype)


class _Logits(torch.autograd.Function):
    """The projection, which saves only the tokens as they came. Plain autograd would save a masked fp32 copy too."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(tokens, weight, mask)
        left, right = _operands(tokens, weight, mask)
        with without_autocast(tokens.device):
            if left.dtype == torch.bfloat16:
                return torch.mm(left, right.T, out_dtype=torch.float32)
            return torch.mm(left, right.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        tokens, weight, mask = ctx.saved_tensors
        left, right = _operands(tokens, weight, mask)
        grad = grad.to(left.dtype)
        if mask is not None:
            grad = grad.masked_fill(~mask[:, None], 0)
        with without_autocast(tokens.device):
            grad_tokens = (grad @ right).to(tokens.dtype) if ctx.needs_input_grad[0] else None
            grad_weight = (grad.T @ left).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_tokens, grad_weight, None
