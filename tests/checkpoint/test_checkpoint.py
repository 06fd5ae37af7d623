"""Checkpoints load under any layout, and explain what is wrong with them."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import small_layer, thorough
from models import Model, optimizer_for, train, whole_state
from ranks import topology
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.checkpoint import state as checkpoint

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "samples"


def run(data_parallel, expert_parallel, seed, modules=False):
    model = Model(seed, modules)
    if data_parallel == "fsdp":  # Wrappers must not show in the names.
        model.blocks["0"] = checkpoint_wrapper(model.blocks["0"])
    model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
    optimizer = optimizer_for(model, foreach=True)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def save_midway(path, data_parallel, modules):
    model, optimizer, scheduler = run(data_parallel, 2, 0, modules)
    train(model, optimizer, range(3))
    scheduler.step()
    mc.save_checkpoint(path, model, optimizer, extra={"step": 3, "scheduler": scheduler})
    return train(model, optimizer, range(3, 6)).tolist()


def resume(path, data_parallel, expert_parallel, modules):
    model, optimizer, scheduler = run(data_parallel, expert_parallel, 1, modules)
    extra = mc.load_checkpoint(path, model, optimizer, extra={"scheduler": scheduler})
    assert scheduler.last_epoch == 1
    return train(model, optimizer, range(extra["step"], 6)).tolist()


@pytest.mark.parametrize(("saved_by", "modules"), [("ddp", False), ("fsdp", False), ("ddp", True)])
def test_the_curve_goes_on_under_any_layout(pools, tmp_path, saved_by, modules):
    unbroken = pools[4].run(save_midway, tmp_path, saved_by, modules)[0]
    layouts = [(4, "ddp", 4), (4, "fsdp", 2), (2, "ddp", 1), *thorough((4, "fsdp", 1), (4, "fsdp", 4), (2, "ddp", 2))]
    for ranks, data_parallel, expert_parallel in layouts[: 2 if modules else None]:
        resumed = pools[ranks].run(resume, tmp_path, data_parallel, expert_parallel, modules)[0]
        assert_close(resumed, unbroken, rtol=1e-4, atol=0)
    model = Model(1, modules)
    mc.load_checkpoint(tmp_path, model, optimizer := optimizer_for(model))
    assert_close(train(model, optimizer, range(3, 6), alone=True).tolist(), unbroken, rtol=1e-4, atol=0)


def plain_save(path, data_parallel):
    model = mc.parallelize(Model(), topology(2), data_parallel=data_parallel)
    dcp.save(model.state_dict(), checkpoint_id=path)
    other = mc.parallelize(Model(1), topology(4), data_parallel=None)
    dcp.load(state := other.state_dict(), checkpoint_id=path)
    other.load_state_dict(state)
    assert_close(whole_state(other), dict(Model().state_dict()), rtol=0, atol=0)
    other.load_state_dict(Model(2).state_dict())  # Whole plain tensors load too.
    assert_close(whole_state(other), dict(Model(2).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("data_parallel", [None, "fsdp"])
def test_a_plain_distributed_save_of_the_state_dict_is_whole(four_ranks, tmp_path, data_parallel):
    four_ranks.run(plain_save, tmp_path, data_parallel)


def two_optimizers_and_per_rank_extras(path):
    def build():
        model = mc.parallelize(Model(), topology())
        experts = mc.expert_parameters(model)
        dense = [p for p in model.parameters() if all(p is not q for q in experts)]
        return model, [torch.optim.RMSprop(experts), torch.optim.SGD(dense, lr=0.1, momentum=0.9)]

    model, optimizers = build()
    for optimizer in optimizers:
        train(model, optimizer, range(1))
    mc.save_checkpoint(path, model, optimizers, extra={"position": 10 * dist.get_rank()})
    other, fresh = build()  # The first model must live on, as an optimizer knows its shards through the layers.
    assert mc.load_checkpoint(path, other, fresh) == {"position": 10 * dist.get_rank()}
    assert_close(*([optimizer.state_dict()["state"] for optimizer in each] for each in (fresh, optimizers)))


def test_several_optimizers_and_extras_that_differ_by_rank(two_ranks, tmp_path):
    two_ranks.run(two_optimizers_and_per_rank_extras, tmp_path)
    with pytest.warns(UserWarning, match=r"\['position'\] is not loaded.* differed among the 2 ranks"):
        assert mc.load_checkpoint(tmp_path, Model()) == {}


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


def save_newer(path):
    with mock.patch.object(checkpoint, "FORMAT_VERSION", 99):
        mc.save_checkpoint(path, Model())


DAMAGE = {
    r"distcp is truncated: it has \d+ of \d+ bytes": lambda path: truncate(next(path.rglob("*.distcp"))),
    r"distcp is missing": lambda path: next(path.rglob("*.distcp")).unlink(),
    r"\.metadata is truncated or damaged": lambda path: truncate(path / ".metadata"),
    r"no save to it has finished": lambda path: (path / ".metadata").unlink(),
    r"has format 99, but .* up to 3": save_newer,
    r"router.weight is \[4, 16\], but the model's is \[8, 16\]": lambda p: mc.save_checkpoint(p, Model(num_experts=4)),
    r"it has model.0.weight, which the model lacks": lambda p: mc.save_checkpoint(p, nn.Sequential(nn.Linear(1, 1))),
    r"no optimizer state for embedding.weight": lambda path: None,
}


def refuses(path, message):
    model = mc.parallelize(Model(1), topology())
    before = whole_state(model)
    with pytest.raises(mc.CheckpointError, match=message):
        mc.load_checkpoint(path, model, optimizer_for(model))
    assert_close(whole_state(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_explained_on_every_rank_and_changes_nothing(two_ranks, tmp_path, message):
    mc.save_checkpoint(tmp_path, Model())
    DAMAGE[message](tmp_path)
    two_ranks.run(refuses, tmp_path, message)


def test_other_mistakes(tmp_path):
    with pytest.raises(mc.CheckpointError, match="no such folder"):
        mc.load_checkpoint(tmp_path / "absent", Model())
    with pytest.raises(mc.CheckpointError, match="build the optimizer after parallelize"):
        mc.save_checkpoint(tmp_path, Model(), optimizer_for(Model()))
    with pytest.raises(mc.CheckpointError, match="two pipeline stages both hold"):
        mc.save_checkpoint(tmp_path, [Model(), Model()])
    (tmp_path / "file").touch()
    with pytest.raises(mc.CheckpointError, match="Not a directory"):
        mc.save_checkpoint(tmp_path / "file", Model())


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_sample_opens_whole(version):
    """Two ranks wrote it, with every tensor filled by `arange`, after one step of Adam with zero learning rate."""
    layer = small_layer(num_experts=2, top_k=1, hidden=2, router={"bias_update_rate": 0.1})
    optimizer = torch.optim.Adam(layer.parameters())
    assert mc.load_checkpoint(SAMPLES / f"checkpoint-{version}", layer, optimizer, extra={"step": 0}) == {"step": 7}
    for tensor in layer.state_dict().values():
        assert torch.equal(tensor.flatten(), torch.arange(tensor.numel()).float())
    for parameter in layer.parameters():
        assert_close(optimizer.state[parameter]["exp_avg"], 0.1 * parameter.detach())
    assert optimizer.param_groups[0]["lr"] == 0


def test_sharded_values_in_extra_of_version_2_load():
    """Two ranks saved the layer of the sample above, and a list with one of its stacks."""
    extra = mc.load_checkpoint(SAMPLES / "checkpoint-2-average", nn.Identity())
    assert len(extra["average"]) == 4
    for tensor in (*extra["average"].values(), *extra["weights"]):
        assert torch.equal(tensor.flatten(), torch.arange(tensor.numel()).float())
