"""Paths as users give them, and file errors in words."""

import errno
import os
from pathlib import Path

FilePath = str | os.PathLike[str]


def resolved(path: FilePath) -> Path:
    """Expands `~` in a user's path, and makes it absolute, so that a later change of directory does no harm."""
    return Path(os.path.expanduser(path)).absolute()  # `Path.expanduser` raises for a name such as ~draft.json.


def files_with(suffix: str, path: Path) -> list[Path]:
    """Returns the files with this suffix, in any letter case, that the folder `path` holds or the file `path` is."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == suffix and file.is_file()]


def read_bytes(path: FilePath, at_most: int = -1) -> bytes:
    """Returns the content of a file or a pipe, or its start. Raises a `ValueError` that says why it cannot be read."""
    try:
        with resolved(path).open("rb") as file:
            return file.read(at_most)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {cause_of(error).lower()}") from error


def cause_of(error: BaseException) -> str:
    """Returns the cause of an error in words, without the file's name or the error's number."""
    if isinstance(error, OSError) and error.strerror:
        words = error.strerror
    else:
        words = str(error) or repr(error)
    # Libraries in other languages give the system's error as text alone, so its number cannot be asked for.
    is_full = any(os.strerror(number) in words for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return f"the disk is full, or a limit on its use is reached ({words})" if is_full else words
