"""Paths, text, and versioned JSON files: written whole or not at all, and read back after a person has edited them."""

import errno
import glob
import io
import json
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

FilePath = str | os.PathLike[str]

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
_SAMPLE_BYTES = 2**20
_END_OF_FILE = "\x1a"  # as DOS tools mark it


def resolved(path: FilePath) -> Path:
    """Every path from a user goes through here. It is absolute, so that a later change of directory does no harm."""
    return Path(os.path.expanduser(path)).absolute()  # `Path.expanduser` raises for a name such as ~draft.json.


def files_with(suffix: str, path: Path) -> list[Path]:
    """Those that `path` is or holds, whatever the letter case of their suffix."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == suffix and file.is_file()]


def cause_of(error: BaseException) -> str:
    """In words. Libraries in other languages give the system's error as text alone."""
    words = (error.strerror if isinstance(error, OSError) else None) or str(error) or repr(error)
    is_full = any(os.strerror(number) in words for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return f"the disk is full, or a limit on its use is reached ({words})" if is_full else words


def flush_to_disk(*paths: Path) -> None:
    """Files or folders. A rename that reached the disk before them would expose holes after a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_text(path: FilePath) -> TextIO:
    """For a file that may not fit in memory. Its first megabyte tells which encoding an editor gave it."""
    return resolved(path).open(encoding=_encoding_of(_read_bytes(path, _SAMPLE_BYTES), path), errors="replace")


def read_text(path: FilePath) -> str:
    """In whichever encoding an editor gave the file. It is read only once, so it may be a pipe."""
    content = _read_bytes(path)
    text = io.TextIOWrapper(io.BytesIO(content), _encoding_of(content, path), "replace").read()
    return text.lstrip("\ufeff").rstrip(_END_OF_FILE)


def _read_bytes(path: FilePath, most: int = -1) -> bytes:
    try:
        with resolved(path).open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {cause_of(error).lower()}") from error


def _encoding_of(content: bytes, path: FilePath) -> str:
    import chardet  # Not at the top, so that a bare source tree can train.

    text = content.replace(_END_OF_FILE.encode(), b" ")  # In a short file, one such byte would pass for binary data.
    if encoding := chardet.detect(text, max_bytes=len(text) + 1, include_encodings=_ENCODINGS)["encoding"]:
        return encoding
    raise ValueError(f"{path} is not text in UTF-8, UTF-16 or cp1252")


def read_versioned(path: FilePath, kind: str, newest: int) -> dict[str, Any]:
    """The file's object, with its "format" and an integer "version". Comments and trailing commas may stay in."""
    content = _parse(read_text(path), path)
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, str) or found.lower().split() != f"moe_comm {kind}".lower().split():
        instead = "" if found is None else f", not {json.dumps(found)}"
        raise ValueError(f'{path} is not a {kind} file: it needs "format": "moe_comm {kind}"{instead}')
    version = re.fullmatch(r"\s*([1-9]\d*)(\.0*)?\s*", str(content.get("version")))
    if version is None:
        raise ValueError(f'{path}: "version" must be a positive integer, not {json.dumps(content.get("version"))}')
    if int(version[1]) > newest:
        raise ValueError(f"{path} has version {version[1]}, newer than {newest}, which this moe_comm reads: upgrade it")
    return {**content, "version": int(version[1])}


def write_versioned(path: FilePath, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """A reader, or a crash, finds the old file or the new one and never a part. Missing folders are made."""
    fields = {"format": f"moe_comm {kind}", "version": version, **content}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def write_text(path: FilePath, text: str) -> None:
    """Whole or not at all. If several ranks do so at once, the first to finish wins, and removes the others' drafts."""
    target = resolved(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    file = draft.open("w", encoding="utf-8")
    try:
        with file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError:
        if draft.exists() or not target.exists():
            raise
        return
    finally:
        draft.unlink(missing_ok=True)
    for other in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}"):  # A kill leaves one too.
        with suppress(OSError):
            other.unlink()


def _parse(text: str, path: FilePath) -> Any:
    import hjson

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) is not value and fields[key] != value:
                raise ValueError(f'{path}: "{key}" is given twice, with different values')
        return fields

    if not text.strip():
        raise ValueError(f"{path} is empty")
    try:
        return hjson.loads(text, object_pairs_hook=without_conflicts)
    except hjson.HjsonDecodeError as error:
        cause = "is truncated, or lacks a closing brace" if error.pos >= len(text.rstrip()) else "is not valid JSON"
        raise ValueError(f"{path} {cause}: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except IndexError:  # Hjson looks for the end beyond the text.
        raise ValueError(f"{path} is truncated, or has a comment or a string that does not end") from None
    except (OverflowError, RecursionError):
        raise ValueError(f"{path} has a number that is too large, or brackets that are nested too deeply") from None
