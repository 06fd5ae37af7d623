"""How ranks compare their reports during training, without a collective that a missing rank would hang.

Each rank leaves its report in the process group's key-value store. The last to arrive judges them all, and the others
wait for its verdict. A rank that has waited too long calls the meeting off, for everyone.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ..comm.groups import Group

T = TypeVar("T")

_WAIT_SECONDS = 10.0
#: After so many meetings in a row were called off, the ranks evidently do not train together, and stop trying.
_MOST_MISSED = 3
_ALL_IS_WELL, _CALLED_OFF = "all is well", "called off"


class Meetings:
    """The meetings of one group about one model."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._missed = 0
        self._latest: str | None = None  # the key of the latest meeting

    def hold(self, name: str, report: T, judge: Callable[[list[T]], str | None]) -> str | None:
        """Returns what `judge` finds in all members' reports, or None on every member if some do not come."""
        if self._group.size == 1:
            return judge([report])
        if self._missed >= _MOST_MISSED:
            return None
        process_group: Any = self._group.process_group
        store, key = process_group.get_group_store(), f"moe_comm audit {name}"
        try:
            store.set(f"{key} {self._group.rank}", pickle.dumps(report))
            if store.add(f"{key} arrived", 1) == self._group.size:
                self._judge(store, key, judge)
            verdict = _wait_for_verdict(store, key)
        except dist.DistError:  # The rank that serves the store may have finished, and left.
            verdict = _CALLED_OFF
        self._latest = key
        self._missed = self._missed + 1 if verdict == _CALLED_OFF else 0
        return None if verdict in (_ALL_IS_WELL, _CALLED_OFF) else verdict

    def _judge(self, store: Any, key: str, judge: Callable[[list[T]], str | None]) -> None:
        used = [f"{key} {rank}" for rank in range(self._group.size)]
        reports = [pickle.loads(report) for report in store.multi_get(used)]
        store.compare_set(key, "", judge(reports) or _ALL_IS_WELL)
        used.append(f"{key} arrived")
        if self._latest is not None:  # Every member has come to this meeting, so all have read the last verdict.
            used.append(self._latest)
        for old in used:
            store.delete_key(old)


def _wait_for_verdict(store: Any, key: str) -> str:
    """It polls, since a store's own wait logs its timeout as a failure."""
    began = time.monotonic()
    while not store.check([key]) and (waited := time.monotonic() - began) < _WAIT_SECONDS:
        time.sleep(1e-4 + waited / 4)
    return store.compare_set(key, "", _CALLED_OFF).decode()
