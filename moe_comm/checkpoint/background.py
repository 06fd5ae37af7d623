"""The save that a thread is writing in the background. There is at most one, so that there is one copy of the state.

The thread uses no process group, so `destroy_process_group` does not disturb it. The process waits for it at its end,
and exits with status 1 if the save has failed and nobody has been told.
"""

import atexit
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from .._compat.shutdown import before_threads_are_joined, exit_at_once, run_exit_handlers
from .._util.files import cause_of
from ..comm.groups import Group
from .connection import Connection, connection_for
from .errors import CheckpointError
from .folder import FolderWriter

T = TypeVar("T")

_pending: list[Future[CheckpointError | None]] = []
os.register_at_fork(after_in_child=_pending.clear)  # A forked child has no such thread to wait for.


class _RankFailedError(Exception):
    """Its argument says which rank has failed, and why."""


def write_in_background(writer: FolderWriter, state: dict[str, Any], world: Group) -> None:
    """Starts a save, and returns once `state` has been copied."""
    connection = connection_for(world, writer.save)
    staged = writer.stage(state)
    outcome: Future[CheckpointError | None] = Future()

    def write() -> None:
        problem = None
        try:
            _write(writer, staged, connection)
        except BaseException as error:  # Whoever waits must hear of anything that ends this thread.
            problem = writer.failed(error)
        finally:
            staged.clear()
            writer.close()
            outcome.set_result(problem)

    if not threading.main_thread().is_alive():  # In an `atexit` handler, Python would not wait for a new thread.
        write()
        if (problem := outcome.result()) is not None:
            _exit_as_failed(cause_of(problem))
        return
    _watch_exit()
    threading.Thread(target=write, name="moe_comm saving", daemon=False).start()
    _pending.append(outcome)


def _write(writer: FolderWriter, state: dict[str, Any], connection: Connection) -> None:
    """Takes the planner and the writer through the steps that `torch.distributed.checkpoint.save` would."""
    planner, is_first = writer.planner, connection.rank == 0
    metadata = None

    def plan_rank() -> Any:
        planner.set_up_planner(state, writer.storage_meta(), is_first)
        writer.set_up_storage_writer(is_first)
        return writer.prepare_local_plan(planner.create_local_plan())

    def plan_all(plans: list[Any]) -> list[Any]:
        nonlocal metadata
        plans, metadata = planner.create_global_plan(plans)
        return writer.prepare_global_plan(plans)

    def finish(results: list[Any]) -> list[None]:
        assert metadata is not None
        writer.finish(metadata, results)
        return [None] * connection.size

    plan = _round(connection, plan_rank, plan_all)
    _round(connection, lambda: writer.write_data(planner.finish_plan(plan), planner).wait(), finish)


def _round(connection: Connection, on_each: Callable[[], Any], on_first: Callable[[list[Any]], list[T]]) -> T:
    """Gives each rank its share of what rank 0 makes of all ranks' results. If either part fails, all raise."""

    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            return _RankFailedError(f"on rank {connection.rank}, {cause_of(error)}")

    results = connection.gather(attempt(on_each))
    shares: Any = []
    if connection.rank == 0:
        failures = [result for result in results if isinstance(result, _RankFailedError)]
        shares = failures[0] if failures else attempt(on_first, results)
        if isinstance(shares, _RankFailedError):
            shares = [shares] * connection.size
    share = connection.scatter(shares)
    if isinstance(share, _RankFailedError):
        raise share
    return share


def wait_for_checkpoint() -> None:
    """Waits until a save in the background has been written.

    The next save or load also waits for it, and so does the end of the process.

    Raises:
        CheckpointError: If that save has failed.
    """
    while _pending:
        problem = _pending[0].result()
        _pending.pop(0)
        if problem is not None:
            raise problem


@functools.cache
def _watch_exit() -> None:
    before_threads_are_joined(_wait_at_exit)


def _wait_at_exit() -> None:
    try:
        wait_for_checkpoint()
    except (CheckpointError, KeyboardInterrupt) as error:
        if multiprocessing.parent_process() is not None:  # A forked child ends without calling `atexit`'s handlers.
            _exit_as_failed(cause_of(error))
        atexit.register(_fail_after_other_handlers, cause_of(error))


def _fail_after_other_handlers(cause: str) -> None:
    atexit.unregister(_fail_after_other_handlers)
    run_exit_handlers()
    _exit_as_failed(cause)


def _exit_as_failed(cause: str) -> None:
    with suppress(OSError, ValueError):  # The output may go to the disk that is full.
        print(f"moe_comm: the last checkpoint was not saved: {cause}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    exit_at_once(1)
