"""Replacing files so that a reader, a kill or a power cut finds the old ones or the new ones, and never a part.

What is new is first written as a draft, under a name that nobody else uses, and `publish` then renames it. A process
that is killed leaves its draft behind, so each writer also looks for earlier ones with `drafts_in`.
"""

import errno
import glob
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .files import FilePath, resolved

#: The answers of a file system that cannot sync, as some network and FUSE ones cannot for a folder.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def draft_name(prefix: str) -> str:
    """Returns a new name for a draft, which may be a file or a folder."""
    return prefix + uuid.uuid4().hex


def drafts_in(folder: Path, prefix: str) -> list[Path]:
    """Returns what `folder` holds under names that `draft_name(prefix)` can give."""
    return list(folder.glob(glob.escape(prefix) + "[0-9a-f]" * 32))


def flush_to_disk(*paths: Path) -> None:
    """Waits until these files or folders are on the disk, where the file system can tell."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def sync(descriptor: int) -> None:
    """Does the same for an open file."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def publish(targets: Mapping[Path, Path]) -> None:
    """Renames each drafted file to its target, and returns once that is on the disk."""
    flush_to_disk(*targets)  # A rename that reached the disk before the content would expose holes after a power cut.
    for draft, target in targets.items():
        os.replace(draft, target)
    flush_to_disk(*{target.parent for target in targets.values()})


def write_text(path: FilePath, text: str) -> None:
    """Replaces one file, and makes any missing folders. Several ranks may write the same file at once."""
    target = resolved(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}."
    draft = target.with_name(draft_name(prefix))
    draft.touch()
    try:
        draft.write_text(text, encoding="utf-8")
        publish({draft: target})
    except OSError:
        # The first writer to finish removes the others' drafts, and its file then stands for theirs.
        if draft.exists() or not target.exists():
            raise
        return
    finally:
        draft.unlink(missing_ok=True)
    for other in drafts_in(target.parent, prefix):
        with suppress(OSError):
            other.unlink()
