"""A run's last few checkpoints, in one folder."""

import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .._util.files import FilePath, resolved
from .._util.validation import require_positive_int
from ..comm.groups import world_group
from ..parallel.discovery import Model
from .background import wait_for_checkpoint
from .errors import CheckpointError, DamagedCheckpointError, agree, require_all_ranks
from .folder import DATA_PREFIX, INDEX, remove_debris
from .optimizers import Optimizers
from .state import load_checkpoint, save


class Checkpoints:
    """Saves a run in `step-N` folders, keeps the last few, and resumes from the newest one that is intact.

    Every rank builds it, and makes each call. As a context manager, it waits for the last save when the block ends.

    Args:
        path: A folder that all ranks share.
        keep: The number of saves to keep. Older ones are removed once a new one is complete. `None` keeps all.
        background: Whether training goes on while a save is written, as for `save_checkpoint`.

    Raises:
        ValueError: If `keep` is not a positive integer.
    """

    def __init__(self, path: FilePath, *, keep: int | None = 3, background: bool = True) -> None:
        if keep is not None:
            require_positive_int(keep=keep)
        self.path = resolved(path)
        self.keep = keep
        self.background = background
        self._damaged: set[int] = set()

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
            CheckpointError: As `save_checkpoint` does.
        """
        require_all_ranks("save")
        world_group().require_same("Checkpoints.save", {"step": step})
        if not re.fullmatch(r"0|[1-9]\d*", str(step)):
            raise ValueError(f"step must be an integer, 0 or more, not {step!r}")
        save(self._folder(step), model, optimizer, extra, frozen, self.background, lambda: self._prune(int(step)))

    def resume(
        self,
        model: Model,
        optimizer: Optimizers = None,
        *,
        extra: dict[str, Any] | None = None,
        frozen: bool = True,
        weights_only: bool = True,
    ) -> int:
        """Loads the intact save with the highest step, and warns of each damaged one that it skips.

        Args:
            model, optimizer, extra, frozen, weights_only: As for `load_checkpoint`, which fills `extra` in.

        Returns:
            The step of that save, or 0 if nothing has been saved yet.

        Raises:
            CheckpointError: If that save does not fit the model, or if there are saves and all are damaged.
        """
        require_all_ranks("load")
        wait_for_checkpoint()
        world = world_group()
        listing = agree(world, lambda: (self._steps(), self._finished()))
        begun, steps = world.gather_objects(listing)[0]  # All ranks go by what rank 0 sees.
        unfinished = [step for step in begun if step > max(steps, default=-1)]
        for step in unfinished:
            warnings.warn(
                f"passing over step {step}: {self._folder(step)} has no {INDEX}, so its save did not finish, or a copy "
                "has left that hidden file out",
                stacklevel=2,
            )
        for step in reversed(steps):
            try:
                folder = self._folder(step)
                load_checkpoint(folder, model, optimizer, extra=extra, frozen=frozen, weights_only=weights_only)
                return step
            except DamagedCheckpointError as error:
                self._damaged.add(step)
                if step == steps[0]:
                    raise CheckpointError(f"no save in {self.path} is whole. Of the oldest, {error}") from error
                warnings.warn(f"passing over step {step}: {error}", stacklevel=2)
        return 0

    def wait(self) -> None:
        """Waits for the save in progress, as `wait_for_checkpoint` does."""
        wait_for_checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def _steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(0|[1-9]\d*)", folder.name) for folder in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def _finished(self) -> list[int]:
        return [step for step in self._steps() if (self._folder(step) / INDEX).exists()]

    def _prune(self, latest: int) -> None:
        """Removes old and unfinished saves. Those after `latest` stay, as a run may have been taken back on purpose."""
        self._damaged.discard(latest)
        finished = self._finished()
        whole = [step for step in finished if step <= latest and step not in self._damaged]
        for step in self._steps():
            folder = self._folder(step)
            is_old = self.keep is not None and step < min(whole[-self.keep :]) and any(folder.glob(f"{DATA_PREFIX}*"))
            if (is_old or step not in finished) and not folder.is_symlink():  # A link leads to the user's own save.
                with suppress(OSError):  # The folder may hold files of the user's.
                    (folder / INDEX).unlink(missing_ok=True)
                    remove_debris(folder)
                    folder.rmdir()
