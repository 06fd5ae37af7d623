"""The experts of `grouped.py` for a CPU, which takes a few experts at a time, while their rows are in its cache."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..kernels import ExpertInput
from ..kernels.packing import Packings, decode
from .blocks import Block, split_into_blocks
from .weights import AnyActivation, ExpertWeights, activate, activate_backward


class BlockedExperts:
    """Implements `LocalExperts` block by block. A bias is one more GEMM, with a single column.

    Args:
        trainable: For each of the weights, whether it wants a gradient.
        scale: Multiplies the weights' gradients.
    """

    def __init__(
        self,
        activation: AnyActivation,
        trainable: Sequence[bool],
        scale: float,
        weights: ExpertWeights,
        packings: Packings | None,
    ) -> None:
        self._activation = activation
        self._scale = scale
        self._weights = weights
        self._packings = packings
        self._grads: dict[str, Tensor | None] = dict.fromkeys(itertools.compress(ExpertWeights._fields, trainable))
        self._deferred: list[Callable[[], None]] = []
        self._is_first_chunk = True

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        weights, down_bias = self._weights, self._weights.down_bias
        out = pre = None
        for block in split_into_blocks(rows):
            gates = block.of(rows.gates)
            pre = self._project_up(block, rows, pre)
            hidden = activate(rows.kernels, self._activation, block.of(pre), gates)
            out = block.gemm_into(out, hidden, self._matrices("down", hidden).mT)
            if weights.down_a is not None and weights.down_b is not None:
                block.of(out).add_(block.gemm(block.gemm(hidden, weights.down_a.mT), weights.down_b))
            if down_bias is not None:
                block.of(out).add_(block.gemm(gates[:, None].to(out.dtype), down_bias[:, None]))
        assert out is not None  # There is always a block, even if it has no rows.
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
        weights = self._weights
        blocks = split_into_blocks(rows)
        adds = not self._is_first_chunk
        self._is_first_chunk = False
        pre = activations
        if activations is None:
            for block in blocks:
                pre = self._project_up(block, rows, pre)
        assert pre is not None

        grad_rows = grad_gates = None
        for block in blocks:
            grad_out = grad.gather(block.rows)
            grad_hidden = block.gemm(grad_out, self._matrices("down", grad_out))
            if weights.down_a is not None and weights.down_b is not None:
                grad_hidden += block.gemm(block.gemm(grad_out, weights.down_b.mT), weights.down_a)
            grad_pre, grad_gate, hidden = activate_backward(
                rows.kernels,
                self._activation,
                grad_hidden,
                block.of(pre),
                block.of(rows.gates),
            )
            if weights.down_bias is not None:
                grad_gate += block.gemm(grad_out, weights.down_bias[:, :, None]).squeeze(1)
            grad_gates = block.put_into(grad_gates, grad_gate)
            if defer:
                operands = weights[4:], block, rows, grad_out, grad_pre, hidden
                self._deferred.append(functools.partial(self._add_weight_gradients, adds, *operands))
            else:
                self._add_weight_gradients(adds, weights[4:], block, rows, grad_out, grad_pre, hidden)
            del grad_out, hidden  # Unless the weight gradients are deferred, this memory can serve the next GEMM.
            if for_tokens:
                grad_rows = block.gemm_into(grad_rows, grad_pre, self._matrices("up", grad_pre))
                if weights.up_a is not None and weights.up_b is not None:
                    block.of(grad_rows).add_(block.gemm(block.gemm(grad_pre, weights.up_b.mT), weights.up_a))
        if is_last:
            del self._weights  # Borrowed weights are freed now, and not only after the weight gradients.
        assert grad_gates is not None
        return grad_rows, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        while self._deferred:
            self._deferred.pop(0)()  # Each block's operands are freed as soon as they have been used.
        up, down, up_bias, down_bias, *factors = map(self._grads.get, ExpertWeights._fields)
        return [up, down, *[None if bias is None else bias.squeeze(2) for bias in (up_bias, down_bias)], *factors]

    def _matrices(self, name: str, like: Tensor) -> Tensor:
        stack = getattr(self._weights, name)
        if self._packings is None:
            return stack
        packing = getattr(self._packings, name)
        out = like.new_empty(len(stack), packing.rows, packing.columns)
        decode(stack, packing, out)
        return out

    def _project_up(self, block: Block, rows: ExpertInput, pre: Tensor | None) -> Tensor:
        """Fills in the block's rows of the pre-activations `pre`, which the first block allocates."""
        x, weights = rows.gather(block.rows), self._weights
        pre = block.gemm_into(pre, x, self._matrices("up", x).mT)
        if weights.up_a is not None and weights.up_b is not None:
            block.of(pre).add_(block.gemm(block.gemm(x, weights.up_a.mT), weights.up_b))
        if self._weights.up_bias is not None:
            block.of(pre).add_(block.gemm(_column_of_ones(block.of(pre)), self._weights.up_bias[:, None]))
        return pre

    def _add_weight_gradients(
        self,
        adds: bool,
        factors: Any,
        block: Block,
        rows: ExpertInput,
        grad_out: Tensor,
        grad_pre: Tensor,
        hidden: Tensor,
    ) -> None:
        def add(name: str, left: Tensor, right: Tensor) -> None:
            self._grads[name] = block.weight_gradient_into(self._grads[name], left, right, self._scale, adds)

        if "down" in self._grads:
            add("down", grad_out, hidden)
        if "down_bias" in self._grads:
            add("down_bias", grad_out, block.of(rows.gates)[:, None].to(grad_out.dtype))
        if "up" in self._grads:
            add("up", grad_pre, rows.gather(block.rows))
        if "up_bias" in self._grads:
            add("up_bias", grad_pre, _column_of_ones(grad_pre))
        up_a, up_b, down_a, down_b = factors
        if "up_a" in self._grads:
            add("up_a", block.gemm(grad_pre, up_b.mT), rows.gather(block.rows))
        if "up_b" in self._grads:
            add("up_b", block.gemm(rows.gather(block.rows), up_a.mT), grad_pre)
        if "down_a" in self._grads:
            add("down_a", block.gemm(grad_out, down_b.mT), hidden)
        if "down_b" in self._grads:
            add("down_b", block.gemm(hidden, down_a.mT), grad_out)


def _column_of_ones(rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows), 1)
