"""Cuts a rank's steps into spans with no gap or overlap, so that every moment has one owner."""

import time
from typing import Any

import numpy as np

from ..traces.records import MOST_SPANS, SPAN, Phase
from .clock import Clock

_PHASES = len(Phase)
_MOST_PENDING = 2048  # A step can be of any length, and memory must not follow it.


class Step:
    """The times of one step, which go into `record` once the device has reached them."""

    def __init__(self, record: np.ndarray, keeps_spans: bool) -> None:
        self.record = record
        self._room = MOST_SPANS if keeps_spans else 0
        self._spans = bytearray()
        if keeps_spans:
            record["timeline"]["started"] = time.time()

    def add(self, seconds: np.ndarray, rows: list[int], marks: int) -> None:
        """Adds some spans to the record, and to its timeline while that has room.

        `rows` has five numbers for each: a layer, a phase, whether in backward, and its two ends as places in
        `seconds`. The first `marks` spans follow each other, and the rest are exchanges in flight.
        """
        layer, phase, is_backward, first, last = np.fromiter(rows, np.intp, len(rows)).reshape(-1, 5).T
        start, end = seconds[first], seconds[last]
        record = self.record[0]
        layers = record["layers"]["seconds"]
        totals = np.bincount(layer * _PHASES + phase, end - start, len(layers) * _PHASES).reshape(-1, _PHASES)
        layers += totals[:, : Phase.BEFORE_LAYERS]
        record["outside"] += totals[:, Phase.BEFORE_LAYERS :].sum(0)
        record["seconds"] += end[marks - 1] - start[0]
        if self._room:
            spans = np.empty(len(layer), SPAN)
            for name, values in zip(SPAN.names or (), (start, end, layer, phase, is_backward), strict=True):
                spans[name] = values
            if len(spans) > self._room:
                spans = np.sort(spans, order="start")[: self._room]
            self._spans += spans.tobytes()
            self._room -= len(spans)

    @property
    def spans(self) -> np.ndarray:
        return np.frombuffer(self._spans, SPAN)


class Stopwatch:
    """Times a rank's phases. While the model runs it only notes moments, and it adds up many of them at once."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._now = clock.now
        self._first_layer: int | None = None
        self._in_flight_since: dict[int, Any] = {}

    def start(self, step: Step) -> None:
        self._step = step
        self._origin = self._now()
        self._follows_forward = False
        self._moments: list[Any] = [self._origin]
        # These are plain tuples, since they are made inside the layer's passes. Each begins with a layer's number.
        self._marks: list[tuple[int, int, bool]] = [(0, Phase.BETWEEN_LAYERS, False)]
        self._flights: list[tuple[int, bool, Any, Any]] = []

    def mark(self, layer: int, phase: int, is_backward: bool) -> None:
        """Starts a span, which lasts until the next mark."""
        self._moments.append(self._now())
        self._marks.append((layer, phase, is_backward))
        if len(self._marks) > _MOST_PENDING:
            self._hand_in()

    def enter(self, layer: int, is_backward: bool) -> None:
        """Marks the way into a layer. The time before it was outside, even if a paired pass had paused inside one."""
        if self._first_layer is None:
            self._first_layer = layer
        # A forward pass that follows another is no new batch, but the next token of a generation, or it follows a
        # backward pass that was not seen.
        starts_batch = layer == self._first_layer and not (is_backward or self._follows_forward)
        self._follows_forward = not is_backward
        self._marks[-1] = (layer, Phase.BEFORE_LAYERS if starts_batch else Phase.BETWEEN_LAYERS, is_backward)
        self.mark(layer, Phase.OTHER, is_backward)

    def start_flight(self, layer: int) -> None:
        self._in_flight_since[layer] = self._now()

    def end_flight(self, layer: int, is_backward: bool) -> None:
        self._flights.append((layer, is_backward, self._in_flight_since.pop(layer), self._now()))

    def stop(self) -> None:
        self._marks[-1] = (0, Phase.AFTER_LAYERS, False)
        self._moments.append(self._now())
        self._marks.append(self._marks[-1])
        self._hand_in()

    def _hand_in(self) -> None:
        """Gives the step every span that has ended, which is all but that of the last mark."""
        step = self._step
        moments, marks = self._moments, self._marks[:-1]
        rows = [number for place, mark in enumerate(marks) for number in (*mark, place, place + 1)]
        self._moments, self._marks = moments[-1:], self._marks[-1:]
        for layer, is_backward, start, end in self._flights:
            rows += layer, Phase.IN_FLIGHT, is_backward, len(moments), len(moments) + 1
            moments += start, end
        self._flights.clear()
        self._clock.when_reached(lambda seconds: step.add(seconds, rows, len(marks)), self._origin, moments)
