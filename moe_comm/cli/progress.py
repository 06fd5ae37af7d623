"""Progress through a long loop. It goes to stderr, so that it never mixes with a command's result."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

_Item = TypeVar("_Item")
_QUIET_SECONDS = 2  # At least this long passes between two lines of a log.
_MOST_LINES = 4


def with_progress(items: Sequence[_Item], description: str) -> Iterator[_Item]:
    """Yields the items, and shows how many are done.

    A terminal gets a bar that vanishes at the end. A log gets a few plain lines, or none if the loop is quick.
    """
    errors = Console(stderr=True, markup=False, highlight=False)
    if errors.is_interactive:
        yield from track(items, description, console=errors, transient=True)
        return
    last_time, last_count = time.monotonic(), 0
    for done, item in enumerate(items):
        is_due = not last_count or done - last_count >= len(items) / _MOST_LINES
        if done and is_due and time.monotonic() - last_time >= _QUIET_SECONDS:
            errors.print(f"{description}: {done} of {len(items)}")
            last_time, last_count = time.monotonic(), done
        yield item
