"""What the two GEMM kernels share: the product of two tiles, and the order in which tiles are taken."""

import torch
import triton
import triton.language as tl

from ..tuning import Tile
from .launching import INTERPRETED

#: How 16-bit tiles are multiplied. The interpreter has no arithmetic in bf16.
HALF_PRECISION = "ieee" if INTERPRETED else "half"


@triton.jit
def _rounded_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores cut the last 13 bits off, which would shrink every product."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32":
        a, b = _rounded_to_tf32(a), _rounded_to_tf32(b)
    if PRECISION == "half":
        total = tl.dot(a, b, total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def tile_of(number: tl.tensor, tiles_down: int, tiles_across: int) -> tuple[tl.tensor, tl.tensor]:
    """Walks the output in bands of eight tiles, so that programs that run together share operands in L2."""
    top = number // (8 * tiles_across) * 8
    height = tl.minimum(tiles_down - top, 8)
    within = number % (8 * tiles_across)
    return top + within % height, within // height


@triton.jit
def halves_of(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def quarters_of(tile: tl.tensor) -> tl.tuple:
    """Cuts a tile in four, from left to right. An epilogue's other operands fit in registers only then."""
    left, right = halves_of(tile)
    return halves_of(left) + halves_of(right)


def fp32_precision() -> str:
    """Returns how fp32 tiles are multiplied under torch's present setting."""
    if torch.version.hip:
        return "ieee"
    # Three TF32 products come within a few bits of fp32. The scalar form reads shared memory with bank conflicts.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def compile_options(precision: str, tile: Tile) -> dict[str, object]:
    # Left to guess, ptxas spills a few registers to make room for a second block that the grid does not have.
    registers = {} if torch.version.hip else {"maxnreg": min(65536 // (32 * tile.warps * tile.blocks_per_sm), 255)}
    return {"PRECISION": precision, "num_warps": tile.warps, "num_stages": tile.stages, **registers}
