"""Options that describe a cluster's links."""

import argparse
import dataclasses

from .._util.units import parse_rate, parse_time
from ..links import DEFAULT_ACROSS_NODES, DEFAULT_INSIDE_NODE, LINK_PRESETS, LinkProfile
from ..pricing.hardware import GPU
from ..pricing.limits import range_of, require_usable_links
from .common import Options, given, quantity


def add_link_options(group: Options) -> None:
    group.add_argument("--links", metavar="FILE", help="a profile from `moe-comm bench collectives --save`")
    group.add_argument("--inside", choices=LINK_PRESETS, help=f"the links in a node; default: {DEFAULT_INSIDE_NODE}")
    group.add_argument("--across", choices=LINK_PRESETS, help=f"the network; default: {DEFAULT_ACROSS_NODES}")
    for name, parse, example in (("bandwidth", parse_rate, "50GB/s or 400gbit"), ("latency", parse_time, "5us")):
        limits = range_of(name)
        group.add_argument(f"--{name}", type=quantity(parse), help=f"of every link, such as {example} ({limits})")
        group.add_argument(f"--across-{name}", type=quantity(parse), help=f"of the network alone ({limits})")
    ports = f"network ports that a node's ranks share ({range_of('ports_per_node')})"
    group.add_argument("--ports-per-node", type=int, metavar="N", help=ports)
    group.add_argument("--backend", choices=("nccl", "gloo"), help="whose algorithms `native` means")


def describes_links(options: argparse.Namespace) -> bool:
    speeds = "bandwidth", "latency", "across_bandwidth", "across_latency"
    return bool(given(options, "links", "inside", "across", "ports_per_node", *speeds))


def links_of(options: argparse.Namespace, default: LinkProfile = GPU.links) -> LinkProfile:
    """Returns the profile in `--links`, or else `default`, with the changes that the other options make."""
    links = LinkProfile.load(options.links) if options.links else default
    if options.inside:
        links = dataclasses.replace(links, inside_node=LINK_PRESETS[options.inside])
    if options.across:
        network = LinkProfile.preset(across_nodes=options.across)
        links = dataclasses.replace(links, across_nodes=network.across_nodes, ports_per_node=network.ports_per_node)
    of_every_link = given(options, "bandwidth", "latency")
    of_the_network = given(options, "bandwidth", "latency", prefix="across_")
    links = dataclasses.replace(
        links,
        inside_node=dataclasses.replace(links.inside_node, **of_every_link),
        across_nodes=dataclasses.replace(links.across_nodes, **(of_every_link | of_the_network)),
        **given(options, "ports_per_node", "backend"),
    )
    require_usable_links(links)
    return links
