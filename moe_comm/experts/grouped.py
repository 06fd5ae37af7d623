"""Two-layer MLPs as grouped GEMMs, with a hand-written backward pass.

The gate is applied before the down-projection. The backward pass then needs only the pre-activations and the rows that
arrived: it gathers and activates again, and no `[expert rows, hidden]` tensor is ever saved.

LoRA's factors take two steps in each product. A thin GEMM narrows the left operand by one factor, and the GEMM with the
weights adds that result times the other factor. The backward pass narrows with `b` where the forward pass did with `a`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Activation, ExpertInput
from ..kernels.packed_weights import PackedWeights
from ..kernels.packing import Packings
from ..kernels.projections import LowRank, Matrices, Projections
from .weights import AnyActivation, ExpertWeights, activate, activate_backward

_FACTORS = frozenset({"up_a", "up_b", "down_a", "down_b"})


class _Operands(NamedTuple):
    """The tensors from which one chunk's weight gradients are computed."""

    rows: ExpertInput
    grad: ExpertInput
    grad_pre: Tensor
    hidden: Tensor
    narrow: dict[str, Tensor]  # by factor: what that factor multiplies, `[expert rows, LoRA rank]`


class GroupedExperts:
    """Implements `LocalExperts` with all experts in each GEMM, so that the offsets stay on the device.

    Args:
        trainable: For each of the weights, whether it wants a gradient.
        scale: Multiplies the weights' gradients.
        packings: The formats of `up` and `down`, if they are packed.
        projections: Computes the products with the experts' matrices.
        thin_projections: Computes the thin products that biases and factors need. A user's GEMMs are spared those.
        is_aligned: Whether there is padding among each expert's rows, and not only after the last expert's.
        saves: Whether the backward pass wants the pre-activations.
    """

    def __init__(
        self,
        activation: AnyActivation,
        trainable: Sequence[bool],
        scale: float,
        weights: ExpertWeights,
        *,
        packings: Packings | None,
        projections: Projections,
        thin_projections: Projections,
        is_aligned: bool,
        saves: bool,
    ) -> None:
        self._activation = activation
        self._scale = scale
        self._weights = weights
        self._matrices: tuple[Matrices, Matrices] = weights.up, weights.down
        if packings is not None:
            self._matrices = PackedWeights(weights.up, packings.up), PackedWeights(weights.down, packings.down)
        self._projections = projections
        self._thin_projections = thin_projections
        self._is_aligned = is_aligned
        self._saves = saves
        self._grads: dict[str, Tensor | None] = dict.fromkeys(compress(ExpertWeights._fields, trainable))
        self._deferred: list[_Operands] = []

    def forward(self, rows: ExpertInput) -> tuple[Tensor, Tensor | None]:
        (up, down), (_, _, up_bias, down_bias, up_a, up_b, down_a, down_b) = self._matrices, self._weights
        activation = self._activation
        low_rank = None if up_a is None else self._low_rank(rows, None, up_a, up_b)
        if isinstance(activation, Activation):
            pre, hidden = self._projections.project_up(
                rows, up.mT, up_bias, activation, keeps_pre=self._saves, low_rank=low_rank
            )
        else:
            pre = self._pre_activations(rows, low_rank)
            hidden = activate(rows.kernels, activation, pre, rows.gates)
            if self._is_aligned:
                _clear_padding(rows, hidden)
        low_rank = None if down_a is None else self._low_rank(rows, hidden, down_a, down_b)
        return self._projections.project(rows, down.mT, hidden, down_bias, low_rank), pre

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
        (up, down), (_, _, _, down_bias, up_a, up_b, down_a, down_b) = self._matrices, self._weights
        activation = self._activation
        # Each term is named after its second factor, whose gradient needs the term's narrow operand.
        terms: dict[str, LowRank] = {}
        if up_a is not None and (activations is None or "up_b" in self._grads):
            terms["up_b"] = self._low_rank(rows, None, up_a, up_b)
        if down_b is not None:
            terms["down_a"] = self._low_rank(grad, None, down_b, down_a)
        pre = self._pre_activations(rows, terms.get("up_b")) if activations is None else activations
        if isinstance(activation, Activation):
            grad_pre, grad_gates, hidden = self._projections.project_down_backward(
                grad, down, activation, pre, terms.get("down_a")
            )
        else:
            grad_hidden = self._projections.project(grad, down, low_rank=terms.get("down_a"))
            grad_pre, grad_gates, hidden = activate_backward(rows.kernels, activation, grad_hidden, pre, rows.gates)
            if self._is_aligned:
                _clear_padding(rows, grad_pre, hidden)
        if down_bias is not None:
            grad_gates += self._thin_projections.project(grad, down_bias[:, :, None]).squeeze(1)
        if up_b is not None and (for_tokens or "up_a" in self._grads):
            terms["up_a"] = self._low_rank(rows, grad_pre, up_b, up_a)
        if down_a is not None and "down_b" in self._grads:
            terms["down_b"] = self._low_rank(rows, hidden, down_a, down_b)

        if self._grads:
            narrow = {name: term.narrow for name, term in terms.items()} if terms else {}
            self._deferred.append(_Operands(rows=rows, grad=grad, grad_pre=grad_pre, hidden=hidden, narrow=narrow))
        del pre, hidden  # Unless the weight gradients are deferred, this memory can serve the next GEMM.
        if is_last:
            del self._weights, self._matrices  # Borrowed weights are freed now, and not after the weight gradients.
        if not defer:
            self._add_weight_gradients(is_last)
        grad_rows = self._projections.project(rows, up, grad_pre, None, terms.get("up_a")) if for_tokens else None
        return grad_rows, grad_gates

    def weight_gradients(self) -> list[Tensor | None]:
        if self._deferred:
            self._add_weight_gradients(is_last=True)
        up, down, up_bias, down_bias, *factors = map(self._grads.get, ExpertWeights._fields)
        up_bias = None if up_bias is None else up_bias.squeeze(2)
        down_bias = None if down_bias is None else down_bias.squeeze(2)
        return [up, down, up_bias, down_bias, *factors]

    def _low_rank(self, rows: ExpertInput, left: Tensor | None, first: Tensor, second: Tensor | None) -> LowRank:
        """Returns the term `(left @ first.mT) @ second`. `left` has a row for each expert row, or is `rows`."""
        assert second is not None  # A projection has both factors or neither.
        return LowRank(self._thin_projections.narrow(rows, first, left), second.contiguous())

    def _pre_activations(self, rows: ExpertInput, low_rank: LowRank | None) -> Tensor:
        up, bias = self._matrices[0], self._weights.up_bias
        pre, _ = self._projections.project_up(rows, up.mT, bias, None, keeps_pre=True, low_rank=low_rank)
        assert pre is not None
        return pre

    def _add_weight_gradients(self, is_last: bool) -> None:
        for name, total in self._grads.items():
            pairs = _pairs(name, self._deferred)
            if name in _FACTORS:
                total = self._thin_projections.sum_factor_gradients(pairs, self._scale, total, is_last=is_last)
            else:
                projections = self._thin_projections if name.endswith("bias") else self._projections
                total = projections.sum_weight_gradients(
                    pairs, self._scale, total, rows_first=name.startswith("down"), is_last=is_last
                )
            self._grads[name] = total
        self._deferred = []


def _pairs(name: str, chunks: list[_Operands]) -> list[tuple[ExpertInput, Tensor]]:
    """Returns each chunk's two operands whose product is the gradient of the weight `name`. A bias has a column."""
    pairs = []
    for rows, grad, grad_pre, hidden, narrow in chunks:
        if name == "up":
            pairs.append((rows, grad_pre))
        elif name == "down":
            pairs.append((grad, hidden))
        elif name == "up_bias":
            held = len(rows.local) + (0 if rows.received is None else len(rows.received))
            pairs.append((replace(rows, local=hidden.new_ones(held, 1), received=None), grad_pre))
        elif name == "down_bias":
            pairs.append((grad, rows.gates[:, None].to(hidden.dtype)))
        elif name == "up_a":
            pairs.append((rows, narrow[name]))
        elif name == "down_b":
            pairs.append((grad, narrow[name]))
        else:
            in_order = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
            wide = grad_pre if name == "up_b" else hidden
            pairs.append((replace(rows, local=wide, received=None, gather_index=in_order), narrow[name]))
    return pairs


def _clear_padding(rows: ExpertInput, *tensors: Tensor) -> None:
    """A model's own activation may give NaN for a row of zeros, and a gate of 0 would not remove that."""
    for tensor in tensors:
        tensor.masked_fill_(rows.gather_index[:, None] < 0, 0)
