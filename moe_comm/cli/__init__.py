"""The `moe-comm` command: parsing and printing only."""

import argparse
import sys
from collections.abc import Sequence

from . import bench_collectives, bench_layer, check, cost, plan, report, tune


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="moe-comm", epilog="On several ranks: torchrun --nproc-per-node N -m moe_comm COMMAND"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check.add_to(commands)
    benches = commands.add_parser("bench", help="measure speed").add_subparsers(required=True, metavar="WHAT")
    bench_layer.add_to(benches)
    bench_collectives.add_to(benches)
    for command in (tune, cost, report, plan):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, ImportError, OSError) as error:
        print(f"moe-comm: {error}", file=sys.stderr)
        return 2
