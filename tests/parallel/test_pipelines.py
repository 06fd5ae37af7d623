"""The split backward pass, and the pipeline schedules that need it."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import exchange_log, own_tokens, passes_overlap, small_layer, started, thorough
from models import HIDDEN, LENGTH, VOCABULARY, Model, batch, optimizer_for, task_loss
from ranks import topology
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.experts.blocks import Block
from moe_comm.tools.diagnostics.parity import Case, Trial

STEPS, PARTS = range(6), 8


def split_backward(module, call, x):
    y = call(x)
    grad = own_tokens(*y.shape, seed=5)
    _, groups = stage_backward_input([y], [grad], [x], module.parameters())
    assert all(parameter.grad is None for parameter in module.parameters())
    with exchange_log() as events:
        stage_backward_weight(module.parameters(), groups, retain_graph=True)  # Torch needs that for a tied weight.
    found = [x.grad, *(parameter.grad for parameter in module.parameters())]
    module.zero_grad()
    x.grad = None
    call(x).backward(grad)
    assert_close(found, [x.grad, *(parameter.grad for parameter in module.parameters())])
    return events


def split_case(case, wrap):
    trial = Trial(case, topology(None, 2))
    layer, tied = trial.layer, nn.Linear(case.hidden, case.hidden)
    calls = {
        None: lambda x: tied(layer(x)),
        "tied": lambda x: tied(layer(tied(x))),
        "checkpoint": lambda x: checkpoint(lambda x: tied(layer(x)), x, use_reentrant=False),
    }
    events = split_backward(nn.ModuleList([layer, tied]), calls[wrap], trial.x)
    assert wrap or not started(events, "combine")


@pytest.mark.parametrize(
    ("case", "wrap"),
    [
        (Case(bias=True), None),
        (Case(), "tied"),
        (Case(), "checkpoint"),
        (Case(mc.DispatchConfig(chunks=2, rebalance=True), collapsed=True), None),
        (Case(mc.DispatchConfig(max_rows=16), spare_slots=1), None),
        (Case(mc.DispatchConfig(padded=True, max_tokens=24)), None),
        (Case(mc.DispatchConfig(chunks=2), activation="modules"), None),
    ],
)
def test_weight_gradients_can_follow_the_input_gradients(four_ranks, case, wrap):
    four_ranks.run(split_case, case, wrap)


def test_input_gradients_alone_cost_no_weight_gradients():
    layer, x = small_layer(), own_tokens(64, 16).requires_grad_()
    y, calls = layer(x).sum(), []
    for wanted in ([x], [x, *layer.experts.parameters()]):
        with mock.patch.object(
            Block, "weight_gradient_into", autospec=True, side_effect=Block.weight_gradient_into
        ) as gemm:
            torch.autograd.grad(y, wanted, retain_graph=True)
        calls.append(gemm.call_count)
    assert calls[0] == 0 < calls[1]


def four_blocks():
    model = Model()
    model.blocks.update({f"{int(name) + 2}": block for name, block in Model(seed=1).blocks.items()})
    return model


@functools.cache
def one_process():
    model, curve = four_blocks(), []
    optimizer = optimizer_for(model)
    for step in STEPS:
        total = 0
        for inputs, targets in (batch(step, part) for part in range(PARTS)):
            loss = task_loss(model(inputs), targets)
            ((loss + mc.aux_loss(model)) / PARTS).backward()
            total += loss.item() / PARTS
        curve.append([total, mc.clip_grad_norm_(model, 0.5).item()])
        optimizer.step(), optimizer.zero_grad(), mc.update_routers(model)
    return curve


def pipelined(expected, name, data_parallel, expert):
    grid, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), four_blocks()
    layout, place = mc.Topology.from_mesh(grid, expert=expert, pipeline="pp"), grid.get_local_rank("pp")
    models, stages = nn.ModuleList(), []
    for number in (place, place + 2 if "Interleaved" in name else 3 - place):
        part = copy.deepcopy(whole)
        part.blocks = nn.ModuleDict({str(number): part.blocks[str(number)]})
        part.embedding, part.head = part.embedding if number == 0 else None, part.head if number == 3 else None
        models.append(mc.parallelize(part, layout, data_parallel=data_parallel))
        hidden, logits = (torch.empty(2, LENGTH, size, requires_grad=True) for size in (HIDDEN, VOCABULARY))
        examples = hidden if number else batch(0, 0)[0], logits if number == 3 else hidden
        stages.append(
            pipelining.PipelineStage(models[-1], number, 4, torch.device("cpu"), *examples, group=grid.get_group("pp"))
        )
    parts, optimizer, curve = list(models), optimizer_for(models), []
    mc.attach_aux_loss(parts, 1.0)
    schedule = getattr(pipelining, name)(stages, PARTS // 2, loss_fn=task_loss)
    mc.prepare_schedule(schedule)
    for step in STEPS:
        own = [batch(step, part) for part in range(grid.get_local_rank("dp"), PARTS, 2)]
        (inputs, targets), losses = (torch.cat(side) for side in zip(*own, strict=True)), []
        with exchange_log() as events:
            last = {"target": targets, "losses": losses} if stages[1].is_last else {}
            schedule.step(*[inputs][: stages[0].is_first], **last)
        assert passes_overlap(events) == (bool(expert) and name == "ScheduleDualPipeV")
        dist.all_reduce(loss := sum(losses, torch.zeros(())).detach() / PARTS)
        curve.append([loss.item(), mc.clip_grad_norm_(parts, 0.5).item()])
        optimizer.step(), optimizer.zero_grad(), mc.update_routers(parts)
    assert_close(curve, expected, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ("ScheduleInterleavedZeroBubble", "ddp", "dp"),
        ("ScheduleZBVZeroBubble", "fsdp", "dp"),
        *thorough(("ScheduleZBVZeroBubble", "ddp", ())),
        ("ScheduleDualPipeV", "ddp", "dp"),
        *thorough(("ScheduleDualPipeV", "fsdp", "dp")),
        ("ScheduleInterleaved1F1B", "ddp", "dp"),
    ],
    ids=str,
)
def test_each_schedule_follows_one_process(four_ranks, settings):
    four_ranks.run(pipelined, one_process(), *settings)


def split_without_preparing(data_parallel, modules):
    layer = mc.MoE(mc.TopKRouter(16, 4, 2), [mc.GatedMLP(16, 8) for _ in range(4)]) if modules else small_layer()
    model = mc.parallelize(nn.Sequential(layer), topology(), data_parallel=data_parallel)
    if data_parallel == "ddp":  # Only the inputs' gradients may well be wanted.
        x = own_tokens(8, 16).requires_grad_()
        with model.no_sync():
            torch.autograd.grad(model(x).sum(), x, retain_graph=True)
    if data_parallel == "fsdp":  # as a pipeline stage does
        model.set_reshard_after_backward(False), model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError) as caught:
        split_backward(model, model, own_tokens(8, 16).requires_grad_())
    assert "call moe_comm.prepare_schedule" in str(caught.value.__cause__ or caught.value)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("modules", [False, True])
def test_a_split_that_would_lose_gradients_is_refused(two_ranks, data_parallel, modules):
    two_ranks.run(split_without_preparing, data_parallel, modules, limit=30)


def test_only_a_schedule_is_prepared():
    with pytest.raises(TypeError, match="not list"):
        mc.prepare_schedule([])
