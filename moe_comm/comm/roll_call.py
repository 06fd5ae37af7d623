"""Waits for the ranks of the job or of a group, and tells one that is late from one that has gone on for good.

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
    return RollCall("a checkpoint", world_group().ranks).wait()


class RollCall:
    """One meeting of `ranks`, of which this rank is one. Only meetings of the same `purpose` are matched."""

    def __init__(self, purpose: str, ranks: tuple[int, ...]) -> None:
        self._world = world_group()
        self._ranks = ranks
        self._name = f"{purpose}/{hash(ranks)}"
        self._counts = self._world.state.roll_calls
        self._number = self._counts.get(self._name, 0) + 1
        self._is_real = len(ranks) > 1 and self._world.size > max(ranks) and "fake" not in self._world.backends

    def wait(self, *, limit: float | None = None, silence: float | None = None, note: str | None = None) -> str | None:
        """Returns None once all have come, or else says why one is missing.

        Args:
            limit: The seconds to wait for a rank that is merely late. By default, it is the process group's timeout.
            silence: The seconds after which a rank that does not answer is missing. By default, it is taken to come.
            note: A text that the others can then read with `notes`.
        """
        if not self._is_real:
            return None
        store = _store()
        if note is not None:
            store.set(self._note_of(self._world.rank), json.dumps(note))
        self._counts[self._name] = self._number
        store.add(self._name, 1)
        try:
            problem = self._wait(store, default_timeout().total_seconds() if limit is None else limit, silence)
        except KeyboardInterrupt:
            self._withdraw(store)
            raise
        if problem is not None:
            self._withdraw(store)
        return problem

    def notes(self) -> list[str]:
        """Returns each rank's note, once all have come."""
        if not self._is_real:
            return []
        return [json.loads(note) for note in _store().multi_get([self._note_of(rank) for rank in self._ranks])]

    def _note_of(self, rank: int) -> str:
        """Two keys take turns, since a rank may come to the next meeting before all have read its note of this one."""
        return f"{self._name} note {rank} {self._number % 2}"

    def _withdraw(self, store: dist.Store) -> None:
        store.add(self._name, -1)
        self._counts[self._name] -= 1

    def _wait(self, store: dist.Store, limit: float, silence: float | None) -> str | None:
        rank, ranks = self._world.rank, self._ranks
        following = ranks[(ranks.index(rank) + 1) % len(ranks)]
        began = asked_at = time.monotonic()
        question = None
        while store.add(self._name, 0) < self._number * len(ranks):
            now = time.monotonic()
            if now - began > limit:
                return f"not all ranks have arrived within {limit:g} s"
            if question is None:
                if now - asked_at > _ASKS_AFTER:
                    question, asked_at = store.add(f"question {following}", 1), now
            elif (answer := _answer_of(following, question, store)) is not None:
                question = None
                if answer["roll calls"].get(self._name, 0) < self._number and (place := self._place_ahead(answer)):
                    return f"rank {following} has gone on, and waits for rank {rank} in {place}"
            elif now - asked_at > (_SILENT_AFTER if silence is None else silence):
                return None if silence is None else f"rank {following} has ended, or does not answer"
            time.sleep(min((now - began) / 10, _LONGEST_NAP))
        return None

    def _place_ahead(self, answer: dict[str, Any]) -> str | None:
        """Names what the rank that gave `answer` has begun, and cannot finish without this rank."""
        if any(answer["checks"].get(name, 0) > begun for name, begun in _checks().items()):
            return "a pass of the model"
        begun = default_collectives(only_unfinished=False)
        if any(number > begun.get(backend, 0) for backend, number in answer["unfinished"].items()):
            return "a barrier or another collective"
        for name, number in answer["roll calls"].items():
            purpose, _, members = name.partition("/")
            if number > self._counts.get(name, 0) and int(members) in (hash(self._ranks), hash(self._world.ranks)):
                return purpose
        return None


def _answer_of(rank: int, question: int, store: dist.Store) -> dict[str, Any] | None:
    if not store.check([f"answer {rank}"]):
        return None
    answer = json.loads(store.get(f"answer {rank}"))
    return answer if answer["question"] >= question else None  # A rank of another group may have asked since.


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
        answer["roll calls"] = self._state.roll_calls.copy()
        store.set(f"answer {self._rank}", json.dumps(answer))
        self._answered = question
