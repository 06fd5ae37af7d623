"""If one rank fails, all raise, so that none is left waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .groups import Group


@contextmanager
def raising_together(group: Group, *kinds: type[Exception], subject: str | None = None) -> Iterator[list[Any]]:
    """Every member enters the block. If it raises one of `kinds` on any of them, it raises on all.

    A member raises its own error if it has one, and otherwise a copy of the first member's that has. With a `subject`,
    the message begins with that, and names the ranks that failed. The block ends in a blocking exchange of objects, so
    this is for setting up and for saving, and not for a layer's forward pass. That exchange also carries what the
    block puts into the list that it is given, which afterwards holds every member's items.
    """
    failure = None
    items: list[Any] = []
    try:
        yield items
    except kinds as error:
        failure = error
    gathered = group.gather_objects((failure, items))
    failures = {rank: error for rank, (error, _) in zip(group.ranks, gathered, strict=True) if error is not None}
    if not failures:
        items[:] = [item for _, theirs in gathered for item in theirs]
        return
    if failure is None:
        failure = failures[min(failures)]
    if subject is None:
        raise failure
    kind = next(kind for kind in kinds if isinstance(failure, kind))
    raise kind(f"{subject}, on ranks {list(failures)}: {failure}") from None
