"""Turns a dense model's MLPs into MoE layers, fine-tunes it with the experts spread over the ranks, and exports it.

torchrun --nproc-per-node 2 examples/upcycle.py --output smol-moe
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import moe_comm as mc


def mean_over_ranks(loss: torch.Tensor) -> float:
    loss = loss.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(loss.div_(dist.get_world_size()))
    return loss.item()


def fine_tune(args: argparse.Namespace) -> None:
    topology = mc.Topology()
    say = print if topology.rank == 0 else lambda *_, **__: None
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, args.context, args.context)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, training = rows[:16].to(topology.device), rows[16:].to(topology.device)

    @torch.no_grad()
    def held_out_loss(model: torch.nn.Module) -> float:
        return model.eval()(held_out, labels=held_out).loss.item()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(topology.device)
    say(f"dense       held-out loss {held_out_loss(model):.4f}", flush=True)
    torch.manual_seed(0)
    model = mc.hf.upcycle(model, args.experts or max(4, topology.world_size), args.top_k, balance_loss=0.01)
    model = mc.parallelize(model, topology)
    say(f"upcycled    held-out loss {held_out_loss(model):.4f}", flush=True)

    torch.manual_seed(1 + topology.rank)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr, fused=True)
    for step in range(1, args.steps + 1):
        batch = training[torch.randint(len(training), (args.batch,))]
        loss = model(batch, labels=batch).loss
        (loss + mc.aux_loss(model)).backward()
        mc.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            say(f"step {step:>5}  training loss {mean_over_ranks(loss):.4f}", flush=True)
    say(f"fine-tuned  held-out loss {held_out_loss(model):.4f}", flush=True)
    if args.output:
        export(model, tokenizer, args.output, topology)


def export(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase, folder: str, topology: mc.Topology) -> None:
    mc.save_checkpoint(folder, model)  # This loads into the upcycled model again, whatever its family.
    try:
        mc.hf.save_pretrained(model, folder, dtype="model")  # By default, it would have the dtype of its source.
        outcome = "AutoModelForCausalLM.from_pretrained loads it"
    except ValueError as problem:
        outcome = f"it is only a checkpoint, since {problem}"
    if topology.rank == 0:
        tokenizer.save_pretrained(folder)
        print(f"saved to {folder}: {outcome}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--model",
        type=os.path.expanduser,
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a dense causal model's name or folder",
    )
    parser.add_argument("--experts", type=int, help="per layer; by default 4, or one for each rank")
    parser.add_argument("--top-k", type=int, default=2, help="experts per token")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps on Python's own manual")
    parser.add_argument("--batch", type=int, default=2, help="sequences per rank")
    parser.add_argument("--context", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=1e-4, help="learning rate")
    parser.add_argument("--output", type=os.path.expanduser, metavar="FOLDER", help="save it here, as its MoE family")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    fine_tune(arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
