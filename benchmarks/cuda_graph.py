"""`python benchmarks/cuda_graph.py RANKS` compares the manual's recipe for a CUDA graph with eager steps."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from moe_comm.tools.diagnostics.job import run_on_ranks

PAGE = Path(__file__).parent.parent / "docs/gpus.md"


def train(blocks: list[str], captures: bool) -> list[torch.Tensor]:
    """The losses of three steps on new tokens, and then the parameters."""
    names, losses = {}, []
    exec(blocks[0], names)
    if captures:
        exec(blocks[1], names)
    for _ in range(0 if captures else names["WARM_UP_STEPS"] + (not torch.cuda.is_available())):
        with torch.cuda.stream(names["stream"]):
            names["train_step"]()
    torch.cuda.synchronize()
    for step in range(3):
        tokens = torch.randn(names["x"].shape, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
        with torch.cuda.stream(names["stream"]):
            names["x"].copy_(tokens)
            if captures and torch.cuda.is_available():
                names["graph"].replay()
            else:
                names["loss"] = names["train_step"]()
            losses.append(names["loss"].float().cpu())
    if captures:
        names["graph"].reset()
    return [torch.stack(losses), *(parameter.detach().float().cpu() for parameter in names["model"].parameters())]


def compare() -> int:
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    # On a CPU these do nothing, so the step that would be captured runs once more instead.
    stand_ins = dict.fromkeys(("Stream", "stream", "current_stream", "synchronize", "CUDAGraph", "graph"), mock.DEFAULT)
    with nullcontext() if torch.cuda.is_available() else mock.patch.multiple(torch.cuda, **stand_ins):
        eager, replayed = train(blocks, captures=False), train(blocks, captures=True)
    torch.testing.assert_close(replayed, eager)
    if dist.get_rank() == 0:
        what = "Three replays" if torch.cuda.is_available() else "Nothing is captured on a CPU. The recipe's steps"
        print(f"{what} equal eager steps, with losses {replayed[0].tolist()}.")
    return 0


if __name__ == "__main__":
    sys.exit(run_on_ranks(int(sys.argv[1]), 300, compare))
