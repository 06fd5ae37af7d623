"""A lock for where there are none, as on an object store: a file that its holder keeps rewriting.

Each contender writes a file of its own, and holds the lease if it then finds no other. A file that has stopped changing
was left by a dead job. The contender watches for that by its own clock, so the machines' clocks need not agree.
"""

import hashlib
import itertools
import os
import random
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from .urls import Location, children, content_of

RENEWED_EVERY, EXPIRES_AFTER = 3.0, 30.0  # in seconds
_ATTEMPTS = 5


class Lease:
    """The lease that stands in for the lock file `lock`."""

    def __init__(self, lock: Location) -> None:
        self._folder = lock.parent
        self._names = re.compile(re.escape(lock.name) + r"-([0-9a-f]{16})-(\d+)-(\d+)")
        # A copy of the folder has this file too. The path is in the name so that the copy does not count as held.
        self._place = hashlib.sha256(f"{_machine()} {lock}".encode()).hexdigest()[:16]
        self._file = self._folder / f"{lock.name}-{self._place}-{os.getpid()}-{_start_of(os.getpid()) or 0}"
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="moe_comm lease", daemon=True)

    def acquire(self) -> bool:
        """Returns whether this process now holds the lease. It waits while it cannot tell if the holder lives."""
        for _ in range(_ATTEMPTS):
            if not all(self._remove_if_dead(file) for file in self._files() if file != self._file):
                return False
            self._file.write_bytes(b"0")
            if self.is_held():
                self._thread.start()
                return True
            self._file.unlink(missing_ok=True)  # Two jobs have started together, and chance picks one of them.
            time.sleep(random.SystemRandom().random())
        return False

    def is_held(self) -> bool:
        return self._files() == [self._file]

    def release(self) -> None:
        self._is_over.set()
        if self._thread is not threading.current_thread():
            self._thread.join(RENEWED_EVERY)
        self._file.unlink(missing_ok=True)

    def _files(self) -> list[Location]:
        return [file for file in children(self._folder) if self._names.fullmatch(file.name)]

    def _remove_if_dead(self, file: Location) -> bool:
        place, pid, start = file.name.rsplit("-", 3)[1:]
        if place == self._place:
            is_alive = _start_of(int(pid)) == start
        else:
            is_alive = _is_renewed(file)
        if not is_alive:
            file.unlink(missing_ok=True)
        return not is_alive

    def _renew(self) -> None:
        for count in itertools.count(1):
            if self._is_over.wait(RENEWED_EVERY):
                return
            with suppress(OSError):  # The store may be back in time for the next renewal.
                if content_of(self._file) is None:  # Another job has taken over, or the folder was removed.
                    return
                self._file.write_bytes(str(count).encode())


def _is_renewed(file: Location) -> bool:
    first = latest = content_of(file)
    deadline = time.monotonic() + EXPIRES_AFTER
    while latest is not None and latest == first and time.monotonic() < deadline:
        time.sleep(RENEWED_EVERY / 4)
        latest = content_of(file)
    return latest is not None and latest != first


def _machine() -> str:
    """Returns a text that is equal for processes that can look each other up by their ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:  # Only Linux has these files. Elsewhere, every holder is watched as if it were far away.
        return uuid.uuid4().hex


def _start_of(pid: int) -> str | None:
    """Returns when a process started, which tells it from a later one with the same id, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    state, start = fields[0], fields[19]
    return None if state == "Z" else start
