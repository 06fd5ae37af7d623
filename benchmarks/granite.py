"""The busiest rank and the bytes on a published model's real routes, with a placement, with lending, and with both.

`python benchmarks/granite.py` runs Granite 3.1 1B-A400M once over Python's own manual, and keeps its routes in build/.
The rest is counted by the planner that runs, for a training step in bf16 on nodes of 8 ranks. Nothing is timed.
"""

import pydoc_data.topics
from pathlib import Path

import torch

MODEL, CACHE = "ibm-granite/granite-3.1-1b-a400m-instruct", Path("build/granite-routes.pt")
SEQUENCES, LENGTH = 48, 512


def real_routes() -> torch.Tensor:
    """`[layers, sequences, tokens, k]`."""
    if not CACHE.exists():
        from transformers import AutoModel, AutoTokenizer

        model, seen = AutoModel.from_pretrained(MODEL, dtype=torch.float32), []
        text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
        sequences = tokens.unfold(0, LENGTH, LENGTH)
        sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))[:SEQUENCES]]
        for layer in model.layers:
            layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].short()))
        with torch.no_grad():
            for sequence in sequences:
                model(sequence[None], use_cache=False)
        CACHE.parent.mkdir(exist_ok=True)
        torch.save(torch.stack(seen).unflatten(0, (SEQUENCES, -1)).transpose(0, 1), CACHE)
    return torch.load(CACHE)


real_routes()
