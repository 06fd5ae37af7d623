"""The busiest rank and the bytes on a published model's real routes, with a placement, with lending, and with both.

`python benchmarks/granite.py` runs Granite 3.1 1B-A400M once over Python's own manual, and keeps its routes in build/.
The rest is counted by the planner that runs, for a training step in bf16 on nodes of 8 ranks. Nothing is timed.
Placements are made from 16 sequences, and judged on 32 others. A rank's 4,096 tokens are 8 of those, drawn at random.
"""

import pydoc_data.topics
from pathlib import Path

import numpy as np
import torch
from common import report

import moe_comm as mc
from moe_comm.dispatch.plan import Needs
from moe_comm.dispatch.planner import choose
from moe_comm.dispatch.rebalancing import Compute, choose_moves, to_slots, with_borrowed_slots
from moe_comm.kernels import select_kernels
from moe_comm.placement.balancing import rows_by_source
from moe_comm.placement.solver import place
from moe_comm.profiling.cluster import TargetCluster

MODEL, CACHE = "ibm-granite/granite-3.1-1b-a400m-instruct", Path("build/granite-routes.pt")
SEQUENCES, LENGTH = 48, 512
EXPERTS, HIDDEN, FFN, TOP_K, TOKENS = 32, 1024, 512, 8, 4096
COMPUTE = Compute(3 * HIDDEN * FFN, torch.bfloat16, Needs(True, True, True))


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


def one_call(layout, batches):
    """The busiest rank's rows over the mean, the bytes of tokens, and those of weights and their gradients."""
    ids = [choose(layout, batch, None, TOKENS).ids for batch in batches]
    loads = np.stack([np.bincount(own.ravel(), minlength=layout.physical_experts) for own in ids])
    nodes, kernels = layout.hierarchy.node_of_member, select_kernels(None, torch.device("cpu"))
    if moves := choose_moves(layout, loads, COMPUTE, TOP_K) if layout.may_lend else []:
        layout, shares = with_borrowed_slots(layout, TOP_K), rows_by_source(loads, moves, nodes).T.tolist()
        ids = [to_slots(layout, kernels, *own, moves, share) for *own, share in zip(ids, loads, shares, strict=True)]
    ranks = torch.stack(ids).long() // layout.slots_per_rank
    visits = torch.zeros(layout.ranks, TOKENS, layout.ranks, dtype=torch.bool).scatter_(2, ranks, True)
    source, target = torch.arange(layout.ranks)[:, None, None], torch.arange(layout.ranks)
    inside = (visits & (source % 8 != target % 8)).sum()
    across = (visits.unflatten(2, (-1, 8)).any(3) & (source // 8 != target[::8] // 8)).sum()
    instances = np.bincount(np.ravel(layout.experts_by_rank))
    redundant = (instances * (instances - 1)).sum() * 2 * COMPUTE.expert_parameters
    busiest = ranks.ravel().bincount().max() / (TOKENS * TOP_K)
    return [busiest, *(rows * 4 * 2 * HIDDEN for rows in (inside, across)), len(moves) * COMPUTE.copy_bytes + redundant]


routes, luck = real_routes().int(), torch.Generator().manual_seed(0)
for ranks in (8, 16):
    cluster, results = TargetCluster(ranks // 8, 8, ranks), {}
    for layer in routes:
        seen = layer[:16].flatten(0, 1).numpy()
        placed = place(np.bincount(seen.ravel(), minlength=EXPERTS), seen, cluster.node_of_member, None)
        batches = [layer[16 + torch.randperm(32, generator=luck)[:8]].flatten(0, 1) for _ in range(ranks)]
        for expert_map in (None, placed):
            for rebalance in (False, None, True):
                config = mc.DispatchConfig(rebalance=rebalance)
                layout = cluster.layout(0, EXPERTS, config, mc.LinkProfile.preset(), expert_map)
                results.setdefault((bool(expert_map), rebalance), []).append(one_call(layout, batches))
    for (is_placed, rebalance), by_layer in results.items():
        figures = np.array(by_layer, float)
        sizes = dict(zip(("inside_gb", "across_gb", "weights_gb"), (figures[:, 1:].sum(0) / 1e9).tolist(), strict=True))
        busiest = {"busiest": figures[:, 0].mean().item(), "worst_layer": figures[:, 0].max().item()}
        report(ranks=ranks, placed=is_placed, rebalance=rebalance, **busiest, **sizes)
