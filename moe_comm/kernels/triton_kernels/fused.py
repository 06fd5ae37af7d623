"""The experts' matrix products in Triton."""

import torch
from torch import Tensor

from .. import torch_kernels
from ..expert_input import ExpertInput
from ..gemms import Gemms
from . import gemm, weight_gradient


class FusedGemms(Gemms):
    """A `Gemms` whose kernels can also gather and activate, so that it implements `Projections` by itself."""

    project_up = staticmethod(gemm.project_up)
    project = staticmethod(gemm.gemm)
    project_down_backward = staticmethod(gemm.project_down_backward)
    sum_weight_gradients = staticmethod(weight_gradient.weight_gradient)
    narrow = staticmethod(gemm.narrow)
    add_low_rank = staticmethod(gemm.add_low_rank)
    sum_factor_gradients = staticmethod(weight_gradient.factor_gradient)

    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        return self.project(_in_order(rows, offsets), weights, rows)

    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        chunks = [(_in_order(left, offsets), right)]
        return self.sum_weight_gradients(chunks, 1.0, None, rows_first=True, is_last=True)


def _in_order(rows: Tensor, offsets: Tensor) -> ExpertInput:
    """Describes rows that are already ordered by expert."""
    return ExpertInput(
        kernels=torch_kernels,
        local=rows,
        received=None,
        gather_index=torch.arange(len(rows), dtype=torch.int32, device=rows.device),
        offsets=offsets,
        gates=rows.new_ones(len(rows), dtype=torch.float32),
    )
