"""A whole training step with and without `accumulate_gradients`, beside the least time that it could take.

That limit is the larger of two: the same work with no communication, and the bytes over the link's rate.
"""

import argparse
import functools

import torch
from common import benchmark, link_bytes, report
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import moe_comm as mc
from moe_comm.tools.diagnostics.measure import median_seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mbit", type=float, help="the rate of the link between two nodes, if they are slow")
parser.add_argument("--interface", default="eth0")
for name, default in {"layers": 4, "hidden": 512, "ffn": 128, "experts": 32, "top-k": 4, "tokens": 512}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--micro-batches", type=int, default=8)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()


def build():
    torch.manual_seed(0)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), options.hidden // 64)
    experts = {
        "moe_intermediate_size": options.ffn,
        "num_experts": options.experts,
        "num_experts_per_tok": options.top_k,
    }
    config = Qwen3MoeConfig(
        vocab_size=256, hidden_size=options.hidden, num_hidden_layers=options.layers, **heads, **experts
    )
    return mc.hf.convert(Qwen3MoeForCausalLM(config))


def step(model, batches, overlaps):
    def loss_of(x):
        return model(inputs_embeds=x, use_cache=False).logits.square().mean()

    model.zero_grad()
    if overlaps:
        mc.accumulate_gradients(model, batches, loss_of)
    for x in () if overlaps else batches:
        loss_of(x).backward()


with benchmark() as topology:
    alone, spread = (
        build().to(topology.device),
        mc.parallelize(build().to(topology.device), topology, data_parallel=None),
    )
    torch.manual_seed(topology.rank)
    batches = torch.randn(options.micro_batches, 1, options.tokens, options.hidden, device=topology.device)
    runs = {"compute": (alone, False), "plain": (spread, False), "overlapped": (spread, True)}
    steps = {name: functools.partial(step, model, batches, overlaps) for name, (model, overlaps) in runs.items()}
    sent = link_bytes(steps["overlapped"], topology, options.interface) / topology.num_nodes if options.mbit else 0
    seconds = median_seconds(steps, topology.device, options.rounds, warm_up=1)
    seconds["link"] = sent * 8 / (1e6 * (options.mbit or 1))
    report(
        **{f"{name}_s": took for name, took in seconds.items()},
        speedup=seconds["plain"] / seconds["overlapped"],
        over_limit=seconds["overlapped"] / max(seconds["compute"], seconds["link"]),
    )
