"""Private parts of Python's own shutdown. They are in every release from 3.9 on."""

import atexit
import importlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn


def before_threads_are_joined(function: Callable[[], None]) -> None:
    """Has `function` called when the main thread ends, also in a child of `multiprocessing`.

    `atexit` would be too late. Thread pools refuse new work by then, and the clients of object stores need them.
    """
    importlib.import_module("concurrent.futures.thread")  # Its handler must be the earlier one, so that it runs later.
    threading._register_atexit(function)  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def exit_at_once(status: int) -> NoReturn:
    """Ends the process. Python ignores `sys.exit` during its shutdown, and has no other way to change the status."""
    os._exit(status)
