"""What can go wrong with a checkpoint, and how all ranks come to raise it together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .._util.files import cause_of
from ..comm.groups import Group

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


class DamagedCheckpointError(CheckpointError):
    """Its files are not those that were saved."""


def agree(group: Group, action: Callable[[], T]) -> T:
    """Runs `action` on every rank. If it fails on any, all raise, so that none is left waiting."""
    problem: Exception | None = None
    try:
        result = action()
    except (CheckpointError, ValueError) as error:
        problem = error
    except OSError as error:
        problem = CheckpointError(f"{error.filename}: {cause_of(error)}" if error.filename else cause_of(error))
    if first := next(filter(None, group.gather_objects(problem)), None):
        raise problem or first
    return result


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Round code that is the user's own, as pickling and `load_state_dict` are, and so may raise anything."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{what}: {type(error).__name__}: {error}") from error
