"""Tools that take every parameter for a replicated one either work, or are stopped before experts are lost."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Model, batch, optimizer_for, task_loss, train, whole_state
from ranks import topology
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import moe_comm as mc

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def sharded(expert_parallel=None, data_parallel=None, placement=None, **settings):
    model = Model(**settings)
    return mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel, placement=placement)


def assert_unharmed(model):
    assert_close(whole_state(model), whole_state(Model()))


def wrappers_keep_the_experts():
    model = sharded(data_parallel="ddp")
    twice, expected = DistributedDataParallel(model), Model()
    assert_unharmed(model)
    assert_close(
        train(twice, optimizer_for(twice), range(2)),
        train(expected, optimizer_for(expected), range(2), alone=True),
        **CLOSE,
    )
    for wrap in (
        lambda inner: DistributedDataParallel(nn.Sequential(inner)),
        lambda inner: DistributedDataParallel(inner.blocks["0"]),
    ):
        with pytest.raises(RuntimeError, match=r"would copy rank 0's experts.*parallelize"):
            wrap(model := sharded())
        assert_unharmed(model)
    for use_orig_params in (False, True):
        with pytest.raises(RuntimeError, match="data_parallel='fsdp'"):
            FullyShardedDataParallel(sharded(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    beside = sharded()
    fully_shard(beside, mesh=topology().data_mesh("cpu"), ignored_params=set(mc.expert_parameters(beside)))
    with torch.no_grad():
        assert_close(beside(batch(0, 0)[0]), Model()(batch(0, 0)[0]), **CLOSE)
    with pytest.raises(RuntimeError, match=r"fully_shard has mixed.*data_parallel='fsdp'"):
        fully_shard(sharded(), mesh=topology().data_mesh("cpu"))(batch(0, 0)[0])


def test_wrappers_keep_the_experts_or_are_stopped():
    from ranks import Ranks

    with Ranks(2) as ranks:  # A failed FSDP pass leaves its state behind.
        ranks.run(wrappers_keep_the_experts)


def optimizers_that_assume_replicas(modules):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = sharded(data_parallel="ddp", modules=modules)
    before = [parameter.clone() for parameter in model.parameters()]
    task_loss(model(batch(0, 0)[0]), batch(0, 0)[1]).backward()
    with pytest.raises(RuntimeError, match="expert_parameters"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0).step()
    assert_close(list(model.parameters()), before)
    experts = set(mc.expert_parameters(model))
    ZeroRedundancyOptimizer([p for p in model.parameters() if p not in experts], torch.optim.SGD, lr=1.0).step()
    assert not torch.equal(model.module.head.weight, Model(modules=modules).head.weight)


@pytest.mark.parametrize("modules", [False, True])
def test_optimizers_that_assume_replicas_are_stopped_and_the_remedy_works(two_ranks, modules):
    two_ranks.run(optimizers_that_assume_replicas, modules)


def waiting(seconds):
    return mock.patch.dict(os.environ, MOE_COMM_SAVE_WAIT=seconds)


def one_rank_saves(folder):
    from safetensors.torch import save_file

    model = sharded(data_parallel="ddp")
    train(model, optimizer := optimizer_for(model), range(1))
    states = model.state_dict(), optimizer.state_dict()
    if dist.get_rank() == 0:
        for state in states:
            with waiting("0.1"), pytest.raises(RuntimeError, match="alone is sav"):
                torch.save(state, folder / "alone.pt")
        with pytest.raises(RuntimeError, match="save_checkpoint"):
            save_file(states[0], folder / "alone.safetensors")
    dist.barrier()
    torch.save(copy.deepcopy(states), folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    own, others = (torch.load(folder / f"{rank}.pt") for rank in (dist.get_rank(), 1 - dist.get_rank()))
    resumed = sharded(seed=1, data_parallel="ddp")
    resumed_optimizer = optimizer_for(resumed)
    with pytest.raises(RuntimeError, match="experts of another rank"):
        resumed.load_state_dict(others[0])
    resumed.load_state_dict(own[0]), resumed_optimizer.load_state_dict(own[1])
    assert_close(train(resumed, resumed_optimizer, range(1, 3)), train(model, optimizer, range(1, 3)))


def test_a_file_for_each_rank_works_and_one_for_all_is_refused(two_ranks, tmp_path):
    two_ranks.run(one_rank_saves, tmp_path)


def saves_alone_together_and_in_turn(folder, **options):
    state, rank = sharded(**options).state_dict(), dist.get_rank()
    if rank == 0:
        with waiting("0.1"), pytest.raises(RuntimeError, match=r"alone is saving.*MOE_COMM_SAVE_WAIT=0"):
            torch.save(state, folder / "alone.pt")
        with waiting("soon"), pytest.raises(ValueError, match="number of seconds"):
            torch.save(state, folder / "alone.pt")
    for turn in range(2):
        if turn == rank:
            with waiting("0"):
                torch.save(state, folder / f"in turn {rank}.pt")
        dist.barrier()
    torch.save(state, folder / f"together {rank}.pt")
    for name in ("in turn", "together"):
        resumed = sharded(seed=1, **options)
        resumed.load_state_dict(torch.load(folder / f"{name} {rank}.pt"))
        assert_close(whole_state(resumed), whole_state(sharded(**options)))


@pytest.mark.parametrize("options", [{}, {"modules": True}, {"data_parallel": "fsdp"}])
def test_one_rank_may_save_alone_only_if_told_that_the_others_follow(two_ranks, tmp_path, options):
    two_ranks.run(saves_alone_together_and_in_turn, tmp_path, **options)


def resumes_from_one_process():
    alone, resumed = Model(), sharded(seed=1, data_parallel="ddp")
    optimizer, resumed_optimizer = optimizer_for(alone), optimizer_for(resumed)
    train(alone, optimizer, range(1), alone=True)
    resumed.module.load_state_dict(alone.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = train(alone, optimizer, range(1, 3), alone=True)
    assert_close(train(resumed, resumed_optimizer, range(1, 3)), expected, **CLOSE)


def test_state_dicts_of_one_process_load_into_a_sharded_run(two_ranks):
    two_ranks.run(resumes_from_one_process)


def shows_state_that_mixes_experts():
    layer = mc.MoE(mc.TopKRouter(16, 4, 2), mc.Experts(16, 8, 4, bias=True))
    mc.parallelize(layer, topology(), data_parallel=None)(torch.randn(8, 16)).sum().backward()
    (optimizer := torch.optim.AdamW(layer.parameters())).step()
    optimizer.state[layer.experts.down_proj_bias]["col_var"] = torch.ones(1, 16)
    with pytest.raises(ValueError, match=r"col_var .* cannot be split by expert"):
        optimizer.state_dict()


def test_optimizer_state_that_cannot_be_split_by_expert_is_refused(two_ranks):
    two_ranks.run(shows_state_that_mixes_experts)


def loads_of_a_bare_router():
    model = sharded()
    model(batch(0, dist.get_rank())[0])
    (load,) = mc.update_routers(model.blocks["0"].moe.router).values()
    return load.sum().item()


def test_a_router_that_is_updated_on_its_own_still_counts_all_ranks(two_ranks):
    assert two_ranks.run(loads_of_a_bare_router) == [2 * 2 * batch(0, 0)[0].numel()] * 2


def resumes_from_plain_optimizer_state():
    model, resumed = sharded(data_parallel="ddp"), sharded(data_parallel="ddp")
    optimizer, resumed_optimizer = optimizer_for(model), optimizer_for(resumed)
    train(model, optimizer, range(1)), train(resumed, resumed_optimizer, range(5, 6))
    saved = optimizer.state_dict() | {"state": dict(enumerate(map(optimizer.state.get, model.parameters())))}
    resumed.load_state_dict(model.state_dict()), resumed_optimizer.load_state_dict(copy.deepcopy(saved))
    assert_close(train(resumed, resumed_optimizer, range(1, 3)), train(model, optimizer, range(1, 3)))


def test_optimizer_state_of_one_ranks_experts_loads_as_in_the_first_release(two_ranks):
    two_ranks.run(resumes_from_plain_optimizer_state)


def torchs_recipe(folder, full=False, **layout):
    unbroken, resumed = (sharded(data_parallel="ddp", **own) for own in ({}, {"seed": 1, **layout}))
    unbroken, resumed = (unbroken, optimizer_for(unbroken)), (resumed, optimizer_for(resumed))
    train(*unbroken, range(1))
    options = StateDictOptions(full_state_dict=full)
    state = dict(enumerate(get_state_dict(*unbroken, options=options)))
    if full:
        state = copy.deepcopy(state)
    else:
        dcp.save({str(key): value for key, value in state.items()}, checkpoint_id=folder)
        state = dict(enumerate(get_state_dict(*resumed)))
        dcp.load({str(key): value for key, value in state.items()}, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state[0], optim_state_dict=state[1], options=options)
    assert_close(train(*resumed, range(1, 3)), train(*unbroken, range(1, 3)), **CLOSE)
    assert_close(whole_state(resumed[0]), whole_state(unbroken[0]), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"expert_parallel": 2},
        {"placement": mc.Placement({"blocks.0.moe": [[7, 0], [1, 6], [5, 2], [3, 4]]})},
        {"full": True},
    ],
)
def test_torchs_state_dict_recipe_resumes(four_ranks, tmp_path, options):
    four_ranks.run(torchs_recipe, tmp_path, **options)


def follows_one_process(expert_parallel, **options):
    model = mc.parallelize(Model(), topology(expert_parallel), data_parallel="fsdp", **options)
    expected = Model()
    assert_close(
        train(model, optimizer_for(model), range(2)),
        train(expected, optimizer_for(expected), range(2), alone=True),
        **CLOSE,
    )


@pytest.mark.parametrize("expert_parallel", [1, 2, 4])
def test_fsdp_reshards_to_a_number_of_ranks(four_ranks, expert_parallel):
    four_ranks.run(follows_one_process, expert_parallel, reshard_after_forward=2)


def runs_after_adding(modules, draw):
    model = sharded(modules=modules)
    experts = model.blocks["1"].moe.experts
    for holder, shape in [(own, (16,)) for own in experts.children()] if modules else [(experts, (4, 16))]:
        holder.added = nn.Parameter(draw(shape))
    mc.parallelize(model, topology(), data_parallel=None)(batch(0, 0)[0])


def adds_parameters(modules):
    with pytest.raises(RuntimeError, match=r"the same values of added in MoE layer 'blocks\.1\.moe'"):
        runs_after_adding(modules, torch.randn)
    runs_after_adding(modules, torch.zeros)


@pytest.mark.parametrize("modules", [False, True])
def test_parameters_that_all_ranks_drew_alike_after_sharding_are_refused(two_ranks, modules):
    two_ranks.run(adds_parameters, modules)
