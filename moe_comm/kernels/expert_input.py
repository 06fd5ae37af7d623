"""What dispatch hands to the experts."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .interface import Kernels


@dataclass(slots=True)
class ExpertInput:
    """A rank's rows as they lie in memory, and the order in which its experts take them. Nothing is gathered yet.

    An expert row is a pair of a token and one of this rank's experts. In the backward pass, rows are gradients.
    """

    kernels: Kernels
    local: Tensor  # [tokens, hidden]: this rank's tokens
    received: Tensor | None  # [received rows, hidden], in the wire's format
    gather_index: Tensor  # [expert rows]: into this rank's tokens followed by `received`, or -1 for padding
    offsets: Tensor  # [local experts]: the expert row after each expert's last
    gates: Tensor  # [expert rows]
    even_load: int | None = None  # under padded dispatch, the expert rows that even routing would bring
    #: The fused GEMMs keep `received` here once they have converted it to the tokens' dtype, for the rest of the pass.
    decoded: Tensor | None = field(default=None, init=False)

    def gather(self, expert_rows: slice | None = None) -> Tensor:
        """Returns a copy of all or some expert rows, in the tokens' dtype, with zeros for padding."""
        index = self.gather_index if expert_rows is None else self.gather_index[expert_rows]
        out = self.local.new_empty(index.shape[0], self.local.shape[1])
        self.kernels.gather(self.local, self.received, index, out)
        return out


def dense_rows(tensor: Tensor) -> Tensor:
    """Returns `tensor` with the unit stride along a row that kernels need, which the gradient of a `sum` lacks."""
    return tensor if tensor.stride(1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
