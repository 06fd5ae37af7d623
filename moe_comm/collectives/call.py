"""The arguments of one collective, and the checks on them."""

from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from .._util.validation import require_one_of
from ..comm.groups import Group
from ..pricing.algorithms import ALGORITHMS

_SUMMABLE = (
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
)


@dataclass(frozen=True)
class Call:
    collective: str
    algorithm: str = "auto"
    op: str = "sum"
    root: int = 0
    wire_dtype: torch.dtype | None = None
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        require_one_of(f"the algorithm of {self.collective}", self.algorithm, ("auto", *ALGORITHMS[self.collective]))
        require_one_of("op", self.op, ("sum", "avg", "min", "max"))
        require_one_of("wire_dtype", self.wire_dtype, (None, torch.bfloat16))
        if self.wire_dtype is not None and self.algorithm == "native":
            raise ValueError("the native algorithm sums in the dtype that it sends: with wire_dtype, use 'auto'")
        if self.stochastic_rounding and self.wire_dtype is None:
            raise ValueError("stochastic_rounding needs wire_dtype=torch.bfloat16")

    @property
    def reduces(self) -> bool:
        return "reduce" in self.collective

    def check(self, tensor: Tensor, group: Group) -> None:
        name = self.collective
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or hasattr(tensor, "to_local"):
            kind = tensor.layout if type(tensor) is Tensor else type(tensor).__name__
            raise ValueError(f"{name} takes a plain, dense tensor, not {kind}")
        if not isinstance(self.root, Integral) or not 0 <= int(self.root) < group.size:
            raise ValueError(f"{name}: root must be from 0 to {group.size - 1}, not {self.root!r}")
        if self.reduces:
            require_one_of(f"the dtype in {name}", tensor.dtype, _SUMMABLE)
        if not tensor.is_floating_point() and (self.op == "avg" or self.wire_dtype is not None):
            raise ValueError(f"{name}: op='avg' and wire_dtype need floating point, not {tensor.dtype}")
        if name in ("reduce_scatter", "all_to_all") and tensor.ndim == 0:
            raise ValueError(f"{name} splits the first dimension, and this tensor has none")
