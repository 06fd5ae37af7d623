"""A slow, obvious MoE layer, one token at a time. Everything else is tested against it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...experts.modules import Experts
from ...layer.moe import MoE
from ...routing.routing import Routing


def reference_forward(
    moe: MoE, x: Tensor, *, mask: Tensor | None = None, routing: Routing | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the router's loss of a layer that holds all its experts, for one rank's batch."""
    if routing is None:
        routing = moe.router(x, mask=mask)
    latent = x if moe.to_latent is None else moe.to_latent(x)
    tokens = latent.reshape(x.shape[:-1].numel(), latent.shape[-1])
    real = [True] * len(tokens) if mask is None else mask.flatten().tolist()

    queues: list[dict[int, Tensor]] = [{} for _ in range(moe.num_experts)]  # for each expert, its tokens' gates
    for token, (ids, gates) in enumerate(zip(routing.expert_ids.tolist(), routing.weights, strict=True)):
        for expert, gate in zip(ids, gates, strict=True):
            if real[token] and expert != -1:
                queues[expert][token] = queues[expert].get(token, 0) + gate

    outputs = [torch.zeros_like(token, dtype=torch.promote_types(x.dtype, torch.float32)) for token in tokens]
    for expert, queue in enumerate(queues):
        for token in _accepted(queue, moe, len(tokens), routing.expert_ids.shape[1]):
            outputs[token] = outputs[token] + queue[token] * _expert(moe, expert, tokens[token])
    y = (torch.stack(outputs) if outputs else torch.zeros_like(tokens)).to(x.dtype).view(latent.shape)
    if moe.from_latent is not None:
        y = moe.from_latent(y)
        if mask is not None:
            y = y * mask[..., None]
    if moe.shared_expert is not None:
        y = y + moe.shared_expert(x)
    return y, routing.loss


def _accepted(queue: dict[int, Tensor], moe: MoE, tokens: int, top_k: int) -> list[int]:
    """Returns the tokens that fit an expert's capacity. The largest gates come first, and infinite or NaN ones last."""
    if moe.dispatch.capacity_factor is None:
        return list(queue)
    capacity = math.ceil(moe.dispatch.capacity_factor * tokens * top_k / moe.num_experts)
    gates = {token: gate.item() for token, gate in queue.items()}
    return sorted(queue, key=lambda token: -gates[token] if math.isfinite(gates[token]) else math.inf)[:capacity]


def _expert(moe: MoE, expert: int, token: Tensor) -> Tensor:
    if not isinstance(moe.experts, Experts):
        return moe.experts[expert](token[None])[0]
    up, down, up_bias, down_bias, *_ = moe.experts.weights().map(lambda stack: stack[expert])
    hidden = F.linear(token, up, up_bias)
    if moe.experts.activation == "clamped_swiglu":
        limit = moe.experts.limit or 7
        first, second = hidden.chunk(2)
        first, second = first.clamp(max=limit), second.clamp(-limit, limit)
        hidden = first * (1.702 * first).sigmoid() * (second + 1)
    elif moe.experts.activation in ("swiglu", "geglu"):
        first, second = hidden.chunk(2)
        if moe.experts.limit is not None:
            limit = moe.experts.limit
            first, second = first.clamp(max=limit), second.clamp(-limit, limit)
        function = F.silu if moe.experts.activation == "swiglu" else F.gelu
        hidden = function(first) * second
    elif moe.experts.activation == "relu":
        hidden = F.relu(hidden)
    else:
        hidden = F.gelu(hidden, approximate="tanh" if moe.experts.activation == "gelu_tanh" else "none")
    return F.linear(hidden, down, down_bias)
