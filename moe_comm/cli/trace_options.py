"""Options of the commands that read a trace."""

import argparse
import re
from contextlib import AbstractContextManager

from ..profiling.opening import open_trace
from ..profiling.trace import Trace
from .common import console


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _steps(text: str) -> range:
    bounds = re.fullmatch(r"(\d*):(\d*)", text.strip())
    if bounds is None:
        raise argparse.ArgumentTypeError(f"must be FIRST:END, such as 100:200, 100: or :200, not {text!r}")
    return range(int(bounds[1] or 0), int(bounds[2] or 2**32))


def add_trace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", help="a folder from record_traffic, or Megatron-Core's router traces")
    parser.add_argument("--steps", type=_steps, metavar="FIRST:END", help="counted from the start of the recording")
    parser.add_argument("--experts", type=positive, help="for Megatron-Core's traces; default: the highest id + 1")


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=positive, metavar="N", help="default: as recorded")
    parser.add_argument("--ranks-per-node", type=positive, metavar="R", help="default: as recorded")
    parser.add_argument("--expert-parallel", type=positive, metavar="N", help="ranks for one copy of the experts")


def trace_of(options: argparse.Namespace) -> AbstractContextManager[Trace]:
    return open_trace(options.trace, options.steps, options.experts)


def print_gaps(trace: Trace) -> None:
    for gap in (*trace.gaps, *trace.remarks):
        console().print(f"PARTIAL TRACE: {gap}", style="yellow", soft_wrap=True)
