"""`moe-comm check`."""

import argparse
from collections import Counter
from typing import Any

import torch

from ..testing.check import run_checks
from ..testing.job import describe, joined_job
from .common import add_timeout, console

_VERDICTS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("check", help="test every mode against the reference, on these ranks")
    add_timeout(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    tally: Counter[bool | None] = Counter()
    torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on, which fp32 limits would fail.
    with joined_job(options.timeout) as topology:
        out = console(topology.rank)
        for key, value in describe(topology).items():
            out.print(f"{key:<9} {value}")
        out.print()
        for finding in run_checks(topology):
            verdict, style = _VERDICTS[finding.passed]
            out.print(f"{verdict:<8}", style=style, end="")
            out.print(f"{finding.layout:<15}{finding.name:<27}{finding.detail}", soft_wrap=True)
            tally[finding.passed] += 1
        out.print(f"\n{tally[True]} passed, {tally[False]} failed, {tally[None]} skipped")
    return 1 if tally[False] else 0
