"""Keeping the output folder of a Trainer to one job and one run.

transformers would write a new run's `checkpoint-N` folders over those of the last one, remove some of each to keep
`save_total_limit`, and then resume from whichever has the highest number.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .._util.files import FilePath, resolved
from .._util.urls import children, content_of
from .._util.writer_lock import WriterLock
from ..checkpoint.errors import decided_by_first_rank
from ..checkpoint.files import INDEX, id_in
from ..comm.groups import world_group
from .serving.stale import new_earlier_folder

#: The subfolder of a Trainer's checkpoint that a run resumes from, under any layout.
RESUME = "moe_comm"
_LAST_FILE = "trainer_state.json"  # transformers writes it after all the rest of a checkpoint.


@contextmanager
def training_in(output_dir: FilePath, resume: FilePath | bool | None, *, saves: bool) -> Iterator[str | bool | None]:
    """Keeps other jobs and other runs out of the folder while a run that `saves` trains. Every rank enters it.

    `resume` is the caller's `resume_from_checkpoint`, and the value to pass on in its place is yielded.
    """
    folder = resolved(output_dir)
    with ExitStack() as stack:

        def admit() -> str | bool | None:
            if saves:
                stack.enter_context(WriterLock(folder))
            start = resume if resume is None or isinstance(resume, bool) else str(resolved(resume))
            # transformers would take the highest number, even if a kill has cut that save short.
            if start is True and (finished := list(filter(_is_finished, _checkpoints(folder)))):
                start = str(finished[-1])
            if saves and start is not True:
                _set_aside(folder, _not_leading_to(Path(start) if start else None, _checkpoints(folder)))
            return start

        yield decided_by_first_rank(world_group(), admit)


def _checkpoints(folder: Path) -> list[Path]:
    names = [child.name for child in children(folder) if re.fullmatch(r"checkpoint-\d+", child.name)]
    return [folder / name for name in sorted(names, key=lambda name: int(name.partition("-")[2]))]


def _is_finished(checkpoint: Path) -> bool:
    return bool(content_of(checkpoint / _LAST_FILE))


def _save_in(checkpoint: Path) -> str | None:
    return id_in(content_of(checkpoint / RESUME / INDEX) or b"")


def _not_leading_to(start: Path | None, checkpoints: list[Path]) -> list[Path]:
    """Returns those that a run from `start` does not continue: all of another run's, or the later ones of its own."""
    if start is None:
        return checkpoints
    save = _save_in(start)
    if save is None:  # The run is about to fail for want of its checkpoint, and a mistyped path should move nothing.
        return []
    saves = list(map(_save_in, checkpoints))
    if save not in saves:
        return checkpoints
    return list(filter(_is_finished, checkpoints[saves.index(save) + 1 :]))


def _set_aside(folder: Path, checkpoints: list[Path]) -> None:
    if not checkpoints:
        return
    place = new_earlier_folder(folder)
    for checkpoint in checkpoints:
        checkpoint.rename(place / checkpoint.name)
    warnings.warn(
        f"this run does not continue from the checkpoints up to {checkpoints[-1].name} in {folder}, so they have moved "
        f"to {place}: to continue from them, move them back, or resume with that folder as output_dir",
        stacklevel=2,
    )
