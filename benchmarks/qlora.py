"""Runs examples/finetune.py, and adds the largest growth of a rank's memory to the losses that it prints.

torchrun --nproc-per-node 2 benchmarks/qlora.py --use_cpu --bf16 --lora 8 [--expert-format nvfp4]
"""

import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from common import peak_host_mib, report, show_freed_memory

show_freed_memory()
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "finetune.py"))
training, options = example["parse_arguments"]()
_, host_mib = peak_host_mib(lambda: example["fine_tune"](training, options), training.device)
device_mib = torch.cuda.max_memory_allocated() / 2**20 if training.device.type == "cuda" else None
report(expert_format=options.expert_format, host_mib=host_mib, device_mib=device_mib)
dist.destroy_process_group()
