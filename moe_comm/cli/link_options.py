"""Options that describe a cluster's links."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from .._util.units import parse_rate, parse_time
from ..links import LINK_PRESETS, LinkProfile
from ..pricing.limits import range_of, require_usable_links


def quantity(parse: Callable[[str], float]) -> Callable[[str], float]:
    """An argument type that keeps `parse`'s message, which argparse would replace with its own."""

    def read(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read


def add_link_options(group: Any) -> None:
    group.add_argument("--links", metavar="FILE", help="a profile from `moe-comm bench collectives --save`")
    group.add_argument("--inside", choices=LINK_PRESETS, help="the links in a node; default: nvlink4")
    group.add_argument("--across", choices=LINK_PRESETS, help="the network; default: infiniband-ndr")
    for name, parse, example in (("bandwidth", parse_rate, "50GB/s or 400gbit"), ("latency", parse_time, "5us")):
        limits = range_of(name)
        group.add_argument(f"--{name}", type=quantity(parse), help=f"of every link, such as {example} ({limits})")
        group.add_argument(f"--across-{name}", type=quantity(parse), help=f"of the network alone ({limits})")
    ports = f"network ports that a node's ranks share ({range_of('ports_per_node')})"
    group.add_argument("--ports-per-node", type=int, metavar="N", help=ports)
    group.add_argument("--backend", choices=("nccl", "gloo"), help="whose algorithms `native` means")


def given(options: argparse.Namespace, *names: str, prefix: str = "") -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, prefix + name)) is not None}


def links_of(options: argparse.Namespace, default: LinkProfile | None = None) -> LinkProfile:
    links = LinkProfile.load(options.links) if options.links else default or LinkProfile.preset()
    if options.across:
        network = LinkProfile.preset(across_nodes=options.across)
        links = dataclasses.replace(links, across_nodes=network.across_nodes, ports_per_node=network.ports_per_node)
    both, across = (given(options, "bandwidth", "latency", prefix=prefix) for prefix in ("", "across_"))
    links = dataclasses.replace(
        links,
        inside_node=dataclasses.replace(LINK_PRESETS.get(options.inside, links.inside_node), **both),
        across_nodes=dataclasses.replace(links.across_nodes, **{**both, **across}),
        **given(options, "ports_per_node", "backend"),
    )
    require_usable_links(links)
    return links
