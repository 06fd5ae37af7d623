"""`moe-comm cost`."""

import argparse
import dataclasses
import json
from typing import Any

from ..collectives.algorithms import ALGORITHMS
from ..collectives.choice import choose
from ..costmodel.alpha_beta import price
from ..costmodel.step_cost import StepPrice, rank_layouts
from ..costmodel.workload import MODELS, Batch, Cluster, Model, Strategy
from ..links import LinkProfile
from ..units import format_rate, format_size, format_time, parse_size
from ..validation import require_positive_int
from .common import console, table
from .link_options import add_link_options, given, links_of, quantity

_DEGREES = ("data", "tensor", "pipeline", "expert")


def add_to(commands: Any) -> None:
    subjects = commands.add_parser("cost", help="predict the time of a collective, or of a training step")
    subjects = subjects.add_subparsers(required=True, metavar="WHAT")
    for collective, algorithms in ALGORITHMS.items():
        name = collective.replace("_", "-")
        parser = subjects.add_parser(name, aliases=sorted({collective} - {name}), help=f"price one {name}")
        parser.add_argument("--size", type=quantity(parse_size), required=True, help="of the whole buffer: 500MB")
        parser.add_argument("--algorithm", choices=("auto", *algorithms), help="default: compare them all")
        _add_shared_options(parser)
        parser.set_defaults(run=run_collective, collective=collective)

    parser = subjects.add_parser("step", help="price a training step, and rank the layouts that fit")
    group = parser.add_argument_group("the model: a preset, its changes, or --layers, --hidden and the rest")
    group.add_argument("--model", choices=MODELS)
    for field in dataclasses.fields(Model):
        group.add_argument(f"--{field.name.replace('_', '-')}", type=int, metavar="N")
    group = parser.add_argument_group("the job")
    group.add_argument("--batch", type=int, metavar="N", help="sequences in a step; default: 4 for each rank")
    group.add_argument("--sequence-length", type=int, default=4096, metavar="N", help="default: 4096")
    group.add_argument("--micro-batch", type=int, default=1, metavar="N", help="sequences in a pass; default: 1")
    group.add_argument("--memory", type=quantity(parse_size), default="80GB", help="of a rank; default: 80GB")
    group.add_argument("--tflops", type=float, default=400, help="that a rank sustains; default: 400")
    group = parser.add_argument_group("the layout: what is not given is searched")
    for degree in _DEGREES:
        group.add_argument(f"--{degree}-parallel", f"--{degree[0]}p", dest=degree, type=int, metavar="N")
    group.add_argument("--fsdp", action=argparse.BooleanOptionalAction)
    group.add_argument("--top", type=int, default=10, metavar="N", help="layouts to show; default: 10")
    _add_shared_options(parser)
    parser.set_defaults(run=run_step)


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes and seconds")
    group = parser.add_argument_group("the cluster: two of the first three, or --ranks alone")
    for name in ("--ranks", "--nodes", "--ranks-per-node"):
        group.add_argument(name, type=int, metavar="N")
    add_link_options(group)


def _nodes(options: argparse.Namespace, usual_node: int | None) -> tuple[int, int]:
    """The number of nodes, and of ranks on each."""
    counts = given(options, "ranks", "nodes", "ranks_per_node")
    require_positive_int(**counts)
    ranks, nodes, size = options.ranks, options.nodes, options.ranks_per_node
    if ranks is None and (nodes is None or (size or usual_node) is None):
        raise ValueError("give --ranks, or --nodes and --ranks-per-node")
    ranks = ranks or nodes * (size or usual_node)
    size = size or (max(ranks // nodes, 1) if nodes else min(ranks, usual_node or ranks))
    if ranks % size or (nodes or ranks // size) * size != ranks:
        raise ValueError(f"{ranks} ranks do not make {nodes or 'whole'} nodes of {size}: check --ranks-per-node")
    return ranks // size, size


def _describe(nodes: int, size: int, links: LinkProfile) -> str:
    inside, across = (
        f"{format_rate(link.bandwidth)}, {format_time(link.latency)}"
        for link in (links.inside_node, links.across_nodes)
    )
    if nodes == 1:
        return f"{size} ranks on one node ({inside})"
    return (
        f"{nodes} nodes of {size} ranks ({inside}); network ports per node: {links.ports_per_node or size} ({across})"
    )


def run_collective(options: argparse.Namespace) -> int:
    links, (count, size), out = links_of(options), _nodes(options, None), console()
    collective, nodes = options.collective, (size,) * count
    chosen = choose(collective, options.size, nodes, links)
    names = ALGORITHMS[collective] if options.algorithm is None else [options.algorithm.replace("auto", chosen)]
    prices = [price(collective, name, options.size, nodes, links) for name in names]
    if options.json:
        found = vars(prices[0]) if options.algorithm else {"auto": chosen, "algorithms": list(map(vars, prices))}
        asked = {"collective": collective, "size": options.size, "ranks": count * size, "nodes": count}
        out.print(json.dumps({**asked, **found, "links": links.as_dict()}), soft_wrap=True)
        return 0
    out.print(f"Predicted: {collective} of {format_size(options.size)} on {_describe(count, size, links)}\n")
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


def run_step(options: argparse.Namespace) -> int:
    require_positive_int(top=options.top)
    shape = given(options, *(field.name for field in dataclasses.fields(Model)))
    if options.model is None and not {"layers", "hidden"} <= shape.keys():
        raise ValueError(f"give --model ({', '.join(MODELS)}), or a shape with at least --layers and --hidden")
    model = dataclasses.replace(MODELS[options.model], **shape) if options.model else Model(**shape)
    cluster = Cluster(*_nodes(options, 8), links_of(options), options.memory, options.tflops * 1e12)
    sequences = 4 * cluster.ranks if options.batch is None else options.batch
    batch = Batch(sequences, options.sequence_length, options.micro_batch)
    prices = rank_layouts(model, batch, cluster, **given(options, *_DEGREES, "fsdp"))
    if options.json:
        asked = {"model": vars(model), "batch": vars(batch), "links": cluster.links.as_dict(), "fitting": len(prices)}
        console().print(json.dumps({**asked, "layouts": list(map(_as_dict, prices[: options.top]))}), soft_wrap=True)
    else:
        _print_step(model, batch, cluster, prices, options.top)
    return 0


def _as_dict(found: StepPrice) -> dict[str, Any]:
    traffic = [{**item._asdict(), "crosses_nodes": item.crosses_nodes} for item in found.traffic]
    return {**vars(found), "layout": vars(found.layout), "traffic": traffic}


def _print_step(model: Model, batch: Batch, cluster: Cluster, prices: list[StepPrice], top: int) -> None:
    out, best = console(), prices[0]
    out.print(f"Predicted: {model.parameters / 1e9:.3g}B parameters, {batch.sequences} x {batch.length} tokens a step")
    out.print(_describe(cluster.nodes, cluster.ranks_per_node, cluster.links))
    out.print(f"Layouts that fit in {format_size(cluster.memory)}: {len(prices)}\n")
    rows = [
        [
            _name(found.layout),
            " ".join(dict.fromkeys(t.parallelism.split(",")[0] for t in found.traffic if t.crosses_nodes)) or "nothing",
            *map(format_time, (found.seconds_interleaved, found.seconds_overlapped, found.seconds)),
            format_size(found.memory),
        ]
        for found in prices[:top]
    ]
    out.print(table(["layout", "crosses nodes", "interleaved", "overlapped", "no overlap", "memory"], rows, left=2))
    out.print(f"\n{_name(best.layout)}: compute {format_time(best.compute_seconds)}, bubble {best.bubble:.0%}\n")
    rows = [
        [
            *(item.parallelism, item.collective, str(item.ranks), str(item.calls), format_time(item.seconds)),
            *(format_size(item.bytes_per_rank), format_size(item.bytes_per_node)),
        ]
        for item in best.traffic
    ]
    out.print(table(["traffic", "collective", "ranks", "calls", "time", "sent by a rank", "by a node"], rows, left=2))


def _name(layout: Strategy) -> str:
    return " ".join(f"{degree[0]}p{getattr(layout, degree)}" for degree in _DEGREES) + " fsdp" * layout.fsdp
