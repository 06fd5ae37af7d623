"""`moe-comm report`."""

import argparse
import json
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..tools.report.comparison import Comparison
from ..tools.report.exports import write_alltoallv, write_csv
from ..tools.report.layer_table import layer_table
from ..tools.report.timeline import MOST_STEPS, timelines, write_perfetto
from ..tools.report.verdict import Verdict
from ..tools.traces.labels import duration
from ..tools.traces.opening import open_trace, require_safe_outputs
from ..tools.traces.summary import Summary
from ..tools.traces.trace import MOST_EXPERTS_IN_ALL, MOST_RANKS
from .common import Commands, console, local_path, printable, table
from .trace_options import add_experts, add_trace, print_gaps

_OUTPUTS = ("html", "perfetto", "csv", "alltoallv")


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "report",
        help="say where a step's time goes and what to change, or compare two runs",
        epilog=f"A trace can have {MOST_RANKS:,} ranks, and {MOST_EXPERTS_IN_ALL:,} experts over all its layers.",
    )
    add_trace(parser)
    add_experts(parser)
    parser.add_argument("other", nargs="?", help="a second trace, to compare with the first")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the verdict and all totals")
    parser.add_argument("--html", type=local_path, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--perfetto", type=local_path, metavar="FILE", help="write the timeline, for ui.perfetto.dev")
    parser.add_argument(
        "--timeline",
        type=_steps,
        metavar="STEP,STEP",
        help=f"up to {MOST_STEPS} steps for the page and Perfetto; default: a typical one, and the slowest odd one",
    )
    parser.add_argument("--csv", type=local_path, metavar="FILE", help="write each layer's bytes from rank to rank")
    parser.add_argument("--alltoallv", type=local_path, metavar="FILE", help="write a mean dispatch, for nccl-tests")
    parser.set_defaults(run=run)


def _steps(text: str) -> list[int]:
    try:
        return [int(step) for step in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be steps with commas between them, as in 5,6, not {text!r}") from None


def run(options: argparse.Namespace) -> int:
    if options.timeline and not (options.html or options.perfetto):
        raise ValueError("--timeline chooses the steps for --html or --perfetto: give one of those too")
    paths = [path for path in (options.trace, options.other) if path is not None]
    for name in ("perfetto", "timeline", "csv", "alltoallv"):
        if options.other is not None and getattr(options, name) is not None:
            raise ValueError(f"--{name} is for one trace, and two were given: run it on each of them")
    outputs = {f"--{name}": getattr(options, name) for name in _OUTPUTS}
    require_safe_outputs(outputs, paths)
    with ExitStack() as opened:
        verdicts = []
        for path in paths:
            trace = opened.enter_context(open_trace(path, options.steps, options.experts, options.recorded_stages))
            trace.path = Path(path)
            verdicts.append(Verdict(Summary(trace)))
        if options.other is None:
            _report(verdicts[0], options)
        else:
            _compare(Comparison(*verdicts), options)
    for path in outputs.values():
        if path is not None and not options.json:
            _say(f"Wrote {path}")
    return 0


def _write(path: Path | None, write: Callable[..., None], *arguments: object) -> None:
    """Calls `write(*arguments, path)` if the user gave that path."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(*arguments, path)


def _report(verdict: Verdict, options: argparse.Namespace) -> None:
    summary = verdict.summary
    chosen = timelines(verdict, options.timeline) if options.html or options.perfetto else []
    _write(options.perfetto, write_perfetto, summary.trace, chosen)
    _write(options.csv, write_csv, summary)
    _write(options.alltoallv, write_alltoallv, summary)
    if options.html:
        from ..tools.report.page import write_page

        _write(options.html, write_page, verdict, chosen)
    if options.json:
        print(json.dumps(_as_dict(verdict)))
        return
    print_gaps(verdict.summary.trace)
    _say(verdict.headline, "bold")
    if len(verdict.parts) > 1:
        rows = []
        for part, time, share in verdict.part_rows:
            label = f"{part.label} (unexplained: {part.contents})" if part.contents else part.label
            rows.append([label, time, share])
        rows.append(["A typical step", duration(verdict.seconds), "100%"])
        console().print("", table(["Where it goes", "time", "share"], rows))
    _print_changes(verdict, "What to change")
    _print_list("Steps set apart", verdict.odd_steps_in_words)
    _print_list("Also worth knowing", verdict.findings)
    _print_list("What this trace cannot tell", verdict.caveats)
    _say("")
    _say(f"The trace has {verdict.scope}")
    _print_layers(verdict)


def _compare(comparison: Comparison, options: argparse.Namespace) -> None:
    runs = {"A": comparison.a, "B": comparison.b}
    if options.html:
        from ..tools.report.page import write_comparison

        _write(options.html, write_comparison, comparison)
    if options.json:
        print(
            json.dumps({"comparison": comparison.as_dict(), "a": _as_dict(comparison.a), "b": _as_dict(comparison.b)})
        )
        return
    for name, verdict in runs.items():
        print_gaps(verdict.summary.trace, f" {name}")
    _say(comparison.headline, "bold")
    _say("")
    for name, verdict in runs.items():
        _say(f"{name} is {verdict.summary.trace.path}: {verdict.scope}")
    console().print("", table(["", "A", "B", "change"], [row.cells for row in comparison.rows]))
    _print_changes(comparison.b, "What to change in B")
    _print_list("Steps set apart", [f"{name}: {line}" for name, run in runs.items() for line in run.odd_steps_in_words])
    _print_list("What these traces cannot tell", [f"{n}: {line}" for n, run in runs.items() for line in run.caveats])


def _as_dict(verdict: Verdict) -> dict[str, Any]:
    return {**verdict.as_dict(), **verdict.summary.as_dict()}


def _say(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        _say("")
        _say(title, "bold")
        for line in lines:
            _say(f"- {line}")


def _print_changes(verdict: Verdict, title: str) -> None:
    if verdict.changes:
        _say("")
        _say(title, "bold")
    told = set()
    for number, change in enumerate(verdict.changes, 1):
        _say(f"{number}. {change.title}. {verdict.saving(change)}.")
        _say(f"   {change.action}" if change.evidence in told else f"   {change.evidence} {change.action}")
        for line in textwrap.indent(change.line, " " * 7).split("\n"):
            _say(line, "cyan")
        told.add(change.evidence)


def _print_layers(verdict: Verdict) -> None:
    layers = layer_table(verdict)
    if layers.caption:
        _say(layers.caption)
    if layers.header:
        console().print(table(["", *layers.header], [list(map(printable, row)) for row in layers.rows]))
