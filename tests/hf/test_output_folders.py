"""The folders of a Trainer and of an export have one writer, and lose nothing of another run's or of the user's."""

import shutil
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

from hf_models import arguments, sequences, small_model  # noqa: E402
from jobs import Job  # noqa: E402

import moe_comm as mc  # noqa: E402
from moe_comm._util.writer_lock import WriterLock  # noqa: E402

pytestmark = pytest.mark.slow


def converted():
    return mc.hf.convert(small_model("mixtral"))


def train(folder, resume=None, **settings):
    settings = {"max_steps": 2, "save_steps": 1, "gradient_accumulation_steps": 1} | settings
    mc.hf.Trainer(converted(), arguments(folder, **settings), train_dataset=sequences()).train(resume)


def saves(folder):
    return {file.parents[1].name: file.read_bytes() for file in folder.glob("checkpoint-*/moe_comm/.metadata")}


def test_checkpoints_that_a_run_does_not_continue_are_set_aside(tmp_path):
    train(tmp_path, max_steps=3)
    first = saves(tmp_path)
    with pytest.warns(UserWarning, match=r"up to checkpoint-3 .* have moved to .*_earlier-1"):
        train(tmp_path, save_total_limit=2)
    second = saves(tmp_path)
    assert (saves(tmp_path / "_earlier-1"), sorted(second)) == (first, ["checkpoint-1", "checkpoint-2"])
    with pytest.raises((mc.CheckpointError, ValueError)):
        train(tmp_path, str(tmp_path / "mistyped"))
    (tmp_path / "checkpoint-3").mkdir()  # A kill has cut this save short.
    train(tmp_path, True, max_steps=3)
    assert second.items() < saves(tmp_path).items()
    with pytest.warns(UserWarning, match="_earlier-2"):
        train(tmp_path, str(tmp_path / "checkpoint-1"))
    assert sorted(saves(tmp_path / "_earlier-2")) == ["checkpoint-2", "checkpoint-3"]
    assert saves(tmp_path)["checkpoint-1"] == second["checkpoint-1"]


def test_a_second_job_can_neither_train_nor_export_there(tmp_path):
    with Job(WriterLock, tmp_path):
        for verb in (train, lambda folder: mc.hf.save_pretrained(converted(), folder)):
            with pytest.raises(mc.CheckpointError, match="another job is writing to"):
                verb(tmp_path)
    mc.hf.save_pretrained(converted(), tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_an_export_removes_only_the_weights_that_it_replaces(tmp_path):
    mc.hf.save_pretrained(converted(), tmp_path)
    old = sorted(tmp_path.glob("*.safetensors"))
    mine = Path(shutil.copy(old[0], tmp_path / "model-00007-of-00009.safetensors"))
    mc.hf.save_pretrained(converted(), tmp_path)
    assert (mine.exists(), any(file.exists() for file in old)) == (True, False)


@pytest.mark.parametrize("path", ["memory://a/b", Path("memory://a/b")])
def test_a_url_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    verbs = [converted().save_pretrained, lambda path: mc.hf.save_pretrained(converted(), path)]
    for verb in (*verbs, train, lambda path: mc.hf.from_pretrained(path, mc.Topology())):
        with pytest.raises(ValueError, match="URL"):
            verb(path)
    assert list(tmp_path.iterdir()) == []
