"""What all commands share: their output, and putting off the import of torch."""

import argparse
import pkgutil
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.table import Table


def imported_when_run(name: str) -> Callable[[argparse.Namespace], int]:
    """The function `module:name` of this package, for a command that needs torch."""
    return lambda options: pkgutil.resolve_name(f"{__package__}.{name}")(options)


def console(rank: int = 0) -> Console:
    """Prints on rank 0 only, and never reads text as markup."""
    terminal = Console(markup=False, emoji=False, highlight=False, quiet=rank != 0)
    if not terminal.is_terminal:
        terminal.width = 200  # A log file has no right margin to wrap at.
    return terminal


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """The first `left` columns are text, and the rest figures."""
    result = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        result.add_column(title, justify="left" if number < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def printable(text: str) -> str:
    """Control characters in a user's name would steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
