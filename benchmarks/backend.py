"""Granite 3.1 1B-A400M through `ep_implementation="moe_comm"`, beside stock transformers. It downloads 2.7 GB."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from common import benchmark, link_bytes, report
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import EPImplementationInterface

import moe_comm.hf  # noqa: F401  This registers the back end.
from moe_comm.tools.diagnostics.measure import largest, median_seconds


def load(topology, implementation, **settings):
    ranks = topology.world_size
    layout = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation=implementation)
    return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, distributed_config=layout, **settings)


def own_text(topology, sequences, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, length, length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(topology.rank))
    return rows[order[:sequences]].to(topology.device)


@torch.no_grad()
def equality(topology):
    """All layers, in fp32, against a whole model in each process."""
    ids, found = own_text(topology, 1, 64), []
    for build in (
        lambda: transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(
            topology.device
        ),
        lambda: load(topology, "moe_comm", dtype=torch.float32),
    ):
        model = build()
        found.append((model(ids).logits, model.generate(ids, min_new_tokens=16, max_new_tokens=16, do_sample=False)))
        del model
    (expected, expected_tokens), (logits, tokens) = found
    error = largest(((logits - expected).abs().max() / expected.abs().max()).item(), topology.device)
    report(logit_error=f"{error:.1e}", other_tokens=largest((tokens != expected_tokens).sum().item(), topology.device))


def speed(topology):
    """A whole training step of the first layers, in bf16."""
    ids, losses = own_text(topology, arguments.sequences, arguments.length), {}

    def step_of(implementation):
        model = load(topology, implementation, dtype=torch.bfloat16, num_hidden_layers=arguments.layers).train()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, foreach=False)

        def step():
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[implementation] = loss.item()

        return step

    # The last shows what the rest of the step takes: attention, the head, and the host's FSDP.
    EPImplementationInterface.register("no_experts", lambda *_, **__: lambda x, ids, gates: x * gates[:, :1])
    steps = {name: step_of(name) for name in ("all_to_all", "moe_comm", "no_experts")}
    seconds = median_seconds(steps, topology.device, rounds=arguments.rounds)
    for name, step in steps.items():
        sent = link_bytes(step, topology, arguments.interface) / 1e6 if topology.num_nodes > 1 else 0
        report(runner=name, seconds=seconds[name], mb_between_nodes=sent, loss=losses[name])
    report(speedup=seconds["all_to_all"] / seconds["moe_comm"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=("equality", "speed"))
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="or its folder, when offline")
parser.add_argument("--layers", type=int, default=6)
parser.add_argument("--sequences", type=int, default=2, help="for each rank")
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--interface", default="eth0", help="the network interface between nodes")
arguments = parser.parse_args()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
with benchmark() as job:
    {"equality": equality, "speed": speed}[arguments.what](job)
