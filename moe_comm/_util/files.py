"""Paths as users give them, and file errors in words."""

import errno
import os
import re
from pathlib import Path

FilePath = str | os.PathLike[str]

#: `Path` turns s3://bucket into s3:/bucket, and `abspath` puts the working directory in front of that.
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:")


def resolved(path: FilePath) -> Path:
    """Expands `~` in a user's path, and makes it absolute, so that a later change of directory does no harm.

    Raises `ValueError` for a URL, and for what is left of one, since that would become a local folder named `s3:`.
    """
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ValueError(f"{path} is a URL, but this must be a local path: only checkpoints can be at a URL")
    local = Path(os.path.expanduser(text)).absolute()  # `Path.expanduser` raises for a name such as ~draft.json.
    for folder in local.parents:
        if _SCHEME.fullmatch(folder.name) and (text.startswith(folder.name) or not folder.exists()):
            raise ValueError(
                f"{path} looks like a URL that has lost a slash, as happens in a pathlib.Path: give a checkpoint's URL "
                f"as a str that begins with {folder.name}//, and anything else a local path"
            )
    return local


def files_with(suffix: str, path: Path) -> list[Path]:
    """Returns the files with this suffix, in any letter case, that the folder `path` holds or the file `path` is."""
    files = [path]
    if path.is_dir():  # A trace has thousands of files, so only the likely ones become a `Path`.
        files = [path / name for name in sorted(os.listdir(path)) if name.lower().endswith(suffix)]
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
