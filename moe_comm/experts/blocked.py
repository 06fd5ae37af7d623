"""The steps of `grouped.py` for a CPU, which takes a few experts at a time, while their rows are in its cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import ExpertInput
from .blocks import Block, split_into_blocks
from .weights import AnyActivation, ExpertWeights, activate, activate_backward


class BlockedExperts:
    """See `grouped.GroupedExperts`. A bias is one more GEMM, with a single column."""

    def __init__(
        self, activation: AnyActivation, trainable: Sequence[bool], scale: float, weights: Sequence[Any]
    ) -> None:
        self._activation, self._weights, self._scale = activation, ExpertWeights(*weights), scale
        self._grads: dict[str, Tensor | None] = {
            name: None for name, wants in zip(ExpertWeights._fields, trainable, strict=False) if wants
        }
        self._deferred: list[Callable[[], None]] = []
        self._is_first_chunk = True

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor]:
        weights, down = self._weights, self._weights.down.mT
        out: Any = None
        pre: Any = None
        for block in split_into_blocks(rows):
            gates = rows.gates[block.rows]
            pre = self._project_up(block, rows, pre)
            out = block.gemm_into(out, activate(rows.kernels, self._activation, pre[block.rows], gates), down)
            if weights.down_bias is not None:
                out[block.rows] += block.gemm(gates[:, None].to(out.dtype), weights.down_bias[:, None])
        return out, pre

    def input_gradients(
        self,
        rows: ExpertInput,
        activations: Tensor | None,
        grad: ExpertInput,
        *,
        for_tokens: bool,
        defer: bool,
        is_last: bool,
    ) -> tuple[Tensor | None, Tensor]:
        weights, blocks, adds = self._weights, split_into_blocks(rows), not self._is_first_chunk
        self._is_first_chunk = False
        pre: Any = activations
        for block in blocks if activations is None else ():
            pre = self._project_up(block, rows, pre)
        grad_rows, grad_gates = None, torch.empty_like(rows.gates)
        for block in blocks:
            grad_out = grad.gather(block.rows)
            grad_pre, grad_gate, hidden = activate_backward(
                rows.kernels,
                self._activation,
                block.gemm(grad_out, weights.down),
                pre[block.rows],
                rows.gates[block.rows],
            )
            if weights.down_bias is not None:
                grad_gate += block.gemm(grad_out, weights.down_bias[:, :, None]).squeeze(1)
            grad_gates[block.rows] = grad_gate
            share = functools.partial(self._add_weight_gradients, adds, block, rows, grad_out, grad_pre, hidden)
            if defer:
                self._deferred.append(share)
            else:
                share()
            del share, grad_out, hidden  # Unless deferred, their memory can serve the next GEMM.
            if for_tokens:
                grad_rows = block.gemm_into(grad_rows, grad_pre, weights.up)
        if is_last:
            del self._weights  # Borrowed ones must not wait for the weight gradients.
        return grad_rows, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        while self._deferred:
            self._deferred.pop(0)()
        up, down, *biases = (self._grads.get(name) for name in ExpertWeights._fields)
        return [up, down, *(None if bias is None else bias.squeeze(2) for bias in biases)]

    def _project_up(self, block: Block, rows: ExpertInput, pre: Tensor | None) -> Tensor:
        pre = block.gemm_into(pre, rows.gather(block.rows), self._weights.up.mT)
        if self._weights.up_bias is not None:
            pre[block.rows] += block.gemm(_ones(pre[block.rows]), self._weights.up_bias[:, None])
        return pre

    def _add_weight_gradients(
        self, adds: bool, block: Block, rows: ExpertInput, grad_out: Tensor, grad_pre: Tensor, hidden: Tensor
    ) -> None:
        def add(name: str, left: Tensor, right: Callable[[], Tensor]) -> None:
            if name in self._grads:
                self._grads[name] = block.weight_gradient_into(self._grads[name], left, right(), self._scale, adds)

        add("down", grad_out, lambda: hidden)
        add("down_bias", grad_out, lambda: rows.gates[block.rows, None].to(grad_out.dtype))
        add("up", grad_pre, lambda: rows.gather(block.rows))
        add("up_bias", grad_pre, lambda: _ones(grad_pre))


def _ones(rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows), 1)
