"""The save that torch is writing in the background. There is at most one, so that there is one copy of the state."""

import atexit
import sys
import warnings
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from .._compat.process_groups import default_timeout
from ..comm.groups import Group
from .errors import CheckpointError
from .folder import ONE_PROCESS, FolderWriter

_pending: list[Future[CheckpointError | None]] = []


def write_in_background(writer: FolderWriter, state: dict[str, Any], world: Group) -> None:
    """Starts a save, and returns once `state` has been copied."""
    if world.size == 1:
        warnings.filterwarnings("ignore", ONE_PROCESS)  # The writing thread warns after any context here has ended.
    elif world.state.for_saving is None:  # On any other group, its collectives would mix with those of training.
        world.state.for_saving = dist.new_group(backend="gloo", timeout=default_timeout(), group_desc="moe_comm.saving")
    outcome: Future[CheckpointError | None] = Future()
    saving: Any = dcp.async_save(
        state,
        storage_writer=writer,
        planner=writer.planner,
        process_group=world.state.for_saving,
        no_dist=world.size == 1,
    )

    def finish(done: Future) -> None:
        error = done.exception()
        outcome.set_result(None if error is None else writer.failed(error))

    saving.add_done_callback(finish)
    _pending.append(outcome)


def wait_for_checkpoint() -> None:
    """Waits until a save in the background has been written. Every rank calls it, before `destroy_process_group`.

    The next save or load also waits for it.

    Raises:
        CheckpointError: If that save has failed.
    """
    while _pending:
        problem = _pending[0].result()
        _pending.pop(0)
        if problem is not None:
            raise problem


@atexit.register
def _report_at_exit() -> None:
    for outcome in _pending:
        if outcome.done() and outcome.result() is not None:
            print(f"moe_comm: the last checkpoint was not saved: {outcome.result()}", file=sys.stderr)
