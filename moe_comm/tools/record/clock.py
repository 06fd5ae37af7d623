"""Times and values from a device, taken in when they are ready, so that the host never waits for them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_QUEUE_LOOKED_AT_EVERY = 16


class Clock:
    """The clock of a CPU, where everything is ready at once."""

    def now(self) -> Any:
        """Returns a moment, which only `when_reached` can turn into seconds."""
        return time.perf_counter()

    def when_reached(self, action: Callable[[np.ndarray], None], origin: Any, moments: Sequence[Any]) -> None:
        """Calls `action` with the seconds from `origin` to each of `moments`, after every earlier action."""
        action(np.array(moments) - origin)

    def when_ready(self, action: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `action` with `tensors` as arrays, after every earlier action."""
        action(*(tensor.cpu().numpy() for tensor in tensors))

    def catch_up(self, wait: bool = False) -> None:
        """Runs the actions whose times and values are ready. With `wait`, it waits for all of them."""
        pass


class CudaClock(Clock):
    """Marks time on a GPU's current stream. A wait for a collective shows as the time that the stream stalls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queue: deque[tuple[list[torch.cuda.Event], Callable[[], None]]] = deque()

    def now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def when_reached(self, action: Callable[[np.ndarray], None], origin: Any, moments: Sequence[Any]) -> None:
        self._enqueue([origin, *moments], lambda: action(np.array([origin.elapsed_time(m) for m in moments]) / 1e3))

    def when_ready(self, action: Callable[..., None], *tensors: Tensor) -> None:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # The stream copies into pinned memory.
        self._enqueue([self.now()], lambda: action(*(copy.numpy() for copy in copies)))

    def _enqueue(self, events: list[torch.cuda.Event], action: Callable[[], None]) -> None:
        self._queue.append((events, action))
        if len(self._queue) % _QUEUE_LOOKED_AT_EVERY == 0:
            self.catch_up()

    def catch_up(self, wait: bool = False) -> None:
        while self._queue:
            events, action = self._queue[0]
            # Every event counts, since they may be on several streams. The last is the likeliest to be pending.
            if wait:
                for event in events:
                    event.synchronize()
            elif not all(event.query() for event in reversed(events)):
                return
            self._queue.popleft()
            action()
