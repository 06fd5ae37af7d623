"""Two runs side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._util.rounding import adding_up
from ..._util.units import format_size
from ..traces.figures import ratio
from ..traces.labels import DURATION_DIGITS, PART_LABELS, duration, over_mean, small_share
from .step_times import OUTSIDE
from .verdict import Verdict

_SAME_TOKENS = 0.02


class _Figure(NamedTuple):
    label: str
    value: float
    text: str


class Row(NamedTuple):
    name: str
    label: str
    a: float
    b: float
    a_text: str
    b_text: str

    @property
    def cells(self) -> list[str]:
        change = f"{self.b / self.a - 1:+.0%}" if self.a else "new"
        is_the_same = self.a_text == self.b_text or change[1:] == "0%"
        return [self.label, self.a_text, self.b_text, "" if is_the_same else change]


class Comparison:
    """The figures of two runs, in the rows that both traces can fill."""

    def __init__(self, a: Verdict, b: Verdict) -> None:
        self.a, self.b = a, b
        in_a, in_b = _figures(a, b), _figures(b, a)
        self.rows = [
            Row(name, figure.label, a=figure.value, b=in_b[name].value, a_text=figure.text, b_text=in_b[name].text)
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
            if most.a_text != most.b_text:
                text += f' The largest change is in "{most.label}", from {most.a_text} to {most.b_text}.'
        return text

    def as_dict(self) -> dict[str, Any]:
        return {"headline": self.headline, "figures": {row.name: {"a": row.a, "b": row.b} for row in self.rows}}


def _spread(verdict: Verdict) -> float:
    """Returns half the distance between the quartiles of the typical steps."""
    return float(np.ptp(np.quantile(verdict.summary.step_seconds[verdict.kinds.typical], [0.25, 0.75]))) / 2


def _common_pieces(a: Verdict, b: Verdict) -> dict[str, tuple[str, ...]]:
    """Returns the parts of a step that both traces can tell apart, each with those of `PARTS` that make it up."""
    for verdict in (a, b):
        if verdict.routes_only:
            return verdict.pieces
    for verdict in (a, b):
        if "outside" in verdict.pieces:  # An earlier version counts "other" as outside too.
            return {**verdict.pieces, "outside": (*OUTSIDE, "other"), "other": ()}
    return a.pieces


def _figures(verdict: Verdict, other: Verdict) -> dict[str, _Figure]:
    """Returns one run's figures, with its time cut into no finer parts than the `other` run can tell apart."""
    summary, times = verdict.summary, verdict.times
    found = {}

    def add(name: str, label: str, value: float, show: Callable[[float], str]) -> None:
        found[name] = _Figure(label, float(value), show(value))

    if times is not None:
        add("step", "Typical step", verdict.seconds, duration)
        seconds = {name: times.mean(*parts) for name, parts in _common_pieces(verdict, other).items()}
        for name, rounded in zip(seconds, adding_up(list(seconds.values()), DURATION_DIGITS), strict=True):
            found[name] = _Figure(PART_LABELS[name], seconds[name], duration(rounded))
    if summary.totals["tokens"].any() and summary.recorded.all():
        tokens = ratio(summary.totals["tokens"], summary.steps).sum(1).max()
        add("tokens", "Tokens in a step", tokens, "{:,.0f}".format)
    if times is not None and not verdict.routes_only and summary.recorded.all():
        for name, label in (("inter_node_bytes", "Sent between nodes"), ("intra_node_bytes", "Sent inside nodes")):
            add(name, label, summary.per_step(name), format_size)
        if any(len(header.group) > 1 for run in (verdict, other) for header in run.summary.trace.headers):
            add("busiest_rank", "Busiest rank over the mean", summary.imbalance("busiest_rank").max(), over_mean)
    add("busiest_expert", "Busiest expert over the mean", summary.imbalance("busiest_expert").max(), over_mean)
    dropped = ratio(summary.totals["dropped"].sum(), summary.totals["choices"].sum())
    add("dropped_share", "Choices dropped", float(dropped), small_share)
    return found
