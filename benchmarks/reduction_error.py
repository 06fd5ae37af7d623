"""The relative error of a bf16 all-reduce against fp64: of one result, and of the mean of 64."""

import torch
from common import benchmark, report

from moe_comm.collectives import all_reduce

BF16 = torch.bfloat16
MODES = {
    "bf16 sums, native": {"algorithm": "native"},
    "bf16 sums, ring": {"algorithm": "ring"},
    "fp32 sums": {"wire_dtype": BF16},
    "fp32 sums, stochastic": {"wire_dtype": BF16, "stochastic_rounding": True},
}
REPEATS = 64

with benchmark() as topology:
    torch.manual_seed(topology.rank)
    tensor = torch.randn(1 << 16, device=topology.device).to(BF16)
    exact = all_reduce(tensor.double(), topology, algorithm="native")

    def error(result):
        return f"{((result.double() - exact).norm() / exact.norm()).item():.2e}"

    report(mode="the exact sum, rounded once", error=error(exact.to(BF16)))
    for mode, options in MODES.items():
        results = torch.stack([all_reduce(tensor.clone(), topology, **options) for _ in range(REPEATS)])
        report(mode=mode, error=error(results[0]), error_of_mean=error(results.double().mean(0)))
