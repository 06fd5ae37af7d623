"""The files in a checkpoint's folder, how a new save replaces the old one, and what may be removed.

Each save writes its data into a new subfolder. One step then points `.metadata` at it, and only after that is the older
subfolder removed. So a process may be killed at any moment.

A subfolder is removed only if it has a marker, and `.metadata` does not name it. Data without a marker may be all that
is left of someone's checkpoint, as after a copy that skipped hidden files. The markers are hidden for that reason too.
"""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from .._util.drafts import flush_to_disk, publish
from .._util.urls import Location, Url, children, content_of
from .errors import DamagedCheckpointError

INDEX = ".metadata"
DATA_PREFIX = "shards-"
UNFINISHED = ".unfinished"  # The save has begun. This file is filled at its end, and becomes `.metadata`.
DISCARDED = ".discarded"  # The save is being replaced or removed.
_DATA = DATA_PREFIX + "([0-9a-f]{32})"


def id_in(index: bytes) -> str | None:
    """Returns the id of the save that an index describes: the random part of its subfolder's name, in any version."""
    found = re.search(_DATA.encode(), index)
    return None if found is None else found[1].decode()


def is_data(folder: Location) -> bool:
    return re.fullmatch(_DATA, folder.name) is not None


def is_debris(folder: Location) -> bool:
    """Returns whether this is a subfolder that a killed save or removal has left, given that no index names it."""
    if not is_data(folder):
        return False
    names = {file.name for file in children(folder)}
    return not names or UNFINISHED in names or DISCARDED in names


def begin(data: Location) -> None:
    data.mkdir(parents=True, exist_ok=True)
    (data / UNFINISHED).write_bytes(b"")


def commit(data: Location, index: bytes, require_lock: Callable[[], None]) -> None:
    """Makes the save in the subfolder `data` the folder's checkpoint, and removes the one that it replaces."""
    old = id_in(content_of(data.parent / INDEX) or b"")
    if isinstance(data, Url):
        # A job that takes over leaves a filled marker alone. So the data is safe however long this one stalls below.
        (data / UNFINISHED).write_bytes(index)
        require_lock()
        _mark(data.parent, old)
        (data.parent / INDEX).write_bytes(index)
    else:
        # Whoever removes this save renames its marker first, so that either they fail or this does, even with no lock.
        with (data / UNFINISHED).open("r+b") as marker:
            marker.write(index)
        flush_to_disk(data, data.parent)  # The data files are on the disk, but the folders that name them are not.
        require_lock()
        _mark(data.parent, old)
        publish({data / UNFINISHED: data.parent / INDEX})
    tidy(data)
    if old is not None:
        tidy(data.parent / f"{DATA_PREFIX}{old}")


def remove_save(folder: Location, save: str | None) -> None:
    """Removes the folder's checkpoint, if that is still the save with this id. The user's own files stay."""
    with suppress(OSError):
        if save is not None and id_in(content_of(folder / INDEX) or b"") == save:
            _mark(folder, save)
            (folder / INDEX).unlink()
            tidy(folder / f"{DATA_PREFIX}{save}")
            folder.rmdir()


def remove_debris(folder: Location, require_lock: Callable[[], None]) -> None:
    """Removes what killed saves have left in a folder."""
    found = [data for data in children(folder) if is_data(data)]
    require_lock()  # The list was made before this, so it has nothing of a job that takes over.
    for data in found:
        tidy(data)


def tidy(data: Location) -> None:
    """Removes a subfolder if it is debris. If it is the folder's checkpoint, only its markers go."""
    with suppress(OSError):  # The next save tries again.
        files = {file.name: file for file in children(data)}
        markers = [name for name in (UNFINISHED, DISCARDED) if name in files]
        if data.is_symlink() or (files and not markers):
            return
        # The index is read after the markers, since a save is marked just before it is replaced.
        if data.name.encode() in (content_of(data.parent / INDEX) or b""):
            for name in markers:
                files[name].unlink()
            return
        if markers == [UNFINISHED]:  # `commit` explains how these keep clear of a save that is still under way.
            if isinstance(data, Path):
                (data / UNFINISHED).rename(data / DISCARDED)
            elif (data / UNFINISHED).size():
                return
        for name, file in files.items():
            if re.fullmatch(r"__\d+_\d+\.distcp", name):
                file.unlink(missing_ok=True)
        if markers:
            (data / UNFINISHED).unlink(missing_ok=True)
            (data / DISCARDED).unlink(missing_ok=True)
        data.rmdir()


def _mark(folder: Location, save: str | None) -> None:
    data = folder / f"{DATA_PREFIX}{save}"
    if save is not None and not data.is_symlink():  # A link leads to data that another folder owns.
        with suppress(FileNotFoundError):
            (data / DISCARDED).write_bytes(b"")


class DataFile:
    """One of a save's data files. While a local one is held, it stays readable even if a writer removes it."""

    def __init__(self, location: Location, size: int, *, is_held: bool = False) -> None:
        """Raises unless the file is there, and has this size."""
        self.name = location.name
        self._location = location
        self._held: io.FileIO | None = None
        #: It is equal on the ranks that see the very same file, and not a copy on their own node.
        self.identity: object = str(location)
        try:
            if isinstance(location, Url):
                found = location.size()
            else:
                self._held = io.FileIO(location) if is_held else None
                status = location.stat() if self._held is None else os.fstat(self._held.fileno())
                found, self.identity = status.st_size, (status.st_ino, status.st_ctime_ns)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedCheckpointError(
                f"{self} is missing: a checkpoint needs a folder that all ranks share"
            ) from None
        if found != size:
            self.close()
            fault = "truncated" if found < size else "damaged"
            raise DamagedCheckpointError(f"{self} is {fault}: it has {found} of {size} bytes")

    def __str__(self) -> str:
        return str(self._location)

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        with (
            self._location.open("rb") if self._held is None else open(self._held.fileno(), "rb", closefd=False) as file
        ):
            yield cast(io.BufferedIOBase, file)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
