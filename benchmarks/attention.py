"""`python benchmarks/attention.py RANKS` runs attention and MoE layers under `accumulate_gradients`.

It compares the gradients with a plain loop's, and prints the time of both. cuDNN keeps its attention plans for each
thread, so backward passes on ever new threads would show as steps that take far longer than the plain loop's.
"""

import json
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_comm as mc
from moe_comm.tools.diagnostics.job import run_on_ranks
from moe_comm.tools.diagnostics.measure import median_seconds

ON_GPU = torch.cuda.is_available()
TOKENS, HEADS, HEAD_SIZE, DTYPE = (1024, 8, 128, torch.bfloat16) if ON_GPU else (8, 2, 8, torch.float32)
HIDDEN = HEADS * HEAD_SIZE


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN)
        self.projection = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.moe = mc.MoE(mc.TopKRouter(HIDDEN, 8, 2), mc.Experts(HIDDEN, HIDDEN // 2, 8))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.projection(self.norm(x)).unflatten(2, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.moe(x)


def compare() -> int:
    topology = mc.Topology()
    torch.manual_seed(0)
    model = mc.parallelize(nn.Sequential(Block(), Block()).to(topology.device, DTYPE), topology)
    torch.manual_seed(1 + topology.rank)
    batches = list(torch.randn(3, 1, TOKENS, HIDDEN, dtype=DTYPE, device=topology.device))

    def loss_of(batch: Tensor) -> Tensor:
        return model(batch).float().square().mean()

    def plain_loop() -> None:
        model.zero_grad()
        for batch in batches:
            loss_of(batch).backward()

    def accumulated() -> None:
        model.zero_grad()
        mc.accumulate_gradients(model, batches, loss_of)

    plain_loop()
    expected = [parameter.grad.float().clone() for parameter in model.parameters()]
    accumulated()
    pairs = zip(model.parameters(), expected, strict=True)
    difference = max(((parameter.grad - grad).norm() / grad.norm()).item() for parameter, grad in pairs)
    seconds = median_seconds({"plain_loop_ms": plain_loop, "accumulated_ms": accumulated}, topology.device, rounds=5)
    if topology.rank == 0:
        print(json.dumps({"gradient_difference": difference} | {name: 1e3 * took for name, took in seconds.items()}))
    assert difference < (2e-2 if ON_GPU else 1e-5), f"the gradients differ by {difference:.1e} in norm"
    return 0


if __name__ == "__main__":
    sys.exit(run_on_ranks(int(sys.argv[1]), 300, compare))
