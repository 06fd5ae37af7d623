"""The public seam between the experts and their matrix products, and the checks on a user's implementation."""

import weakref
from abc import abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from .._util.validation import require_positive_int


class Gemms(Protocol):
    """The matrix products of stacked experts. Pass an object with these members as `DispatchConfig(gemm=...)`.

    Write `multiply` and `weight_gradient`. The layer does the rest of both passes: it gathers the rows, and applies the
    biases, the activation and the router's weights. Your class may inherit from this one, but need not.

    Both methods get rows that are ordered by expert, and `offsets`, an int32 tensor `[experts]` on the rows' device.
    Expert `e` has the rows from `offsets[e - 1]` up to `offsets[e]`, and the first expert's rows start at 0. Any expert
    may have no rows, and so may all of them, but no tensor is empty. Rows from `offsets[-1]` on belong to no expert,
    and may hold anything, even NaN.

    All floats in a call have one dtype, which is the tokens', or autocast's. The methods run without autograd and
    without autocast. They must leave their arguments unchanged, and return a new tensor, which the layer may keep and
    change. One object may serve many layers, and the number of experts may differ from call to call.
    """

    row_alignment: int = 1
    """Every offset, and the number of rows in a call, is a multiple of this number. The layer pads each expert's rows
    with finite values, which add nothing to any output or gradient."""

    @abstractmethod
    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor, /) -> Tensor:
        """Multiplies each expert's rows by that expert's matrix. Both passes call it, for both projections.

        Args:
            rows: A contiguous tensor `[rows, k]`.
            weights: A dense tensor `[experts, k, n]`. It is often a transposed view, so do not rely on its strides.
            offsets: The end of each expert's rows.

        Returns:
            A tensor `[rows, n]` in the dtype of `rows`. Its rows from `offsets[-1]` on may hold anything.
        """

    @abstractmethod
    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor, /) -> Tensor:
        """Computes `left.T @ right` for each expert, over that expert's rows. It is not called for frozen weights.

        Args:
            left: A contiguous tensor `[rows, m]`.
            right: A contiguous tensor `[rows, n]`.
            offsets: The end of each expert's rows.

        Returns:
            A tensor `[experts, m, n]` in the dtype of `left`, with zeros for an expert that has no rows. For 16-bit
            operands, it may also be in fp32.
        """


_METHODS = {"multiply": "rows, weights, offsets", "weight_gradient": "left, right, offsets"}


def require_gemms(gemms: object) -> None:
    """Raises unless `gemms` is an object with the members of `Gemms`."""
    if isinstance(gemms, type):
        raise TypeError(f"gemm must be an object, not a class: pass gemm={gemms.__name__}()")
    name = type(gemms).__name__
    for method, arguments in _METHODS.items():
        if not callable(getattr(gemms, method, None)):
            raise TypeError(f"gemm must be a name or a moe_comm.Gemms, but {name} has no method {method}({arguments})")
    if not hasattr(gemms, "row_alignment"):
        raise TypeError(f"gemm needs a row_alignment, but {name} has none: set it to 1 if rows may start anywhere")
    require_positive_int(**{f"{name}.row_alignment": gemms.row_alignment})


#: The memory of the results that users' GEMMs have returned, for as long as it lives.
_returned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class CheckedGemms:
    """Calls a user's `Gemms`, and checks each result before a kernel reads it by its address."""

    def __init__(self, gemms: Gemms) -> None:
        self._gemms = gemms
        self.row_alignment = gemms.row_alignment

    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        if len(rows) == 0:
            return rows.new_empty(0, weights.shape[2])
        with torch.no_grad():
            result = self._gemms.multiply(rows.contiguous(), weights, offsets)
        return self._checked("multiply", result, [len(rows), weights.shape[2]], [rows.dtype], rows.device)

    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        shape = [len(offsets), left.shape[1], right.shape[1]]
        if len(left) == 0:
            return left.new_zeros(shape)
        with torch.no_grad():
            result = self._gemms.weight_gradient(left.contiguous(), right.contiguous(), offsets)
        dtypes = [left.dtype, torch.float32] if left.itemsize < 4 else [left.dtype]
        return self._checked("weight_gradient", result, shape, dtypes, left.device)

    def _checked(
        self, method: str, result: object, shape: list[int], dtypes: list[torch.dtype], device: torch.device
    ) -> Tensor:
        name = f"{type(self._gemms).__name__}.{method}"
        if not isinstance(result, Tensor):
            raise TypeError(f"{name} must return a tensor, but returned {type(result).__name__}")
        if list(result.shape) != shape or result.dtype not in dtypes or result.device != device:
            raise ValueError(
                f"{name} must return shape {shape} in {' or '.join(map(str, dtypes))} on {device}, "
                f"but returned shape {list(result.shape)} in {result.dtype} on {result.device}"
            )
        if result.untyped_storage() in _returned:
            raise ValueError(
                f"{name} returned the memory of an earlier result, which the layer may still need: "
                "return a new tensor, or a clone of your buffer"
            )
        _returned.add(result.untyped_storage())
        return result.contiguous()
