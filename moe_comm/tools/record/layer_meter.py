"""What the recorder puts into each layer, to count its tokens and its bytes and to mark its phases."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from ..._compat.autograd import is_in_backward, is_recomputing, is_reentrant_first_pass
from ..._compat.modes import unseen_by_modes
from ...comm.activity import Activity
from ...comm.groups import Group
from ...dispatch.plan import Plan
from ...dispatch.wire import Wire
from ...kernels import Buckets, select_kernels
from ...layer.base import ExpertLayer
from ...layer.interleaving import is_paired
from ..traces.records import Phase
from .stopwatch import Stopwatch

_PLACE = {activity: int(Phase[activity.name]) for activity in Activity}
_AFTER_A_PHASE = int(Phase.BETWEEN_LAYERS), int(Phase.OTHER)  # outside the layer, and inside it
_MOST_PENDING = 64
COUNTED = ("load", "kept", "work", "padding")  # on the device


class LayerMeter:
    """One layer's `Meter`. It adds to `figures`, its part of the open record, and to `counts` on the device."""

    figures: Any
    counts: Sequence[Tensor]

    def __init__(
        self,
        number: int,
        layer: ExpertLayer,
        group: Sequence[int],
        stopwatch: Stopwatch,
        sample: Callable[[int, Tensor, Tensor], None],
    ) -> None:
        self.number, self._layer, self._stopwatch, self._sample = number, layer, stopwatch, sample
        self._group, self._places = group, dict[tuple[int, ...], np.ndarray]()
        self._sent: list[tuple[Activity, Group, Sequence[int], int]] = []
        self._in_flight = 0
        self._is_inside = [False, False]  # for a forward and a backward pass, which may take turns

    def entered(self) -> None:
        is_backward = is_in_backward()
        self._is_inside[is_backward] = True
        self._stopwatch.enter(self.number, is_backward)

    def left(self) -> None:
        self._is_inside[is_in_backward()] = False
        self.mark()

    def mark(self, phase: int | None = None) -> None:
        """Notes that `phase` begins. With no phase, it notes that one has just ended."""
        is_backward = is_in_backward()
        if phase is None:
            phase = _AFTER_A_PHASE[self._is_inside[is_backward]]
        self._stopwatch.mark(self.number, phase, is_backward)

    def planned(self, plan: Plan, wire: Wire, ids: Tensor, kept: Tensor) -> None:
        figures, layout, tokens = self.figures, self._layer.layout, len(ids)
        if is_recomputing():
            figures["recomputed"] += 1
            return
        figures["calls"] += 1
        if is_paired():
            figures["interleaved"] += 1
        if any(plan.needs) or is_reentrant_first_pass():
            figures["trained"] += 1
            figures["trained_tokens"] += tokens
        if plan.needs.tokens or is_reentrant_first_pass():
            figures["returned"] += 1
        figures["tokens"] += tokens
        figures["longest"] = max(figures["longest"], tokens)
        figures["top_k"], figures["hidden"], figures["itemsize"] = wire.top_k, wire.hidden, wire.dtype.itemsize
        if plan.lending is not None:
            figures["moved"] += np.array(plan.lending.moved, np.int32)
            np.add.at(figures["lent"], [layout.local_experts[expert] for expert in plan.lending.lent], 1)
        if tokens:
            with unseen_by_modes():
                self._count(ids, kept)

    def _count(self, ids: Tensor, kept: Tensor) -> None:
        layout, tokens = self._layer.layout, len(ids)

        def count(ids: Tensor, width: int, buckets: int) -> Tensor:
            kernels = select_kernels(layout.config.kernels, ids.device)
            return kernels.count(ids, Buckets(0, width, buckets), tokens, 1)[0, 1].to(self.counts[0].device)

        ids, experts = ids.int().contiguous(), layout.num_experts
        load = served = count(ids, 1, experts)
        if layout.config.capacity_factor is not None:
            served = count(ids.masked_fill(kept < 0, -1), 1, experts)
        work = count(kept, layout.experts_per_rank, layout.ranks)
        for total, part in zip(self.counts, (load, served, work), strict=False):
            total[: len(part)].add_(part)
        self._sample(self.number, ids, load)

    def padded(self, index: Tensor) -> None:
        with unseen_by_modes():
            self.counts[-1].add_((index < 0).sum().to(self.counts[0].device))

    def started(self, activity: Activity, group: Group, send: Sequence[int], row_bytes: int) -> None:
        self._sent.append((activity, group, tuple(send), row_bytes))
        if len(self._sent) > _MOST_PENDING:
            self.add_up()
        if not self._in_flight:
            self._stopwatch.start_flight(self.number)
        self._in_flight += 1

    def add_up(self) -> None:
        """Moves the exchanges so far into `figures`. Doing that at each one's start would delay the next launch."""
        rows, size = self.figures["rows"], self.figures["bytes"]
        for activity, group, send, row_bytes in self._sent:
            if (places := self._places.get(group.ranks)) is None:
                places = self._places[group.ranks] = np.array([self._group.index(rank) for rank in group.ranks])
            sent = np.zeros(len(self._group), np.uint64)
            sent[places] = send
            sent[places[group.rank]] = 0
            rows[_PLACE[activity]] += sent
            size[_PLACE[activity]] += sent * np.uint64(row_bytes)
        self._sent.clear()

    def finished(self) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self._stopwatch.end_flight(self.number, is_in_backward())

    def timing(self, activity: Activity) -> AbstractContextManager:
        return _Timing(self, _PLACE[activity])


class _Timing(AbstractContextManager):
    def __init__(self, meter: LayerMeter, phase: int) -> None:
        self._meter, self._phase = meter, phase

    def __enter__(self) -> None:
        self._meter.mark(self._phase)

    def __exit__(self, *exception: object) -> None:
        self._meter.mark()
