"""Runs a forward pass and a backward pass by turns, so that each computes while the other's tokens travel.

The forward pass stays in the caller's thread, and the backward pass gets another, only so that both can pause anywhere
in a model's code. One of them runs at a time, and hands over just before it would wait for an exchange. Those points
follow from the model alone, so every rank starts its collectives in the same order.
"""

import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from .._compat.autograd import is_reentrant_first_pass
from .._compat.modes import dispatch_modes
from .._util.autocast import autocast_dtype
from .randomness import random_state, set_random_state

T = TypeVar("T")
#: Notes some state that each pass must find as it left it, and returns the function that puts it back.
Keeper = Callable[[], Callable[[], None]]

_FORWARD, _BACKWARD = range(2)
_sides: dict[int, tuple["_Pair", int]] = {}  # by thread
_idle_threads: list["_BackwardThread"] = []
os.register_at_fork(after_in_child=_idle_threads.clear)  # A child has none of its parent's threads.


def hand_over() -> None:
    """Lets the other pass run until it does the same, if this thread runs one of a pair."""
    if _sides and is_paired():
        pair, side = _sides[threading.get_ident()]
        pair.hand_over(side)


def is_paired() -> bool:
    """Returns whether this thread runs one pass of a pair, and may hand over to the other.

    A call without gradients may not, as the model may then be in another mode, or have its adapters off.
    """
    found = _sides.get(threading.get_ident())
    if found is None:
        return False
    return found[1] == _BACKWARD or torch.is_grad_enabled() or is_reentrant_first_pass()


def are_both_passes_paired() -> bool:
    """Returns whether this thread runs one pass of a pair, and the micro-batch's other pass has a partner too."""
    return bool(_sides) and is_paired() and not _sides[threading.get_ident()][0].is_last


class Interleaver:
    """Runs pairs of passes on one device. `keepers` are for state that both passes use, each in its own way."""

    def __init__(self, device: torch.device, keepers: Sequence[Keeper] = ()) -> None:
        self._device, self._keepers = device, [self._keep_random_state, _drop_cached_casts, *keepers]

    def run(
        self,
        forward: Callable[[], T],
        backward: Callable[[], object],
        before_turn: Sequence[Callable[[], None]] = (),
        *,
        is_last: bool = False,
    ) -> T:
        """Runs both passes. If one raises, the other is stopped at its pause, and the first exception comes out.

        `before_turn` may have two functions, to call whenever the forward pass or the backward pass goes on.
        `is_last` says that the backward pass of `forward` will run alone.
        """
        pair = _Pair(self._keepers, before_turn, is_last)
        has_ended = _start_backward(functools.partial(pair.run, _BACKWARD, _as_in_this_thread(backward, self._device)))
        result = pair.run(_FORWARD, forward)
        has_ended.wait()
        if pair.failures:
            try:
                raise pair.failures[0]
            finally:
                pair.failures.clear()  # A failure's traceback leads here, and a cycle would keep both graphs alive.
        pair.restore(_FORWARD)
        return result

    def _keep_random_state(self) -> Callable[[], None]:
        """A recomputation rewinds the generators, which belong to no thread, and may pause in that state."""
        state = random_state(self._device)
        return lambda: set_random_state(state, self._device)


def _start_backward(work: Callable[[], object]) -> threading.Event:
    """Starts `work`, which must not raise, in this context. A second thread is made only if the first is in use."""
    try:
        thread = _idle_threads.pop()
    except IndexError:
        thread = _BackwardThread()
    has_ended = threading.Event()
    thread.jobs.put((functools.partial(contextvars.copy_context().run, work), has_ended))
    return has_ended


class _BackwardThread:
    """It lasts as long as the process, since cuDNN makes its plans anew for each thread, and never frees them."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="moe_comm backward", daemon=True).start()

    def _serve(self) -> None:
        while True:
            work, has_ended = self.jobs.get()
            work()
            del work  # It leads to the model and its graph.
            _idle_threads.append(self)
            has_ended.set()


def _drop_cached_casts() -> Callable[[], None]:
    """Autocast has one cache for all threads, and a cast that one pass made without gradients would serve the other."""
    return torch.clear_autocast_cache


class _CancelledError(Exception):
    """Unwinds one pass after the other has failed."""


class _Pair:
    """The backward pass goes first, as it frees the memory that the forward pass takes."""

    def __init__(self, keepers: Sequence[Keeper], before_turn: Sequence[Callable[[], None]], is_last: bool) -> None:
        self.is_last = is_last
        self._keepers, self._before_turn = keepers, before_turn
        initial = [keep() for keep in keepers]
        self._kept = [initial, initial]  # by side
        self._has_ended = [False, False]
        self._running = _BACKWARD
        self._wake: list[queue.SimpleQueue[None]] = [queue.SimpleQueue(), queue.SimpleQueue()]
        self.failures: list[BaseException] = []

    def run(self, side: int, function: Callable[[], Any]) -> Any:
        _sides[threading.get_ident()] = self, side
        try:
            self._wait(side)
            return function()
        except BaseException as failure:
            self.failures.append(failure)
        finally:
            del _sides[threading.get_ident()]
            self._has_ended[side] = True
            self._let_other_run(side)

    def hand_over(self, side: int) -> None:
        if not self._has_ended[1 - side]:
            self._let_other_run(side)
            self._wait(side)
        elif self.failures:
            raise _CancelledError

    def restore(self, side: int) -> None:
        if self._before_turn:
            self._before_turn[side]()
        for put_back in self._kept[side]:
            put_back()

    def _let_other_run(self, side: int) -> None:
        try:
            if not self.failures:
                self._kept[side] = [keep() for keep in self._keepers]
        except BaseException as failure:
            self.failures.append(failure)
        self._running = 1 - side
        self._wake[1 - side].put(None)

    def _wait(self, side: int) -> None:
        while self._running != side:
            try:
                self._wake[side].get()
            except BaseException as interrupt:  # After Ctrl-C, the other pass is still running, and must stop.
                self.failures.append(interrupt)
        if self.failures:
            raise _CancelledError
        self.restore(side)


def _as_in_this_thread(backward: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """The device, the stream, autocast and dispatch modes belong to a thread, and a backward pass goes by them.

    The backward thread serves many callers, so each of these is set for every pass, and put back after it.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    dtype, modes, threads = autocast_dtype(device), dispatch_modes(), torch.get_num_threads()

    def run() -> None:
        if torch.get_num_threads() != threads:  # A thread keeps the number that it was first told.
            torch.set_num_threads(threads)
        with ExitStack() as contexts:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                contexts.enter_context(torch.cuda.stream(stream))
            if dtype is not None:
                contexts.enter_context(torch.autocast(device.type, dtype))
            contexts.enter_context(modes)
            contexts.enter_context(torch.enable_grad())
            # A pause in a GPU's one autograd thread would block any gradient that the forward pass takes.
            contexts.enter_context(torch.autograd.set_multithreading_enabled(False))
            backward()

    return run
