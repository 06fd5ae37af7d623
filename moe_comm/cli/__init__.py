"""The `moe-comm` command: parsing and printing only."""

import argparse
import sys
from collections.abc import Sequence

from . import cost, measuring_options, plan_options, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="moe-comm", epilog="On several ranks: torchrun --nproc-per-node N -m moe_comm COMMAND"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (report, plan_options, cost, measuring_options):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, ImportError, OSError) as error:
        print(f"moe-comm: {error}", file=sys.stderr)
        return 2
