"""What the `step-N` folders of a series hold, and which of their saves belong to this job's run.

Each save of a series is stamped with its run. A job belongs to that run once its model has loaded or written one of the
saves. A run removes and replaces only its own saves.
"""

import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .._util.urls import Location, children, content_of
from .checksums import Stamp, stamp_in
from .errors import CheckpointError, DamagedCheckpointError
from .files import INDEX, id_in, is_data, is_debris
from .history import History

_STEP = re.compile(r"step-(0|[1-9]\d*)")
#: The names of saves that are no part of a series: transformers' Trainer's, Lightning's, and renamed steps.
_OTHER_SAVE = re.compile(r"(checkpoint|step)[-_]\d+(\D.*)?|.*\.ckpt")


@dataclass(frozen=True)
class Step:
    """A `step-N` folder."""

    number: int
    is_finished: bool = False  # It has an index.
    is_damaged: bool = False  # That index does not match its checksum.
    has_remains: bool = False  # It has no index, and holds something that no killed save explains.
    save: str | None = None  # the id
    stamp: Stamp | None = None  # Saves of earlier releases have none, and nor do those of `save_checkpoint`.


def step_numbers(path: Location) -> list[int]:
    found = (_STEP.fullmatch(folder.name) for folder in children(path))
    return sorted(int(match[1]) for match in found if match)


def step_folder(path: Location, number: int) -> Location:
    return path / f"step-{number}"


def read_step(path: Location, number: int) -> Step:
    folder = step_folder(path, number)
    index = content_of(folder / INDEX)
    if index is None:
        is_no_folder = isinstance(folder, Path) and not folder.is_dir()
        return Step(number, has_remains=is_no_folder or not all(map(is_debris, children(folder))))
    try:
        return Step(number, is_finished=True, save=id_in(index), stamp=stamp_in(folder / INDEX, index))
    except DamagedCheckpointError:
        return Step(number, is_finished=True, is_damaged=True)


def runs_in(steps: Collection[Step]) -> set[str]:
    return {step.stamp.run for step in steps if step.stamp is not None}


def abandoned_in(steps: Collection[Step]) -> set[str]:
    """Returns the ids of the saves that a run has gone back from."""
    return {save for step in steps if step.stamp is not None for save in step.stamp.abandoned}


def own_steps(steps: Collection[Step], stamp: Stamp) -> list[Step]:
    """Returns the saves of the run that writes `stamp`."""
    return [step for step in steps if step.save in stamp.adopted or (step.stamp and step.stamp.run == stamp.run)]


def stamp_for(path: Location, number: int, steps: Collection[Step], history: History, run: str | None) -> Stamp:
    """Returns the stamp for this job's save of step `number`, or raises if the folder or that step is another run's.

    `run` is the one that the job has last saved here as, if it has.
    """
    # A model that is used again for a new run, as in a sweep, comes to the folder with a new `Checkpoints`.
    origin = history.last_save if run is None else history.loaded
    run, adopted = _membership(path, number, steps, history, run)
    own = own_steps(steps, Stamp(run, sorted(adopted), [], []))
    for step in steps:
        if step.number > number and step.save is not None and step.save == origin:
            raise CheckpointError(
                f"the model has come from step {step.number} of {path}, so a save of step {number} starts a new run: "
                "give that run its own folder, or count the steps on from there"
            )
        if step.number == number and step.is_finished:
            folder = step_folder(path, number)
            if folder.is_symlink():
                raise CheckpointError(f"{folder} is a link to a save that this one would replace: remove the link")
            if not (step in own or step.is_damaged or step.save in history.saves):
                raise CheckpointError(f"{folder} holds another run's save, which this one would replace: move it away")
    earlier = abandoned_in(own)
    abandoned = [step.save for step in own if step.save and (step.number > number or step.save in earlier)]
    siblings = history.written.union(*(step.stamp.siblings for step in own if step.stamp is not None)) - {run}
    return Stamp(run, sorted(adopted), abandoned, sorted(siblings))


def _membership(
    path: Location, number: int, steps: Collection[Step], history: History, run: str | None
) -> tuple[str, set[str]]:
    """Returns this job's run, and the ids of the saves without a stamp that count as that run's."""
    runs = runs_in(steps)
    unstamped = {step.save for step in steps if step.save is not None and step.stamp is None}
    known = unstamped.intersection(history.saves)
    if not runs:
        if known:  # The job continues a series that an earlier release wrote.
            return uuid.uuid4().hex, unstamped
        if run is not None and not unstamped:
            return run, set()
        found = [step.number for step in steps if step.is_finished or step.has_remains]
        # An earlier release did not note a job's other series. The job may add to one, but removes none of its saves.
        is_in_a_series = any(_STEP.fullmatch(folder.name) for folder in history.folders)
        if not found or (is_in_a_series and unstamped and number > max(found)):
            return uuid.uuid4().hex, set()
    latest = max((step for step in steps if step.save is not None), key=lambda step: step.number, default=None)
    has_resumed_unstamped = latest is not None and latest.save in known and len(runs) == 1
    for candidate in sorted(runs, key=lambda candidate: (candidate != run, candidate)):
        stamps = [step.stamp for step in steps if step.stamp is not None and step.stamp.run == candidate]
        adopted = unstamped.intersection(save for stamp in stamps for save in stamp.adopted)
        if candidate == run or candidate in history.runs or adopted & known or has_resumed_unstamped:
            return candidate, adopted
        # The job may have ended before its other series could name this one. A second run from the same base looks
        # alike, so this is proof enough only to add a later step.
        is_sibling = any(history.runs.intersection(stamp.siblings) for stamp in stamps)
        if is_sibling and latest is not None and latest.number < number:
            return candidate, adopted
    newest = max(step.number for step in steps if step.is_finished or step.has_remains)
    raise CheckpointError(
        f"{path} holds the saves of another run, up to step-{newest}, and this model has loaded none of them: "
        "call resume first to continue that run, or give the new run its own folder"
    )


def require_no_single_save(path: Location, history: History) -> None:
    """Raises if `path` is itself a checkpoint, unless the model has come from it."""
    names = [child.name for child in children(path)]
    if INDEX in names and id_in(content_of(path / INDEX) or b"") not in history.saves:
        remedy = f"give Checkpoints the folder {path.parent}" if _STEP.fullmatch(path.name) else "use another folder"
        raise CheckpointError(f"{path} is one save, and not a series: read it with load_checkpoint, or {remedy}")


def require_no_saves(path: Location, history: History) -> None:
    """Raises if a folder with no step to resume from has a trace of any other save, as when the path is a level off."""
    if isinstance(path, Path) and not path.is_dir() and (path.exists() or path.is_symlink()):
        raise CheckpointError(f"{path} is not a folder, or is a link to one that is gone")
    require_no_single_save(path, history)
    index = content_of(path / INDEX) or b""
    for child in children(path):
        if _STEP.fullmatch(child.name) or child.name.encode() in index or child in history.folders:
            continue
        if _is_part_of_a_save(child) or _OTHER_SAVE.fullmatch(child.name) or _holds_a_save(child):
            raise CheckpointError(
                f"{path} has no step-N folder to resume from, but {child} looks like a save, a part of one or a "
                "series: give the right path, read it with load_checkpoint, or start the new run in its own folder"
            )


def _is_part_of_a_save(child: Location) -> bool:
    return child.name.endswith(".distcp") or (is_data(child) and not is_debris(child))


def _holds_a_save(folder: Location) -> bool:
    try:
        found = children(folder)
    except PermissionError:  # The root of a volume has lost+found, which only the administrator can read.
        return False
    return any(child.name == INDEX or _STEP.fullmatch(child.name) or _is_part_of_a_save(child) for child in found)
