"""Lets a collective go on while its caller computes: on a thread for a CPU, and on a stream for a GPU."""

import atexit
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..comm.groups import Backlog, Group

#: A function that launches what must keep its place among the caller's collectives, and returns the rest of the work.
Start = Callable[[], Callable[[], Tensor]]


def run_now(start: Start, tensor: Tensor, group: Group) -> Tensor:
    """Runs the collective to its end, after those of the group that are still under way."""
    if tensor.is_cuda:
        _side_stream(group, tensor.device)  # Making the stream also makes the group's first NCCL call.
    elif group.state.backlog.thread is not None:
        group.state.backlog.thread.join()  # gloo matches a group's messages by their order.
    finish = start()
    return finish()


def run_behind(start: Start, tensor: Tensor, group: Group) -> Future[Tensor]:
    """Starts the collective, and returns a future of its result."""
    if tensor.is_cuda:
        return _on_stream(start, tensor, _side_stream(group, tensor.device))
    if tensor.is_cpu and group.size > 1:
        return _on_thread(start(), group.state.backlog)
    future: Future[Tensor] = Future()
    finish = start()
    future.set_result(finish())
    return future


def _on_stream(start: Start, tensor: Tensor, stream: torch.cuda.Stream) -> Future[Tensor]:
    """Enqueues every step at once from the caller's thread, so that NCCL sees one order of launches on all ranks."""
    future: Future[Tensor] = Future(devices=[tensor.device])
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    tensor.record_stream(stream)  # The caller may drop it. Everything else is allocated on this stream.
    with torch.cuda.stream(stream):
        finish = start()
        # The future records an event here. Its `wait` makes the caller's stream wait for that, and tells the
        # allocator that the result is in use there.
        future.set_result(finish())
    return future


def _side_stream(group: Group, device: torch.device) -> torch.cuda.Stream:
    if group.state.backlog.stream is None:
        # The stream has priority, so that its short sums do not wait for the backward pass's kernels.
        group.state.backlog.stream = torch.cuda.Stream(device, priority=-1)
        if group.size > 1:  # All ranks must join a group's first NCCL call, and a step may leave some out.
            dist.all_reduce(torch.zeros(1, device=device), group=group.process_group)
    return group.state.backlog.stream


def _on_thread(finish: Callable[[], Tensor], backlog: Backlog) -> Future[Tensor]:
    """Runs `finish` on a new thread, once the group's previous thread has ended."""
    outcome: Future[Any] = Future()
    earlier = backlog.thread
    inference = torch.is_inference_mode_enabled()

    def work() -> None:
        if earlier is not None:
            earlier.join()
        try:
            with torch.inference_mode(inference):
                result = finish()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    if earlier is None:
        atexit.register(_linger, backlog)
    backlog.thread = threading.Thread(target=work, name="moe_comm.collectives", daemon=True)
    backlog.thread.start()
    # C++ code, such as DDP's, takes an exception that Python has set for a value, but one from a callback for an error.
    return outcome.then(lambda done: done.value())


def _linger(backlog: Backlog) -> None:
    """Gives the thread a moment to finish at exit, since ending it inside torch would abort the process.

    The wait is short, because a rank that has failed must not wait for its peers.
    """
    if backlog.thread is not None:
        backlog.thread.join(timeout=2)
