"""Loading the experts' weights by the tensor memory accelerator (TMA), which GPUs have from sm90 on.

One instruction then copies a whole tile, with zeros beyond the matrix, and the loop computes no addresses for it.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

#: A smaller matrix is only a few tiles, which would not repay the setting up.
_LEAST_K, _LEAST_N = 128, 256


def describe_weights(
    dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], block_k: int, block_n: int, halves: int
) -> TensorDescriptor | None:
    """Describes weights `[experts, k, n]` for `load_weights`, or returns None if TMA does not suit them.

    The descriptor holds no memory, so it can be kept. Each launch gets a copy that points to its weights.

    Args:
        halves: 2 if a tile takes the same columns from both halves of a matrix, and otherwise 1.
    """
    experts, k, n = shape
    if experts == 0 or k < _LEAST_K or n < _LEAST_N:
        return None
    if strides[1] == 1 and halves == 2:
        sizes, block = [experts, 2, n // 2, k], [1, 2, block_n // 2, block_k]
        steps = [strides[0], n // 2 * strides[2], strides[2], 1]
    elif strides[1] == 1:
        sizes, block, steps = [experts, n, k], [1, block_n, block_k], [strides[0], strides[2], 1]
    elif strides[2] == 1 and halves == 1:  # Two halves side by side would have to pass through registers.
        sizes, block, steps = [experts, k, n], [1, block_k, block_n], list(strides)
    else:
        return None
    if any(step == 0 or step * dtype.itemsize % 16 for step in steps[:-1]):
        return None
    return TensorDescriptor(torch.empty(0, dtype=dtype, device="meta"), sizes, steps, block)


@triton.jit
def load_weights(
    descriptor: tl.tensor_descriptor,
    expert: tl.tensor,
    top: tl.tensor,
    column_tile: tl.tensor,
    K_IS_DENSE: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns a tile `[BLOCK_K, BLOCK_N]` of an expert's matrix, whose first row is `top`."""
    left = column_tile * (BLOCK_N // HALVES)
    if K_IS_DENSE:
        loaded = descriptor.load([expert, 0, left, top] if HALVES == 2 else [expert, left, top])
        tile = tl.trans(tl.reshape(loaded, (BLOCK_N, BLOCK_K)))
    else:
        tile = tl.reshape(descriptor.load([expert, top, left]), (BLOCK_K, BLOCK_N))
    return tile
