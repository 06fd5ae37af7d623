"""Plugs GEMMs that need aligned rows into an MoE layer, and compares its results with those of the built-in GEMMs.

torchrun --nproc-per-node 2 examples/aligned_gemms.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import moe_comm as mc


class AlignedGemms(mc.Gemms):
    """Works on tiles of rows that each belong to one expert, as block-sparse and FP8 kernels do.

    Batched products stand in for such a kernel. They copy an expert's matrix for each tile, so they are not fast.
    """

    def __init__(self, tile_rows: int = 16) -> None:
        self.row_alignment = tile_rows

    def multiply(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        # The results of tiles that belong to no expert are not used, so any matrix will do for them.
        experts = self._expert_of_tile(rows, offsets).clamp(max=len(weights) - 1)
        return (self._tiles(rows) @ weights[experts]).flatten(0, 1)

    def weight_gradient(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        experts = self._expert_of_tile(left, offsets)
        dtype = torch.promote_types(left.dtype, torch.float32)
        products = self._tiles(left).to(dtype).mT @ self._tiles(right).to(dtype)
        # Tiles that belong to no expert may hold NaN. They are added to a spare matrix, which is left out.
        totals = products.new_zeros(len(offsets) + 1, *products.shape[1:])
        return totals.index_put_((experts,), products, accumulate=True)[:-1]

    def _tiles(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(rows) // self.row_alignment, self.row_alignment))

    def _expert_of_tile(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Returns each tile's expert, or the number of experts for a tile that lies after the last expert's rows."""
        # This check waits for the device. The layer guarantees the alignment, so a real kernel can leave it out.
        if len(rows) % self.row_alignment or (offsets % self.row_alignment).any():
            raise ValueError(
                f"{len(rows)} rows with offsets {offsets.tolist()} are not in tiles of {self.row_alignment}"
            )
        starts = torch.arange(0, len(rows), self.row_alignment, dtype=offsets.dtype, device=offsets.device)
        return torch.searchsorted(offsets, starts, right=True)


def output_and_gradients(gemm: mc.Gemms | None, topology: mc.Topology) -> dict[str, Tensor]:
    """Runs both passes of a small layer, whose weights and tokens are the same in every call."""
    torch.manual_seed(0)
    num_experts = 4 * topology.expert_parallel
    layer = mc.MoE(
        mc.TopKRouter(64, num_experts, top_k=2),
        mc.Experts(64, 32, num_experts, bias=True),
        dispatch=mc.DispatchConfig(gemm=gemm, chunks=2),
    )
    model = mc.parallelize(layer.to(topology.device), topology)
    torch.manual_seed(1 + topology.rank)
    x = torch.randn(100, 64, device=topology.device, requires_grad=True)
    y = model(x)
    y.square().sum().backward()
    tensors = {"x": x, **dict(layer.named_parameters())}
    return {"output": y.detach(), **{f"gradient of {name}": tensor.grad for name, tensor in tensors.items()}}


def compare(tile_rows: int) -> None:
    topology = mc.Topology()
    expected = output_and_gradients(None, topology)
    actual = output_and_gradients(AlignedGemms(tile_rows), topology)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if topology.rank == 0:
        for name in expected:
            print(f"{name:<40} differs by at most {(actual[name] - expected[name]).abs().max():.1e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tile-rows", type=int, default=16, help="the rows in a tile")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    compare(arguments.tile_rows)
    if dist.is_initialized():
        dist.destroy_process_group()
