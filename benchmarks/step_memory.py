"""Runs the code that `moe-comm cost step` prints for a small Qwen3-MoE on CPUs, and measures its peak memory.

The peak is the growth of a rank's resident memory, from before the model is built to the end of the second step.
"""

import contextlib
import ctypes
import functools
import gc
import io
import json
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from common import peak_host_mib, report, show_freed_memory

from moe_comm.cli import main
from moe_comm.tools.diagnostics.job import joined_job

SIZES = {"vocab_size": 4096, "hidden_size": 256, "moe_intermediate_size": 96, "num_hidden_layers": 8, "head_dim": 64}
COUNTS = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": 32, "num_experts_per_tok": 4}
TRAININGS = ["", "--recompute", "--recompute keep-rows", "--optimizer-precision bf16", "--lora 8"]
LENGTH, PASSES = 1024, 2


def train(code, length):
    names = {}
    with mock.patch.object(dist, "init_process_group"):
        exec(code, names)
    for tokens in (8, length):  # The first step only makes the optimizer's state.
        names["train_step"](*torch.randint(SIZES["vocab_size"], (2, PASSES, tokens)))


libc = ctypes.CDLL("libc.so.6")
show_freed_memory()
with joined_job(600) as job, tempfile.TemporaryDirectory() as folder:
    transformers.Qwen3MoeConfig(**SIZES, **COUNTS).save_pretrained(folder)
    ranks = job.world_size
    line = f"cost step --json --model {folder} --ranks {ranks} --batch {PASSES * ranks} --sequence-length {LENGTH}"
    for flags in (f"{sharding} {training}".strip() for sharding in ("--no-fsdp", "--fsdp") for training in TRAININGS):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main(f"{line} --tp 1 --pp 1 --ep {ranks} {flags}".split())
        found = json.loads(out.getvalue())
        if flags in ("--no-fsdp", "--no-fsdp --lora 8", "--fsdp"):  # What these import would count as growth.
            train(found["code"], 8)
        gc.collect()
        libc.malloc_trim(0)
        measured = 2**20 * peak_host_mib(functools.partial(train, found["code"], LENGTH), job.device)[1]
        predicted = found["layouts"][0]["memory"]
        report(flags=flags, measured_mb=measured / 1e6, measured_over_predicted=measured / predicted)
