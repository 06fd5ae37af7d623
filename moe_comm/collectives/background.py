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

#: Does what must keep its place among the caller's other collectives, and returns the rest of the work.
Start = Callable[[], Callable[[], Tensor]]


def run_now(start: Start, tensor: Tensor, group: Group) -> Tensor:
    if tensor.is_cuda:
        _side_stream(group, tensor.device)
    elif group.state.backlog.thread is not None:
        group.state.backlog.thread.join()  # gloo matches a group's messages by their order.
    return start()()


def run_behind(start: Start, tensor: Tensor, group: Group) -> Future[Tensor]:
    if tensor.is_cuda:
        return _on_stream(start, tensor, _side_stream(group, tensor.device))
    if tensor.is_cpu and group.size > 1:
        return _on_thread(start(), group.state.backlog)
    future: Future[Tensor] = Future()
    future.set_result(start()())
    return future


def _on_stream(start: Start, tensor: Tensor, stream: torch.cuda.Stream) -> Future[Tensor]:
    """The caller enqueues every step at once, so NCCL sees one order of launches on all ranks."""
    future: Future[Tensor] = Future(devices=[tensor.device])
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    tensor.record_stream(stream)  # The caller may drop it. Everything else is allocated on this stream.
    with torch.cuda.stream(stream):
        # The future records an event here. Its `wait` makes the caller's stream wait for that, and tells the
        # allocator that the result is in use there.
        future.set_result(start()())
    return future


def _side_stream(group: Group, device: torch.device) -> torch.cuda.Stream:
    if group.state.backlog.stream is None:
        group.state.backlog.stream = torch.cuda.Stream(
            device, priority=-1
        )  # Its short sums must not wait for backward.
        if group.size > 1:  # All ranks must join a group's first NCCL call, and a step may leave some out.
            dist.all_reduce(torch.zeros(1, device=device), group=group.process_group)
    return group.state.backlog.stream


def _on_thread(finish: Callable[[], Tensor], backlog: Backlog) -> Future[Tensor]:
    outcome: Future[Any] = Future()
    earlier, inference = backlog.thread, torch.is_inference_mode_enabled()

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
    # An exception set from Python is only a value to C++, such as DDP. One raised in a callback is an error.
    return outcome.then(lambda done: done.value())


def _linger(backlog: Backlog) -> None:
    """A thread that is ended inside torch aborts the process. But a failed rank must not wait for its peers."""
    if backlog.thread is not None:
        backlog.thread.join(timeout=2)
