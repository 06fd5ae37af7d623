"""Random runs of several steps, which move to another layout midway, end where the slow reference ends."""

import random
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, own_tokens
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from models import optimizer_for, whole_state
from ranks import topology
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.tools.diagnostics.reference import reference_forward

pytestmark = pytest.mark.slow

RANKS, HIDDEN, STEPS, MAX_NORM = 4, 16, 4, 0.5
CHECKPOINTING = {
    "none": None,
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "keeping rows": {"use_reentrant": False, "context_fn": mc.keep_exchanged_rows},
}


@dataclass
class Layout:
    """Holds all the settings that must not change the result."""

    data_parallel: str = "ddp"
    expert_parallel: int = 1
    ranks_per_node: int = RANKS
    chunks: int | None = None
    max_rows: int | None = None
    lends: bool = False
    checkpointing: str = "none"
    loop: str = "plain"


@dataclass
class Run:
    num_experts: int
    top_k: int
    modules: bool
    shared: bool
    order: list  # the numbers of the blocks that a pass runs
    tokens: list  # by step, micro-batch and rank
    resumes_at: int
    before: Layout
    after: Layout


class Block(nn.Module):
    def __init__(self, run, layout):
        super().__init__()
        router = mc.TopKRouter(
            HIDDEN, run.num_experts, run.top_k, balance_loss=0.05, z_loss=0.01, bias_update_rate=0.01
        )
        if run.modules:
            experts = [mc.GatedMLP(HIDDEN, 8) for _ in range(run.num_experts)]
        else:
            experts = mc.Experts(HIDDEN, 8, run.num_experts)
        lends = layout.lends and not run.modules
        dispatch = mc.DispatchConfig(chunks=layout.chunks, max_rows=layout.max_rows, rebalance=lends)
        self.mix = nn.Linear(HIDDEN, HIDDEN)
        self.moe = mc.MoE(router, experts, mc.GatedMLP(HIDDEN, 8) if run.shared else None, dispatch)

    def forward(self, x):
        return x + self.moe(self.mix(x))


class Model(nn.Module):
    def __init__(self, run, layout, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(HIDDEN, HIDDEN)
        self.blocks = nn.ModuleList(Block(run, layout) for _ in range(2))
        self.order = run.order
        self.checkpointing = CHECKPOINTING[layout.checkpointing]

    def blocks_in_order(self):
        return [self.blocks[number] for number in self.order]

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks_in_order():
            x = block(x) if self.checkpointing is None else checkpoint(block, x, **self.checkpointing)
        return x


def micro_batches(run, step, rank):
    """The tokens lean one way, so that some experts are hot and others idle."""
    sizes = [by_rank[rank] for by_rank in run.tokens[step]]
    return [own_tokens(size, HIDDEN, seed=10 * step + number, rank=rank) + 1 for number, size in enumerate(sizes)]


def task_loss(y):
    return (y - 1).square().sum() / HIDDEN


def end_step(model, optimizer):
    optimizer.step()
    optimizer.zero_grad()
    mc.update_routers(model)


def by_the_reference(run):
    """Returns each step's loss and gradient norm, and the last weights, from one token at a time in one process."""
    model = Model(run, Layout())
    optimizer, curve = optimizer_for(model), []
    for step in range(STEPS):
        loss = sum(0 * parameter.sum() for parameter in model.parameters())  # An idle expert's gradient is zero.
        for rank in range(RANKS):
            for x in micro_batches(run, step, rank):
                x = model.first(x)
                for block in model.blocks_in_order():
                    y, router_loss = reference_forward(block.moe, block.mix(x))
                    x, loss = x + y, loss + router_loss
                loss = loss + task_loss(x)
        (loss / RANKS).backward()
        curve.append([loss.item() / RANKS, nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()])
        end_step(model, optimizer)
    return curve, {key: value.numpy() for key, value in model.state_dict().items()}


def set_up(run, layout, seed):
    ranks = topology(layout.expert_parallel, layout.ranks_per_node)
    model = mc.parallelize(Model(run, layout, seed), ranks, data_parallel=layout.data_parallel)
    if layout.checkpointing == "reentrant":
        mc.attach_aux_loss(model, 1.0)
    return model, optimizer_for(model)


def train_step(model, optimizer, batches, loop):
    def loss_of(x):
        return task_loss(model(x)) + mc.aux_loss(model)

    if loop == "overlapped":
        losses = mc.accumulate_gradients(model, batches, loss_of)
    else:
        losses = []
        for x in batches:
            holds_back = loop == "no_sync" and x is not batches[-1] and hasattr(model, "no_sync")
            with model.no_sync() if holds_back else nullcontext():
                losses.append(loss_of(x))
                losses[-1].backward()
    loss = sum(losses).detach() / RANKS
    dist.all_reduce(loss)
    norm = mc.clip_grad_norm_(model, MAX_NORM)
    end_step(model, optimizer)
    return [loss.item(), norm.item()]


def on_ranks(run, folder):
    layout, curve = run.before, []
    model, optimizer = set_up(run, layout, seed=0)
    for step in range(STEPS):
        if step == run.resumes_at:
            mc.save_checkpoint(folder, model, optimizer)
            layout = run.after
            model, optimizer = set_up(run, layout, seed=1)
            mc.load_checkpoint(folder, model, optimizer)
        curve.append(train_step(model, optimizer, micro_batches(run, step, dist.get_rank()), layout.loop))
    return curve, {key: value.numpy() for key, value in whole_state(model).items()}


def draw_layout(choose, is_looped):
    data_parallel = choose(["ddp", "fsdp"])
    checkpointing = list(CHECKPOINTING)
    if is_looped and data_parallel == "ddp":
        checkpointing.remove("reentrant")  # DDP itself refuses to see a gradient twice.
    return Layout(
        data_parallel=data_parallel,
        expert_parallel=choose([1, 2, 2, 4]),
        ranks_per_node=choose([2, 4]),
        chunks=choose([None, 1, 2]),
        max_rows=choose([None, None, 8]),
        lends=choose([False, True]),
        checkpointing=choose(checkpointing),
        loop=choose(["plain", "no_sync", "overlapped"]),
    )


def draw_run(seed):
    """Hypothesis favours the first of any options, so it draws only the seed, and a few runs then differ widely."""
    choose = random.Random(seed).choice
    sizes, is_looped = [0, 1, 2, 5, 12], choose([False, False, True])
    return Run(
        num_experts=choose([2, 3, 5, 8]),
        top_k=choose([1, 2]),
        modules=choose([False, False, True]),
        shared=choose([False, True]),
        order=[0, 1, 0] if is_looped else [0, 1],
        tokens=[[[choose(sizes) for _ in range(RANKS)] for _ in range(choose([1, 2, 3]))] for _ in range(STEPS)],
        resumes_at=choose(range(1, STEPS)),
        before=draw_layout(choose, is_looped),
        after=draw_layout(choose, is_looped),
    )


#: In each micro-batch, one of two groups has enough tokens to need rounds.
LOPSIDED = {"top_k": 2, "shared": True, "order": [0, 1], "tokens": [[[12, 12, 1, 0], [0, 1, 12, 5]]] * STEPS}
IN_ROUNDS = Layout("fsdp", expert_parallel=2, max_rows=8, loop="overlapped")
SPREAD = Layout("fsdp", expert_parallel=4)  # With three experts, the last rank holds none.


@settings(max_examples=30 if THOROUGH else 6, phases=[Phase.explicit, Phase.generate])
@given(run=st.integers(0, 2**32).map(draw_run))
@example(run=Run(num_experts=3, modules=False, resumes_at=2, before=IN_ROUNDS, after=SPREAD, **LOPSIDED))
@example(run=Run(num_experts=3, modules=True, resumes_at=2, before=SPREAD, after=IN_ROUNDS, **LOPSIDED))
def test_a_run_ends_where_the_reference_ends(four_ranks, run):
    curve, state = by_the_reference(run)
    with tempfile.TemporaryDirectory() as folder:
        results = four_ranks.run(on_ranks, run, folder)
    for rank_curve, rank_state in results:
        assert_close(rank_curve, curve, rtol=2e-4, atol=1e-6)
        assert_close(rank_state, {key: state[key] for key in rank_state}, rtol=0, atol=2e-5)
    assert {key for _, rank_state in results for key in rank_state} == set(state)
