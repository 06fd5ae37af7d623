"""The usual way to run an MoE layer, to compare with: sort by expert, all-to-all, and `grouped_mm`."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...comm.groups import Group
from ...layer.moe import MoE
from ...routing.losses import expert_counts
from ...routing.routing import Routing


class PlainPlan:
    """Sends a token once for each of its experts, and waits for each exchange at once."""

    def __init__(self, routing: Routing, num_experts: int, group: Group) -> None:
        self._group = group
        self._gates = routing.weights
        self._by_expert = routing.expert_ids.flatten().argsort(stable=True)
        sent = received = rearrange(expert_counts(routing.expert_ids, num_experts), "(r e) -> r e", r=group.size)
        if group.size > 1:
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=group.process_group)
            self._send, self._receive = torch.stack([sent.sum(1), received.sum(1)]).tolist()
            local = torch.arange(sent.shape[1], device=sent.device).repeat(group.size)
            experts = local.repeat_interleave(received.flatten(), output_size=sum(self._receive))
            self._by_local_expert = experts.argsort(stable=True)
        self.ends = received.sum(0).cumsum(0).int()

    def dispatch(self, x: Tensor) -> Tensor:
        """Returns the rows of this rank's experts, ordered by expert. `ends` says where each expert's rows end."""
        rows = x.index_select(0, self._by_expert // self._gates.shape[1])
        if self._group.size == 1:
            return rows
        return _AllToAll.apply(rows, self._send, self._receive, self._group).index_select(0, self._by_local_expert)

    def combine(self, rows: Tensor) -> Tensor:
        """Returns each token's sum of the experts' results `rows`, times their gates."""
        if self._group.size > 1:
            rows = torch.empty_like(rows).index_copy_(0, self._by_local_expert, rows)
            rows = _AllToAll.apply(rows, self._receive, self._send, self._group)
        rows = torch.empty_like(rows).index_copy_(0, self._by_expert, rows)
        by_token = rearrange(rows, "(t k) h -> t k h", k=self._gates.shape[1])
        return (by_token * self._gates[:, :, None].to(rows.dtype)).sum(1)


def plain_forward(layer: MoE, x: Tensor) -> Tensor:
    """Computes `layer(x)` the usual way, for `[tokens, hidden]`, with the layer's router and SwiGLU experts."""
    weights = layer.stacked()
    plan = PlainPlan(layer.router(x), layer.num_experts, layer.layout.hierarchy.flat)
    gate, up = F.grouped_mm(plan.dispatch(x), weights.up.mT, offs=plan.ends).chunk(2, dim=1)
    return plan.combine(F.grouped_mm(F.silu(gate) * up, weights.down.mT, offs=plan.ends))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.reverse = receive, send, group
        out = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), receive, send, group=group.process_group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
