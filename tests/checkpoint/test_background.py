"""Saving while training goes on, and a run's last few saves."""

import gc
import shutil
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Model, optimizer_for, train, whole_state
from ranks import Ranks, topology
from torch.testing import assert_close

import moe_comm as mc
from moe_comm.checkpoint.folder import FolderWriter


def trains_while_it_is_written(path, data_parallel):
    model = mc.parallelize(Model(num_experts=7), topology(), data_parallel=data_parallel)
    train(model, optimizer := optimizer_for(model), range(1))
    has_trained, write, extra = threading.Event(), FolderWriter.write_data, {"seen": [torch.zeros(1)]}
    with mock.patch.object(FolderWriter, "write_data", lambda *arguments: has_trained.wait(60) and write(*arguments)):
        mc.save_checkpoint(path, model, optimizer, extra=extra, background=True)
        extra["seen"][0] += 1
        unbroken = train(model, optimizer, range(1, 3))
        assert not (path / ".metadata").exists()
        has_trained.set()
        train(model, optimizer, range(3, 5))  # Its collectives run beside those of the save.
        assert mc.load_checkpoint(path, model, optimizer) == {"seen": [0]}
    assert_close(train(model, optimizer, range(1, 3)), unbroken)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_it_holds_the_state_as_it_was_at_the_call(two_ranks, tmp_path, data_parallel):
    two_ranks.run(trains_while_it_is_written, tmp_path, data_parallel)


def leaves_without_waiting(path, data_parallel):
    model = mc.parallelize(Model(), topology(), data_parallel=data_parallel)
    has_left, set_up = threading.Event(), dcp.DefaultSavePlanner.set_up_planner
    with mock.patch.object(
        dcp.DefaultSavePlanner, "set_up_planner", lambda *given: has_left.wait(60) and set_up(*given)
    ):
        mc.save_checkpoint(path, model, extra={"step": 2}, background=True)
        dist.barrier(), dist.destroy_process_group(), gc.collect(), has_left.set()
        mc.wait_for_checkpoint()
    with pytest.raises(mc.CheckpointError, match="before destroy_process_group"):
        mc.save_checkpoint(path, model)


@pytest.mark.parametrize("data_parallel", ["ddp", "fsdp"])
def test_a_save_outlives_the_process_group(tmp_path, data_parallel):
    with Ranks(2) as ranks:
        ranks.run(leaves_without_waiting, tmp_path, data_parallel)
    extra = mc.load_checkpoint(tmp_path, model := Model(1))
    assert_close((extra, model.state_dict()), ({"step": 2}, Model().state_dict()))


def run_to(path, steps, keep=2):
    model = mc.parallelize(Model(), topology())
    optimizer = optimizer_for(model)
    with mc.Checkpoints(path, keep=keep) as checkpoints:
        first = checkpoints.resume(model, optimizer)
        for step in range(first, steps):
            train(model, optimizer, [step])
            checkpoints.save(step + 1, model, optimizer)
    return first, whole_state(model)


def names(path):
    return sorted(folder.name for folder in path.iterdir())


def test_the_last_few_are_kept_and_the_newest_whole_one_resumes(two_ranks, tmp_path):
    first, unbroken = two_ranks.run(run_to, tmp_path, 10)[0]
    assert (first, names(tmp_path)) == (0, ["step-10", "step-9"])
    next((tmp_path / "step-10").rglob("__1_0.distcp")).write_bytes(b"")
    shutil.copytree(tmp_path / "step-9", tmp_path / "step-11", ignore=shutil.ignore_patterns(".metadata"))
    with (
        pytest.warns(UserWarning, match=r"passing over step 11: .* has no \.metadata"),
        pytest.warns(UserWarning, match=r"passing over step 10: .*__1_0\.distcp is truncated"),
    ):
        assert mc.Checkpoints(tmp_path).resume(Model()) == 9
    (tmp_path / "step-9/notes.txt").write_text("mine")
    first, resumed = two_ranks.run(run_to, tmp_path, 10, 1)[0]
    assert_close((first, resumed), (9, unbroken))
    assert (names(tmp_path), names(tmp_path / "step-9")) == (["step-10", "step-11", "step-9"], ["notes.txt"])
    assert len(list((tmp_path / "step-11").rglob("*.distcp"))) == 2


def test_a_save_that_is_only_linked_into_the_run_is_never_removed(tmp_path):
    mc.save_checkpoint(tmp_path / "base", model := torch.nn.Linear(1, 1), extra={"step": 1})
    (tmp_path / "step-1").symlink_to(tmp_path / "base")
    mc.Checkpoints(tmp_path, keep=1, background=False).save(2, model)
    assert mc.load_checkpoint(tmp_path / "base", model) == {"step": 1}


class WithExtraState(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


def test_a_modules_extra_state_is_copied_too_and_comes_back_in_any_shape(tmp_path):
    def values():
        return [{"seen": [torch.zeros(2)]}, {}, torch.ones(3), 7]

    saved, loaded = (torch.nn.Sequential(*map(WithExtraState, own)) for own in (values(), [None, 1, torch.ones(1), {}]))
    has_changed, write = threading.Event(), FolderWriter.prepare_local_plan
    with mock.patch.object(FolderWriter, "prepare_local_plan", lambda *given: has_changed.wait(60) and write(*given)):
        mc.save_checkpoint(tmp_path, saved, background=True)
        saved[0].value["seen"][0] += 1
        has_changed.set()
        mc.load_checkpoint(tmp_path, loaded)
    assert_close([module.value for module in loaded], values())


def test_a_run_never_starts_afresh_or_further_back_in_silence(tmp_path):
    checkpoints = mc.Checkpoints(tmp_path, keep=None, background=False)
    checkpoints.save(1, Model(num_experts=4))
    checkpoints.save(2, Model())
    with pytest.raises(mc.CheckpointError, match="step-2 does not fit"):
        checkpoints.resume(Model(num_experts=4))
    for file in tmp_path.rglob(".metadata"):
        file.write_bytes(b"")
    with pytest.warns(UserWarning, match="step 2"), pytest.raises(mc.CheckpointError, match=r"no save in .* is whole"):
        checkpoints.resume(Model())
    with pytest.raises(ValueError, match="step must be an integer"):
        checkpoints.save(1.5, Model())
