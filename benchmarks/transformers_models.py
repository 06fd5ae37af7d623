"""A Qwen3-MoE training step under moe_comm and under transformers' own expert parallelism, and loading memory."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from common import benchmark, link_bytes, peak_host_mib, report
from transformers.distributed import DistributedConfig

import moe_comm as mc
from moe_comm.tools.diagnostics.job import joined_job
from moe_comm.tools.diagnostics.measure import median_seconds


def publish(folder, layers, ffn):
    sizes = {"hidden_size": 512, "moe_intermediate_size": ffn, "num_experts": 64, "num_experts_per_tok": 8}
    rest = {"vocab_size": 512, "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **rest)).save_pretrained(folder)


def race(folder, topology, interface):
    ranks = topology.world_size
    layout = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="all_to_all")
    models = {
        "transformers": transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout),
        "moe_comm": mc.parallelize(mc.hf.from_pretrained(folder, topology), topology),
    }
    ids = torch.randint(512, (4, 256), generator=torch.Generator().manual_seed(topology.rank)).to(topology.device)

    def step_of(model):
        def step():
            loss = model.train()(ids, labels=ids, use_cache=False).loss
            loss.backward()
            model.zero_grad()
            return loss.item()

        return step

    steps = {name: step_of(model) for name, model in models.items()}
    seconds = median_seconds(steps, topology.device, rounds=3, warm_up=1)
    for name, step in steps.items():
        sent = link_bytes(step, topology, interface) / 1e6 if topology.num_nodes > 1 else 0
        report(runner=name, ms=1e3 * seconds[name], mb_between_nodes=sent, loss=step())


def memory(folder, topology):
    device, load = topology.device, mc.hf.from_pretrained
    model, loading = peak_host_mib(lambda: load(folder, topology), device)
    _, saving = peak_host_mib(lambda: mc.save_checkpoint(folder / "checkpoint", model), device)
    _, exporting = peak_host_mib(lambda: mc.hf.save_pretrained(model, folder / "exported"), device)
    whole = sum(tensor.numel() * tensor.itemsize for tensor in model.state_dict().values()) / 2**20
    own = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    report(model_mib=whole, own_mib=own, loading_mib=loading, saving_adds_mib=saving, exporting_adds_mib=exporting)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=("speed", "memory"))
parser.add_argument("folder", type=Path, help="that all ranks share; a random model is written there if it is new")
parser.add_argument("--interface", default="eth0", help="the network interface between nodes")
options = parser.parse_args()
transformers.logging.disable_progress_bar()
with benchmark() if options.what == "speed" else joined_job(600) as job:
    if job.rank == 0 and not options.folder.exists():
        publish(options.folder, *((2, 128) if options.what == "speed" else (12, 256)))
    dist.barrier()
    race(options.folder, job, options.interface) if options.what == "speed" else memory(options.folder, job)
