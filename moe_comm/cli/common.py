"""What all commands share: helpers for their options and their output, and putting off their imports."""

import argparse
import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from rich.console import Console
from rich.table import Table

from .._util.files import resolved

T = TypeVar("T")
#: Times and sizes are shown with so many significant digits.
SHOWN_DIGITS = 4


class Commands(Protocol):
    """What `add_subparsers` returns. argparse keeps that class private."""

    def add_parser(self, name: str, **options: Any) -> argparse.ArgumentParser: ...


class Options(Protocol):
    """A parser, or a group of its options."""

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action: ...


def imported_when_run(name: str) -> Callable[[argparse.Namespace], int]:
    """Returns a stand-in for the function `module:name` of this package, so that other commands skip its imports."""
    return functools.partial(_import_and_run, name)  # It is among the options, which `check --ranks` pickles.


def _import_and_run(name: str, options: argparse.Namespace) -> int:
    return pkgutil.resolve_name(f"{__package__}.{name}")(options)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def quantity(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Returns an argument type that keeps `parse`'s message, which argparse would replace with its own."""

    def read(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


local_path = quantity(resolved)


def given(options: argparse.Namespace, *names: str, prefix: str = "") -> dict[str, Any]:
    """Returns those of the options `prefix + name` that the user gave, by `name`."""
    values = {name: getattr(options, prefix + name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def console(rank: int = 0) -> Console:
    """Returns a console that prints on rank 0 only, and never reads text as markup."""
    terminal = Console(markup=False, emoji=False, highlight=False, quiet=rank != 0)
    if not terminal.is_terminal:
        terminal.width = 200  # A log file has no right margin to wrap at.
    return terminal


def say(*paragraphs: str, style: str | None = None) -> None:
    for paragraph in paragraphs:
        console().print(paragraph, style=style, soft_wrap=True)


def warn(warnings: Sequence[str]) -> None:
    say(*(f"Warning: {warning}" for warning in warnings), style="yellow")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """Returns a table whose first `left` columns are text, and whose others are figures."""
    result = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        result.add_column(title, justify="left" if number < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def printable(text: str) -> str:
    """Returns `text` with its control characters escaped, since those in a user's names would steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
