"""Waits for all ranks of the job, and tells one that is late from one that has gone on and will never come.

No time limit can tell those apart, and a rank that is blocked in a collective cannot be asked by another collective. So
each rank has a thread that answers through the job's store. A waiting rank asks the next one how far it has come. If
that rank is blocked in something that this one has yet to start, each is waiting for the other.

A roll call uses no process group, so the job is still in step after one has failed.
"""

import atexit
import json
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .._compat.process_groups import default_collectives, default_timeout
from .groups import Group, world_group

_LISTENS_EVERY = 1.0  # in seconds, as are the next three
_ASKS_AFTER = 1.0
_SILENT_AFTER = 6.0
_LONGEST_NAP = 0.1
_ARRIVALS = "arrivals"

_locksteps: dict[str, weakref.ref[Any]] = {}  # by the name of the process group


def answer_for(group: Group, lockstep: Any) -> None:
    """Has this rank answer roll calls from now on, and say in them how many checks `lockstep` has begun."""
    assert group.process_group is not None
    _locksteps[group.process_group.group_name] = weakref.ref(lockstep)
    world = world_group()
    if world.state.listener is None:
        world.state.listener = _Listener(world)


def wait_for_all_ranks() -> str | None:
    """Returns None once all ranks have called it, or else says which rank has gone on without doing so.

    It also returns None if a rank does not answer, so the caller's next collective finds out whether that one has died.
    """
    world = world_group()
    if world.size == 1 or "fake" in world.backends:
        return None
    state, store = world.state, _store()
    state.roll_calls += 1
    store.add(_ARRIVALS, 1)
    try:
        problem = _wait(world, store, state.roll_calls)
    except KeyboardInterrupt:
        _withdraw(world, store)
        raise
    if problem is not None:
        _withdraw(world, store)
    return problem


def _withdraw(world: Group, store: dist.Store) -> None:
    store.add(_ARRIVALS, -1)
    world.state.roll_calls -= 1


def _wait(world: Group, store: dist.Store, number: int) -> str | None:
    following = (world.rank + 1) % world.size
    began = asked_at = time.monotonic()
    question = None
    while store.add(_ARRIVALS, 0) < number * world.size:
        now = time.monotonic()
        if now - began > default_timeout().total_seconds():
            return "not all ranks have arrived within the process group's timeout"
        if question is None:
            if now - asked_at > _ASKS_AFTER:
                question, asked_at = store.add(f"question {following}", 1), now
        elif (answer := _answer_of(following, question, store)) is not None:
            question = None
            if answer["roll calls"] < number and (place := _place_ahead(answer)):
                return f"rank {following} has gone on, and waits for rank {world.rank} in {place}"
        elif now - asked_at > _SILENT_AFTER:
            break
        time.sleep(min((now - began) / 10, _LONGEST_NAP))
    return None


def _answer_of(rank: int, question: int, store: dist.Store) -> dict[str, Any] | None:
    if not store.check([f"answer {rank}"]):
        return None
    answer = json.loads(store.get(f"answer {rank}"))
    return answer if answer["question"] == question else None


def _place_ahead(answer: dict[str, Any]) -> str | None:
    """Names what the rank that gave `answer` has begun, and cannot finish without this rank."""
    if any(answer["checks"].get(name, 0) > begun for name, begun in _checks().items()):
        return "a pass of the model"
    begun = default_collectives(only_unfinished=False)
    if any(number > begun.get(backend, 0) for backend, number in answer["unfinished"].items()):
        return "a barrier or another collective"
    return None


def _checks() -> dict[str, int]:
    alive = {name: reference() for name, reference in _locksteps.copy().items()}
    return {name: lockstep.tag for name, lockstep in alive.items() if lockstep is not None and lockstep.is_on}


def _store() -> dist.Store:
    world: Any = dist.group.WORLD
    return dist.PrefixStore("moe_comm roll call", world.get_group_store())


class _Listener:
    """The thread that answers. It holds neither the default group nor its store, and ends when those do."""

    def __init__(self, world: Group) -> None:
        self._rank, self._state = world.rank, world.state
        self._world = weakref.ref(world.process_group)
        self._answered = 0
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="moe_comm roll call", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        self._is_over.set()
        self._thread.join(_SILENT_AFTER)

    def _listen(self) -> None:
        # The group may be destroyed at any moment, and the store goes with the rank that serves it.
        with suppress(AttributeError, RuntimeError, ValueError):
            while not self._is_over.wait(_LISTENS_EVERY) and dist.is_initialized():
                if dist.group.WORLD is not self._world():
                    return
                self._answer(_store())

    def _answer(self, store: dist.Store) -> None:
        key = f"question {self._rank}"
        if not store.check([key]) or (question := int(store.get(key))) == self._answered:
            return
        answer = {"question": question, "checks": _checks(), "unfinished": default_collectives(only_unfinished=True)}
        # This is read last, since a rank that has passed the roll call may well be ahead.
        answer["roll calls"] = self._state.roll_calls
        store.set(f"answer {self._rank}", json.dumps(answer))
        self._answered = question
