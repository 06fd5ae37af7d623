"""The report as one page that needs no network."""

import html
import re
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from ..units import format_size
from .figures import ratio
from .findings import findings
from .summary import Summary

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1400px; margin: 1.5em auto; padding: 0 1em }
h1 { margin: 0 } h2 { font-size: 1.1em; margin: 1em 0 0 } section p, header p { color: #55606e; margin: 0 }
li { margin: .2em 0; overflow-wrap: anywhere } .partial { background: #fff1cc; padding: .5em 1em; margin-top: 1em }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)); gap: 0 2em }
section { min-width: 0 } .wide { grid-column: 1 / -1 }
"""
_TIMES = {
    "compute": ("experts", "#1c2430"),
    "hidden": ("hidden", "#56b4e9"),
    "transfer": ("exposed: transfer", "#d55e00"),
    "waiting": ("exposed: late ranks", "#e6b400"),
}
_LONGEST_LABEL = 40


def write_page(summary: Summary, path: Path) -> None:
    totals = summary.as_dict()
    between, inside = (format_size(totals[f"{hop}_node_bytes"] / totals["steps"]) for hop in ("inter", "intra"))
    scope = (
        f"Steps: {totals['steps']:,}. Layers: {len(summary.names)}. Ranks: {totals['ranks']}. "
        f"Nodes: {totals['nodes']}. A step sends {between} between nodes and {inside} inside them."
    )
    gaps = f'<div class="partial"><b>Partial trace</b>{_items(totals["gaps"])}</div>' if totals["partial"] else ""
    overlap = "Hidden time is time in flight while the rank computed."
    sections = [
        ("Rank to rank", "Bytes in a step. Lines are the borders of nodes.", _matrix(summary), False),
        ("Hidden and exposed, by rank", overlap, _times(summary, by_layer=False), False),
        ("Load by expert and layer", "Choices before drops, over the layer's mean.", _loads(summary), True),
        ("Balance over time", "A step's busiest, over the mean.", _balance(summary), False),
        ("Drops over time", "The share of choices that capacity turned away.", _drops(summary), False),
        ("Hidden and exposed, by layer", "The mean over ranks.", _times(summary, by_layer=True), True),
    ]
    path.write_text(
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<title>Token traffic</title><link rel="icon" href="data:,"><style>{_STYLE}</style>'
        f"<script>{get_plotlyjs()}</script><header><h1>Token traffic</h1><p>{scope}</p></header>{gaps}"
        f"{_items(findings(summary))}<main>{''.join(_section(*section) for section in sections)}</main>"
        # The first charts were drawn before the grid had its other columns.
        '<script>dispatchEvent(new Event("resize"))</script></html>',
        encoding="utf-8",
    )


def _items(lines: list[str]) -> str:
    items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
    return "<ul>" + re.sub(r"`(moe-comm \w+)`", r"<code>\1</code>", items) + "</ul>"


def _section(title: str, caption: str, figure: go.Figure, is_wide: bool) -> str:
    figure.update_layout(template="plotly_white", margin={"l": 10, "r": 10, "t": 30, "b": 10})
    figure.update_layout(height=figure.layout.height or 320, legend={"orientation": "h", "y": 1, "yanchor": "bottom"})
    chart = figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False, "responsive": True})
    return f'<section class="{"wide" * is_wide}"><h2>{title}</h2><p>{caption}</p>{chart}</section>'


def _names(summary: Summary, longest: int | None = None) -> list[str]:
    """Plotly reads labels as markup."""
    names = [name if longest is None or len(name) <= longest else f"…{name[-longest:]}" for name in summary.names]
    return [html.escape(name or "MoE", quote=False) for name in names]


def _layer_axis(summary: Summary) -> dict[str, Any]:
    count = len(summary.names)
    return {
        "tickvals": list(range(count)),
        "ticktext": _names(summary, _LONGEST_LABEL),
        "range": [count - 0.5, -0.5],
        "tickfont": {"size": 11},
    }


def _whole_ticks(title: str, count: int) -> dict[str, Any]:
    return {"title": title, "dtick": 1 << max(count.bit_length() - 5, 0), "showgrid": False, "zeroline": False}


def _matrix(summary: Summary) -> go.Figure:
    sent, ranks = (summary.bytes.sum(0) / summary.steps.max()).astype(np.float32), len(summary.nodes)
    hover = "rank %{y} to rank %{x}: %{z:.3s}B<extra></extra>"
    figure = go.Figure(
        go.Heatmap(
            z=sent, zmin=0, colorscale="Blues", hovertemplate=hover, colorbar={"tickformat": "~s", "ticksuffix": "B"}
        )
    )
    line, edge = {"color": "#ff7f0e", "width": 1.5}, {"0": -0.5, "1": ranks - 0.5}
    borders = [
        {"type": "line", "line": line, f"{across}0": at, f"{across}1": at, **{along + k: v for k, v in edge.items()}}
        for at in np.flatnonzero(np.diff(summary.nodes)) + 0.5
        for across, along in ("xy", "yx")
    ]
    return figure.update_layout(
        shapes=borders,
        height=460,
        xaxis={**_whole_ticks("to rank", ranks), "constrain": "domain"},
        yaxis={
            **_whole_ticks("from rank", ranks),
            "range": [ranks - 0.5, -0.5],
            "scaleanchor": "x",
            "constrain": "domain",
        },
    )


def _loads(summary: Summary) -> go.Figure:
    over = ratio(summary.load, (summary.load.sum(1) / summary.experts)[:, None])
    over[np.arange(over.shape[1]) >= summary.experts[:, None]] = np.nan
    heat = go.Heatmap(
        z=np.log2(np.maximum(over, 1 / 8)).astype(np.float32),
        zmin=-3,
        zmax=3,
        colorscale="RdBu_r",
        customdata=over.astype(np.float32),
        hovertemplate="%{y}, expert %{x}: %{customdata:.2f}x the mean<extra></extra>",
        colorbar={"tickvals": [-3, 0, 3], "ticktext": ["1/8 or less", "mean", "8x or more"]},
    )
    axes = {"xaxis": _whole_ticks("expert", over.shape[1]), "yaxis": _layer_axis(summary)}
    return go.Figure(heat).update_layout(height=_height(summary), **axes)


def _height(summary: Summary) -> int:
    return 110 + max(14 * len(summary.names), 120)


def _lines(summary: Summary, series: dict[str, np.ndarray], **yaxis: Any) -> go.Figure:
    """Each series is [period, layer], and is drawn for its worst layer."""
    names, figure = np.array(_names(summary)), go.Figure()
    for name, values in series.items():
        mode = "lines" if len(values) > 1 else "markers"
        hover = "step %{x}: %{y} in %{text}<extra></extra>"
        figure.add_scatter(
            x=summary.period_starts,
            y=values.max(1),
            text=names[values.argmax(1)],
            name=name,
            mode=mode,
            hovertemplate=hover,
        )
    return figure.update_layout(showlegend=True, xaxis={"title": "step"}, yaxis={"rangemode": "nonnegative", **yaxis})


def _balance(summary: Summary) -> go.Figure:
    series = summary.over_time
    experts, ranks = ratio(series["busiest_expert"], series["choices"]), ratio(series["busiest_rank"], series["kept"])
    return _lines(
        summary, {"expert, worst layer": experts, "rank, worst layer": ranks}, ticksuffix="x", hoverformat=".2f"
    )


def _drops(summary: Summary) -> go.Figure:
    choices = summary.over_time["choices"]
    dropped = choices - summary.over_time["kept"]
    figure = _lines(summary, {"worst layer": ratio(dropped, choices)}, tickformat=".1%")
    return figure.add_scatter(
        x=summary.period_starts, y=ratio(dropped.sum(1), choices.sum(1)), name="all layers", mode="lines"
    )


def _times(summary: Summary, by_layer: bool) -> go.Figure:
    figure, holders = go.Figure(), (summary.totals["calls"] > 0).sum(1)
    for key, seconds in summary.times.items():
        values = 1e3 * (ratio(seconds.sum(1), holders) if by_layer else seconds.sum(0)) / summary.steps.max()
        name, colour = _TIMES[key]
        data = {"x": values, "orientation": "h"} if by_layer else {"y": values}
        if key == "compute":  # It overlaps the hidden time, so it is no part of the stack.
            figure.add_scatter(**data, name=name, mode="markers", marker={"color": colour, "symbol": "diamond"})
        else:
            figure.add_bar(**data, name=name, marker_color=colour)
    time = {"title": "ms in a step", "hoverformat": ".2f"}
    figure.update_layout(barmode="stack", legend_traceorder="normal")
    if by_layer:
        return figure.update_layout(height=_height(summary), xaxis=time, yaxis=_layer_axis(summary))
    return figure.update_layout(height=460, xaxis=_whole_ticks("rank", len(summary.nodes)), yaxis=time)
