"""A run's last few checkpoints, in one folder."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from .._util.files import FilePath
from .._util.urls import located
from .._util.validation import require_positive_int
from .._util.writer_lock import WriterLock
from ..comm.groups import world_group
from ..parallel.discovery import Model
from .background import wait_for_checkpoint
from .checksums import Stamp
from .errors import CheckpointError, DamagedCheckpointError, decided_by_first_rank, require_all_ranks
from .files import INDEX, remove_debris, remove_save
from .folder import Permit
from .history import History, history_of
from .optimizers import Optimizers
from .reading import ATTEMPTS
from .runs import (
    Step,
    abandoned_in,
    own_steps,
    read_step,
    require_no_saves,
    require_no_single_save,
    runs_in,
    stamp_for,
    step_folder,
    step_numbers,
)
from .state import load_checkpoint, save


class Checkpoints:
    """Saves a run in `step-N` folders, keeps the last few, and resumes from the newest one that is intact.

    Every rank builds it, and makes each call. As a context manager, it waits for the last save when the block ends.
    From its first save until the end of that block, or of this object, no other job can save to the folder.

    Args:
        path: A folder that all ranks share, or the URL of one on an object store, such as `"s3://bucket/run"`.
        keep: The number of saves to keep. Older ones are removed once a new one is complete. `None` keeps all.
        background: Whether training goes on while a save is written, as for `save_checkpoint`.

    Raises:
        ValueError: If `keep` is not a positive integer, or `path` is a URL that fsspec cannot open.
    """

    def __init__(self, path: FilePath, *, keep: int | None = 3, background: bool = True) -> None:
        if keep is not None:
            require_positive_int(keep=keep)
        self.path = located(path)
        self.keep = keep
        self.background = background
        self._history = History()
        self._damaged: set[str | None] = set()  # the ids of the saves that `resume` has passed over
        # Only rank 0 uses these three.
        self._lock: WriterLock | None = None
        self._run: str | None = None
        self._finished: dict[int, Step] = {}  # These are not read again at each save while the lock lasts.

    def save(
        self,
        step: int,
        model: Model,
        optimizer: Optimizers = None,
        *,
        extra: dict[str, Any] | None = None,
        frozen: bool = True,
    ) -> None:
        """Saves the run as it is after `step` steps.

        Args:
            model, optimizer, extra, frozen: As for `save_checkpoint`.

        Raises:
            CheckpointError: As `save_checkpoint` does, and if the folder has the saves of another run. The model
                belongs to the folder's run once it has loaded or written one of them.
        """
        require_all_ranks("save")
        world_group().require_same("Checkpoints.save", {"step": step})
        if not re.fullmatch(r"0|[1-9]\d*", str(step)):
            raise ValueError(f"step must be an integer, 0 or more, not {step!r}")
        folder, history = step_folder(self.path, step), history_of(model)
        save(folder, model, optimizer, extra, frozen, self.background, lambda: self._admit(int(step), history))

    def resume(
        self,
        model: Model,
        optimizer: Optimizers = None,
        *,
        extra: dict[str, Any] | None = None,
        frozen: bool = True,
        weights_only: bool = True,
    ) -> int:
        """Loads the intact save with the highest step, and warns of each one that it skips.

        It skips saves that are damaged, and those that the run has gone back from. It writes nothing, so it also works
        beside a job that is saving.

        Args:
            model, optimizer, extra, frozen, weights_only: As for `load_checkpoint`, which fills `extra` in.

        Returns:
            The step of that save, or 0 if nothing has been saved yet.

        Raises:
            CheckpointError: If that save does not fit the model, if there are saves and none is whole, if the folder
                has saves of several runs, or if it is a single save or holds saves that are not its `step-N` folders.
        """
        require_all_ranks("load")
        wait_for_checkpoint()
        world, history = world_group(), history_of(model)

        def load_step(step: Step) -> None:
            folder = step_folder(self.path, step.number)
            load_checkpoint(folder, model, optimizer, extra=extra, frozen=frozen, weights_only=weights_only)
            self._history.add(history)

        steps = decided_by_first_rank(world, self._read_steps)  # All ranks go by what rank 0 sees.
        for _ in range(ATTEMPTS):
            try:
                if (number := self._resume_from(steps, history, load_step)) is not None:
                    return number
                problem = None
            except DamagedCheckpointError as error:
                problem = CheckpointError(f"no save in {self.path} is whole. {error}")
            before, steps = steps, decided_by_first_rank(world, self._read_steps)
            if steps == before:
                break
        else:
            raise CheckpointError(f"another job removes the saves in {self.path} too soon to load one: raise its keep")
        if problem is not None:
            raise problem
        decided_by_first_rank(world, lambda: require_no_saves(self.path, history))
        return 0

    def _read_steps(self) -> list[Step]:
        return [read_step(self.path, number) for number in step_numbers(self.path)]

    def _resume_from(self, steps: list[Step], history: History, load_step: Callable[[Step], None]) -> int | None:
        """Returns the step that it has loaded, or None if no save has ever finished."""
        runs = runs_in(steps)
        if len(runs) > 1:
            runs &= history.runs
            if len(runs) != 1:
                raise CheckpointError(
                    f"{self.path} has the saves of several runs: move those of the others away, or load the one that "
                    "you mean with load_checkpoint"
                )
        abandoned = abandoned_in(steps)
        problem = None
        for step in reversed(steps):
            folder = step_folder(self.path, step.number)
            if step.stamp is not None and step.stamp.run not in runs:
                reason = "another run has saved it"
            elif step.save in abandoned:
                reason = "the run has since gone back to an earlier step"
            elif step.has_remains:
                problem = reason = f"{folder} has no {INDEX}: a copy may have left that hidden file out"
            elif not step.is_finished:
                reason = "its save has not finished"
            else:
                try:
                    load_step(step)
                    return step.number
                except DamagedCheckpointError as error:
                    self._damaged.add(step.save)
                    problem = reason = str(error)
            warnings.warn(f"passing over step {step.number}: {reason}", stacklevel=3)
        if problem is not None or any(step.is_finished for step in steps):
            raise DamagedCheckpointError(f"Of the oldest, {problem or reason}")
        return None

    def wait(self) -> None:
        """Waits for the save in progress, as `wait_for_checkpoint` does."""
        wait_for_checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._release()

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None
        self._finished.clear()

    def _admit(self, number: int, history: History) -> Permit:
        """Makes this job the folder's writer, and checks that the folder is its run's."""
        lock = WriterLock(self.path)
        try:
            self._history.add(history)
            steps = self._survey(number, lock)
            if not steps:
                require_no_single_save(self.path, self._history)
            stamp = stamp_for(self.path, number, steps, self._history, self._run)
            lasting = WriterLock(self.path)
        except BaseException:
            lock.release()
            self._release()
            raise
        if self._lock is not None:
            self._lock.release()
        self._lock, self._run = lasting, stamp.run
        history.runs.add(stamp.run)
        history.written.add(stamp.run)
        old = self._too_old(number, steps, stamp)

        def prune() -> None:
            for step in old:
                self._finished.pop(step.number, None)
                remove_save(step_folder(self.path, step.number), step.save)

        return Permit(lock, stamp, prune)

    def _survey(self, saving: int, lock: WriterLock) -> list[Step]:
        """Returns what the folder holds, once what killed saves have left in it is gone."""
        if self._lock is None or not self._lock.is_continued_by(lock):
            self._finished.clear()
        self._finished.pop(saving, None)
        steps = []
        for number in step_numbers(self.path):
            step, folder = self._finished.get(number), step_folder(self.path, number)
            if step is None:
                if not folder.is_symlink():  # A link leads to the user's own save.
                    remove_debris(folder, lock.require)
                step = read_step(self.path, number)
                if not step.is_finished and not step.has_remains:
                    with suppress(OSError):
                        folder.rmdir()
                elif step.is_finished and number != saving:
                    self._finished[number] = step
            steps.append(step)
        return steps

    def _too_old(self, number: int, steps: list[Step], stamp: Stamp) -> list[Step]:
        """Returns the run's saves that are older than the last `keep` whole ones, once step `number` is saved."""
        if self.keep is None:
            return []
        earlier = [step for step in own_steps(steps, stamp) if step.number < number]
        whole = [step.number for step in earlier if step.save not in {*self._damaged, *stamp.abandoned}]
        oldest_kept = [*whole, number][-self.keep :][0]
        old = [step for step in earlier if step.number < oldest_kept]
        return [step for step in old if not step_folder(self.path, step.number).is_symlink()]
