"""The experts of `grouped.py` for a CPU, which takes a few experts at a time, while their rows are in its cache."""

import functools
import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from ..kernels import ExpertInput
from ..kernels.packed_weights import PackedWeights
from ..kernels.packing import Packings
from ..kernels.projections import Matrices
from .blocks import Block, split_into_blocks
from .weights import AnyActivation, ExpertWeights, activate, activate_backward


class BlockedExperts:
    """Implements `LocalExperts` block by block. A bias is one more GEMM, with a single column.

    LoRA's factors are thin GEMMs beside those with the matrices. Their gradients are never deferred, since they take
    too little time to hide an exchange, and their operands take as much memory as those of a whole matrix.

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
        self._up: Matrices = weights.up if packings is None else PackedWeights(weights.up, packings.up)
        self._down: Matrices = weights.down if packings is None else PackedWeights(weights.down, packings.down)
        self._grads: dict[str, Tensor | None] = dict.fromkeys(itertools.compress(ExpertWeights._fields, trainable))
        self._trains_base = any(trainable[:4])
        self._deferred: list[Callable[[], None]] = []
        self._is_first_chunk = True

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        weights, down_bias = self._weights, self._weights.down_bias
        out = pre = None
        for block in split_into_blocks(rows):
            gates = block.of(rows.gates)
            pre = self._project_up(block, rows, pre)
            hidden = activate(rows.kernels, self._activation, block.of(pre), gates)
            out = block.gemm_into(out, hidden, self._down.mT)
            if weights.down_a is not None and weights.down_b is not None:
                block.add_expanded(block.of(out), block.contract(hidden, weights.down_a), weights.down_b)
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
            grad_hidden = block.gemm(grad_out, self._down)
            if weights.down_a is not None and weights.down_b is not None:
                grad_thin = block.contract(grad_out, weights.down_b)
                block.add_expanded(grad_hidden, grad_thin, weights.down_a)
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
            if weights.down_a is not None:
                self._add_factor_gradients("down", adds, block, hidden, grad_thin, grad_out)
            if self._trains_base and defer:
                operands = block, rows, grad_out, grad_pre, hidden
                self._deferred.append(functools.partial(self._add_weight_gradients, adds, *operands))
            elif self._trains_base:
                self._add_weight_gradients(adds, block, rows, grad_out, grad_pre, hidden)
            del grad_out, hidden  # Unless the weight gradients are deferred, this memory can serve the next GEMM.

            if for_tokens:
                grad_rows = block.gemm_into(grad_rows, grad_pre, self._up)
            if weights.up_a is not None and weights.up_b is not None:
                grad_thin = block.contract(grad_pre, weights.up_b)
                if grad_rows is not None:
                    block.add_expanded(block.of(grad_rows), grad_thin, weights.up_a)
                if "up_a" in self._grads or "up_b" in self._grads:
                    self._add_factor_gradients("up", adds, block, rows.gather(block.rows), grad_thin, grad_pre)
        if is_last:
            # Borrowed weights are freed now, and not only after the weight gradients.
            del self._weights, self._up, self._down
        assert grad_gates is not None
        return grad_rows, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        while self._deferred:
            self._deferred.pop(0)()  # Each block's operands are freed as soon as they have been used.
        up, down, up_bias, down_bias, *factors = map(self._grads.get, ExpertWeights._fields)
        return [up, down, *[None if bias is None else bias.squeeze(2) for bias in (up_bias, down_bias)], *factors]

    def _project_up(self, block: Block, rows: ExpertInput, pre: Tensor | None) -> Tensor:
        """Fills in the block's rows of the pre-activations `pre`, which the first block allocates."""
        x, weights = rows.gather(block.rows), self._weights
        pre = block.gemm_into(pre, x, self._up.mT)
        if weights.up_a is not None and weights.up_b is not None:
            block.add_expanded(block.of(pre), block.contract(x, weights.up_a), weights.up_b)
        if weights.up_bias is not None:
            block.of(pre).add_(block.gemm(_column_of_ones(block.of(pre)), weights.up_bias[:, None]))
        return pre

    def _add_factor_gradients(
        self, projection: str, adds: bool, block: Block, x: Tensor, grad_thin: Tensor, grad_y: Tensor
    ) -> None:
        """Differentiates `y = thin @ b`, where `thin = x @ a.T` is cheap enough to be computed again."""
        a, b, grads = f"{projection}_a", f"{projection}_b", self._grads
        if a in grads:
            grads[a] = block.factor_gradient_into(grads[a], grad_thin, x, self._scale, adds)
        if b in grads:
            thin = block.contract(x, getattr(self._weights, a))
            grads[b] = block.factor_gradient_into(grads[b], thin, grad_y, self._scale, adds)

    def _add_weight_gradients(
        self, adds: bool, block: Block, rows: ExpertInput, grad_out: Tensor, grad_pre: Tensor, hidden: Tensor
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


def _column_of_ones(rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows), 1)
