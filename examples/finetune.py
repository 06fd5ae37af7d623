"""Fine-tunes a published MoE model on plain text, with its experts spread over the ranks, and exports it.

torchrun --nproc-per-node gpu examples/finetune.py --bf16
torchrun --nproc-per-node 2 examples/finetune.py --use_cpu --lora 8
torchrun --nproc-per-node 2 examples/finetune.py --use_cpu --lora 8 --expert-format nvfp4

It also takes every flag of transformers' TrainingArguments, such as --fsdp or --resume_from_checkpoint.
"""

import argparse
import io
from pathlib import Path
from pydoc_data.topics import topics

import chardet
import peft
import torch
import torch.distributed as dist
import transformers

import moe_comm as mc

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
HELD_OUT = 8  # sequences


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    content = path.expanduser().read_bytes()
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or cp1252")
    return io.TextIOWrapper(io.BytesIO(content), encoding, "replace").read()


def sequences(args: argparse.Namespace, tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict]:
    tokens = tokenizer(read_text(args.data), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < (needed := 2 * HELD_OUT * args.context):
        raise ValueError(f"the text has {len(tokens)} tokens, but --context {args.context} needs {needed}")
    rows = tokens.unfold(0, args.context, args.context)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def fine_tune(training: transformers.TrainingArguments, args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = sequences(args, tokenizer)

    # Weights that train are kept in fp32, where small steps are not rounded away. Frozen ones need no more than bf16.
    dtype = torch.bfloat16 if args.lora and training.bf16 else torch.float32
    topology = mc.Topology(args.expert_parallel)
    model = mc.hf.from_pretrained(args.model, topology, dtype=dtype, expert_format=args.expert_format)
    if args.lora:
        transformers.set_seed(training.seed)
        targets = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, task_type="CAUSAL_LM", **targets))
    data = {"train_dataset": rows[HELD_OUT:], "eval_dataset": rows[:HELD_OUT]}
    trainer = mc.hf.Trainer(model, training, processing_class=tokenizer, **data)

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"published   held-out loss {before:.4f}\nfine-tuned  held-out loss {after:.4f}")
        print(f"{'The adapters are' if args.lora else 'The model is'} in {training.output_dir}.")


def parse_arguments() -> tuple[transformers.TrainingArguments, argparse.Namespace]:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments, description=__doc__)
    add = parser.add_argument_group("this example").add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="an MoE model's name or folder")
    add("--data", type=Path, metavar="FILE", help="text that fits in memory; by default, Python's own manual")
    add("--context", type=int, default=128, help="tokens per sequence")
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, on the experts too, and nothing else")
    add(
        "--expert-format",
        choices=["stored", "fp8", "mxfp4", "int4", "nvfp4"],
        help="keep the experts frozen and packed: as the files have them, or packed in this format as they load",
    )
    add("--expert-parallel", type=int, metavar="RANKS", help="that share one copy of the experts; by default, all")
    parser.set_defaults(output_dir="build/finetuned", max_steps=20, per_device_train_batch_size=2, logging_steps=5)
    parser.set_defaults(save_strategy="no")
    return parser.parse_args_into_dataclasses()  # Building TrainingArguments joins the process group.


if __name__ == "__main__":
    fine_tune(*parse_arguments())
    if dist.is_initialized():
        dist.destroy_process_group()
