"""The tiles of the fused GEMMs, by architecture and rows per expert. `moe-comm tune` can replace them."""

from typing import NamedTuple

import torch

from .gpu import Gpu
from .tuning import Tile, dtype_name, stored_tuning

#: The most rows per expert of each size of batch, the last of which takes all the rest.
BATCHES = {"decode": 16, "small": 64, "large": 1 << 31}


class Problem(NamedTuple):
    """One GEMM of a layer, whatever its rows."""

    kind: str  # "up", "plain", "down backward" or "weight gradient"
    dtype: torch.dtype
    received: torch.dtype  # of the rows that it gathers from other ranks, with uint8 for FP8
    shape: tuple[int, int]  # [k, n] of an expert's matrix, or [m, n] of its gradient

    def key(self, gpu: Gpu, batch: str) -> str:
        formats = f"{dtype_name(self.dtype)} from {dtype_name(self.received)}"
        return f"{gpu.name}, {self.kind}, {self.shape[0]} x {self.shape[1]}, {formats}, {batch}"


# Decoding is limited by reading the weights, so it wants many narrow programs with deep loads.
_DECODE, _SMALL = Tile(16, 64, 128, 4, 3, 2), Tile(64, 128, 64, 8, 3, 1)
# An SM of sm86, sm89 or sm120 has 99 KB of shared memory, of sm80 163, and of sm90 and sm100 227.
_LARGE = {
    "any": Tile(128, 128, 32, 8, 4, 1),
    "sm80": Tile(128, 128, 64, 8, 4, 1),
    "sm90": Tile(128, 256, 64, 8, 3, 1),
}
# These hold more than the product in registers: the activation's operands, or rows that they convert.
_NARROWER = {
    "any": Tile(128, 64, 32, 8, 4, 1),
    "sm80": Tile(128, 64, 64, 8, 4, 1),
    "sm90": Tile(128, 128, 64, 8, 4, 1),
}
_FP32 = Tile(64, 64, 32, 8, 2, 1)


def batch_of(rows_per_expert: float) -> str:
    return next(batch for batch, most in BATCHES.items() if rows_per_expert <= most)


def tile_for(problem: Problem, gpu: Gpu, batch: str) -> Tile:
    return stored_tuning().tiles.get(problem.key(gpu, batch)) or default_tile(problem, gpu, batch)


def default_tile(problem: Problem, gpu: Gpu, batch: str) -> Tile:
    if problem.dtype == torch.float32:
        return _FP32._replace(m=16, warps=4) if batch == "decode" else _FP32
    family = {80: "sm80", 90: "sm90", 100: "sm90", 103: "sm90"}.get(gpu.architecture, "any")
    is_heavy = problem.kind == "down backward" or problem.received != problem.dtype
    is_heavy |= problem.kind == "weight gradient" and gpu.architecture >= 100  # It reads its product back whole.
    if batch == "large":
        return (_NARROWER if is_heavy else _LARGE)[family]
    return _DECODE if batch == "decode" and problem.kind != "down backward" else _SMALL
