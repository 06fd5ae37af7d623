"""`moe-comm tune`."""

import argparse
import time

import torch

from .._util.units import format_time
from ..kernels import select_kernels
from ..kernels.tuning import Tuning, trying, tuning_path
from ..tools.diagnostics.tune import Tuner
from .common import console
from .torch_values import WIRE_DTYPES, shape_and_dtype


def run(options: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not getattr(select_kernels("triton", torch.device("meta")), "INTERPRETED", False):
        raise ValueError("tuning needs a GPU, and torch finds none: a CPU has nothing to tune")
    path = options.output or tuning_path()
    tuning = Tuning.load(path) if path.exists() else Tuning()
    deadline = time.monotonic() + options.seconds
    out = console()
    shape, dtype = shape_and_dtype(options, on_gpu=True)
    tuner = Tuner(shape, dtype, WIRE_DTYPES.get(options.wire_dtype), options.ranks, device)
    with trying(Tuning()):
        for key, choice, seconds, gain in tuner.improve(tuning, options.rounds):
            tuning.save(path)  # Saving after each GEMM means that an interruption loses nothing.
            out.print(f"{key}: {choice}, {format_time(seconds)}, {gain:.2f}x", soft_wrap=True)
            if time.monotonic() > deadline:
                out.print(f"Stopped after {options.seconds:g} seconds. Raise --seconds to tune whatever is left.")
                break
    out.print(f"Wrote {path}")
    return 0
