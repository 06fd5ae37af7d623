"""Times and values from a device, taken in when they are ready, so that the host never waits for them."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_QUEUE_LOOKED_AT_EVERY = 256


class Clock:
    """For a CPU, where everything is ready at once."""

    def now(self) -> Any:
        return time.perf_counter()

    def add_time(self, total: np.ndarray, index: int, since: Any) -> None:
        total[index] += time.perf_counter() - since

    def when_ready(self, action: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `action` with `tensors` as arrays, after every earlier time and action has been taken in."""
        action(*(tensor.cpu().numpy() for tensor in tensors))

    def catch_up(self, wait: bool = False) -> None:
        pass


class CudaClock(Clock):
    """Marks time on the current stream. A wait for a collective shows as the time for which that stream stalls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queue: deque[tuple[Any, Callable[[], None]]] = deque()

    def now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add_time(self, total: np.ndarray, index: int, since: Any) -> None:
        until = self.now()

        def add() -> None:
            total[index] += since.elapsed_time(until) / 1e3

        self._enqueue(until, add)

    def when_ready(self, action: Callable[..., None], *tensors: Tensor) -> None:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # Into pinned memory, on the stream.
        self._enqueue(self.now(), lambda: action(*(copy.numpy() for copy in copies)))

    def _enqueue(self, event: Any, action: Callable[[], None]) -> None:
        self._queue.append((event, action))
        if len(self._queue) % _QUEUE_LOOKED_AT_EVERY == 0:
            self.catch_up()

    def catch_up(self, wait: bool = False) -> None:
        while self._queue and (wait or self._queue[0][0].query()):
            event, action = self._queue.popleft()
            if wait:
                event.synchronize()
            action()
