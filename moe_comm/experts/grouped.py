"""The experts' feed-forward network on grouped rows, with a hand-written backward.

The gate weight is applied before the down-projection. Backward then needs only the pre-activations and the
rows that arrived: it gathers and activates again, and never keeps a `[rows, hidden]` tensor per choice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import Activation, Kernels, Permutation
from .gemm import Block, split_into_blocks

Gather = Callable[[Tensor], Tensor]
#: One that the kernels know, or any function of each row on its own.
AnyActivation = Activation | Callable[[Tensor], Tensor]


class ExpertWeights(NamedTuple):
    up: Tensor  # [experts, ffn, hidden], or [experts, 2 * ffn, hidden] if gated
    down: Tensor  # [experts, hidden, ffn]
    up_bias: Tensor | None = None  # [experts, ffn] or [experts, 2 * ffn]
    down_bias: Tensor | None = None  # [experts, hidden]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ExpertWeights":
        biases = [None if bias is None else function(bias) for bias in (self.up_bias, self.down_bias)]
        return ExpertWeights(function(self.up), function(self.down), *biases)


class WeightGrads:
    """The gradients of the weights that want one, times `scale`, added up over the chunks of a call."""

    def __init__(self, wanted: Sequence[bool], scale: float) -> None:
        self._totals: dict[str, Tensor | None] = {
            name: None for name, wants in zip(ExpertWeights._fields, wanted, strict=True) if wants
        }
        self._scale = scale

    def wants(self, name: str) -> bool:
        return name in self._totals

    def add(self, name: str, block: Block, left: Tensor, right: Tensor, first_chunk: bool) -> None:
        self._totals[name] = block.outer_into(self._totals[name], left, right, self._scale, not first_chunk)

    def result(self) -> list[Tensor | None]:
        up, down, *biases = (self._totals.get(name) for name in ExpertWeights._fields)
        return [up, down, *(None if bias is None else bias.squeeze(2) for bias in biases)]


class FeedForward:
    """The local experts, applied to the rows of one permutation. A bias is one more product, with a column."""

    def __init__(self, kernels: Kernels, activation: AnyActivation, weights: ExpertWeights, permutation: Permutation):
        assert permutation.gates is not None
        self._kernels, self._activation, self._weights = kernels, activation, weights
        self._rows, self._gates = permutation.gather_index, permutation.gates
        self._blocks = split_into_blocks(kernels, permutation)

    def forward(self, tokens: Gather) -> tuple[Tensor, Tensor]:
        """Each row's weighted result, and its pre-activations."""
        weights, down = self._weights, self._weights.down.mT
        out: Any = None
        pre: Any = None
        for block in self._blocks:
            gates = self._gates[block.rows]
            pre = self._project_up(block, tokens, pre)
            out = block.matmul_into(out, self._activate(pre[block.rows], gates), down)
            if weights.down_bias is not None:
                out[block.rows] += block.matmul(gates[:, None].to(out.dtype), weights.down_bias[:, None])
        return out, pre

    def pre_activations(self, tokens: Gather) -> Tensor:
        pre: Any = None
        for block in self._blocks:
            pre = self._project_up(block, tokens, pre)
        return pre

    def _project_up(self, block: Block, tokens: Gather, pre: Tensor | None) -> Tensor:
        pre = block.matmul_into(pre, tokens(self._rows[block.rows]), self._weights.up.mT)
        if self._weights.up_bias is not None:
            pre[block.rows] += block.matmul(_ones(pre[block.rows]), self._weights.up_bias[:, None])
        return pre

    def backward(
        self,
        grad_outputs: Gather,
        tokens: Gather,
        pre: Tensor,
        grads: WeightGrads,
        *,
        first_chunk: bool,
        for_tokens: bool,
        postponed: list[Callable[[], None]] | None,
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of each row, if `for_tokens`, and of its gate weight.

        The weights' own go into `grads`: at once, or by the jobs that this appends to `postponed`.
        """
        weights = self._weights
        grad_rows, grad_gates = None, torch.empty_like(self._gates)
        for block in self._blocks:
            grad = grad_outputs(self._rows[block.rows])
            grad_pre, grad_gate, hidden = self._activate_backward(
                block.matmul(grad, weights.down), pre[block.rows], self._gates[block.rows]
            )
            if weights.down_bias is not None:
                grad_gate += block.matmul(grad, weights.down_bias[:, :, None]).squeeze(1)
            grad_gates[block.rows] = grad_gate
            job = functools.partial(self._weight_grads, grads, first_chunk, block, tokens, grad, grad_pre, hidden)
            if postponed is None:
                job()
            else:
                postponed.append(job)
            del job, grad, hidden  # Unless postponed, their memory can serve the next product.
            if for_tokens:
                grad_rows = block.matmul_into(grad_rows, grad_pre, weights.up)
        return grad_rows, grad_gates

    def _activate(self, pre: Tensor, gates: Tensor) -> Tensor:
        if isinstance(self._activation, Activation):
            return self._kernels.activate(self._activation, pre, gates)
        return (self._activation(pre) * gates[:, None]).to(pre.dtype)

    def _activate_backward(self, grad: Tensor, pre: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(self._activation, Activation):
            return self._kernels.activate_backward(self._activation, grad, pre, gates)
        with torch.enable_grad():
            inputs = pre.detach().requires_grad_(), gates.detach().requires_grad_()
            hidden = self._activate(*inputs)
        grad_pre, grad_gates = torch.autograd.grad(hidden, inputs, grad)
        return grad_pre, grad_gates, hidden.detach()

    def _weight_grads(
        self,
        grads: WeightGrads,
        first_chunk: bool,
        block: Block,
        tokens: Gather,
        grad: Tensor,
        grad_pre: Tensor,
        hidden: Tensor,
    ) -> None:
        if grads.wants("down"):
            grads.add("down", block, grad, hidden, first_chunk)
        if grads.wants("down_bias"):
            grads.add("down_bias", block, grad, self._gates[block.rows, None].to(grad.dtype), first_chunk)
        if grads.wants("up"):
            grads.add("up", block, grad_pre, tokens(self._rows[block.rows]), first_chunk)
        if grads.wants("up_bias"):
            grads.add("up_bias", block, grad_pre, _ones(grad_pre), first_chunk)


def _ones(rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows), 1)
