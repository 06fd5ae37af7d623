"""`moe-comm check`."""

import argparse
import os
from collections import Counter

import torch

from ..tools.diagnostics.check import run_checks
from ..tools.diagnostics.job import describe, joined_job, run_on_ranks
from ..tools.diagnostics.nccl import unsafe_settings
from .common import console, printable

_VERDICTS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def run(options: argparse.Namespace) -> int:
    if options.ranks is None:
        return _check(options)
    return run_on_ranks(options.ranks, options.timeout, _check, options)


def _check(options: argparse.Namespace) -> int:
    tally: Counter[bool | None] = Counter()
    torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on, which fp32 limits would fail.
    with joined_job(options.timeout) as topology:
        out = console(topology.rank)
        for key, value in describe(topology).items():
            out.print(f"{key:<9} {value}")
        by_rank = topology.world.gather_objects(unsafe_settings(os.environ, "cuda:nccl" in topology.world.backends))
        for warning in dict.fromkeys(warning for warnings in by_rank for warning in warnings):
            out.print(f"{'unsafe':<9} {printable(warning)}", style="yellow", soft_wrap=True)
        out.print()
        for finding in run_checks(topology, options.layout):
            verdict, style = _VERDICTS[finding.passed]
            out.print(f"{verdict:<8}", style=style, end="")
            out.print(f"{finding.layout:<15}{finding.name:<27}{finding.detail}", soft_wrap=True)
            tally[finding.passed] += 1
        out.print(f"\n{tally[True]} passed, {tally[False]} failed, {tally[None]} skipped")
    return 1 if tally[False] else 0
