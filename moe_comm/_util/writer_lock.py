"""Being the one job that writes to a folder. A lock ends when its process does, however that ends."""

import errno
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from .leases import Lease
from .urls import Location

LOCK = ".moe_comm.lock"
#: The answers of a file system without locks. 524 is the kernel's own ENOTSUPP, which some drivers let through.
_HAS_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL, 524)


class BusyError(OSError):
    """Another job is writing to the folder."""


class _Lock:
    """The file system's own lock. filelock closes it in a forked child, so a data loader's worker never holds it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # filelock's own stand-in for a missing lock would outlive a job that has died on another machine.
        self._lock = filelock.FileLock(file, timeout=0, thread_local=False, fallback_to_soft=False)

    def acquire(self) -> bool:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            return False
        self._identity = self._file.stat()
        return True

    def is_held(self) -> bool:
        """Returns whether the file that is locked is still the one in the folder, which may have been replaced."""
        try:
            return os.path.samestat(self._file.stat(), self._identity)
        except FileNotFoundError:
            return False

    def release(self) -> None:
        try:
            if self.is_held():
                self._file.unlink()
        finally:
            self._lock.release()


@dataclass
class _Hold:
    lock: _Lock | Lease
    pid: int
    users: int = 0


_holds: dict[Location, _Hold] = {}  # by lock file
os.register_at_fork(after_in_child=_holds.clear)


class WriterLock:
    """Makes a folder if need be, and keeps other jobs from locking it, until `release` or the end of this object.

    Args:
        name: The name of the lock file.
        is_shared: Whether this process may have other locks on that file.

    Raises:
        BusyError: If a job that is alive has locked it.
    """

    def __init__(self, folder: Location, name: str = LOCK, *, is_shared: bool = True) -> None:
        self.folder = folder
        file = folder.resolve() / name
        hold = _holds.get(file)
        if hold is not None and hold.lock.is_held():
            if not is_shared:
                raise self._busy()
        else:
            if hold is not None:
                _let_go(file, hold)
            _make(file.parent)
            lock = _acquired(file)
            if lock is None:
                raise self._busy()
            hold = _holds[file] = _Hold(lock, os.getpid())
        hold.users += 1
        self._hold = hold
        self._finalizer = weakref.finalize(self, _drop, file, hold)

    def require(self) -> None:
        """Raises unless the lock still stands. A lease ends if its holder stalls while another job waits for it."""
        if not self._hold.lock.is_held():
            raise BusyError(f"another job has taken over {self.folder}, or its lock file was removed")

    def is_continued_by(self, other: "WriterLock") -> bool:
        """Returns whether this process has held the folder without a break from one of the locks to the other."""
        return self._hold is other._hold

    def release(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _busy(self) -> BusyError:
        return BusyError(f"another job is writing to {self.folder}: stop that job, or give this one its own folder")


def _make(folder: Location) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder)) from None


def _acquired(file: Location) -> _Lock | Lease | None:
    if isinstance(file, Path):
        was_there, lock = file.exists(), _Lock(file)
        try:
            return lock if lock.acquire() else None
        except OSError as error:
            if error.errno not in _HAS_NO_LOCKS:
                raise
        if not was_there:
            file.unlink(missing_ok=True)
    lease = Lease(file)
    return lease if lease.acquire() else None


def _drop(file: Location, hold: _Hold) -> None:
    hold.users -= 1
    if not hold.users and hold.pid == os.getpid() and _holds.get(file) is hold:
        _let_go(file, hold)


def _let_go(file: Location, hold: _Hold) -> None:
    del _holds[file]
    with suppress(OSError):  # The next job takes over from a lock file that is left behind.
        hold.lock.release()
