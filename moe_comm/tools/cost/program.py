"""All that the printed code depends on, and how values are written in it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...pricing.model import Architecture
from .source import Source
from .stage import Stage
from .workload import Strategy, Training

#: Each rank's experts, by the name of their layer.
ExpertMaps = Mapping[str, Sequence[Sequence[int]]]


@dataclass(frozen=True, kw_only=True)
class Program:
    """A job in one layout.

    Attributes:
        source: Where the code gets the model from, or None if the user builds it.
        dispatch: The arguments of `DispatchConfig`.
    """

    stage: Stage
    source: Source | None
    dispatch: Mapping[str, object]
    placement: ExpertMaps
    trains_routers: bool

    @property
    def layout(self) -> Strategy:
        return self.stage.layout

    @property
    def training(self) -> Training:
        return self.stage.job.training

    @property
    def trains(self) -> bool:
        return self.stage.job.trains

    @property
    def architecture(self) -> Architecture:
        assert self.source is not None
        return self.source.architecture

    @property
    def weights(self) -> str:
        """The precision in which the model is loaded."""
        return self.training.weights if self.trains else self.training.dtype

    @property
    def is_mixed(self) -> bool:
        return self.trains and self.training.is_mixed


def literal(text: str) -> str:
    """Quotes a path or a name, so that it stays text both in Python and on a terminal."""
    return json.dumps(text) if text.isascii() else ascii(text)


def call(start: str, arguments: Sequence[str], end: str = ")") -> list[str]:
    """Returns the lines of a call: one if that is short, and otherwise one for each argument."""
    line = f"{start}{', '.join(arguments)}{end}"
    if len(line) <= 100:
        return [line]
    return [start, *(f"    {argument}," for argument in arguments), end]
