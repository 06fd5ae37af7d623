"""Trains a small Mixture-of-Experts language model on bytes, with its experts spread over the ranks.

torchrun --nproc-per-node 2 examples/train_lm.py --steps 200
"""

import argparse
import functools
import io
import math
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

import moe_comm as mc

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
WIRE_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
BALANCING = {
    "loss": {"balance_loss": 0.02},
    "bias": {"score": "sigmoid", "bias_update_rate": 0.003},
    "quantile": {"score": "sigmoid", "quantile_balancing": True},
    "none": {},
}
HEAD_SIZE = 32


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace, dispatch: mc.DispatchConfig) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(args.hidden), nn.RMSNorm(args.hidden)
        self.qkv = nn.Linear(args.hidden, 3 * args.hidden, bias=False)
        self.out = nn.Linear(args.hidden, args.hidden, bias=False)
        scoring = {"score": args.score} if args.score else {}
        width, projections = args.latent or args.hidden, {}
        if args.latent:
            projections["to_latent"] = nn.Linear(args.hidden, width, bias=False)
            projections["from_latent"] = nn.Linear(width, args.hidden, bias=False)
        init = args.init_std and functools.partial(nn.init.normal_, std=args.init_std)
        self.moe = mc.MoE(
            mc.TopKRouter(args.hidden, args.experts, args.top_k, init=init, **BALANCING[args.balance] | scoring),
            mc.Experts(width, args.hidden // 2, args.experts, activation=args.activation, init=init),
            shared_expert=mc.GatedMLP(args.hidden, args.hidden),
            dispatch=dispatch,
            **projections,
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(self.attention_norm(x)), "b t (part h d) -> part b h t d", part=3, d=HEAD_SIZE)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(rearrange(attended, "b h t d -> b t (h d)"))
        return x + self.moe(self.moe_norm(x))


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding."""
    rates = 1000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    (a, b), cos, sin = x.chunk(2, dim=3), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=3).to(x.dtype)


def build_model(args: argparse.Namespace) -> nn.Module:
    dispatch = mc.DispatchConfig(
        capacity_factor=args.capacity_factor,
        padded=args.padded,
        max_tokens=args.max_tokens,
        hierarchical=args.hierarchical,
        wire_dtype=WIRE_DTYPES.get(args.wire_dtype),
        chunks=args.chunks,
        kernels=args.kernels,
        max_rows=args.max_rows,
        rebalance=args.rebalance,
    )
    return nn.Sequential(
        nn.Embedding(256, args.hidden),
        *(Block(args, dispatch) for _ in range(args.layers)),
        nn.RMSNorm(args.hidden),
        nn.Linear(args.hidden, 256, bias=False),
    )


def build_optimizers(model: nn.Module, args: argparse.Namespace) -> list[torch.optim.Optimizer]:
    """Muon takes the blocks' matrices but for the routers', and AdamW the rest."""
    blocks = [module for module in model.modules() if isinstance(module, Block) and args.optimizer == "muon"]
    matrices = [p for block in blocks for name, p in block.named_parameters() if p.dim() > 1 and "router" not in name]
    others = [p for p in model.parameters() if p not in set(matrices)]
    adamw = torch.optim.AdamW(others, lr=args.lr, betas=(0.9, 0.95), fused=True)
    return [adamw, mc.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")] if matrices else [adamw]


def decoded(content: bytes) -> str:
    """Returns the text, whatever encoding and line endings it was saved with."""
    import chardet  # Only --data needs it.

    encoding = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("--data is not text in UTF-8, UTF-16 or cp1252")
    return io.TextIOWrapper(io.BytesIO(content), encoding, "replace").read()


def read_text(path: Path | None, context: int) -> Tensor:
    """The text as UTF-8 bytes."""
    data = ("\n".join(topics.values()) if path is None else decoded(path.read_bytes())).encode()
    if len(data) <= context:
        raise ValueError(f"{path} has {len(data)} bytes of text, but --context {context} needs {context + 1}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def draw_batch(text: Tensor, step: int, args: argparse.Namespace, topology: mc.Topology) -> Tensor:
    """This rank's part of a batch that depends on the step alone, so that a resumed run sees the same data."""
    noise = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
    starts = torch.randint(len(text) - args.context, (topology.world_size, args.batch, 1), generator=noise)
    return text[starts[topology.rank] + torch.arange(args.context + 1)].to(topology.device).long()


def train(args: argparse.Namespace) -> None:
    text, topology = read_text(args.data, args.context), mc.Topology(args.expert_parallel, links=args.links)
    device, console = topology.device, Console(quiet=topology.rank != 0, markup=False, highlight=False)
    torch.manual_seed(args.seed)
    model = build_model(args).to(device)
    console.print(f"{sum(p.numel() for p in model.parameters()):,} parameters on {device.type}, {topology}")
    for block in model[1:-2] if args.compile else ():
        block.compile()
    model = mc.parallelize(model, topology, data_parallel=args.data_parallel, placement=args.placement)
    optimizers = build_optimizers(model, args)

    losses: list[Tensor] = []

    def loss_of(sequences: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            logits = model(sequences[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), sequences[:, 1:].flatten())
        losses.append(loss.detach())
        return (loss + mc.aux_loss(model)) / args.micro_batches

    first, series = 0, args.checkpoint and args.keep and mc.Checkpoints(args.checkpoint, keep=args.keep)
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        first = mc.load_checkpoint(args.checkpoint, model, optimizers)["step"]
    if series:
        first = series.resume(model, optimizers) or first
    if first:
        console.print(f"resumed from step {first}")

    columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with progress, mc.record_traffic(model, args.trace) if args.trace else nullcontext() as recorder:
        bar = progress.add_task("", total=args.steps, completed=first)
        logged, started = first, time.perf_counter()
        for step in range(first, args.steps):
            batch = draw_batch(text, step, args, topology)
            mc.accumulate_gradients(model, batch.chunk(args.micro_batches), loss_of)
            mc.clip_grad_norm_(model, 1.0)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = args.lr * min((step + 1) / 10, 1, 3 * (1 - step / args.steps))
                optimizer.step()
                optimizer.zero_grad()
            mc.update_routers(model)
            if recorder is not None:
                recorder.step()

            done = step + 1
            progress.advance(bar)
            if done % args.log_every == 0 or done == args.steps:
                tokens = (done - logged) * batch[:, 1:].numel() * topology.world_size
                line = summary(losses, mc.routing_health(model), tokens, started)
                progress.update(bar, description=line)
                console.print(f"step {done:>5}  {line}", soft_wrap=True)
                losses[:], logged, started = [], done, time.perf_counter()
            if args.checkpoint and (done % args.save_every == 0 or done == args.steps):
                if series:
                    series.save(done, model, optimizers)
                else:
                    mc.save_checkpoint(args.checkpoint, model, optimizers, extra={"step": done})
    mc.wait_for_checkpoint()


def summary(losses: list[Tensor], health: dict[str, float], tokens: int, started: float) -> str:
    loss = torch.stack(losses).mean()
    if dist.is_initialized():
        dist.all_reduce(loss.div_(dist.get_world_size()))
    busiest = health["routing/expert_skew"]
    speed = tokens / (time.perf_counter() - started)
    return f"loss {loss.item():.4f}  {speed:,.0f} tokens/s  busiest expert {busiest:.2f}x the mean"


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
        return int(text)

    def path(text: str) -> Path:
        return Path(text).expanduser()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=path, metavar="FILE", help="text that fits in memory; by default, Python's own manual")
    add("--steps", type=positive, default=300, help="optimizer steps")
    add("--batch", type=positive, default=8, help="sequences per rank")
    add("--micro-batches", type=positive, default=1, help="parts of the batch, whose passes overlap")
    add("--context", type=positive, default=128, help="bytes per sequence")
    add("--hidden", type=positive, default=128, help=f"a multiple of {HEAD_SIZE}")
    add("--layers", type=positive, default=3, help="transformer blocks")
    add("--experts", type=positive, help="per layer; by default about 16, to suit the ranks")
    add("--top-k", type=positive, default=4, help="experts per token")
    add("--balance", choices=BALANCING, default="loss", help="how to even out the experts' load")
    add("--score", choices=("softmax", "sigmoid", "sqrtsoftplus"), help="by default sigmoid with a bias, else softmax")
    add(
        "--activation",
        choices=("swiglu", "clamped_swiglu", "geglu", "gelu", "relu"),
        default="swiglu",
        help="of experts",
    )
    add("--latent", type=positive, metavar="WIDTH", help="project tokens down to this before they travel")
    add("--init-std", type=float, help="draw routers and experts from a normal distribution of this spread")
    add("--optimizer", choices=("adamw", "muon"), default="adamw", help="for the blocks' matrices")
    add("--lr", type=float, default=4e-3, help="peak learning rate")
    add("--seed", type=int, default=0, help="for weights and batches")
    add("--bf16", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available(), help="autocast")
    add("--compile", action="store_true", help="torch.compile each block")
    add("--expert-parallel", type=positive, help="ranks per copy of the experts; by default all")
    add("--data-parallel", choices=("ddp", "fsdp"), default="ddp", help="for everything but the experts")
    add("--checkpoint", type=path, metavar="FOLDER", help="save here, and resume from here")
    add("--trace", type=path, metavar="FOLDER", help="record token traffic here, for `moe-comm report`")
    add("--placement", type=path, metavar="FILE", help="from `moe-comm place`")
    add("--links", type=path, metavar="FILE", help="from `moe-comm bench collectives --save`")
    add("--save-every", type=positive, default=100, help="steps")
    add("--keep", type=positive, metavar="N", help="save in the background, and keep the last N in subfolders")
    add("--log-every", type=positive, default=20, help="steps")
    add = parser.add_argument_group("dispatch options, as in DispatchConfig").add_argument
    add("--capacity-factor", type=float)
    add("--padded", action="store_true")
    add("--max-tokens", type=int)
    add("--hierarchical", action=argparse.BooleanOptionalAction)
    add("--wire-dtype", choices=WIRE_DTYPES)
    add("--chunks", type=int)
    add("--kernels", choices=("torch", "cpp", "triton"))
    add("--max-rows", type=int)
    add("--rebalance", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    if args.hidden % HEAD_SIZE:
        parser.error(f"--hidden must be a multiple of {HEAD_SIZE}, not {args.hidden}")
    if args.batch % args.micro_batches:
        parser.error(f"--micro-batches must divide --batch, {args.batch}, but is {args.micro_batches}")
    ranks = args.expert_parallel or int(os.environ.get("WORLD_SIZE", 1))
    args.experts = args.experts or ranks * math.ceil(16 / ranks)
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        train(arguments)
    except (OSError, ValueError, mc.CheckpointError) as error:
        sys.exit(f"train_lm.py: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()
