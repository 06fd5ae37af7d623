"""What the subcommands of `moe-comm cost` share: the options that describe a cluster, and the limits of numbers."""

import argparse
from typing import Any

from .._util.units import format_rate, format_time
from .._util.validation import require_positive_int
from ..links import LinkProfile
from ..pricing.limits import range_of, require_within_limits
from .link_options import add_link_options, given


def add_number(group: Any, flag: str, text: str, *aliases: str, **options: Any) -> None:
    """An option whose help states its range. It takes a whole number unless it is given a `type`."""
    default = f"; default: {options['default']}" if "default" in options else ""
    options = {"type": int, "metavar": "N", **options}
    group.add_argument(flag, *aliases, help=f"{text} ({range_of(flag[2:].replace('-', '_'))}{default})", **options)


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds")
    group = parser.add_argument_group("the cluster: give two of the first three, or --ranks alone")
    for flag, text in (("--ranks", "in all"), ("--nodes", "machines"), ("--ranks-per-node", "on each machine")):
        group.add_argument(flag, type=int, metavar="N", help=text)
    add_link_options(group)


def nodes_of(options: argparse.Namespace, usual_node: int | None) -> tuple[int, int]:
    """The number of nodes, and of ranks on each."""
    counts = given(options, "ranks", "nodes", "ranks_per_node")
    require_positive_int(**counts)
    require_within_limits(**counts)
    ranks, nodes, size = options.ranks, options.nodes, options.ranks_per_node
    if ranks is None and (nodes is None or (size or usual_node) is None):
        raise ValueError("give --ranks, or --nodes and --ranks-per-node")
    ranks = ranks or nodes * (size or usual_node)
    size = size or (max(ranks // nodes, 1) if nodes else min(ranks, usual_node or ranks))
    if ranks % size or (nodes or ranks // size) * size != ranks:
        raise ValueError(f"{ranks} ranks do not make {nodes or 'whole'} nodes of {size}: check --ranks-per-node")
    return ranks // size, size


def describe_cluster(nodes: int, size: int, links: LinkProfile) -> str:
    inside, across = (
        f"{format_rate(link.bandwidth)}, {format_time(link.latency)}"
        for link in (links.inside_node, links.across_nodes)
    )
    if nodes == 1:
        return f"{size} ranks on one node ({inside})"
    return (
        f"{nodes} nodes of {size} ranks ({inside}); network ports per node: {links.ports_per_node or size} ({across})"
    )
