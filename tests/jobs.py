"""Jobs of one process each, which share a folder, and are stopped and killed."""

import errno
import os
import random
import signal
import time
import traceback
import warnings
from contextlib import nullcontext, suppress
from unittest import mock

import torch
from ranks import CONTEXT

import moe_comm as mc


def weights(value, model=None):
    """A model whose every weight is `value`, so that a mix of two saves shows."""
    model = model or torch.nn.Linear(30, 30)
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def value_of(model):
    (value,) = torch.cat([parameter.flatten() for parameter in model.parameters()]).unique().tolist()
    return value


def has_no_locks(number):
    return nullcontext() if number is None else mock.patch("fcntl.flock", side_effect=OSError(number, "no locks"))


def _live(pipe, environment, without_locks, function, arguments):
    os.environ.update(environment)
    with has_no_locks(without_locks):
        try:
            result = function(*arguments)
            pipe.send((result is True, None))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        time.sleep(300)


class Job:
    """Runs a function in a process, which then stays alive with the result until the block ends, and is killed."""

    def __init__(self, function, *arguments, without_locks=None, environment=None):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(
            target=_live, args=(theirs, environment or {}, without_locks, function, arguments)
        )
        self._process.start()

    def __enter__(self):
        assert self._pipe.poll(120)
        self.has_succeeded, failure = self._pipe.recv()
        assert failure is None, failure
        return self

    def __exit__(self, *exception):
        self.kill()

    def send(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def require_running(self):
        assert not self._pipe.poll(), self._pipe.recv()[1]


def _keep_saving(path, is_series, locks_nothing):
    """Each job that starts afresh is a run of its own, whose weights say which run it is, and at which step."""
    warnings.simplefilter("ignore")
    if locks_nothing:  # So it is between the nodes of a file system that is mounted with local locks.
        mock.patch("fcntl.flock").start()
    end = time.monotonic() + 300  # It must not outlive a test run that is killed.
    while time.monotonic() < end:
        with suppress(mc.CheckpointError), mc.Checkpoints(path, keep=1) as checkpoints:
            model = weights(0)
            step = checkpoints.resume(model) if is_series else 0
            run = value_of(model) // 10_000 if step else random.SystemRandom().randrange(1, 1000)
            for step in range(step + 1, step + 20):  # noqa: B020
                weights(run * 10_000 + step, model)
                if is_series:
                    checkpoints.save(step, model)
                else:
                    mc.save_checkpoint(path, model, extra={"step": step})
        time.sleep(0.02)


def race(path, is_series, locks, seconds, environment=None):
    """Loads over and over while two jobs save, and are stopped, killed and started again."""

    def start():
        without_locks = errno.ENOLCK if locks == "are missing" else None
        arguments = path, is_series, locks == "lock nothing"
        return Job(_keep_saving, *arguments, without_locks=without_locks, environment=environment)

    def look():
        model = weights(0)
        with warnings.catch_warnings(action="ignore"):
            step = mc.Checkpoints(path).resume(model) if is_series else mc.load_checkpoint(path, model)["step"]
        assert value_of(model) % 10_000 == step
        return value_of(model) // 10_000, step

    if not is_series:
        mc.save_checkpoint(path, weights(0), extra={"step": 0})
    jobs, luck, seen, kills = [start(), start()], random.Random(0), [], 0
    began = time.monotonic()
    try:
        while time.monotonic() < began + seconds or len(set(seen)) < 8 or kills < 3:
            assert time.monotonic() < began + seconds + 120, "the jobs have stopped saving"
            time.sleep(luck.random() / 20)
            stopped = jobs if luck.random() < 0.5 else []
            for job in stopped:
                job.send(signal.SIGSTOP)
            seen.append(look())
            for job in stopped:
                job.send(signal.SIGCONT)
            for job in jobs:
                job.require_running()
            if luck.random() < 0.1:
                jobs.pop(luck.randrange(2)).kill()
                jobs.append(start())
                kills += 1
    finally:
        for job in jobs:
            job.kill()
    if is_series:
        saved = [(run, step) for run, step in seen if step]
        assert len({run for run, _ in saved}) == 1
        assert seen[-len(saved) :] == saved, "a job could have started afresh after a save had finished"
    print(f"{len(seen)} loads of {len(set(seen))} saves, and {kills} kills")
