"""Saving while training goes on, and a run's last few saves."""

import shutil
import threading
from unittest import mock

import pytest
import torch
from models import Model, optimizer_for, train, whole_state
from ranks import topology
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
    with pytest.warns(UserWarning, match=r"passing over step 10: .*__1_0\.distcp is truncated"):
        assert mc.Checkpoints(tmp_path).resume(Model()) == 9
    (tmp_path / "step-9/notes.txt").write_text("mine")
    first, resumed = two_ranks.run(run_to, tmp_path, 10, 1)[0]
    assert_close((first, resumed), (9, unbroken))
    assert (names(tmp_path), names(tmp_path / "step-9")) == (["step-10", "step-9"], ["notes.txt"])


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
