"""`torch.save` of sharded experts never destroys an older file, and never leaves one that lacks experts."""

import copy
import gc
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, sharded_layer
from models import Model, optimizer_for, train, whole_state
from ranks import topology
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import moe_comm as mc

PLACEMENT = mc.Placement({"blocks.0.moe": [[0, 2, 4, 6], [1, 3, 5, 7]]})


def ways_to_hold_experts(model, optimizer):
    state = model.state_dict()
    yield from (state, copy.deepcopy(state), SimpleNamespace(nested=[state]), dict(model.named_parameters()))
    for copied in (torch.clone, torch.Tensor.cpu, torch.Tensor.detach, torch.Tensor.bfloat16):
        yield {key: copied(value) for key, value in state.items()}
    if optimizer is not None:
        yield {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
        yield optimizer.state_dict()


def refusals(path, modules, **options):
    model = mc.parallelize(Model(modules=modules), topology(), **options)
    train(model, optimizer := optimizer_for(model), range(1))
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    values = list(ways_to_hold_experts(model, None if modules else optimizer))
    for value in values:
        with pytest.raises(RuntimeError, match="several ranks are saving to"):
            torch.save(value, path)
    whole, unsharded = whole_state(model), Model(modules=modules)
    if dist.get_rank() == 0:
        for value in (*values, model):
            with mock.patch.dict(os.environ, MOE_COMM_SAVE_WAIT="0.01"), pytest.raises(RuntimeError, match="alone"):
                torch.save(value, path)
        dense = {key: value for key, value in whole.items() if "experts" not in key}
        for harmless in (dense, unsharded.state_dict(), dict(unsharded.named_parameters()), {} if modules else whole):
            torch.save(harmless, path.with_name("other.pt"))
    dist.barrier()
    for value in values:
        torch.save(value, path.with_name(f"{dist.get_rank()}.pt"))


@pytest.mark.parametrize(
    ("modules", "options"),
    [(False, {}), (True, {}), (False, {"data_parallel": "fsdp"}), (False, {"placement": PLACEMENT})],
)
def test_one_rank_and_one_path_are_refused_before_the_file_is_opened(two_ranks, tmp_path, modules, options):
    (path := tmp_path / "model.pt").write_text("older")
    two_ranks.run(refusals, path, modules, **options)
    assert path.read_text() == "older"


def alone_while_the_others_wait(path):
    placed = mc.parallelize(Model(), topology(), placement=PLACEMENT)
    listed, plain = mc.parallelize(Model(modules=True), topology()), mc.parallelize(Model(), topology())
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"every rank must call state_dict\(\).* in a barrier"):
            placed.state_dict()
        with pytest.raises(RuntimeError, match=r"every rank must call state_dict\(\)"):
            listed.state_dict()
        with pytest.raises(RuntimeError, match=r"alone is saving.* in a barrier"):
            torch.save(plain.state_dict(), path)
        with pytest.raises(RuntimeError, match="alone is saving"):
            pickle.dumps(plain.state_dict())
    dist.barrier()
    assert_close(whole_state(placed), whole_state(plain))


@pytest.mark.slow
def test_a_lone_rank_hears_soon_that_the_others_have_gone_on(two_ranks, tmp_path):
    two_ranks.run(alone_while_the_others_wait, tmp_path / "model.pt", limit=60)
    assert not (tmp_path / "model.pt").exists()


def outlives_the_model(adds_experts_later):
    layer = sharded_layer()
    experts = mc.expert_parameters(layer)
    optimizer = torch.optim.AdamW([parameter for parameter in layer.parameters() if parameter not in set(experts)])
    if adds_experts_later:
        optimizer.step()
    optimizer.add_param_group({"params": experts})
    layer(own_tokens(8, 16)).sum().backward()
    optimizer.step()
    del layer
    gc.collect()
    moments = [state["exp_avg"] for state in optimizer.state_dict()["state"].values() if state["exp_avg"].dim() == 3]
    assert [(type(moment), len(moment)) for moment in moments] == [(DTensor, 8)] * len(experts)


@pytest.mark.parametrize("adds_experts_later", [False, True])
def test_an_optimizer_shows_its_state_whole_after_the_model_has_gone(two_ranks, adds_experts_later):
    two_ranks.run(outlives_the_model, adds_experts_later)
