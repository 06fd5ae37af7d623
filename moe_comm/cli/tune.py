"""`moe-comm tune`."""

import argparse
import time
from typing import Any

import torch

from ..kernels import select_kernels
from ..kernels.tuning import Tuning, trying, tuning_path
from ..stored import resolved
from ..testing.tune import Tuner
from ..units import format_time
from .common import WIRE_DTYPES, add_shape_options, console, shape_and_dtype


def add_to(commands: Any) -> None:
    parser = commands.add_parser("tune", help="measure the GEMMs' tiles on this GPU, and store the fastest")
    add_shape_options(parser)
    parser.add_argument("--ranks", type=int, default=1, help="that will share the experts; only one GPU is used")
    parser.add_argument("--wire-dtype", choices=WIRE_DTYPES)
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each choice")
    parser.add_argument("--seconds", type=float, default=300, help="after which it starts on no further GEMM")
    parser.add_argument("--output", type=resolved, metavar="FILE", help="default: the file that layers read")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    device, out = torch.device("cuda" if torch.cuda.is_available() else "cpu"), console()
    if device.type == "cpu" and not getattr(select_kernels("triton", torch.device("meta")), "INTERPRETED", False):
        raise ValueError("tuning needs a GPU, and torch finds none: a CPU has nothing to tune")
    path = options.output or tuning_path()
    tuning, deadline = Tuning.load(path) if path.exists() else Tuning(), time.monotonic() + options.seconds
    tuner = Tuner(*shape_and_dtype(options, on_gpu=True), WIRE_DTYPES.get(options.wire_dtype), options.ranks, device)
    with trying(Tuning()):
        for key, choice, seconds, gain in tuner.improve(tuning, options.rounds):
            tuning.save(path)  # After each, so that an interruption loses nothing.
            out.print(f"{key}: {choice}, {format_time(seconds)}, {gain:.2f}x", soft_wrap=True)
            if time.monotonic() > deadline:
                out.print(f"Stopped after {options.seconds:g} seconds. Raise --seconds to tune whatever is left.")
                break
    out.print(f"Wrote {path}")
    return 0
