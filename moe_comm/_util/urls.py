"""Files on an object store, reached through fsspec, with the few methods of `Path` that a checkpoint needs."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING

from .files import FilePath, resolved

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_READ_BLOCK = 16 * 2**20


@dataclass(frozen=True)
class Url:
    """A file or a folder on a store. Whatever the store's client raises arrives as an `OSError`."""

    scheme: str
    key: str  # the file system's own name for it
    store: "AbstractFileSystem" = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.key if "://" in self.key else f"{self.scheme}://{self.key.lstrip('/')}"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, f"{self.key}/{name}", self.store)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.key.rpartition("/")[0], self.store)

    def resolve(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False

    def size(self) -> int:
        with self._requesting():
            return self.store.info(self.key)["size"]

    def iterdir(self) -> list["Url"]:
        with self._requesting():
            keys = [key.rstrip("/") for key in self.store.ls(self.key, detail=False)]
        # A store lists a folder's placeholder, if it has one, under the folder's own name.
        return [self / key.rpartition("/")[2] for key in keys if key != self.key]

    def read_bytes(self) -> bytes:
        with self._requesting():
            return self.store.cat_file(self.key)

    def write_bytes(self, content: bytes) -> None:
        """Replaces the file. An object store does that in one step."""
        with self._requesting():
            self.store.pipe_file(self.key, content)

    @contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        # Torch reads the end of each tensor's archive first. The default cache would fetch its start twice for that.
        options = {"cache_type": "blockcache", "block_size": _READ_BLOCK} if mode == "rb" else {}
        with self._requesting(), self.store.open(self.key, mode, **options) as stream:
            yield stream

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self._requesting():
                self.store.rm_file(self.key)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        with self._requesting():
            self.store.makedirs(self.key, exist_ok=exist_ok)

    def rmdir(self) -> None:
        with self._requesting():
            self.store.rmdir(self.key)

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from error
        except Exception as error:  # Each client has errors of its own, for a lost connection or missing credentials.
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}", str(self)) from error


Location = Path | Url


def located(path: FilePath | Url) -> Location:
    """Returns a user's path as `resolved` does, or as a `Url` if it is one. It contacts no store."""
    if isinstance(path, Url):  # It may come from `Checkpoints.path`.
        return path
    text = os.fspath(path)
    scheme, has_scheme, _ = text.partition("://")
    if not has_scheme or scheme == "file":
        return resolved(path)
    if "::" in scheme:
        raise ValueError(f"{text} is a chain of URLs, whose cache could hide a newer save: give the store's own URL")
    import fsspec  # Commands that never see a URL start sooner without it.

    try:
        # Another rank or job may change the folder at any time, so no listing may be remembered.
        store, key = fsspec.core.url_to_fs(text, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{text} is a URL that fsspec cannot open: {error}") from error
    if "file" in store.protocol:
        return resolved(key)
    return Url(scheme, key.rstrip("/"), store)


def children(folder: Location) -> list[Location]:
    """Returns what a folder holds, or nothing if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(folder.iterdir(), key=lambda child: child.name)
    return []


def content_of(file: Location) -> bytes | None:
    """Returns a file's bytes, or None if there is no such file. A file that cannot be read is an error."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return file.read_bytes()
    return None
