"""What can go wrong with a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._util.files import cause_of
from ..comm.failures import raising_together
from ..comm.groups import Group
from ..comm.roll_call import wait_for_all_ranks

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not those that were saved."""


class InterruptedLoadError(CheckpointError):
    """A checkpoint's files could not be read to the end, after they had been verified. All ranks raise it."""


def require_all_ranks(verb: str) -> None:
    """Waits for the other ranks, and raises as soon as one is known not to come. It precedes the first collective."""
    problem = wait_for_all_ranks()
    if problem is not None:
        raise CheckpointError(
            f"every rank must {verb}, since each holds its own experts, but {problem}: "
            "make this call on every rank, and not under `if rank == 0`"
        )


@contextmanager
def agreeing(group: Group) -> Iterator[list[Any]]:
    """This is `raising_together` for a part of a save or a load, with file errors as `CheckpointError`."""
    with raising_together(group, CheckpointError, ValueError) as items:
        try:
            yield items
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise CheckpointError(where + cause_of(error)) from error


def agree(group: Group, action: Callable[[], T]) -> T:
    """Runs `action` under `agreeing`, and returns this rank's result."""
    with agreeing(group):
        return action()


def decided_by_first_rank(group: Group, action: Callable[[], T]) -> T:
    """Runs `action` on the group's first rank, as `agree` would, and returns its result on all."""
    with agreeing(group) as results:
        if group.rank == 0:
            results.append(action())
    return results[0]


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any error into a `CheckpointError`, for the user's code that pickling and `load_state_dict` run."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{what}: {type(error).__name__}: {error}") from error
