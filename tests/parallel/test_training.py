"""Every stack and layout trains as one process does."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import THOROUGH, own_tokens, small_layer, thorough
from models import HIDDEN, LENGTH, VOCABULARY, Model, batch, optimizer_for, task_loss, train, whole, whole_state
from ranks import topology
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.collectives import launch
from moe_comm.parallel.replicas import ReplicaAverager

pytestmark = pytest.mark.slow

STEPS = range(20 if THOROUGH else 8)


@functools.cache
def one_process(parts=4, modules=False):
    model = Model(modules=modules)
    curve = train(model, optimizer_for(model), range(20), parts, alone=True)
    assert curve[-1, 0] < 0.8 * curve[0, 0]
    assert curve[0, 1] > 0.5  # Clipping is at work.
    return curve[: len(STEPS)]


def follows(curve, expected, tolerance=1e-4):
    assert_close(curve, torch.as_tensor(expected), rtol=tolerance, atol=0)


def stack(expected, data_parallel, expert_parallel, optimizer=None, wrap=None, model=None, **options):
    model = Model(**(model or {}))
    torch.compiler.reset()
    for name, block in model.blocks.items():
        if wrap in ("checkpoint", "keep rows"):
            context = {"context_fn": mc.keep_exchanged_rows} if wrap == "keep rows" else {}
            model.blocks[name] = checkpoint_wrapper(block, **context)
        if wrap == "compile":
            block.compile(backend="aot_eager")
    layout = topology(expert_parallel, 2)
    if data_parallel == "own ddp":
        model = DistributedDataParallel(mc.parallelize(model, layout, data_parallel=None))
    else:
        model = mc.parallelize(model, layout, data_parallel=data_parallel, **options)
    follows(train(model, optimizer_for(model, **(optimizer or {})), STEPS), expected)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp", "own ddp"])
@pytest.mark.parametrize(("expert_parallel", "optimizer"), [(1, {}), (2, {"foreach": True}), (4, {"fused": True})])
def test_loss_and_norm_follow_one_process(four_ranks, data_parallel, expert_parallel, optimizer):
    four_ranks.run(stack, one_process().tolist(), data_parallel, expert_parallel, optimizer)


@pytest.mark.parametrize(
    ("data_parallel", "wrap"),
    [
        ("ddp", "checkpoint"),
        ("fsdp", "keep rows"),
        ("fsdp", "compile"),
        *thorough(("fsdp", "checkpoint"), ("ddp", "keep rows"), ("ddp", "compile")),
    ],
)
def test_with_checkpointing_or_compilation(four_ranks, data_parallel, wrap):
    four_ranks.run(stack, one_process().tolist(), data_parallel, 2, wrap=wrap)


@pytest.mark.parametrize("expert_parallel", [1, 2])
@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16])
def test_with_buckets_through_our_collectives(four_ranks, expert_parallel, wire_dtype):
    reduction = mc.collectives.ReductionConfig(algorithm="hierarchical", wire_dtype=wire_dtype)
    four_ranks.run(reduced_by, one_process().tolist(), expert_parallel, reduction)


def reduced_by(expected, expert_parallel, reduction):
    model = mc.parallelize(Model(), topology(expert_parallel, 2), reduction=reduction, bucket_cap_mb=0.01)
    with mock.patch.object(launch, "run_steps", wraps=launch.run_steps) as steps:
        curve = train(model, optimizer_for(model), range(3))
    assert sum(call.args[1].numel() for call in steps.mock_calls) == 3 * sum(p.numel() for p in model.parameters())
    follows(curve, expected[:3], 1e-4 if reduction.wire_dtype is None else 1e-2)


@pytest.mark.parametrize("data_parallel", ["ddp", *thorough("fsdp")])
def test_with_static_shapes_compiled(four_ranks, data_parallel):
    static = {"padded": True, "max_tokens": 16}
    four_ranks.run(stack, one_process().tolist(), data_parallel, 2, wrap="compile", model=static)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_with_modules_as_experts(four_ranks, data_parallel):
    four_ranks.run(stack, one_process(modules=True).tolist(), data_parallel, 2, model={"modules": True})


@pytest.mark.parametrize(("ranks", "data_parallel", "expert_parallel"), [(2, "ddp", 1), (2, "fsdp", 2), (1, "fsdp", 1)])
def test_with_gradient_accumulation(pools, ranks, data_parallel, expert_parallel):
    pools[ranks].run(stack, one_process().tolist(), data_parallel, expert_parallel)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp", None])
def test_the_same_script_runs_without_a_process_group(data_parallel):
    model = mc.parallelize(Model(), mc.Topology(), data_parallel=data_parallel)
    follows(train(model, optimizer_for(model), range(3), alone=True), one_process()[:3])


def low_precision(expected, how):
    options, arguments = {}, {}
    if how == "fsdp policy":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        options = {"data_parallel": "fsdp", "mp_policy": policy, "units": [type(Model().blocks["0"].attention)]}
    elif how == "bf16 autocast":
        arguments = {"autocast": torch.bfloat16}
    else:
        options = {"data_parallel": how.split()[1]}
        arguments = {"autocast": torch.float16, "scaler": mc.GradScaler("cpu", init_scale=256.0)}
    model = mc.parallelize(Model(), topology(2), **options)
    if how == "fsdp policy":
        assert isinstance(model.blocks["0"].attention, FSDPModule)
        assert not isinstance(model.blocks["0"], FSDPModule)
    # Rounding flips a few near ties between experts, while the loss falls from 3.4 to 0.35.
    losses = train(model, optimizer_for(model), STEPS, **arguments)[:, 0]
    assert_close(losses, torch.tensor(expected)[:, 0], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("how", ["fsdp policy", "bf16 autocast", "fp16 ddp", "fp16 fsdp"])
def test_low_precision_stays_near_one_process(four_ranks, how):
    four_ranks.run(low_precision, one_process().tolist(), how)


def overflow(data_parallel, fused):
    model = mc.parallelize(Model(), topology(), data_parallel=data_parallel)
    optimizer, scaler = optimizer_for(model, fused=fused), mc.GradScaler("cpu", init_scale=8.0)
    before = whole_state(model)
    for overflows in (True, False):
        optimizer.zero_grad()
        inputs, targets = batch(0, dist.get_rank())
        scaler.scale(task_loss(model(inputs), targets)).backward()
        if overflows and dist.get_rank() == 3:
            grad = mc.expert_parameters(model)[0].grad
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0, 0] = math.inf
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 4
        assert torch.equal(whole_state(model)["head.weight"], before["head.weight"]) == overflows


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_ranks_experts_makes_all_skip_the_step(four_ranks, data_parallel, fused):
    four_ranks.run(overflow, data_parallel, fused)


def clipping(data_parallel, expert_parallel):
    model = mc.parallelize(small_layer(), topology(expert_parallel), data_parallel=data_parallel)
    experts = set(mc.expert_parameters(model))
    for parameter in model.parameters():
        squared, elements = (100, 8 * 3 * 16 * 8) if parameter in experts else (20, 8 * 16)
        parameter.grad = torch.full_like(parameter, math.sqrt(squared / elements))
    return mc.clip_grad_norm_(model, 1.0).item(), mc.clip_grad_norm_(model, math.inf).item()


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("expert_parallel", [1, 2, 4])
def test_the_norm_counts_each_gradient_once(four_ranks, data_parallel, expert_parallel):
    norms = four_ranks.run(clipping, data_parallel, expert_parallel)
    assert norms == [norms[0]] * 4
    assert norms[0] == pytest.approx((10.954, 1.0), abs=1e-3)


def initial_weights(data_parallel, expert_parallel, how, num_experts=8):
    expected = Model(num_experts=num_experts).state_dict()
    with torch.device("cpu" if how == "real" else "meta"):
        model = Model(num_experts=num_experts)
    torch.manual_seed(0)
    model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
    if how == "to_empty":
        model.to_empty(device="cpu")
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        expected = {key: value for key, value in expected.items() if ".experts." in key and data_parallel is None}
    else:
        mc.materialize(model, "cpu")
    state = whole_state(model)
    assert_close({key: state[key] for key in expected}, dict(expected), rtol=0, atol=0)
    assert len(state["blocks.0.moe.experts.down_proj"].flatten(1).unique(dim=0)) == num_experts
    if how != "to_empty" and data_parallel is not None:
        alone = Model(num_experts=num_experts)
        follows(*(train(m, optimizer_for(m), range(2), alone=m is alone) for m in (model, alone)))


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("expert_parallel", [1, 2, 4])
@pytest.mark.parametrize("how", ["real", "meta"])
def test_one_seed_gives_the_same_weights_under_any_layout(four_ranks, data_parallel, expert_parallel, how):
    four_ranks.run(initial_weights, data_parallel, expert_parallel, how)


@pytest.mark.parametrize("data_parallel", ["fsdp", None])
def test_to_empty_and_reset_parameters_give_distinct_experts(four_ranks, data_parallel):
    four_ranks.run(initial_weights, data_parallel, 2, "to_empty")


def test_fsdp_with_fewer_experts_on_a_rank_than_replicas(four_ranks):
    four_ranks.run(initial_weights, "fsdp", 2, "meta", num_experts=2)


def test_a_meta_tensor_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = nn.Sequential(small_layer(), nn.ParameterDict({"positions": torch.empty(3)}))
    with pytest.raises(ValueError, match=r"1\.positions is on the meta device, but ParameterDict has no reset"):
        mc.parallelize(model, mc.Topology())


def replicas(data_parallel):
    """Ranks start from different seeds, expert 0 is used by one replica only, and the last rank has no data."""
    torch.manual_seed(dist.get_rank())
    layer = small_layer(shared=True)
    model = mc.parallelize(layer, topology(2), data_parallel=data_parallel)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1), 5 * (dist.get_rank() != 3)
    before = whole_state(model)
    for _ in range(3):
        x = own_tokens(tokens, 16).requires_grad_(tokens > 0)
        with mc.replay_routes(model, {"": torch.tensor([[0 if dist.get_rank() == 0 else 3, 5]]).repeat(tokens, 1)}):
            model(x).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    after = whole_state(model)
    changed = (after["experts.down_proj"] != before["experts.down_proj"]).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == [0, 3, 5]
    return {key: value.tolist() for key, value in after.items()}


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_replicas_stay_equal(four_ranks, data_parallel):
    states = four_ranks.run(replicas, data_parallel)
    assert states == [states[0]] * 4


def late_parameters(how):
    torch.compiler.reset()
    with torch.device("cpu" if how == "unfreeze" else "meta"):
        layer = small_layer().requires_grad_(how != "unfreeze")
    mc.parallelize(layer, topology(1), data_parallel=None)
    if how == "materialize":
        torch.manual_seed(dist.get_rank())
        mc.materialize(layer, "cpu")
    elif how != "unfreeze":
        if how == "to_empty":
            layer.to_empty(device="cpu").router.load.fill_(7)
        layer.load_state_dict(small_layer().state_dict(), assign=how == "assign")
    assert not layer.router.load.any()
    torch.compile(layer.requires_grad_(), backend="eager")(own_tokens(6, 16)).sum().backward()
    return layer.experts.down_proj.tolist(), layer.experts.down_proj.grad.tolist()


@pytest.mark.parametrize("how", ["materialize", "to_empty", "assign", "unfreeze"])
def test_parameters_that_come_after_parallelize_are_averaged_in_a_compiled_model(two_ranks, how):
    first, second = two_ranks.run(late_parameters, how)
    assert first == second


class SkipsALayer(nn.Sequential):
    def forward(self, x, rank):
        return self[rank](x)


def skipped_layers():
    alone = SkipsALayer(small_layer(), small_layer())
    model = mc.parallelize(copy.deepcopy(alone), topology(1), find_unused_parameters=True)
    model(own_tokens(6, 16), dist.get_rank()).sum().backward()
    (sum(alone(own_tokens(6, 16, rank=rank), rank).sum() for rank in range(2)) / 2).backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))


def test_replicas_may_skip_different_layers(two_ranks):
    two_ranks.run(skipped_layers)


class TrainsItsIndexer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.layer = nn.ModuleDict({"indexer": nn.Linear(16, 16)}), small_layer()

    def forward(self, x):
        self.indexer_loss = self.attention.indexer(x).square().mean()
        return self.layer(x)


def indexer_with_its_own_loss():
    alone = TrainsItsIndexer()
    model = mc.parallelize(copy.deepcopy(alone), topology())
    alone.attention.load_state_dict(model.module.attention.state_dict())
    (model(own_tokens(6, 16)).sum() + model.module.indexer_loss).backward()
    alone(torch.cat([own_tokens(6, 16, rank=rank) for rank in range(2)]))
    alone.indexer_loss.backward()
    assert_close(model.module.attention.indexer.weight.grad, alone.attention.indexer.weight.grad)


def test_a_users_indexer_may_learn_from_a_loss_outside_the_output(two_ranks):
    two_ranks.run(indexer_with_its_own_loss)


def module_experts_on_meta(expert_parallel):
    with torch.device("meta"):
        experts = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(2)]
        layer = mc.MoE(mc.TopKRouter(16, 2, 2), experts)
    torch.manual_seed(0)
    model = mc.parallelize(nn.Sequential(layer, nn.Linear(16, 16, device="meta")), topology(expert_parallel))
    for _ in range(2):  # DDP broadcasts buffers before a pass.
        model(own_tokens(6, 16, rank=0)).sum().backward()
    return {key: value.flatten().tolist() for key, value in model.module.state_dict().items()}


def test_modules_as_experts_have_their_own_weights_and_buffers_under_any_layout(two_ranks):
    expected = two_ranks.run(module_experts_on_meta, 1)[0]
    assert expected["0.experts.0.0.weight"] != expected["0.experts.1.0.weight"]
    for state in two_ranks.run(module_experts_on_meta, 2):
        for key in (key for key in state if "running_var" not in key):
            assert state[key] == pytest.approx(expected[key], abs=1e-6), key


def reductions():
    model = mc.parallelize(Model(), topology(2), bucket_cap_mb=0.004)
    events, start = [], ReplicaAverager._launch
    model.module.embedding.weight.register_hook(lambda _: events.append("end of backward"))
    with mock.patch.object(ReplicaAverager, "_launch", lambda self: events.append("reduce") or start(self)):
        with model.no_sync():
            model(batch(0, 0)[0]).sum().backward()
        model(batch(0, 0)[0]).sum().backward()
    return events


def test_expert_buckets_are_reduced_during_backward_and_not_under_no_sync(four_ranks):
    assert four_ranks.run(reductions)[0] == ["end of backward", *["reduce"] * 4, "end of backward"]


def ddp_around_a_parent():
    refused = functools.partial(pytest.raises, RuntimeError, match="parallelize on the very module that DDP wraps")
    with refused():
        DistributedDataParallel(nn.Sequential(mc.parallelize(small_layer(), topology(), data_parallel=None)))
    wrapped_first = DistributedDataParallel(nn.Sequential(small_layer()))
    mc.parallelize(wrapped_first.module[0], topology(), data_parallel=None)
    with refused():
        wrapped_first(own_tokens(3, 16))


def test_a_ddp_wrap_that_would_mix_experts_is_refused(two_ranks):
    two_ranks.run(ddp_around_a_parent)


@functools.cache
def mesh(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def tensor_parallel(expected, expert):
    model, tp = Model(), mesh("dp", "tp")["tp"]
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        **{f"blocks.*.attention.{name}": ColwiseParallel() for name in "qkv"},
        "blocks.*.attention.out": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, tp, plan)
    with pytest.raises(ValueError, match="name the tensor-parallel dimension"):
        mc.parallelize(model, topology(), data_parallel="fsdp")
    layout = mc.Topology.from_mesh(mesh("dp", "tp"), expert=expert, tensor="tp")
    model = mc.parallelize(model, layout, data_parallel="fsdp")
    optimizer, curve = optimizer_for(model, foreach=True), []
    for step in STEPS:
        inputs, targets = batch(step, mesh("dp", "tp").get_local_rank("dp"))
        loss = task_loss(model(inputs), targets) + mc.aux_loss(model)
        loss.backward()
        norm = mc.clip_grad_norm_(model, 0.5)
        optimizer.step(), optimizer.zero_grad(), mc.update_routers(model)
        dist.all_reduce(loss := loss.detach() / 4)
        curve.append([loss.item(), norm.item()])
    follows(torch.tensor(curve), expected)


@pytest.mark.parametrize("expert", ["tp", "dp", ("dp", "tp")])
def test_beside_tensor_parallelism(four_ranks, expert):
    four_ranks.run(tensor_parallel, one_process(parts=2).tolist(), expert)


def pipeline_stage(grid, data_parallel, expert):
    model, is_last = Model(), grid.get_local_rank("pp") == 1
    del model.blocks["0" if is_last else "1"]
    setattr(model, "embedding" if is_last else "head", None)
    layout = mc.Topology.from_mesh(grid, expert=expert, pipeline="pp")
    return mc.parallelize(model, layout, data_parallel=data_parallel), is_last


def pipelined(expected, schedule, data_parallel, expert, folder):
    grid = mesh("pp", "dp")
    model, is_last = pipeline_stage(grid, data_parallel, expert)
    mc.attach_aux_loss([model], 1.0)  # The schedule divides every gradient by the number of micro-batches.
    hidden, logits = (torch.empty(2, LENGTH, size, requires_grad=True) for size in (HIDDEN, VOCABULARY))
    examples = (hidden, logits) if is_last else (batch(0, 0)[0], hidden)
    stage = PipelineStage(model, int(is_last), 2, torch.device("cpu"), *examples, group=grid.get_group("pp"))
    runner, optimizer, curve = schedule(stage, 2, loss_fn=task_loss), optimizer_for(model), []
    for step in STEPS:
        parts = [batch(step, 2 * grid.get_local_rank("dp") + part) for part in range(2)]
        inputs, targets = (torch.cat(side) for side in zip(*parts, strict=True))
        runner.step(target=targets) if is_last else runner.step(inputs)
        curve.append(mc.clip_grad_norm_([model], 0.5).item())
        optimizer.step(), optimizer.zero_grad(), mc.update_routers([model])
    follows(torch.tensor(curve), torch.tensor(expected)[:, 1])

    mc.save_checkpoint(folder, [model], [optimizer])
    joined = mc.parallelize(Model(seed=1), topology())
    mc.load_checkpoint(folder, joined, optimizer := optimizer_for(joined))
    alone = Model()
    last = train(alone, optimizer_for(alone), range(len(STEPS) + 2), alone=True)[-2:]
    follows(train(joined, optimizer, range(len(STEPS), len(STEPS) + 2)), last)


@pytest.mark.parametrize(
    ("schedule", "data_parallel", "expert"),
    [(Schedule1F1B, "ddp", "dp"), (ScheduleGPipe, "fsdp", "dp"), (Schedule1F1B, "ddp", ())],
)
def test_inside_a_pipeline_schedule(four_ranks, schedule, data_parallel, expert, tmp_path):
    four_ranks.run(pipelined, one_process().tolist(), schedule, data_parallel, expert, tmp_path)


def bad_meshes():
    with pytest.raises(ValueError, match=r"dimensions are \('dp', 'tp'\), not \['ep'\]"):
        mc.Topology.from_mesh(mesh("dp", "tp"), expert="ep")
    with pytest.raises(ValueError, match="two roles"):
        mc.Topology.from_mesh(mesh("dp", "tp"), expert="dp", replica="dp")
    with pytest.raises(ValueError, match="must hold all 4 ranks"):
        mc.Topology.from_mesh(mesh("dp", "tp")["dp"], expert="dp")
    model = mc.parallelize(Model(), mc.Topology.from_mesh(mesh("dp", "tp"), expert="dp", replica="tp"))
    key = "blocks.0.moe.experts.down_proj"
    assert torch.equal(whole(model.module.state_dict()[key]), Model().state_dict()[key])


def test_meshes(four_ranks):
    four_ranks.run(bad_meshes)
