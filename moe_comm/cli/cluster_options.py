"""What the commands that predict share: the options that describe a cluster, and the limits of numbers."""

import argparse
from typing import Any

from .._util.units import format_rate, format_time
from .._util.validation import require_positive_int
from ..links import Link, LinkProfile
from ..pricing.hardware import CPU, GPU
from ..pricing.limits import range_of, require_within_limits
from .common import Options, given
from .link_options import add_link_options

#: The ranks on a node, unless a flag or a trace says otherwise.
USUAL_NODE = 8
DEFAULT_TFLOPS = (
    f"{GPU.flops_16_bit / 1e12:g} for 16-bit dtypes on a GPU, {GPU.flops_32_bit / 1e12:g} for fp32, and "
    f"{CPU.flops_32_bit / 1e12:g} on a CPU"
)


def add_number(group: Options, flag: str, text: str, *aliases: str, **options: Any) -> None:
    """Adds an option whose help states its range. It takes a whole number unless it is given a `type`."""
    notes = range_of(flag.removeprefix("--").replace("-", "_"))
    if "default" in options:
        notes += f"; default: {options['default']}"
    group.add_argument(flag, *aliases, help=f"{text} ({notes})", **{"type": int, "metavar": "N", **options})


def add_cluster_options(
    parser: argparse.ArgumentParser, title: str = "the cluster: give two of the first three, or --ranks alone"
) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds")
    group = parser.add_argument_group(title)
    for flag, text in (("--ranks", "in all"), ("--nodes", "machines"), ("--ranks-per-node", "on each machine")):
        group.add_argument(flag, type=int, metavar="N", help=text)
    add_link_options(group)


def nodes_of(options: argparse.Namespace, usual_node: int | None) -> tuple[int, int]:
    """Returns the number of nodes, and of ranks on each.

    Where the options leave a node's size open, it has up to `usual_node` ranks, or all of them if that is None.
    """
    counts = given(options, "ranks", "nodes", "ranks_per_node")
    require_positive_int(**counts)
    require_within_limits(**counts)
    ranks, nodes, per_node = options.ranks, options.nodes, options.ranks_per_node
    if ranks is None:
        per_node = per_node or usual_node
        if nodes is None or per_node is None:
            raise ValueError("give --ranks, or --nodes and --ranks-per-node")
        return nodes, per_node
    if per_node is None:
        per_node = max(ranks // nodes, 1) if nodes else min(ranks, usual_node or ranks)
    if ranks % per_node or nodes not in (None, ranks // per_node):
        raise ValueError(f"{ranks} ranks do not make {nodes or 'whole'} nodes of {per_node}: check --ranks-per-node")
    return ranks // per_node, per_node


def describe_cluster(nodes: int, ranks_per_node: int, links: LinkProfile) -> str:
    inside = describe_link(links.inside_node)
    if nodes * ranks_per_node == 1:
        return "one rank"
    if nodes == 1:
        return f"{ranks_per_node} ranks on one node ({inside})"
    ports = f"{links.ports_per_node or ranks_per_node} ({describe_link(links.across_nodes)})"
    return f"{nodes} nodes of {ranks_per_node} ranks ({inside}); network ports per node: {ports}"


def describe_link(link: Link) -> str:
    return f"{format_rate(link.bandwidth)}, {format_time(link.latency)}"
