"""The timeline as the page draws it."""

from typing import Any

import numpy as np

from ..traces.labels import phase_label
from ..traces.records import Phase
from ..traces.trace import at_most
from .charts import PART_COLOURS, Chart, as_json, layer_labels, row_layout
from .timeline import Timeline
from .verdict import Verdict

_PHASE_COLOURS = {
    Phase.BEFORE_LAYERS: PART_COLOURS["before"],
    Phase.COUNTS: "#f2b701",
    Phase.DISPATCH: "#f58518",
    Phase.EXPERTS: PART_COLOURS["experts"],
    Phase.COMBINE: "#d62728",
    Phase.OTHER: PART_COLOURS["other"],
    Phase.BETWEEN_LAYERS: PART_COLOURS["between"],
    Phase.COMBINE_BACKWARD: "#f59aa0",
    Phase.DISPATCH_BACKWARD: "#9c5a1e",
    Phase.LENT_WEIGHTS: "#7b3294",
    Phase.LENT_GRADIENTS: "#c2a5cf",
    Phase.REDUNDANT_GRADIENTS: "#de77ae",
    Phase.AFTER_LAYERS: PART_COLOURS["after"],
}
_BACKWARD_EXPERTS = "#6baed6"
_MOST_ROWS, _MOST_COLUMNS = 64, 4000
_LEGIBLE_SPANS = 250
#: A cell of the heat map holds a place in this list, whose items are a phase and whether it ran in backward.
_KINDS = [(phase, is_backward) for phase in _PHASE_COLOURS for is_backward in (False, True)]


def timeline_chart(verdict: Verdict, timeline: Timeline) -> Chart:
    """Returns a heat map whose columns begin where spans do, so that its size does not follow the number of spans."""
    ranks = list(timeline.spans)[at_most(_MOST_ROWS, timeline.spans)]
    if verdict.slowest_rank is not None and verdict.slowest_rank in timeline.spans:
        ranks = sorted({*ranks, verdict.slowest_rank})
    rows = [timeline.spans[rank] for rank in ranks]
    rows = [row[row["stage"] != Phase.IN_FLIGHT] for row in rows]
    edges = np.unique(np.concatenate([row[field] for row in rows for field in ("start", "end")]).astype(float).round(6))

    caption = "An exchange's colour shows while the rank waits for it. Drag to zoom, and double-click to go back."
    if len(ranks) < len(timeline.spans):
        caption += f" {len(ranks)} of the {len(timeline.spans)} ranks are shown."
    if len(edges) > _MOST_COLUMNS:
        edges = np.linspace(0, edges[-1], _MOST_COLUMNS)
        caption += " The shortest phases are too thin to draw, but --perfetto writes them all."
    if timeline.is_cut:
        caption += " The step has too many phases to record, so its end is missing."

    cells, layers = _cells(rows, middles=(edges[1:] + edges[:-1]) / 2)
    heat = {
        "type": "heatmap",
        "x": as_json(1e3 * edges),
        "z": [[None if np.isnan(cell) else int(cell) for cell in row.tolist()] for row in cells],
        "zmin": -0.5,
        "zmax": len(_KINDS) - 0.5,
        "colorscale": [[(n + end) / len(_KINDS), _colour(*kind)] for n, kind in enumerate(_KINDS) for end in (0, 1)],
        "showscale": False,
        "hoverongaps": False,
        "hovertemplate": "%{text}<br>%{y}, at %{x:,.4r} ms<extra></extra>",
        # The page makes each cell's text from these lists.
        "meta": {
            "phases": [phase_label(*kind) for kind in _KINDS],
            "names": layer_labels(verdict.summary),
            "layers": layers,
        },
    }
    layout = _layout(ranks)
    if timeline.kind == "typical" and len(rows[0]) > _LEGIBLE_SPANS:
        # The whole step would be stripes, so the view opens on its first layers, above a bar that has all of it.
        shown = [0, 1e3 * float(rows[0]["end"][_LEGIBLE_SPANS // 2])]
        layout["height"] += 60
        layout["xaxis"] |= {"range": shown, "rangeslider": {"thickness": 40 / layout["height"]}}
    title = f"Step {timeline.step} ({timeline.kind})"
    return Chart(title, caption, [heat], layout, is_wide=True, legend=_legend(cells))


def _cells(rows: list[np.ndarray], middles: np.ndarray) -> tuple[list[np.ndarray], list[list[int]]]:
    """Returns what each rank did at each column's middle, or NaN, and the layer that it was in, or -1."""
    kind_of = np.zeros((len(Phase), 2))
    for number, (phase, is_backward) in enumerate(_KINDS):
        kind_of[phase, int(is_backward)] = number
    cells, layers = [], []
    for row in rows:
        spans = row[np.maximum(np.searchsorted(row["start"], middles, "right") - 1, 0)]
        is_inside = (spans["start"] <= middles) & (middles <= spans["end"])
        cells.append(np.where(is_inside, kind_of[spans["stage"], spans["is_backward"]], np.nan))
        layers.append(np.where(spans["stage"] < Phase.BEFORE_LAYERS, spans["layer"].astype(int), -1).tolist())
    return cells, layers


def _layout(ranks: list[int]) -> dict[str, Any]:
    line = {"color": "#fff", "width": 4 if len(ranks) < 9 else 1}
    gap = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "line": line}
    layout = {
        **row_layout([f"rank {rank}" for rank in ranks]),
        "xaxis": {"title": {"text": "ms"}, "showgrid": False},
        "shapes": [{**gap, "y0": row + 0.5, "y1": row + 0.5} for row in range(len(ranks) - 1)],
    }
    layout["yaxis"]["fixedrange"] = True
    return layout


def _colour(phase: Phase, is_backward: bool) -> str:
    return _BACKWARD_EXPERTS if is_backward and phase == Phase.EXPERTS else _PHASE_COLOURS[phase]


def _legend(cells: list[np.ndarray]) -> tuple[tuple[str, str], ...]:
    """Returns a label for each colour that is drawn. Only the experts have a colour of their own in backward."""
    seen = {int(cell) for row in cells for cell in np.unique(row[np.isfinite(row)])}
    colours = {}
    for phase, is_backward in (_KINDS[number] for number in sorted(seen)):
        colours[phase_label(phase, is_backward and phase == Phase.EXPERTS)] = _colour(phase, is_backward)
    return tuple(colours.items())
