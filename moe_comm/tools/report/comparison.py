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
    """It has only the rows that both traces can fill."""

    def __init__(self, a: Verdict, b: Verdict) -> None:
        self.a, self.b = a, b
        first, second = (_figures(own, other) for own, other in ((a, b), (b, a)))
        self.rows = [
            Row(name, label, value, second[name][1], show)
            for name, (label, value, show) in first.items()
            if name in second and (value or second[name][1])
        ]

    @property
    def headline(self) -> str:
        a, b, rows = self.a, self.b, {row.name: row for row in self.rows}
        if not (a.seconds and b.seconds):
            return "Only the routes can be compared, since a trace has no times."
        text = f"A typical step takes {duration(a.seconds)} in A and {duration(b.seconds)} in B"
        tokens = rows.get("tokens")
        if tokens and abs(tokens.b - tokens.a) > _SAME_TOKENS * tokens.a:
            speed = ratio(tokens.b / b.seconds, tokens.a / a.seconds)
            return f"{text}, but the steps differ in size. B does {speed:.2f}x as many tokens in a second."
        if abs(b.seconds - a.seconds) <= max(_spread(a), _spread(b), 0.01 * a.seconds):
            return f"{text}, which is within the variation from step to step."
        sign = np.sign(b.seconds - a.seconds)
        text += (
            f", so B is {a.seconds / b.seconds:.2f}x as fast."
            if sign < 0
            else f", so B takes {b.seconds / a.seconds:.2f}x as long."
        )
        if parts := [row for row in self.rows if row.name in PART_LABELS]:
            most = max(parts, key=lambda row: sign * (row.b - row.a))
            text += f' The largest change is in "{most.label}", from {duration(most.a)} to {duration(most.b)}.'
        return text

    def as_dict(self) -> dict[str, Any]:
        return {"headline": self.headline, "figures": {row.name: {"a": row.a, "b": row.b} for row in self.rows}}


def _spread(verdict: Verdict) -> float:
    """Half the distance between the quartiles of the typical steps."""
    return float(np.ptp(np.quantile(verdict.summary.step_seconds[verdict.kinds.typical], [0.25, 0.75]))) / 2


def _figures(verdict: Verdict, other: Verdict) -> dict[str, tuple[str, float, Callable[[float], str]]]:
    summary, times = verdict.summary, verdict.times
    found: dict[str, tuple[str, float, Callable[[float], str]]] = {}
    if times is not None:
        found["step"] = ("Typical step", verdict.seconds, duration)
        pieces = verdict.pieces
        if "outside" in other.pieces and not verdict.routes_only:  # An earlier version counts "other" as outside too.
            pieces = {**other.pieces, "outside": (*OUTSIDE, "other"), "other": ()}
        found |= {name: (PART_LABELS[name], times.mean(*own), duration) for name, own in pieces.items()}
    if summary.totals["tokens"].any() and summary.recorded.all():
        tokens = float(ratio(summary.totals["tokens"], summary.steps).sum(1).max())
        found["tokens"] = ("Tokens in a step", tokens, "{:,.0f}".format)
    if times is not None and not verdict.routes_only and summary.recorded.all():
        for hop, label in (("inter", "Sent between nodes"), ("intra", "Sent inside nodes")):
            found[f"{hop}_node_bytes"] = (label, summary.per_step(f"{hop}_node_bytes"), format_size)
        found["busiest_rank"] = (
            "Busiest rank over the mean",
            summary.imbalance("busiest_rank").max(),
            "{:.2f}x".format,
        )
    found["busiest_expert"] = (
        "Busiest expert over the mean",
        summary.imbalance("busiest_expert").max(),
        "{:.2f}x".format,
    )
    dropped = ratio(summary.totals["dropped"].sum(), summary.totals["choices"].sum())
    return {**found, "dropped_share": ("Choices dropped", float(dropped), "{:.2%}".format)}
