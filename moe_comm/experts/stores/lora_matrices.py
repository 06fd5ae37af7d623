"""How the experts lie in the two matrices of one of PEFT's adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...dispatch.layout import Layout
from .base import Owner
from .stack import StackStore


class _MatrixStore(StackStore):
    """A matrix in which each expert has `rank` rows or columns. A rank without experts could not tell that number."""

    def __init__(self, layer: Owner, module: nn.Module, rank: int) -> None:
        super().__init__(layer, module)
        self._rank = rank

    def values_of_one_expert(self, parameter: Tensor) -> int:
        return self._rank * parameter.shape[1 - self.expert_dimension]

    def is_whole(self, value: Tensor, parameter: Tensor) -> bool:
        return value.numel() == self.values_of_one_expert(parameter) * self.layout.num_experts

    def _check_shape(self, name: str, parameter: Tensor, layout: Layout) -> None:
        """Does nothing, since PEFT has chosen the shape."""


class RowStore(_MatrixStore):
    """A matrix `[experts * rank, columns]`, with one expert after another."""

    def _experts_first(self, tensor: Tensor, experts: int) -> Tensor:
        return tensor.unflatten(0, (experts, -1 if experts else self._rank))

    def _has_one_index_each(self, part: Tensor, experts: int) -> bool:
        return self._rank == 1


class ColumnStore(_MatrixStore):
    """A matrix `[rows, rank * experts]`, whose columns take turns by expert. The whole is `[rows, rank, experts]`."""

    expert_dimension = 1
    _expert_dim = 2

    def _experts_first(self, tensor: Tensor, experts: int) -> Tensor:
        return self._in_shown_shape(tensor, experts).movedim(2, 0)

    def _joined(self, experts_first: Tensor) -> Tensor:
        return experts_first.movedim(0, 2).flatten(1).contiguous()

    def _in_shown_shape(self, part: Tensor, experts: int) -> Tensor:
        return part.unflatten(1, (-1 if experts else self._rank, experts))

    def _has_one_index_each(self, part: Tensor, experts: int) -> bool:
        return True

    def in_published_shape(self, whole: Tensor) -> Tensor:
        return whole.flatten(1)

    def _runs_over_experts(self, value: object, parameter: Tensor) -> bool:
        return isinstance(value, Tensor) and value.shape == parameter.shape

    def _is_whole_state(self, value: object, parameter: Tensor) -> bool:
        return (isinstance(value, Tensor) and value.dim() == 3) or super()._is_whole_state(value, parameter)

    def stacked_ids(self, parameter: Tensor) -> Sequence[int] | None:
        return None

    def empty_state(self, parameter: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor | None:
        if len(size) != 3:
            return None
        return self._shown(parameter.new_empty(size[0], size[1] * self._contiguous_count, dtype=dtype))
