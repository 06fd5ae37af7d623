"""A folder has one writer and one run, and only what is proven to be ours and replaced is removed."""

import errno
import gc
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import THOROUGH, small_layer
from jobs import Job, has_no_locks, race, value_of, weights
from ranks import CONTEXT, topology

import moe_comm as mc
from moe_comm._util import leases
from moe_comm.checkpoint import files, folder, reading

SAMPLES = Path(__file__).parents[1] / "samples"


def tree(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def names(path):
    return sorted(child.name for child in path.iterdir())


def run(path, steps, value=0, keep=3):
    """Resumes, and saves weights of `value` plus the step at each of `steps`."""
    with mc.Checkpoints(path, keep=keep) as checkpoints:
        checkpoints.resume(model := weights(0))
        for step in steps:
            checkpoints.save(step, weights(value + step, model))


def resumed(path):
    return mc.Checkpoints(path).resume(model := weights(0)), value_of(model)


def holds_a_series(path):
    checkpoints = mc.Checkpoints(path, background=False)
    checkpoints.save(1, weights(1))
    return checkpoints


def holds_a_checkpoint(path):
    model = weights(1)
    mc.save_checkpoint(path, model), mc.save_checkpoint(path, model)
    return model


def holds_a_series_and_forks(path):
    checkpoints = holds_a_series(path)
    if not os.fork():  # Like a data loader's worker, it outlives its parent for a while.
        time.sleep(5)
        os._exit(0)
    return checkpoints


def continues_the_series(path):
    run(path, [2])
    return resumed(path) == (2, 2)


def replaces_the_checkpoint(path):
    mc.save_checkpoint(path, weights(2))
    mc.load_checkpoint(path, model := weights(0))
    return value_of(model) == 2


@pytest.mark.parametrize("without_locks", [None, errno.ENOSYS, errno.ENOLCK])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (holds_a_series, continues_the_series),
        (holds_a_series_and_forks, continues_the_series),
        (holds_a_checkpoint, replaces_the_checkpoint),
    ],
)
def test_a_second_writer_is_refused_until_the_first_has_died(tmp_path, first, second, without_locks):
    (tmp_path / "link").symlink_to(path := tmp_path / "run")
    with has_no_locks(without_locks):
        with Job(first, path, without_locks=without_locks):
            before = tree(path)
            for spelling in (path, tmp_path / "link"):
                with pytest.raises(mc.CheckpointError, match="another job is writing to"):
                    second(spelling)
            assert tree(path).keys() == before.keys()
        assert second(path)
    assert not [name for name in names(path) if "lock" in name]


def test_a_reader_and_a_copy_are_free_of_the_writers_lock(tmp_path):
    with Job(holds_a_series, tmp_path / "run"):
        before = tree(tmp_path / "run")
        assert resumed(tmp_path / "run") == (1, 1)
        assert tree(tmp_path / "run") == before
        assert continues_the_series(shutil.copytree(tmp_path / "run", tmp_path / "copy"))


def test_a_folder_is_free_after_a_single_save_a_with_block_or_the_models_end(tmp_path):
    mc.save_checkpoint(tmp_path / "once", model := weights(1))
    with mc.Checkpoints(tmp_path / "series") as checkpoints:
        checkpoints.save(1, model)
    holds_a_checkpoint(tmp_path / "twice"), gc.collect()
    for name in ("once", "twice"):
        with Job(replaces_the_checkpoint, tmp_path / name) as job:
            assert job.has_succeeded
    with Job(continues_the_series, tmp_path / "series") as job:
        assert job.has_succeeded


def test_a_lease_on_another_machine_is_watched_and_a_stalled_holder_cannot_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWED_EVERY", 0.02)
    monkeypatch.setattr(leases, "_machine", iter("abc").__next__)
    first, second = (leases.Lease(tmp_path / "lock") for _ in range(2))
    assert (first.acquire(), second.acquire()) == (True, False)
    first._is_over.set(), first._thread.join()
    monkeypatch.setattr(leases, "EXPIRES_AFTER", 0.1)
    assert (second.acquire(), first.is_held()) == (True, False)
    first.release()
    assert second.is_held()
    second.release()
    assert names(tmp_path) == []


def test_a_save_whose_lock_is_lost_replaces_nothing(tmp_path):
    mc.save_checkpoint(tmp_path, weights(1))
    before, finish = tree(tmp_path), folder.FolderWriter.finish

    def finish_without_lock(*arguments, **options):
        (tmp_path / ".moe_comm.lock").unlink()
        finish(*arguments, **options)

    with (
        mock.patch.object(folder.FolderWriter, "finish", finish_without_lock),
        pytest.raises(mc.CheckpointError, match="another job has taken over"),
    ):
        mc.save_checkpoint(tmp_path, weights(2))
    assert tree(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_series", "locks"), [(True, "work"), (False, "work"), (True, "are missing"), (False, "lock nothing")]
)
def test_two_jobs_that_race_and_are_killed_leave_a_checkpoint_at_every_moment(tmp_path, is_series, locks):
    race(tmp_path, is_series, locks, seconds=60 if THOROUGH else 2)


def test_a_load_survives_its_save_being_replaced(tmp_path):
    mc.save_checkpoint(tmp_path, weights(1))
    model = weights(0)
    for method, expected in (("_hold", 2), ("_verify", 2)):
        original, values = getattr(reading.Checkpoint, method), [2 if method == "_hold" else 3]

        def after_a_save(*arguments, original=original, values=values):
            if values:
                mc.save_checkpoint(tmp_path, weights(values.pop()))
            return original(*arguments)

        with mock.patch.object(reading.Checkpoint, method, after_a_save):
            mc.load_checkpoint(tmp_path, model)
        assert value_of(model) == expected


@pytest.mark.parametrize("step", [100, 150, 1000])
def test_a_new_run_is_refused_in_an_old_folder(tmp_path, step):
    mc.save_checkpoint(tmp_path / "base", weights(7))
    first, second = weights(0), weights(0)
    for model in (first, second):  # To start from the same weights does not make them one run.
        mc.load_checkpoint(tmp_path / "base", model)
    for number in (100, 200):
        mc.Checkpoints(tmp_path / "run", background=False).save(number, first)
    mc.load_checkpoint(tmp_path / "base", first)
    before = tree(tmp_path / "run")
    for model in (second, first):
        with pytest.raises(mc.CheckpointError, match="saves of another run, up to step-200"):
            mc.Checkpoints(tmp_path / "run", keep=1).save(step, model)
    assert tree(tmp_path / "run") == before


@pytest.mark.parametrize("order", [("latest", "milestones"), ("milestones", "latest")])
def test_a_job_with_two_series_resumes_from_one_and_goes_on_in_both(tmp_path, order):
    for step in range(3):
        model = weights(0)
        assert mc.Checkpoints(tmp_path / "latest").resume(model) == step
        for name in order:
            mc.Checkpoints(tmp_path / name, keep=1, background=False).save(step + 1, model)
    assert names(tmp_path / "milestones") == ["step-3"]
    for outcome in (nullcontext(), pytest.raises(mc.CheckpointError, match="another run")):  # two fine-tunes of it
        mc.Checkpoints(tmp_path / "latest").resume(model := weights(0))
        with outcome:
            mc.Checkpoints(tmp_path / "tuned", background=False).save(1, model)


def test_a_second_series_without_stamps_is_added_to_and_not_pruned(tmp_path):
    for name in ("latest/step-2", "milestones/step-1"):
        mc.save_checkpoint(tmp_path / name, weights(1))
    mc.Checkpoints(tmp_path / "latest").resume(model := weights(0))
    mc.Checkpoints(tmp_path / "milestones", keep=1, background=False).save(3, model)
    assert names(tmp_path / "milestones") == ["step-1", "step-3"]


def test_a_warm_start_that_counts_from_zero_replaces_nothing(tmp_path):
    run(tmp_path, [100, 200])
    before = tree(tmp_path)
    with pytest.raises(mc.CheckpointError, match="a save of step 100 starts a new run"):
        run(tmp_path, [100])
    assert tree(tmp_path) == before


def test_a_model_that_is_used_again_for_a_new_run_replaces_nothing(tmp_path):
    with mc.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model := weights(1)), checkpoints.save(2, model)
    before = tree(tmp_path)
    with pytest.raises(mc.CheckpointError, match="a save of step 1 starts a new run"):
        mc.Checkpoints(tmp_path).save(1, weights(0, model))
    assert tree(tmp_path) == before


def test_a_second_fine_tune_does_not_replace_that_of_the_job_which_wrote_the_base(tmp_path):
    model = weights(1)
    for name, step in (("base", 9), ("tuned", 1)):
        mc.Checkpoints(tmp_path / name, background=False).save(step, model)
    mc.Checkpoints(tmp_path / "base").resume(model := weights(0))
    with pytest.raises(mc.CheckpointError, match="saves of another run"):
        mc.Checkpoints(tmp_path / "tuned").save(1, model)


def starts_afresh(path):
    with pytest.raises(mc.CheckpointError, match="saves of another run"):
        mc.Checkpoints(path).save(1, mc.parallelize(small_layer(), topology()))


def test_all_ranks_hear_of_a_refusal(two_ranks, tmp_path):
    run(tmp_path, [1])
    two_ranks.run(starts_afresh, tmp_path)


def test_a_run_that_is_taken_back_resumes_its_new_course_and_keeps_the_later_saves(tmp_path):
    run(tmp_path, [10, 20, 30])
    mc.load_checkpoint(tmp_path / "step-10", model := weights(0))
    mc.Checkpoints(tmp_path, background=False).save(15, weights(115, model))
    assert names(tmp_path) == ["step-10", "step-15", "step-20", "step-30"]
    with pytest.warns(UserWarning, match="gone back to an earlier step"):
        run(tmp_path, [25], 100)
    with pytest.warns(UserWarning, match="passing over step 30"):
        assert resumed(tmp_path) == (25, 125)
    with pytest.warns(UserWarning, match="passing over step 30"):
        run(tmp_path, [35, 45, 55], 100)
    assert (names(tmp_path), resumed(tmp_path)) == (["step-35", "step-45", "step-55"], (55, 155))


def test_another_runs_save_that_is_copied_in_is_not_pruned_replaced_or_resumed(tmp_path):
    run(tmp_path / "other", [1, 5, 9], 100)
    with mc.Checkpoints(path := tmp_path / "run", keep=1, background=False) as checkpoints:
        checkpoints.save(2, model := weights(2))
        shutil.copytree(tmp_path / "other", path, dirs_exist_ok=True)
        checkpoints.save(3, weights(3, model))
        with pytest.raises(mc.CheckpointError, match="step-5 holds another run's save"):
            checkpoints.save(5, model)
        with pytest.warns(UserWarning, match="another run has saved it"):
            assert checkpoints.resume(model) == 3
    assert names(path) == ["step-1", "step-3", "step-5", "step-9"]
    assert tree(tmp_path / "other").items() <= tree(path).items()
    with pytest.raises(mc.CheckpointError, match="saves of several runs"):
        resumed(path)


@pytest.mark.parametrize("sample", ["checkpoint-1", "checkpoint-2"])
def test_a_series_of_an_earlier_release_goes_on(tmp_path, sample):
    def layer():
        return small_layer(num_experts=2, top_k=1, hidden=2, router={"bias_update_rate": 0.1})

    for step in (1, 2):
        shutil.copytree(SAMPLES / sample, tmp_path / f"step-{step}")
    with pytest.raises(mc.CheckpointError, match="saves of another run"):
        mc.Checkpoints(tmp_path).save(3, layer())
    for step in (2, 3, 4):
        with mc.Checkpoints(tmp_path) as checkpoints:
            model = layer()
            assert checkpoints.resume(model) == step
            checkpoints.save(step + 1, model)
    assert names(tmp_path) == ["step-3", "step-4", "step-5"]


def test_data_that_has_lost_its_index_is_never_removed(tmp_path):
    run(tmp_path, [1, 2])
    (tmp_path / "step-2/.metadata").unlink()
    data = tree(tmp_path / "step-2")
    with pytest.warns(UserWarning, match="a copy may have left that hidden file out"):
        run(tmp_path, [2, 3, 4], keep=1)
    assert tree(tmp_path / "step-2") == data
    mc.save_checkpoint(tmp_path / "step-2", weights(1))
    assert data.items() < tree(tmp_path / "step-2").items()


def test_no_save_reaches_through_a_link(tmp_path):
    mc.save_checkpoint(base := tmp_path / "base", weights(1))
    before = tree(base)
    (tmp_path / "run").mkdir(), (tmp_path / "run/step-1").symlink_to(base)
    with pytest.raises(mc.CheckpointError, match="is a link to a save"):
        run(tmp_path / "run", [1])
    (links := tmp_path / "links").mkdir()
    for child in base.iterdir():
        (links / child.name).symlink_to(child)
    assert replaces_the_checkpoint(links)
    assert tree(base) == before


TRACES = {
    "one save": lambda run: run / "step-1",
    "its data": lambda run: next(run.glob("step-1/shards-*")),
    "the parent": lambda run: run.parent,
    "no index": lambda run: (run / "step-1/.metadata").unlink() or run,
    "one save with no index": lambda run: (run / "step-1/.metadata").unlink() or run / "step-1",
    "no data": lambda run: shutil.rmtree(next(run.glob("step-1/shards-*"))) or run,
    "renamed": lambda run: (run / "step-1").rename(run / "best").parent,
    "a Trainer's": lambda run: (run / "step-1").rename(run / "checkpoint-1").parent,
    "a dead link": lambda run: shutil.rmtree(run / "step-1") or (run / "step-1").symlink_to("gone") or run,
    "a file": lambda run: run / "step-1/.metadata",
}


@pytest.mark.filterwarnings("ignore:passing over")
@pytest.mark.parametrize("trace", TRACES)
def test_resume_does_not_start_afresh_where_there_is_a_trace_of_a_save(tmp_path, trace):
    run(tmp_path / "run", [1])
    with pytest.raises(mc.CheckpointError):
        resumed(TRACES[trace](tmp_path / "run"))


def test_resume_starts_afresh_where_no_save_has_finished(tmp_path):
    assert resumed(tmp_path / "absent") == (0, 0)
    (tmp_path / "logs").mkdir(), (tmp_path / "notes.txt").touch()
    files.begin(data := tmp_path / "step-7" / f"shards-{'0' * 32}")
    (data / "__0_0.distcp").write_text("a killed save")
    with pytest.warns(UserWarning, match="step 7: its save has not finished"):
        run(tmp_path, [1])
    assert names(tmp_path) == ["logs", "notes.txt", "step-1"]


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    with (
        mock.patch.object(Path, "iterdir", side_effect=PermissionError(errno.EACCES, "Permission denied")),
        pytest.raises(mc.CheckpointError, match="Permission denied"),
    ):
        resumed(tmp_path)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_need_not_sync_but_a_failing_disk_is_an_error(tmp_path, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    with mock.patch("os.fsync", fsync), pytest.raises(mc.CheckpointError) if number == errno.EIO else nullcontext():
        assert continues_the_series(tmp_path)
        mc.Placement({"a": [[0]]}).save(tmp_path / "placement.json")


def fails_in_the_background(path):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        mc.save_checkpoint(path, weights(1), background=True)
        mc.checkpoint.background._pending[0].result()


def fails_and_is_told(path):
    fails_in_the_background(path)
    with pytest.raises(mc.CheckpointError, match="the disk is full"):
        mc.wait_for_checkpoint()


def saves_and_forks(path):
    def fsync(descriptor):  # Like a store's client, it needs a thread pool after the main thread has ended.
        time.sleep(0.1)
        ThreadPoolExecutor().submit(int).result()

    mock.patch("os.fsync", fsync).start()
    mc.save_checkpoint(path, weights(1), background=True)
    (worker := CONTEXT.get_context("fork").Process(target=mc.wait_for_checkpoint)).start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("job", "status"), [(fails_in_the_background, 1), (fails_and_is_told, 0), (saves_and_forks, 0)]
)
def test_a_process_ends_as_its_last_save_did(tmp_path, job, status):
    (process := CONTEXT.Process(target=job, args=(tmp_path,))).start()
    process.join(120)
    assert (process.exitcode, (tmp_path / ".metadata").exists()) == (status, job is saves_and_forks)


@pytest.mark.slow
def test_a_script_whose_save_failed_runs_its_exit_handlers_and_ends_with_status_1(tmp_path):
    script = f"""
import atexit, os, torch, moe_comm as mc
atexit.register(print, "handled")
os.fsync = lambda descriptor: 1 / 0
mc.Checkpoints({str(tmp_path)!r}).save(1, torch.nn.Linear(1, 1))
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (job.returncode, job.stdout, names(tmp_path)) == (1, "handled\n", [])
    assert "the last checkpoint was not saved" in job.stderr


@pytest.mark.slow
def test_a_save_in_an_exit_handler_is_written_or_ends_the_job_with_status_1(tmp_path):
    script = f"""
import atexit, os, torch, moe_comm as mc
checkpoints, model = mc.Checkpoints({str(tmp_path)!r}), torch.nn.Linear(1, 1)
checkpoints.save(1, model)

@atexit.register
def save():
    checkpoints.save(2, model)
    os.fsync = lambda descriptor: 1 / 0
    checkpoints.save(3, model)
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the last checkpoint was not saved" in job.stderr
    assert (job.returncode, [name for name in names(tmp_path) if "step" in name]) == (1, ["step-1", "step-2"])


def test_a_series_is_not_taken_for_one_save(tmp_path):
    run(tmp_path, [1, 2])
    with pytest.raises(mc.CheckpointError, match=r"is a series.*step-2"):
        mc.load_checkpoint(tmp_path, weights(0))


def records(path):
    recording = mc.record_traffic(small_layer(), path)
    recording.__enter__()
    return recording


def test_a_second_recording_is_refused_until_the_first_has_ended(tmp_path):
    with Job(records, tmp_path), pytest.raises(RuntimeError, match="another job is writing to"):
        records(tmp_path)
    assert not (tmp_path / "earlier-1").exists()
    with mc.record_traffic(small_layer(), tmp_path), pytest.raises(RuntimeError, match="another job is writing to"):
        records(tmp_path)
    assert [name for name in names(tmp_path) if not name.startswith("rank-")] == ["earlier-1"]


def records_unless_refused(path):
    layer = mc.parallelize(small_layer(), topology())
    with pytest.raises(RuntimeError) if topology().rank == 0 else nullcontext(), mc.record_traffic(layer, path):
        pass


def test_the_further_ranks_of_a_refused_job_do_not_hide_the_trace(two_ranks, tmp_path, command):
    with mc.record_traffic(layer := small_layer(), tmp_path) as recorder:
        layer(torch.randn(9, 16)), recorder.step()
        two_ranks.run(records_unless_refused, tmp_path)
    assert "PARTIAL" not in command("report", tmp_path)
