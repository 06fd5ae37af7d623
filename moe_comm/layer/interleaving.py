"""Runs a forward pass and a backward pass by turns, so that each computes while the other's tokens travel.

The forward pass stays in the caller's thread, and the backward pass gets another, only so that both can pause anywhere
in a model's code. One of them runs at a time, and hands over just before it would wait for an exchange. Those points
follow from the model alone, so every rank starts its collectives in the same order.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar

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


def hand_over() -> None:
    """Lets the other pass run until it does the same, if this thread runs one of a pair."""
    if is_paired():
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


class Interleaver:
    """Owns the second thread, which ends with `close`, or with a `with` block."""

    def __init__(self, device: torch.device, keepers: Sequence[Keeper] = ()) -> None:
        self._device, self._keepers = device, [self._keep_random_state, _drop_cached_casts, *keepers]
        self._thread = ThreadPoolExecutor(1, "moe_comm backward")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._thread.shutdown()

    def run(
        self, forward: Callable[[], T], backward: Callable[[], object], before_turn: Sequence[Callable[[], None]] = ()
    ) -> T:
        """Runs both passes. If one raises, the other is stopped at its pause, and the first exception comes out.

        `before_turn` may have two functions, to call whenever the forward pass or the backward pass goes on.
        """
        pair = _Pair(self._keepers, before_turn)
        in_this_context = contextvars.copy_context().run
        other = self._thread.submit(in_this_context, pair.run, _BACKWARD, _as_in_this_thread(backward, self._device))
        result = pair.run(_FORWARD, forward)
        other.result()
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


def _drop_cached_casts() -> Callable[[], None]:
    """Autocast has one cache for all threads, and a cast that one pass made without gradients would serve the other."""
    return torch.clear_autocast_cache


class _CancelledError(Exception):
    """Unwinds one pass after the other has failed."""


class _Pair:
    """The backward pass goes first, as it frees the memory that the forward pass takes."""

    def __init__(self, keepers: Sequence[Keeper], before_turn: Sequence[Callable[[], None]]) -> None:
        self._keepers, self._before_turn = keepers, before_turn
        initial = [keep() for keep in keepers]
        self._kept = [initial, initial]  # by side
        self._has_ended = [False, False]
        self._running = _BACKWARD
        self._changed = threading.Condition()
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
        finally:
            with self._changed:
                self._running = 1 - side
                self._changed.notify()

    def _wait(self, side: int) -> None:
        with self._changed:
            while self._running != side:
                try:
                    self._changed.wait()
                except BaseException as interrupt:  # After Ctrl-C, the other pass is still running, and must stop.
                    self.failures.append(interrupt)
        if self.failures:
            raise _CancelledError
        self.restore(side)


def _as_in_this_thread(backward: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """The device, the stream, autocast and dispatch modes belong to a thread, and a backward pass goes by them."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    dtype, modes = autocast_dtype(device), dispatch_modes()

    def run() -> None:
        torch.get_num_threads()  # Until torch is asked, a new thread's GEMMs take every core.
        with ExitStack() as contexts:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                contexts.enter_context(torch.cuda.stream(stream))
            if dtype is not None:
                contexts.enter_context(torch.autocast(device.type, dtype))
            contexts.enter_context(modes)
            # A pause in a GPU's one autograd thread would block any gradient that the forward pass takes.
            contexts.enter_context(torch.autograd.set_multithreading_enabled(False))
            backward()

    return run
