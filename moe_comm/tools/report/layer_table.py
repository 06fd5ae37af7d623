"""The report's table of layers. Its bytes and times add up to those of a step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._util.rounding import adding_up
from ..._util.units import format_size
from ..traces.figures import ratio
from ..traces.labels import DURATION_DIGITS, counted, duration, over_mean, short_names, small_share
from .findings import lending_shows
from .verdict import Verdict

_LAYERS_SHOWN = 8
_SIZE_DIGITS = 4  # as `format_size` shows


class LayerTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]  # Each begins with its label.


class _Amount(NamedTuple):
    """A column that adds up."""

    by_layer: np.ndarray
    digits: int
    show: Callable[[float], str]
    after_layers: float = 0


def layer_table(verdict: Verdict) -> LayerTable:
    """Returns the slowest or least even layers, without the columns that would say nothing."""
    summary = verdict.summary
    names = short_names(summary.names)
    times = {} if verdict.times is None or verdict.routes_only else verdict.times.by_layer()
    severity = np.sum(list(times.values()), 0) if times else summary.imbalance("busiest_expert")
    shown = np.sort(np.argsort(-severity, kind="stable")[:_LAYERS_SHOWN])
    hidden = len(names) - len(shown)
    caption = ""
    if hidden:
        caption = (
            f"These are the {len(shown)} {'slowest' if times else 'least even'} layers. --json and --html have all."
        )

    amounts = _amounts(verdict, times)
    columns = {title: [show(value) for value in values[shown]] for title, (values, show) in _ratios(verdict).items()}
    labels = [names[layer] for layer in shown]
    has_after = any(amount.after_layers for amount in amounts.values())
    if amounts and hidden:
        labels.append(counted(hidden, "other layer"))
    if has_after:
        labels.append("averaging gradients")
    has_sum = bool(amounts) and len(labels) > 1
    for title, amount in amounts.items():
        values = amount.by_layer[shown].tolist()
        if hidden:
            values.append(np.delete(amount.by_layer, shown).sum())
        if has_after:
            values.append(amount.after_layers)
        rounded = adding_up(values, amount.digits)
        columns[title] = [amount.show(value) for value in ([*rounded, sum(rounded)] if has_sum else rounded)]
    if has_sum:
        labels.append("in all")
    cells = [column + [""] * (len(labels) - len(column)) for column in columns.values()]
    return LayerTable(caption, list(columns), [list(row) for row in zip(labels, *cells, strict=True)])


def _ratios(verdict: Verdict) -> dict[str, tuple[np.ndarray, Callable[[float], str]]]:
    summary, totals = verdict.summary, verdict.summary.totals
    columns: dict[str, tuple[np.ndarray, Callable[[float], str]]] = {}
    columns["busiest expert"] = summary.imbalance("busiest_expert"), over_mean
    if summary.sent_by_layer.any():
        columns["busiest rank"] = summary.imbalance("busiest_rank"), over_mean
    if lending_shows(summary):
        columns["before lending"] = summary.imbalance("busiest_rank_before"), over_mean
    columns["dropped"] = ratio(totals["dropped"].sum(1), totals["choices"].sum(1)), small_share
    return {title: column for title, column in columns.items() if column[0].any()}


def _amounts(verdict: Verdict, times: dict[str, np.ndarray]) -> dict[str, _Amount]:
    summary, totals = verdict.summary, verdict.summary.totals
    sent = ratio(totals["inter_node_bytes"] + totals["intra_node_bytes"], summary.steps).sum(1)
    columns = {"sent": _Amount(sent, _SIZE_DIGITS, format_size)}
    columns |= {name: _Amount(seconds, DURATION_DIGITS, duration) for name, seconds in times.items()}
    if verdict.times is not None and times:
        # Replicas also wait for each other at the end of the step, in no layer.
        waiting = verdict.times.mean("waiting")
        for_replicas = waiting - times["waiting"].sum()
        if for_replicas > 1e-6 * verdict.seconds:
            columns["waiting"] = columns["waiting"]._replace(after_layers=for_replicas)
    return {title: amount for title, amount in columns.items() if amount.by_layer.any() or amount.after_layers}
