"""Two runs side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._util.units import format_size
from ..traces.figures import ratio
from ..traces.labels import PART_LABELS, duration
from .step_times import OUTSIDE
from .verdict import Verdict

_SAME_TOKENS = 0.02


class _Figure(NamedTuple):
    label: str
    value: float
    show: Callable[[float], str]


class Row(NamedTuple):
    name: str
    label: str
    a: float
    b: float
    show: Callable[[float], str]

    @property
    def cells(self) -> list[str]:
        change = f"{self.b / self.a - 1:+.0%}" if self.a else "new"
        return [self.label, self.show(self.a), self.show(self.b), change]


class Comparison:
    """The figures of two runs, in the rows that both traces can fill."""

    def __init__(self, a: Verdict, b: Verdict) -> None:
        self.a, self.b = a, b
        in_a, in_b = _figures(a, b), _figures(b, a)
        self.rows = [
            Row(name, figure.label, a=figure.value, b=in_b[name].value, show=figure.show)
            for name, figure in in_a.items()
            if name in in_b and (figure.value or in_b[name].value)
        ]

    @property
    def headline(self) -> str:
        a, b = self.a, self.b
        if not (a.seconds and b.seconds):
            return "Only the routes can be compared, since a trace has no times."
        text = f"A typical step takes {duration(a.seconds)} in A and {duration(b.seconds)} in B"
        tokens = next((row for row in self.rows if row.name == "tokens"), None)
        if tokens and abs(tokens.b - tokens.a) > _SAME_TOKENS * tokens.a:
            speed = ratio(tokens.b / b.seconds, tokens.a / a.seconds)
            return f"{text}, but the steps differ in size. B does {speed:.2f}x as many tokens in a second."
        if abs(b.seconds - a.seconds) <= max(_spread(a), _spread(b), 0.01 * a.seconds):
            return f"{text}, which is within the variation from step to step."
        sign = np.sign(b.seconds - a.seconds)
        if sign < 0:
            text += f", so B is {a.seconds / b.seconds:.2f}x as fast."
        else:
            text += f", so B takes {b.seconds / a.seconds:.2f}x as long."
        if parts := [row for row in self.rows if row.name in PART_LABELS]:
            most = max(parts, key=lambda row: sign * (row.b - row.a))
            text += f' The largest change is in "{most.label}", from {duration(most.a)} to {duration(most.b)}.'
        return text

    def as_dict(self) -> dict[str, Any]:
        return {"headline": self.headline, "figures": {row.name: {"a": row.a, "b": row.b} for row in self.rows}}


def _spread(verdict: Verdict) -> float:
    """Returns half the distance between the quartiles of the typical steps."""
    return float(np.ptp(np.quantile(verdict.summary.step_seconds[verdict.kinds.typical], [0.25, 0.75]))) / 2


def _figures(verdict: Verdict, other: Verdict) -> dict[str, _Figure]:
    """Returns one run's figures, with its time cut into no finer parts than the `other` run can tell apart."""
    summary, times = verdict.summary, verdict.times
    over_mean = "{:.2f}x".format
    found = {}
    if times is not None:
        found["step"] = _Figure("Typical step", verdict.seconds, duration)
        pieces = verdict.pieces
        if "outside" in other.pieces and not verdict.routes_only:  # An earlier version counts "other" as outside too.
            pieces = {**other.pieces, "outside": (*OUTSIDE, "other"), "other": ()}
        found |= {name: _Figure(PART_LABELS[name], times.mean(*parts), duration) for name, parts in pieces.items()}
    if summary.totals["tokens"].any() and summary.recorded.all():
        tokens = float(ratio(summary.totals["tokens"], summary.steps).sum(1).max())
        found["tokens"] = _Figure("Tokens in a step", tokens, "{:,.0f}".format)
    if times is not None and not verdict.routes_only and summary.recorded.all():
        for name, label in (("inter_node_bytes", "Sent between nodes"), ("intra_node_bytes", "Sent inside nodes")):
            found[name] = _Figure(label, summary.per_step(name), format_size)
        busiest_rank = summary.imbalance("busiest_rank").max()
        found["busiest_rank"] = _Figure("Busiest rank over the mean", busiest_rank, over_mean)
    busiest_expert = summary.imbalance("busiest_expert").max()
    found["busiest_expert"] = _Figure("Busiest expert over the mean", busiest_expert, over_mean)
    dropped = ratio(summary.totals["dropped"].sum(), summary.totals["choices"].sum())
    found["dropped_share"] = _Figure("Choices dropped", float(dropped), "{:.2%}".format)
    return found
