"""The memory of each GPU under `hf.Trainer` with FSDP, bf16, activation checkpointing and AdamW.

Alone, it prints the prediction for published models. Under torchrun, it measures a small one beside its prediction.
"""

import argparse
import ctypes
import os
import tempfile

import peft
import torch
import torch.distributed as dist
import transformers
from common import peak_host_mib, report

import moe_comm as mc
from moe_comm.tools.diagnostics.job import joined_job

_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4, "head_dim": 128}
PUBLISHED = {
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        **_QWEN,
    ),
    "gpt-oss-120b": transformers.GptOssConfig(),  # Its defaults are this model's.
}
SMALL = transformers.Qwen3MoeConfig(
    vocab_size=16384, hidden_size=512, moe_intermediate_size=96, num_hidden_layers=12, num_attention_heads=8, **_QWEN
)
LORA = {"r": 16, "target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


def predicted_bytes(config, ranks, tokens, lora):
    """With the experts spread over all ranks, evenly loaded, and attention that keeps no scores."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        block, whole = model.model.layers[0], model.num_parameters()
        experts = sum(parameter.numel() for parameter in block.mlp.experts.parameters())
        dense = sum(parameter.numel() for parameter in block.parameters()) - experts
        ffn = block.mlp.experts.down_proj[0].numel() // config.hidden_size
        adapters = peft.get_peft_model(model, peft.LoraConfig(**LORA)).get_nb_trainable_parameters()[0]
    hidden, layers, embedding = config.hidden_size, config.num_hidden_layers, config.vocab_size * config.hidden_size
    layer = dense + experts / ranks  # the parameters that a rank computes a layer with

    # A parameter that trains has an fp32 master copy, a gradient and two moments. A frozen one is in bf16.
    state = (2 * whole + 16 * adapters if lora else 16 * whole) / ranks
    gathered = 2 * (2 * embedding + 2 * layer)  # the embedding and the head, a layer, and the next one
    checkpoints = 2 * layers * tokens * hidden
    in_loss = 14 * tokens * config.vocab_size  # bf16 logits, and in fp32 their log-softmax and two gradients
    attention = config.num_attention_heads * config.head_dim
    activations = 2 * tokens * (16 * hidden + 8 * attention + config.num_experts_per_tok * (3 * hidden + 5 * ffn))
    if lora:  # PEFT forms the update and the sum for a rank's whole stack, which then gets a gradient.
        in_layer, at_end = activations + 6 * experts / ranks, 0
    else:  # Whole gradients in bf16 are copied into fp32 to be reduced, beside those of the layer before.
        in_layer, at_end = activations + 2 * embedding + 10 * layer, 6 * 2 * embedding
    return state + gathered + max(checkpoints + max(in_loss, in_layer), at_end)


def measure(topology, lora, tokens):
    """The growth of a rank's resident memory, from before the model is loaded, over three steps."""
    ctypes.CDLL("libc.so.6").mallopt(-3, 1 << 16)  # Large blocks then go back to the kernel when they are freed.
    # oneDNN would keep a CPU kernel for every number of rows that an expert has had, which GPUs do not.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")
    folder = topology.world.gather_objects(tempfile.mkdtemp() if topology.rank == 0 else None)[0]
    if topology.rank == 0:
        transformers.Qwen3MoeForCausalLM(SMALL).bfloat16().save_pretrained(folder)
    dist.barrier()
    settings = {"fsdp": True, "bf16": True, "activation_checkpointing": True, "optim": "adamw_torch_fused"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(SMALL.vocab_size, (64, tokens))]

    def train():
        model = mc.hf.from_pretrained(folder, topology, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA)) if lora else model
        mc.hf.Trainer(model, arguments, train_dataset=rows).train()

    _, measured = peak_host_mib(train, topology.device)
    predicted = predicted_bytes(SMALL, topology.world_size, tokens, lora) / 2**20
    report(measured_mib=measured, predicted_mib=predicted, measured_over_predicted=measured / predicted)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true", help="for the measurement")
parser.add_argument("--tokens", type=int, help="of a micro-batch; by default 4,096, or 512 for the measurement")
options = parser.parse_args()
transformers.logging.disable_progress_bar()
if "RANK" in os.environ:
    with joined_job(600) as job:
        measure(job, options.lora, options.tokens or 512)
else:
    for name, published in PUBLISHED.items():
        for with_lora in (False, True):
            sizes = {
                f"gb_on_{n}": predicted_bytes(published, n, options.tokens or 4096, with_lora) for n in (8, 16, 32)
            }
            report(model=name, lora=with_lora, **{key: round(size / 1e9) for key, size in sizes.items()})
