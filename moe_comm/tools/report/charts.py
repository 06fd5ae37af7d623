"""The page's charts, as Plotly's JSON. A chart that would have nothing to show is left out."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..traces.figures import ratio
from ..traces.labels import PART_LABELS, short_names
from ..traces.summary import Summary
from ..traces.trace import at_most
from .verdict import Verdict

#: Work in the layer is blue or green, its waits are warm, and what the trace cannot see into is grey.
PART_COLOURS = {
    "experts": "#2166ac",
    "other": "#7fcdbb",
    "transfer": "#d95f02",
    "waiting": "#f2b701",
    "before": "#6b7480",
    "between": "#d5d9de",
    "after": "#a3abb5",
    "outside": "#d5d9de",
    "unmeasured": "#d5d9de",
}
_BLUES = [[0, "#f4f7fb"], [0.5, "#6baed6"], [1, "#08306b"]]
_COLD_TO_HOT = [[0, "#4393c3"], [0.25, "#b5d7e8"], [0.5, "#f7f7f7"], [0.75, "#f4a582"], [1, "#b2182b"]]
_MOST_POINTS, _MOST_MATRIX_ROWS = 2000, 256
_ROW_PIXELS = 14


class Chart(NamedTuple):
    title: str
    caption: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    is_wide: bool = False
    legend: tuple[tuple[str, str], ...] = ()  # labels and colours, where Plotly draws none


def charts(verdict: Verdict) -> Iterator[Chart]:
    summary = verdict.summary
    yield from step_times({"": verdict})
    yield from _ranks(verdict)
    yield from _layers(verdict)
    yield from _loads(summary)
    yield from _balance(summary)
    yield from _drops(summary)
    yield from _matrix(summary)


def layer_labels(summary: Summary) -> list[str]:
    """Returns the layers' short names, escaped, since Plotly reads labels as markup."""
    return [html.escape(name, quote=False) for name in short_names(summary.names)]


def as_json(array: np.ndarray, digits: int = 3) -> list:
    """Returns rounded nested lists, with None for each value that is not finite."""
    return np.where(np.isfinite(array), np.round(array.astype(float), digits), None).tolist()  # type: ignore[call-overload]


def _counting(title: str, count: int) -> dict[str, Any]:
    """Returns an axis with ticks at whole numbers only."""
    return {"title": {"text": title}, "showgrid": False, **({"dtick": 1} if count <= 12 else {})}


def row_layout(labels: list[str]) -> dict[str, Any]:
    """Returns the layout of a heat map with one labelled row for each of `labels`, from the top down."""
    axis = {"tickvals": list(range(len(labels))), "ticktext": labels, "range": [len(labels) - 0.5, -0.5]}
    height = 70 + max(_ROW_PIXELS * len(labels), min(36 * len(labels), 220), 90)
    return {"height": height, "yaxis": {**axis, "tickfont": {"size": 11}, "showgrid": False}}


def step_times(runs: dict[str, Verdict]) -> Iterator[Chart]:
    data = []
    longest = 0.0
    typical = max(verdict.seconds for verdict in runs.values())
    for (name, verdict), colour in zip(runs.items(), ("#2166ac", "#1b9e77"), strict=False):
        seconds, kinds = verdict.summary.step_seconds, verdict.kinds
        longest = max(longest, seconds.max())
        for label, places, style in (
            ("typical", kinds.typical, {"mode": "lines+markers", "marker": {"color": colour, "size": 4}}),
            ("warm-up", kinds.warm_up, {"mode": "markers", "marker": {"color": "#f2b701", "size": 9}}),
            ("evaluation", kinds.evaluation, {"mode": "markers", "marker": {"color": "#a3abb5", "size": 6}}),
            ("outlier", kinds.outliers, {"mode": "markers", "marker": {"color": "#d62728", "size": 9, "symbol": "x"}}),
        ):
            if len(places) and np.count_nonzero(seconds) > 1:
                shown = places[at_most(_MOST_POINTS, places)]
                points = {"x": verdict.step_of(shown).tolist(), "y": as_json(1e3 * seconds[shown])}
                hover = "step %{x}: %{y:,.4r} ms<extra></extra>"
                data.append({**points, **style, "name": f"{name} {label}".strip(), "hovertemplate": hover})
    if data:
        is_log = bool(longest > 5 * typical)  # A long warm-up would flatten the rest.
        scale = {"type": "log", "dtick": "D2"} if is_log else {"rangemode": "tozero"}
        steps = max(len(verdict.summary.step_seconds) for verdict in runs.values())
        layout = {
            "xaxis": _counting("step", steps),
            "yaxis": {"title": {"text": "ms, log scale" if is_log else "ms"}, "tickformat": ",~r", **scale},
        }
        caption = "Warm-up and outlier steps play no part in the verdict."
        yield Chart("Step time over the run", caption, data, layout)


def _ranks(verdict: Verdict) -> Iterator[Chart]:
    times = verdict.times
    ranks = [header.rank for header in verdict.summary.trace.headers]
    if times is not None and len(ranks) > 1 and len(verdict.parts) > 1:
        data = [
            {
                "type": "bar",
                "name": part.label,
                "x": ranks,
                "y": as_json(1e3 * times.total(*verdict.pieces[part.name]).mean(0).filled(np.nan)),
                "marker": {"color": PART_COLOURS[part.name]},
                "hovertemplate": f"rank %{{x}}: %{{y:,.3r}} ms<extra>{part.label}</extra>",
            }
            for part in verdict.parts
        ]
        layout = {"barmode": "stack", "xaxis": _counting("rank", len(ranks)), "yaxis": {"title": {"text": "ms"}}}
        caption = "The colours are those of the verdict. A slow rank is one that hardly waits while the others do."
        yield Chart("A typical step on each rank", caption, data, {**layout, "showlegend": False})


def _loads(summary: Summary) -> Iterator[Chart]:
    if not summary.load.any():
        return
    over = summary.load_over_mean()
    over[(np.arange(over.shape[1]) >= summary.experts[:, None]) | ~summary.load.any(1, keepdims=True)] = np.nan
    # The scale ends at the hottest expert, so that mild skew shows, and an even load is not blown up into noise.
    most = float(np.clip(np.nanmax(over), 1.25, 8))
    coldest = f"{1 / most:.2g}x or less"
    hottest = f"{most:.3g}x or more" if np.nanmax(over) > most else f"{most:.3g}x"
    heat = {
        "type": "heatmap",
        "z": as_json(np.log(np.clip(over, 1 / most, most)) / np.log(most)),
        "zmin": -1,
        "zmax": 1,
        "colorscale": _COLD_TO_HOT,
        "customdata": as_json(over, 2),
        "hovertemplate": "%{y}, expert %{x}: %{customdata}x the mean<extra></extra>",
        "colorbar": {"tickvals": [-1, 0, 1], "ticktext": [coldest, "mean", hottest], "thickness": 12},
    }
    layout = {**row_layout(layer_labels(summary)), "xaxis": _counting("expert", over.shape[1])}
    caption = "Red experts are chosen more often than their layer's mean."
    yield Chart("Load on each expert", caption, [heat], layout, is_wide=True)


def _worst_layer(summary: Summary, name: str, values: np.ndarray, colour: str) -> dict[str, Any]:
    """Returns the line of the largest value in each period, of `values` that are [period, layer]."""
    return {
        "name": name,
        "x": summary.period_starts.tolist(),
        "y": as_json(np.where(summary.over_time["choices"].any(1), values.max(1), np.nan), 5),
        "text": np.array(layer_labels(summary))[values.argmax(1)].tolist(),
        "mode": "lines",
        "line": {"color": colour},
        "hovertemplate": "step %{x}: %{y} in %{text}<extra></extra>",
    }


def _balance(summary: Summary) -> Iterator[Chart]:
    series = summary.over_time
    steps = len(summary.period_starts)
    if steps > 1 and summary.load.any():
        busiest = ratio(series["busiest_expert"], series["choices"])
        data = [_worst_layer(summary, "busiest expert", busiest, "#b2182b")]
        if len(summary.names) > 1:
            usual = {"y": as_json(np.median(busiest, 1)), "hovertemplate": "step %{x}: %{y}<extra></extra>"}
            data.append(
                {**data[0], **usual, "name": "in the median layer", "line": {"color": "#b2182b", "dash": "dot"}}
            )
        if any(len(header.group) > 1 for header in summary.trace.headers):
            data.append(_worst_layer(summary, "busiest rank", ratio(series["busiest_rank"], series["kept"]), "#2166ac"))
        axis = {"ticksuffix": "x", "hoverformat": ".2f", "rangemode": "tozero"}
        layout = {"xaxis": _counting("step", steps), "yaxis": axis, "showlegend": True}
        yield Chart("Balance over the run", "Load over the mean, in each step's worst layer. 1x is even.", data, layout)


def _drops(summary: Summary) -> Iterator[Chart]:
    choices = summary.over_time["choices"]
    dropped = choices - summary.over_time["kept"]
    steps = len(summary.period_starts)
    if steps > 1 and dropped.any():
        data = [_worst_layer(summary, "dropped", ratio(dropped, choices), "#d95f02")]
        layout = {"xaxis": _counting("step", steps), "yaxis": {"tickformat": ".1%", "rangemode": "tozero"}}
        caption = "The share of choices that found their expert full, in each step's worst layer."
        yield Chart("Drops over the run", caption, data, layout)


def _matrix(summary: Summary) -> Iterator[Chart]:
    if not summary.sent_by_layer.any():
        return
    sent = summary.byte_matrix() / summary.steps.max()
    unit = "rank"
    borders = np.flatnonzero(np.diff(summary.nodes)) + 1
    if len(sent) > _MOST_MATRIX_ROWS:
        starts = np.r_[0, borders]
        sent = np.add.reduceat(np.add.reduceat(sent, starts), starts, 1)
        unit = "node"
        borders = borders[:0]
    heat = {
        "type": "heatmap",
        "z": as_json(sent, 0),
        "zmin": 0,
        "colorscale": _BLUES,
        "hovertemplate": f"{unit} %{{y}} to {unit} %{{x}}: %{{z:.3s}}B<extra></extra>",
        "colorbar": {"tickformat": "~s", "ticksuffix": "B", "thickness": 12},
    }
    line = {"type": "line", "line": {"color": "#f58518", "width": 1}}
    shapes = []
    for border in (borders - 0.5).tolist():
        shapes.append({**line, "x0": border, "x1": border, "y0": -0.5, "y1": len(sent) - 0.5})
        shapes.append({**line, "y0": border, "y1": border, "x0": -0.5, "x1": len(sent) - 0.5})
    square = {"range": [len(sent) - 0.5, -0.5], "scaleanchor": "x", "constrain": "domain"}
    layout = {
        "shapes": shapes,
        "height": 440 if len(sent) > 16 else 300,
        "xaxis": {**_counting(f"to {unit}", len(sent)), "constrain": "domain"},
        "yaxis": {**_counting(f"from {unit}", len(sent)), **square},
    }
    caption = f"Bytes that one {unit} sends another in a step."
    if shapes:
        caption += " Orange lines part the nodes."
    yield Chart(f"Traffic between {unit}s", caption, [heat], layout)


def _layers(verdict: Verdict) -> Iterator[Chart]:
    names = layer_labels(verdict.summary)
    if verdict.times is not None and len(names) > 1 and verdict.times.mean("experts"):
        data = [
            {
                "type": "bar",
                "x": names,
                "y": as_json(1e3 * seconds),
                "marker": {"color": PART_COLOURS[part]},
                "hovertemplate": f"%{{x}}: %{{y:,.3r}} ms<extra>{PART_LABELS[part]}</extra>",
            }
            for part, seconds in verdict.times.by_layer().items()
        ]
        axes = {"xaxis": {"type": "category", "nticks": 16}, "yaxis": {"title": {"text": "ms"}}}
        caption = "Both passes, as the mean over all ranks. The colours are those of the verdict."
        yield Chart("A typical step in each layer", caption, data, {**axes, "barmode": "stack", "showlegend": False})
