"""The report as one page that needs no network."""

from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from ..traces.labels import duration
from .charts import PART_COLOURS, charts, step_times
from .comparison import Comparison
from .timeline import Timeline
from .timeline_chart import timeline_chart
from .verdict import Verdict


def write_page(verdict: Verdict, timelines: list[Timeline], path: Path) -> None:
    drawn = [timeline_chart(verdict, timeline) for timeline in timelines]
    _write(path, runs={"": verdict}, headline=verdict.headline, timelines=drawn, charts=list(charts(verdict)))


def write_comparison(comparison: Comparison, path: Path) -> None:
    runs = {"A": comparison.a, "B": comparison.b}
    over_time = [chart._replace(is_wide=True) for chart in step_times(runs)]
    _write(path, runs=runs, headline=comparison.headline, rows=comparison.rows, charts=over_time)


def _write(path: Path, **values: Any) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True)
    templates.filters["duration"] = duration
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = templates.get_template("page.html").render(values, plotly=get_plotlyjs(), colours=PART_COLOURS)
    path.write_text(page, encoding="utf-8", errors="replace")
