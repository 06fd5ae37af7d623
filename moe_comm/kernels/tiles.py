"""The tiles of the fused GEMMs, by architecture and rows per expert. `moe-comm tune` can replace them."""

from typing import NamedTuple

import torch

from .gpu import Gpu
from .tuning import Tile, Tuning, dtype_name

#: Each size of batch has at most this many rows for each expert.
BATCHES = {"decode": 16, "small": 64, "large": 1 << 31}
#: The products with LoRA's factors: one that narrows rows, one that widens them and adds, and a factor's gradient.
THIN_KINDS = ("narrow", "add", "factor gradient")


class Problem(NamedTuple):
    """Describes one GEMM of a layer, apart from its number of rows."""

    kind: str  # "up", "plain", "down backward" or "weight gradient"; for LoRA's factors, one of `THIN_KINDS`
    dtype: torch.dtype
    shape: tuple[int, int]  # [k, n] of an expert's matrix, or [m, n] of its gradient

    def key(self, gpu: Gpu, batch: str) -> str:
        """Returns the name of this GEMM's tile in a tuning file."""
        # A file's keys name two dtypes, the product's and the rows'. Rows are always decoded before the GEMM.
        formats = f"{dtype_name(self.dtype)} from {dtype_name(self.dtype)}"
        return f"{gpu.name}, {self.kind}, {self.shape[0]} x {self.shape[1]}, {formats}, {batch}"


# Decoding is limited by reading the weights, so it wants many narrow programs with deep loads.
_DECODE = Tile(m=16, n=64, k=128, warps=4, stages=3, blocks_per_sm=2)
_SMALL = Tile(m=64, n=128, k=64, warps=8, stages=3, blocks_per_sm=1)
# An SM of sm86, sm89 or sm120 has 99 KB of shared memory, of sm80 163, and of sm90 and sm100 227.
_LARGE = {
    "any": Tile(m=128, n=128, k=32, warps=8, stages=4, blocks_per_sm=1),
    "sm80": Tile(m=128, n=128, k=64, warps=8, stages=4, blocks_per_sm=1),
    "sm90": Tile(m=128, n=256, k=64, warps=8, stages=4, blocks_per_sm=1),
}
# Narrower tiles are for kernels that also keep the activation's operands in registers.
_NARROWER = {
    "any": Tile(m=128, n=64, k=32, warps=8, stages=4, blocks_per_sm=1),
    "sm80": Tile(m=128, n=64, k=64, warps=8, stages=4, blocks_per_sm=1),
    "sm90": Tile(m=128, n=128, k=64, warps=8, stages=4, blocks_per_sm=1),
}
# Products with a factor are limited by reading the rows, so several small programs share an SM.
_THIN = Tile(m=64, n=128, k=64, warps=4, stages=4, blocks_per_sm=2)
_FP32 = Tile(m=64, n=64, k=32, warps=8, stages=2, blocks_per_sm=1)
_FAMILIES = {80: "sm80", 90: "sm90", 100: "sm90", 103: "sm90"}


def batch_of(rows_per_expert: float) -> str:
    return next(batch for batch, most in BATCHES.items() if rows_per_expert <= most)


def tile_for(problem: Problem, gpu: Gpu, batch: str, tuning: Tuning) -> Tile:
    return tuning.tiles.get(problem.key(gpu, batch)) or default_tile(problem, gpu, batch)


def default_tile(problem: Problem, gpu: Gpu, batch: str) -> Tile:
    if problem.dtype == torch.float32:
        return _FP32._replace(m=16, warps=4) if batch == "decode" else _FP32
    if batch == "decode" and problem.kind != "down backward":
        return _DECODE
    if problem.kind in THIN_KINDS:
        return _THIN
    if batch != "large":
        return _SMALL
    family = _FAMILIES.get(gpu.architecture, "any")
    # From sm100 on, the weight gradient's kernel reads its whole product back into registers.
    reads_product_back = problem.kind == "weight gradient" and gpu.architecture >= 100
    if problem.kind == "down backward" or reads_product_back:
        return _NARROWER[family]
    return _LARGE[family]
