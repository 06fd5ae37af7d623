"""How far results in bf16 differ between layouts, and from fp32. Nothing is timed.

torchrun --nproc-per-node 4 benchmarks/rounding.py
torchrun --nproc-per-node 2 benchmarks/rounding.py ibm-granite/granite-3.1-1b-a400m-instruct

Without a model's name, a small Qwen3-MoE first learns the bytes of Python's manual, and then goes on training under
each layout. A published model makes only forward passes. All layouts get the same weights, and the same sequences.
"""

import contextlib
import gc
import pydoc_data.topics
import sys
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from common import benchmark, report
from torch.distributed.tensor import DTensor

import moe_comm as mc
from moe_comm.parallel.discovery import named_layers

LENGTH, FIRST_STEPS, STEPS, REPEATED_STEPS = 128, 150, 20, 2
SMALL = transformers.Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=128,
    num_hidden_layers=8,
    num_attention_heads=2,
    num_key_value_heads=2,
    moe_intermediate_size=32,
    num_experts=32,
    num_experts_per_tok=4,
    norm_topk_prob=True,
)


class Layout(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    is_stock: bool = False
    is_alone: bool = False  # whether rank 0 runs the sequences of all ranks, as one batch
    expert_parallel: int | None = None
    ranks_per_node: int | None = None
    dispatch: mc.DispatchConfig = mc.DispatchConfig(rebalance=False, chunks=1)
    is_placed: bool = False
    data_parallel: str = "ddp"


class Results(NamedTuple):
    """What a layout has computed, for the sequences of all ranks."""

    logits: torch.Tensor
    routes: torch.Tensor  # [sequences, tokens, layers, k]
    replayed_logits: torch.Tensor | None
    gradients: torch.Tensor | None
    losses: list[float]


#: Each layout is compared with the first, which is in fp32, and with the second. A published model runs only these.
FEW = {
    "fp32, experts over all ranks": Layout(torch.float32),
    "experts over all ranks": Layout(),
    "stock transformers, one process": Layout(is_stock=True, is_alone=True),
    "a placement": Layout(is_placed=True),
}
ALL = FEW | {
    "fp32, one process": Layout(torch.float32, is_alone=True),
    "one process": Layout(is_alone=True),
    "two chunks": Layout(dispatch=mc.DispatchConfig(rebalance=False, chunks=2)),
    "lending": Layout(dispatch=mc.DispatchConfig(rebalance=True, chunks=1)),
    "FSDP": Layout(data_parallel="fsdp"),
    "experts over 2 ranks": Layout(expert_parallel=2),
    "hierarchical": Layout(ranks_per_node=2, dispatch=mc.DispatchConfig(rebalance=False, chunks=1, hierarchical=True)),
}


def load(source, layout, device):
    if layout.is_alone:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=layout.dtype).to(device)
        return model if layout.is_stock else mc.hf.convert(model)
    topology = mc.Topology(layout.expert_parallel, layout.ranks_per_node)
    model = mc.hf.from_pretrained(source, topology, dtype=layout.dtype, dispatch=layout.dispatch)
    placement, ranks = None, topology.expert_parallel
    if layout.is_placed:  # Each rank gets every n-th expert.
        counts = {name: layer.num_experts for name, layer in named_layers(model).items()}
        placement = mc.Placement({name: [list(range(r, n, ranks)) for r in range(ranks)] for name, n in counts.items()})
    return mc.parallelize(model, topology, data_parallel=layout.data_parallel, placement=placement)


def train(model, batches, gathered):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for ids in batches:
        loss = model.train()(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(gathered(loss.detach()[None]).mean().item())
    return losses


def from_all_ranks(tensor):
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor.contiguous())
    return torch.cat(parts)


def whole_gradients(model, ids):
    """Returns all gradients as one vector. They pass through the weights, whose state dict any layout shares."""
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.grad)
    tensors = model.state_dict().values()
    return torch.cat([(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in tensors])


def measure(source, layout, batches, routes_to_replay):
    """`batches` is `[steps, ranks, tokens]`. The first is for the forward pass, and any others are for training."""
    rank = dist.get_rank()
    if layout.is_alone and rank > 0:
        return None
    own = slice(None) if layout.is_alone else slice(rank, rank + 1)
    gathered = torch.clone if layout.is_alone else from_all_ranks
    model, ids = load(source, layout, batches.device).eval(), batches[0, own]
    replayed = gradients = None
    with torch.no_grad():
        with mc.record_routes(model) as recording:
            logits = gathered(model(ids, use_cache=False).logits)
        routes = gathered(torch.stack([passes[0] for passes in recording.values()], 1).unflatten(0, ids.shape).long())
        if routes_to_replay is not None and not layout.is_stock:
            with mc.replay_routes(model, routes_to_replay[own]):
                replayed = gathered(model(ids, use_cache=False).logits)
    if len(batches) == 1:
        return Results(logits, routes, replayed, gradients, [])
    gradients = whole_gradients(model, ids)
    losses = train(load(source, layout, batches.device), batches[1:, own], gathered)
    return Results(logits, routes, replayed, gradients, losses)


def differences(ours, other):
    def relative(a, b):
        return f"{(a.double() - b.double()).norm() / b.double().norm():.1e}"

    # A route has flipped if the token has another set of experts.
    flipped = (ours.routes.sort().values != other.routes.sort().values).any(3).float().mean((0, 1))
    figures = {"logits": relative(ours.logits, other.logits)}
    figures["other_top_token"] = (ours.logits.argmax(2) != other.logits.argmax(2)).float().mean().item()
    figures |= {"flipped_first": flipped[0].item(), "flipped_later_half": flipped[len(flipped) // 2 :].mean().item()}
    if ours.losses:
        gaps = [abs(a - b) for a, b in zip(ours.losses, other.losses, strict=True)]
        figures["gradients"] = relative(ours.gradients, other.gradients)
        figures |= {"first_loss": f"{gaps[0]:.1e}", "last_loss": f"{gaps[-1]:.1e}", "worst_loss": f"{max(gaps):.1e}"}
    return figures


def repeats(first, again):
    same_gradients = torch.equal(first.gradients, again.gradients)
    return torch.equal(first.logits, again.logits) and same_gradients and first.losses[:REPEATED_STEPS] == again.losses


def compare(source, batches, chosen):
    exact = usual = None
    for name, layout in chosen.items():
        results = measure(source, layout, batches, None if usual is None else usual.routes)
        again = measure(source, layout, batches[: 1 + REPEATED_STEPS], None) if len(batches) > 1 else None
        if results is not None and dist.get_rank() == 0:
            report(layout=name)
            if again is not None:
                report(repeats_to_the_bit=repeats(results, again), last_loss=results.losses[-1])
            if exact is not None:
                report(against="fp32", **differences(results, exact))
            if usual is not None and layout.dtype == torch.bfloat16:
                report(against="experts over all ranks", **differences(results, usual))
                if results.replayed_logits is not None:
                    on_same_routes = results._replace(logits=results.replayed_logits)
                    report(logits_with_replay=differences(on_same_routes, usual)["logits"])
        if exact is None:
            exact = results
        elif usual is None:
            usual = results
        gc.collect()  # A model has reference cycles, and a published one takes gigabytes.
        dist.barrier()


def batches_of(tokens, steps, topology):
    rows = tokens.unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[: steps * topology.world_size]].view(steps, -1, LENGTH).to(topology.device)


@contextlib.contextmanager
def small_source(batches, topology):
    """Yields the folder of a small model that has been trained in fp32, and saved in bf16."""
    torch.manual_seed(0)
    model = mc.hf.convert(transformers.AutoModelForCausalLM.from_config(SMALL).to(topology.device))
    train(mc.parallelize(model, topology), batches[:, topology.rank, None], from_all_ranks)
    with tempfile.TemporaryDirectory() as folder:
        source = topology.world.gather_objects(folder)[0]
        mc.hf.save_pretrained(model, source, dtype=torch.bfloat16)
        yield source


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
with benchmark() as job:
    if len(sys.argv) > 1:
        tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
        compare(sys.argv[1], batches_of(tokenizer(text, return_tensors="pt").input_ids[0], 1, job), FEW)
    else:
        all_batches = batches_of(torch.tensor(list(text.encode())), FIRST_STEPS + 1 + STEPS, job)
        with small_source(all_batches[:FIRST_STEPS], job) as small:
            compare(small, all_batches[FIRST_STEPS:], ALL)
