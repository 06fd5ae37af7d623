"""`moe-comm cost`, for one collective."""

import argparse
import json

from .._util.units import format_size, format_time, parse_size
from ..collectives.choice import choose
from ..pricing.algorithms import ALGORITHMS
from ..pricing.alpha_beta import Price, price
from ..pricing.limits import MOST_GROUP_RANKS, require_within_limits
from . import step_options
from .cluster_options import add_cluster_options, add_number, describe_cluster, nodes_of
from .common import Commands, console, quantity, table
from .link_options import links_of

_LIMITS = (
    f"Limits: {MOST_GROUP_RANKS:,} ranks, and each number's range as given above. Past them, the exit status is 2."
)


def add_to(commands: Commands) -> None:
    cost = commands.add_parser(
        "cost",
        help="predict the time of a collective, or of a training step",
        epilog=f"A collective may have {MOST_GROUP_RANKS:,} ranks. Each subcommand's --help gives all of its limits.",
    )
    subjects = cost.add_subparsers(required=True, metavar="WHAT")
    for collective, algorithms in ALGORITHMS.items():
        name = collective.replace("_", "-")
        aliases = [collective] if collective != name else []
        parser = subjects.add_parser(name, aliases=aliases, help=f"price one {name}", epilog=_LIMITS)
        text = "of the whole buffer, such as 500MB"
        add_number(parser, "--size", text, type=quantity(parse_size), metavar="SIZE", required=True)
        parser.add_argument("--algorithm", choices=("auto", *algorithms), help="default: compare them all")
        add_cluster_options(parser)
        parser.set_defaults(run=run, collective=collective)
    step_options.add_to(subjects)


def run(options: argparse.Namespace) -> int:
    links = links_of(options)
    node_count, ranks_per_node = nodes_of(options, usual_node=None)
    require_within_limits(size=options.size)
    ranks = node_count * ranks_per_node
    if ranks > MOST_GROUP_RANKS:
        raise ValueError(f"the cost model takes groups of up to {MOST_GROUP_RANKS} ranks, not {ranks}")
    collective, nodes = options.collective, (ranks_per_node,) * node_count
    chosen = choose(collective, options.size, nodes, links)
    if options.algorithm is None:
        algorithms = ALGORITHMS[collective]
    else:
        algorithms = (chosen if options.algorithm == "auto" else options.algorithm,)
    prices = [price(collective, algorithm, options.size, nodes, links) for algorithm in algorithms]

    out = console()
    if options.json:
        asked = {"collective": collective, "size": options.size, "ranks": ranks, "nodes": node_count}
        found = vars(prices[0]) if options.algorithm else {"auto": chosen, "algorithms": list(map(vars, prices))}
        out.print(json.dumps({**asked, **found, "links": links.as_dict()}), soft_wrap=True)
        return 0
    cluster = describe_cluster(node_count, ranks_per_node, links)
    out.print(f"Predicted: {collective} of {format_size(options.size)} on {cluster}\n")
    header = ["algorithm", "time", "steps", "most sent by a rank", "through the busiest rank", "sent by a node"]
    out.print(table(header, map(_cells, prices)))
    out.print(f"\nauto would run {chosen}.")
    return 0


def _cells(found: Price) -> list[str]:
    sizes = found.bytes_per_rank, found.bytes_through_busiest_rank, found.bytes_per_node
    return [found.algorithm, format_time(found.seconds), str(found.steps), *map(format_size, sizes)]
