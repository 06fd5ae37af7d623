"""The example's loss, balance and bytes with each recipe.

python benchmarks/recipes.py
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/train_lm.py"
RECIPES = [
    "",
    "--balance none",
    "--balance bias",
    "--balance quantile",
    "--balance quantile --score sqrtsoftplus",
    "--activation clamped_swiglu",
    "--latent 32",
    "--init-std 0.02",
    "--optimizer muon",
    "--experts 15",
]


def output_of(*arguments: object) -> str:
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout


def measure(flags: str) -> tuple[str, str, float]:
    with tempfile.TemporaryDirectory() as trace:
        launch = "torch.distributed.run", "--standalone", "--nproc-per-node", 2
        log = output_of(*launch, EXAMPLE, "--trace", trace, *flags.split(), *sys.argv[1:])
        figures = json.loads(output_of("moe_comm", "report", trace, "--json"))
    loss, busiest = re.findall(r"loss ([\d.]+).* expert ([\d.]+)x", log)[-1]
    return loss, busiest, (figures["inter_node_bytes"] + figures["intra_node_bytes"]) / figures["steps"]


if __name__ == "__main__":
    print("| flags | loss | busiest expert over the mean | MB a step |\n|---|---|---|---|")
    for recipe in RECIPES:
        loss, busiest, size = measure(recipe)
        print(
            f"| {f'`{recipe}`' if recipe else 'none'} | {float(loss):.3f} | {busiest} | {size / 1e6:.2f} |", flush=True
        )
