"""After a kill or a full disk at any moment, a folder holds the old save or the new one, or is refused."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import small_layer
from ranks import CONTEXT, topology

import moe_comm as mc
from moe_comm.checkpoint.checksums import SummingFile

pytestmark = pytest.mark.slow


class Checkpoint:
    def model(self, seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(40, 40)

    def save(self, path, seed):
        mc.save_checkpoint(path, self.model(seed), extra={"seed": seed})

    def load(self, path):
        seed = mc.load_checkpoint(path, model := self.model(9))["seed"]
        assert seed in self.seeds_like(model)
        return model

    def seeds_like(self, model):
        state = model.state_dict()
        return [n for n in range(3) if all(torch.equal(state[k], v) for k, v in self.model(n).state_dict().items())]


class Series(Checkpoint):
    def save(self, path, seed):
        with mc.Checkpoints(path, keep=1) as checkpoints:
            checkpoints.resume(self.model(9))
            checkpoints.save(seed, self.model(seed))

    def load(self, path):
        step = mc.Checkpoints(path).resume(model := self.model(9))
        assert step in self.seeds_like(model)
        return model


class Export(Checkpoint):
    may_be_refused = False

    def model(self, seed):
        from hf_models import small_model

        model = small_model("mixtral", num_local_experts=2, rms_norm_eps=0.1 + seed * self.may_be_refused)
        for parameter in model.parameters():
            parameter.data += seed
        return model

    def save(self, path, seed):
        mc.hf.save_pretrained(mc.hf.convert(self.model(seed)), path)

    def load(self, path):
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        assert [model.config.rms_norm_eps] == [self.model(n).config.rms_norm_eps for n in self.seeds_like(model)]
        return model


class OtherConfig(Export):
    may_be_refused = True


def save_until(kind, path, moment):
    """Kills the process before its nth change to a file. Returns whether it got that far."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    moments, write = itertools.count(), SummingFile.write

    def tick(event="write", arguments=()):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = is_write or event in ("write", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "save_file")
        if is_change and (not arguments or str(path) in str(arguments[0])) and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_through(file, data):
        if len(data) > 100:
            tick()
        return (write(file, data), file._stream.flush())[0]

    try:
        sys.addaudithook(tick)
        SummingFile.write = write_through
        if isinstance(kind, Export):
            save_file = mc.hf.saving.save_file
            mc.hf.saving.save_file = lambda *arguments, **options: (tick(), save_file(*arguments, **options))
        kind.save(path, 1)
        os._exit(0)
    finally:
        os._exit(1)


def killed_at_each_moment(kind, folder):
    torch.set_num_threads(1)
    kind.save(folder / "old", 0)
    for name in ("notes.txt", "model-notes.safetensors", ".draft-mine/a", "shards-mine/a"):
        (folder / "old" / name).parent.mkdir(exist_ok=True)
        (folder / "old" / name).write_text("mine")
    count, outcomes = len(list((folder / "old").rglob("*"))), []
    for moment in itertools.count():
        shutil.copytree(folder / "old", path := folder / str(moment))
        if not save_until(kind, path, moment):
            break
        try:
            (outcome,) = kind.seeds_like(kind.load(path))
        except OSError:
            outcome = "refused"
        outcomes.append(outcome)
        kind.save(path, 2)
        assert kind.seeds_like(kind.load(path)) == [2]
        assert len(list(path.rglob("*"))) == count, sorted(path.rglob("*"))
        assert sum(file.is_file() and file.read_bytes() == b"mine" for file in path.rglob("*")) == 4
    assert len(outcomes) > 10
    stages = [outcome for outcome, _ in itertools.groupby(outcomes)]
    assert stages == ([0, "refused", 1] if isinstance(kind, OtherConfig) else [0, 1]), outcomes


@pytest.mark.parametrize("kind", [Checkpoint, Series, Export, OtherConfig])
def test_a_kill_before_each_write_rename_and_removal(tmp_path, kind):
    if issubclass(kind, Export):
        pytest.importorskip("transformers")
    process = CONTEXT.Process(
        target=killed_at_each_moment, args=(kind(), tmp_path)
    )  # It has no threads, so it can fork.
    process.start()
    process.join(300)
    process.kill()
    assert process.exitcode == 0


@contextmanager
def room_for(size):
    """A limit on each file's size stands in for a full disk."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("kind", [Checkpoint, Series, Export])
@pytest.mark.parametrize("size", [0, 2000, 7000])
def test_a_full_disk_is_named_and_leaves_the_old_save_alone(tmp_path, kind, size):
    if kind is Export:
        pytest.importorskip("transformers")
    kind().save(tmp_path, 0)
    before = sorted(tmp_path.rglob("*"))
    with room_for(size), pytest.raises(mc.CheckpointError, match="the disk is full"):
        kind().save(tmp_path, 1)
    assert sorted(tmp_path.rglob("*")) == before
    assert kind().seeds_like(kind().load(tmp_path)) == [0]


def one_rank_has_no_room(path, background):
    model = mc.parallelize(small_layer(), topology())
    mc.save_checkpoint(path, model, extra={"step": 1})
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch("os.fsync", side_effect=full if dist.get_rank() else None),
        pytest.raises(mc.CheckpointError, match="on rank 1, the disk is full"),
    ):
        [mc.save_checkpoint(path, model, extra={"step": step}, background=background) for step in (2, 3)]
    assert mc.load_checkpoint(path, model) == {"step": 1}


@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_full_disk_is_raised_on_all(two_ranks, tmp_path, background):
    two_ranks.run(one_rank_has_no_room, tmp_path, background)
    assert len(list(tmp_path.glob("shards-*"))) == 1


@pytest.mark.parametrize("size", [0, 50_000])
def test_recording_warns_once_stops_and_leaves_a_partial_trace(tmp_path, command, size):
    layer = small_layer()
    with warnings.catch_warnings(record=True, action="always") as seen, room_for(size):  # noqa: SIM117
        with mc.record_traffic(layer, tmp_path) as recorder:
            for _ in range(8):
                layer(torch.ones(9, 16)).sum().backward()
                recorder.step()
    assert [f"{tmp_path} cannot be written: the disk is full" in str(warning.message) for warning in seen] == [True]
    assert recorder.metrics()
    if size:
        report = " ".join(command("report", tmp_path).split())
        assert "PARTIAL TRACE" in report
        assert "stopped early: the disk is full" in report
