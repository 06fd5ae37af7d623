"""The busiest rank and the bytes on a published model's real routes, with a placement, with lending, and with both.

`python benchmarks/granite.py` runs Granite 3.1 1B-A400M once over Python's own manual, and keeps its routes in build/.
The rest is counted by the planner that runs, for a training step in bf16 on nodes of 8 ranks. Nothing is timed:
`ms` prices those exact counts with the cost model, and `predicted_ms` is what `place` expects from the text it saw.
Placements are made from 16 sequences, and judged on 32 others. A rank's 4,096 tokens are 8 of those, drawn at random.
"""

import contextlib
import io
import json
import pydoc_data.topics
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import report

import moe_comm as mc
from moe_comm.cli import main
from moe_comm.collectives import all_to_all_seconds
from moe_comm.dispatch.lending.balancing import rows_by_source
from moe_comm.dispatch.lending.decision import Compute, choose_moves, to_slots, with_borrowed_slots
from moe_comm.dispatch.plan import Needs
from moe_comm.dispatch.planner import choose
from moe_comm.dispatch.wire import Wire
from moe_comm.kernels import select_kernels
from moe_comm.pricing.hardware import GPU
from moe_comm.tools.plan.cluster import TargetCluster

MODEL, CACHE = "ibm-granite/granite-3.1-1b-a400m-instruct", Path("build/granite-routes.pt")
SEQUENCES, LENGTH = 48, 512
EXPERTS, HIDDEN, FFN, TOP_K, TOKENS = 32, 1024, 512, 8, 4096
COMPUTE = Compute(3 * HIDDEN * FFN, torch.bfloat16, Needs(True, True, True))
WIRE = Wire(torch.bfloat16, HIDDEN, TOP_K, torch.float32)


def real_routes() -> torch.Tensor:
    """`[layers, sequences, tokens, k]`."""
    if not CACHE.exists():
        from transformers import AutoModel, AutoTokenizer

        model, seen = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16), []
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
    """The busiest rank's rows over the mean, the bytes of tokens and of weights and gradients, and the seconds."""
    ids = [choose(layout, batch, None, TOKENS).ids for batch in batches]
    loads = np.stack([np.bincount(own.ravel(), minlength=layout.physical_experts) for own in ids])
    nodes, kernels = layout.hierarchy.node_of_member, select_kernels(None, torch.device("cpu"))
    holds = np.array([np.bincount(held, minlength=EXPERTS) for held in layout.experts_by_rank])
    others = 1 - np.eye(layout.ranks)
    gradients, copies = holds @ holds.T * others * 2 * COMPUTE.expert_parameters, 0 * others
    if moves := choose_moves(layout, loads, COMPUTE, WIRE) if layout.may_lend else []:
        for expert, target, _ in moves:
            copies[expert // layout.experts_per_rank, target] += COMPUTE.work.copy_bytes
        layout, shares = with_borrowed_slots(layout, TOP_K), rows_by_source(loads, moves, nodes).T.tolist()
        ids = [to_slots(layout, kernels, *own, moves, share) for *own, share in zip(ids, loads, shares, strict=True)]
    ranks = torch.stack(ids).long() // layout.slots_per_rank
    visits = torch.zeros(layout.ranks, TOKENS, layout.ranks, dtype=torch.bool).scatter_(2, ranks, True)
    to_rank, to_node = visits.sum(1).numpy(), visits.unflatten(2, (-1, 8)).any(3).sum(1).numpy()
    inside, across = np.zeros((2, layout.ranks, layout.ranks))
    for source, target in np.ndindex(inside.shape):
        relay = target // 8 * 8 + source % 8
        across[source, relay] = to_node[source, target // 8]
        inside[relay, target] += to_rank[source, target]
    inside, across = (rows * others * 2 * HIDDEN for rows in (inside, across))

    busiest, links = ranks.ravel().bincount().max().item(), layout.hierarchy.links
    exchanges = [inside, across] * 4 + [gradients, others]  # The last is that of the counts.
    seconds = busiest * COMPUTE.work.row_seconds(GPU)
    seconds += sum(all_to_all_seconds(sent, nodes, links) for sent in exchanges)
    if moves:
        seconds += GPU.lending_seconds + max(
            all_to_all_seconds(copies, nodes, links), copies.max() / GPU.copy_bandwidth
        )
    return [busiest / (TOKENS * TOP_K), 4 * inside.sum(), 4 * across.sum(), (gradients + copies).sum(), seconds]


def place(seen, ranks, network, *options):
    """The placement, and what `moe-comm place` says of it. It gets the routes as vLLM would return them."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        np.save(f"{folder}/routes.npy", seen.flatten(1, 2).transpose(0, 1).numpy())
        job = f"--training --tokens {TOKENS} --hidden {HIDDEN} --ffn {FFN} --nodes {ranks // 8} --ranks-per-node 8"
        job += f" --expert-parallel {ranks} --no-fsdp"
        files = [f"{folder}/routes.npy", "--output", f"{folder}/placement.json"]
        main(["place", *files, *job.split(), "--across", network, "--json", *options])
        return list(mc.Placement.load(files[-1]).layers.values()), json.loads(output.getvalue())


routes = real_routes().int()
for ranks, network in [(8, "infiniband-ndr"), (16, "infiniband-ndr"), (16, "ethernet-100g"), (32, "infiniband-ndr")]:
    cluster, links = TargetCluster(ranks // 8, 8, ranks), mc.LinkProfile.preset(across_nodes=network)
    chosen, forced = (place(routes[:, :16], ranks, network, *options) for options in ([], ["--spare-slots", "1"]))
    placements = {
        "none": ([None] * len(routes), chosen[1]["contiguous"]),
        "chosen": (chosen[0], chosen[1]["placed"]),
        "one spare slot": (forced[0], forced[1]["placed"]),
    }
    for name, (maps, said) in placements.items():
        for rebalance in (False, None, True):
            config, luck, by_layer = mc.DispatchConfig(rebalance=rebalance), torch.Generator().manual_seed(0), []
            for layer, expert_map in zip(routes, maps, strict=True):
                batches = [layer[16 + torch.randperm(32, generator=luck)[:8]].flatten(0, 1) for _ in range(ranks)]
                by_layer.append(one_call(cluster.layout(0, EXPERTS, config, links, expert_map), batches))
            figures = np.array(by_layer)
            *sizes, seconds = figures[:, 1:].sum(0).tolist()
            report(
                ranks=ranks,
                network=network,
                placement=name,
                rebalance=rebalance,
                busiest=figures[:, 0].mean().item(),
                worst_layer=figures[:, 0].max().item(),
                **{f"{key}_gb": size / 1e9 for key, size in zip(("inside", "across", "weights"), sizes, strict=True)},
                added_memory=said["redundant_share"],
                ms=1e3 * seconds,
                **({"predicted_ms": 1e3 * said["total_seconds"]} if rebalance is None else {}),
            )
