"""Options of the commands that read a trace."""

import argparse
import re
from contextlib import AbstractContextManager

from .._util.units import format_size
from .._util.validation import require_positive_int
from ..pricing import limits
from ..tools.traces.opening import open_trace
from ..tools.traces.records import MOST_EXPERTS
from ..tools.traces.trace import Trace
from .common import console, printable

_KINDS = (
    "a folder from record_traffic, or another program's file or folder of files: Megatron-Core's router traces "
    "(.jsonl), vLLM's routed experts (.npy), or SGLang's expert loads (.json of up to "
    f"{format_size(limits.MOST_JSON_BYTES)}, or .pt of up to {format_size(limits.MOST_TORCH_BYTES)}). Those can have "
    f"up to {limits.MOST_STEPS:,} steps, {limits.MOST_LAYERS:,} layers, {limits.MOST_RECORDED_RANKS:,} ranks and "
    f"top-{limits.MOST_TOP_K}, and ranks x steps x layers x experts can be up to {limits.MOST_COUNTS:,}"
)


def positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 100 or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _steps(text: str) -> range:
    bounds = re.fullmatch(r"(\d{0,18}):(\d{0,18})", text.strip())
    if bounds is None:
        raise argparse.ArgumentTypeError(f"must be FIRST:END, such as 100:200, 100: or :200, not {text!r}")
    return range(int(bounds[1] or 0), int(bounds[2] or 2**32))


def add_trace(parser: argparse.ArgumentParser, name: str = "trace") -> None:
    parser.add_argument(name, help=_KINDS)
    parser.add_argument("--steps", type=_steps, metavar="FIRST:END", help="counted from the start of the recording")
    stages = "for Megatron-Core's files: the job's pipeline stages; default: as many as the routes show"
    parser.add_argument("--recorded-stages", type=positive, metavar="N", help=stages)


def add_experts(parser: argparse.ArgumentParser) -> None:
    """Adds `--experts` to a command that does not have it as part of a model's shape."""
    experts = f"for Megatron-Core's and vLLM's files, up to {MOST_EXPERTS:,}; default: the highest id + 1"
    parser.add_argument("--experts", type=positive, help=experts)


def trace_of(options: argparse.Namespace) -> AbstractContextManager[Trace]:
    if options.experts is not None:
        require_positive_int(experts=options.experts)
    return open_trace(options.trace, options.steps, options.experts, options.recorded_stages)


def print_gaps(trace: Trace, name: str = "") -> None:
    for gap in (*trace.gaps, *trace.remarks):
        console().print(printable(f"PARTIAL TRACE{name}: {gap}"), style="yellow", soft_wrap=True)
