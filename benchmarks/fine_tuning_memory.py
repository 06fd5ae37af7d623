"""The memory of each GPU under `hf.Trainer` with FSDP, bf16, activation checkpointing and AdamW.

Alone, it prints what `cost step` predicts for published models. Under torchrun, it measures a small one beside its
prediction.
"""

import argparse
import os
import tempfile

import peft
import torch
import torch.distributed as dist
import transformers
from common import peak_host_mib, report, show_freed_memory

import moe_comm as mc
from moe_comm.links import LinkProfile
from moe_comm.pricing.hardware import GPU
from moe_comm.tools.cost.packing import BYTES_PER_VALUE
from moe_comm.tools.cost.source import find_model
from moe_comm.tools.cost.stage import Stage
from moe_comm.tools.cost.step_memory import step_memory
from moe_comm.tools.cost.workload import Batch, Cluster, Job, Strategy, Training
from moe_comm.tools.diagnostics.job import joined_job

LORA_RANK = 16
#: Each preset with the formats that its experts are tried in under LoRA.
PUBLISHED = {"qwen3-moe": [None, "nvfp4"], "gpt-oss-120b": [None, "mxfp4"], "deepseek-v3": [None, "fp8", "nvfp4"]}
SMALL = transformers.Qwen3MoeConfig(
    vocab_size=16384,
    hidden_size=512,
    moe_intermediate_size=96,
    num_hidden_layers=12,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
)


def predicted(name, ranks, tokens, lora, expert_format):
    """With the experts spread over all ranks, and two micro-batches in a step."""
    training = Training(recompute="full", lora_rank=LORA_RANK if lora else None, expert_format=expert_format)
    cluster = Cluster(1, ranks, LinkProfile.preset(), GPU, memory=80e9)
    job = Job(find_model(name).architecture.model, Batch(2 * ranks, tokens), cluster, training, loads_whole=True)
    return step_memory(Stage(job, Strategy(data=ranks, expert=ranks, fsdp=True)))


def measure(topology, lora, expert_format, tokens):
    """The growth of a rank's resident memory, from before the model is loaded, over three steps."""
    show_freed_memory()
    folder = topology.world.gather_objects(tempfile.mkdtemp() if topology.rank == 0 else None)[0]
    if topology.rank == 0:
        transformers.Qwen3MoeForCausalLM(SMALL).bfloat16().save_pretrained(folder)
    dist.barrier()
    settings = {"fsdp": True, "bf16": True, "activation_checkpointing": True, "optim": "adamw_torch_fused"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(SMALL.vocab_size, (64, tokens))]

    experts = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=LORA_RANK, target_modules=r".*attn\.._proj", target_parameters=experts)

    def train():
        model = mc.hf.from_pretrained(folder, topology, dtype=torch.bfloat16, expert_format=expert_format)
        mc.hf.Trainer(peft.get_peft_model(model, adapters) if lora else model, arguments, train_dataset=rows).train()

    _, measured = peak_host_mib(train, topology.device)
    expected = predicted(folder, topology.world_size, tokens, lora, expert_format).peak / 2**20
    report(measured_mib=measured, predicted_mib=expected, measured_over_predicted=measured / expected)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true", help="for the measurement")
parser.add_argument("--expert-format", choices=BYTES_PER_VALUE, help="for the measurement")
parser.add_argument("--tokens", type=int, help="of a micro-batch; by default 4,096, or 512 for the measurement")
options = parser.parse_args()
transformers.logging.disable_progress_bar()
if "RANK" in os.environ:
    with joined_job(600) as job:
        measure(job, options.lora, options.expert_format, options.tokens or 512)
else:
    for name, formats in PUBLISHED.items():
        for with_lora, packing in [(False, None), *((True, each) for each in formats)]:
            sizes = {}
            for ranks in (8, 16, 32):
                memory = predicted(name, ranks, options.tokens or 4096, with_lora, packing)
                sizes[f"gb_on_{ranks}"] = round(memory._replace(loading=0).peak / 1e9)
                sizes[f"loading_on_{ranks}"] = round(memory.loading / 1e9)
            report(model=name, lora=with_lora, expert_format=packing, **sizes)
