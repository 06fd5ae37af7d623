"""The timeline as the page draws it."""

import numpy as np

from ..traces.labels import phase_label
from ..traces.records import Phase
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
_MOST_ROWS, _MOST_COLUMNS, _LEGIBLE_SPANS = 64, 4000, 250


def timeline_chart(verdict: Verdict, timeline: Timeline) -> Chart:
    """A heat map whose columns begin where spans do, so that its size does not follow the number of spans."""
    ranks = list(timeline.spans)[:: -(-len(timeline.spans) // _MOST_ROWS)]
    if verdict.slowest_rank in timeline.spans:
        ranks = sorted({*ranks, verdict.slowest_rank})  # type: ignore[arg-type]
    rows = [(own := timeline.spans[rank])[own["stage"] != Phase.IN_FLIGHT] for rank in ranks]
    edges = np.unique(np.concatenate([own[field] for own in rows for field in ("start", "end")]).astype(float).round(6))
    is_sampled = len(edges) > _MOST_COLUMNS
    edges = np.linspace(0, edges[-1], _MOST_COLUMNS) if is_sampled else edges
    middles = (edges[1:] + edges[:-1]) / 2

    kinds = [(phase, is_backward) for phase in _PHASE_COLOURS for is_backward in (False, True)]
    kind_of = np.zeros((len(Phase), 2))
    kind_of[tuple(np.array(kinds).T)] = range(len(kinds))
    cells, layers = [], []
    for own in rows:
        spans = own[np.maximum(np.searchsorted(own["start"], middles, "right") - 1, 0)]
        is_inside = (spans["start"] <= middles) & (middles <= spans["end"])
        cells.append(np.where(is_inside, kind_of[spans["stage"], spans["is_backward"]], np.nan))
        layers.append(np.where(spans["stage"] < Phase.BEFORE_LAYERS, spans["layer"].astype(int), -1).tolist())
    colours = [_BACKWARD_EXPERTS if kind == (Phase.EXPERTS, True) else _PHASE_COLOURS[kind[0]] for kind in kinds]
    labels = [phase_label(*kind) for kind in kinds]
    heat = {
        "type": "heatmap",
        "x": as_json(1e3 * edges),
        "z": [[None if np.isnan(cell) else int(cell) for cell in row.tolist()] for row in cells],
        "zmin": -0.5,
        "zmax": len(kinds) - 0.5,
        "colorscale": [[(n + end) / len(kinds), colour] for n, colour in enumerate(colours) for end in (0, 1)],
        "showscale": False,
        "hoverongaps": False,
        "hovertemplate": "%{text}<br>%{y}, at %{x:,.4r} ms<extra></extra>",
        "meta": {
            "phases": labels,
            "names": layer_labels(verdict.summary),
            "layers": layers,
        },  # The page makes text of these.
    }
    gap = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "line": {"color": "#fff", "width": 1 + 3 * (len(ranks) < 9)},
    }
    layout = {
        **row_layout([f"rank {rank}" for rank in ranks]),
        "xaxis": {"title": {"text": "ms"}, "showgrid": False},
        "shapes": [{**gap, "y0": row + 0.5, "y1": row + 0.5} for row in range(len(ranks) - 1)],
    }
    layout["yaxis"]["fixedrange"] = True
    if timeline.kind == "typical" and len(rows[0]) > _LEGIBLE_SPANS:
        # The whole step would be stripes, so the view opens on its first layers, above a bar that has all of it.
        shown = [0, 1e3 * float(rows[0]["end"][_LEGIBLE_SPANS // 2])]
        layout["height"] += 60
        layout["xaxis"] |= {"range": shown, "rangeslider": {"thickness": 40 / layout["height"]}}
    caption = "An exchange's colour shows while the rank waits for it. Drag to zoom, and double-click to go back."
    caption += f" {len(ranks)} of the {len(timeline.spans)} ranks are shown." * (len(ranks) < len(timeline.spans))
    caption += " The shortest phases are too thin to draw, but --perfetto writes them all." * is_sampled
    caption += " The step has too many phases to record, so its end is missing." * timeline.is_cut
    seen = {int(cell) for row in cells for cell in np.unique(row[np.isfinite(row)])}
    legend = {colours[kind]: labels[kind - kind % 2 * (colours[kind] != _BACKWARD_EXPERTS)] for kind in sorted(seen)}
    title = f"Step {timeline.step} ({timeline.kind})"
    return Chart(title, caption, [heat], layout, True, tuple((label, colour) for colour, label in legend.items()))
