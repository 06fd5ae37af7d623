"""`moe-comm cost`, for one collective."""

import argparse
import json
from typing import Any

from .._util.units import format_size, format_time, parse_size
from ..collectives.choice import choose
from ..pricing.algorithms import ALGORITHMS
from ..pricing.alpha_beta import price
from ..pricing.limits import MOST_GROUP_RANKS, require_within_limits
from . import cost_step
from .cluster_options import add_cluster_options, add_number, describe_cluster, nodes_of
from .common import console, table
from .link_options import links_of, quantity

_LIMITS = (
    f"Limits: {MOST_GROUP_RANKS:,} ranks, and each number's range as given above. Past them, the exit status is 2."
)


def add_to(commands: Any) -> None:
    subjects = commands.add_parser(
        "cost",
        help="predict the time of a collective, or of a training step",
        epilog=f"A collective may have {MOST_GROUP_RANKS:,} ranks. Each subcommand's --help gives all of its limits.",
    )
    subjects = subjects.add_subparsers(required=True, metavar="WHAT")
    for collective, algorithms in ALGORITHMS.items():
        name = collective.replace("_", "-")
        aliases = sorted({collective} - {name})
        parser = subjects.add_parser(name, aliases=aliases, help=f"price one {name}", epilog=_LIMITS)
        add_number(
            parser,
            "--size",
            "of the whole buffer, such as 500MB",
            type=quantity(parse_size),
            metavar="SIZE",
            required=True,
        )
        parser.add_argument("--algorithm", choices=("auto", *algorithms), help="default: compare them all")
        add_cluster_options(parser)
        parser.set_defaults(run=run_collective, collective=collective)
    cost_step.add_to(subjects)


def run_collective(options: argparse.Namespace) -> int:
    links, (count, size), out = links_of(options), nodes_of(options, None), console()
    require_within_limits(size=options.size)
    if count * size > MOST_GROUP_RANKS:
        raise ValueError(f"the cost model takes groups of up to {MOST_GROUP_RANKS} ranks, not {count * size}")
    collective, nodes = options.collective, (size,) * count
    chosen = choose(collective, options.size, nodes, links)
    names = ALGORITHMS[collective] if options.algorithm is None else [options.algorithm.replace("auto", chosen)]
    prices = [price(collective, name, options.size, nodes, links) for name in names]
    if options.json:
        found = vars(prices[0]) if options.algorithm else {"auto": chosen, "algorithms": list(map(vars, prices))}
        asked = {"collective": collective, "size": options.size, "ranks": count * size, "nodes": count}
        out.print(json.dumps({**asked, **found, "links": links.as_dict()}), soft_wrap=True)
        return 0
    out.print(f"Predicted: {collective} of {format_size(options.size)} on {describe_cluster(count, size, links)}\n")
    header = ["algorithm", "time", "steps", "most sent by a rank", "through the busiest rank", "sent by a node"]
    rows = [
        [
            *(found.algorithm, format_time(found.seconds), str(found.steps)),
            *map(format_size, (found.bytes_per_rank, found.bytes_through_busiest_rank, found.bytes_per_node)),
        ]
        for found in prices
    ]
    out.print(table(header, rows))
    out.print(f"\nauto would run {chosen}.")
    return 0
