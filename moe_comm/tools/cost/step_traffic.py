"""The collectives of one training step, as the busiest pipeline stage makes them."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...links import LinkProfile
from ...pricing.algorithms import ALGORITHMS
from ...pricing.alpha_beta import Loads, Price, price
from ...pricing.steps import Nodes
from .stage import Parameters, Stage
from .workload import Cluster

_BUCKET_BYTES = 25 << 20
_MOST_RANKS_COUNTED = 64


class Traffic(NamedTuple):
    """The calls of one kind in a step. Times and bytes are their totals."""

    parallelism: str
    collective: str
    ranks: int
    calls: int
    seconds: float
    bytes_per_rank: float
    bytes_per_node: float  # sent to other nodes

    @property
    def crosses_nodes(self) -> bool:
        return self.bytes_per_node > 0


def step_traffic(stage: Stage) -> Iterator[Traffic]:
    job, layout, passes = stage.job, stage.layout, stage.passes
    own_rows = stage.tokens * job.model.hidden * job.training.item_bytes
    all_rows, sweeps = own_rows * layout.tensor, (2 + job.training.recomputes) * passes

    # An all-gather before and a reduce-scatter after attention and any plain block, which cost one all-reduce. An MoE
    # layer needs neither, as it works on each rank's slice of the sequence.
    blocks = stage.layers + (stage.layers - stage.moe_layers if job.model.dense_ffn else stage.dense_layers)
    yield from _collective(job.cluster, "tensor", "all_reduce", layout.tensor, 1, all_rows, blocks * sweeps)
    if layout.pipeline > 1:
        yield _pipeline(stage, own_rows, 2 * (1 + stage.is_dual_pipe) * passes)
    if layout.expert > 1 and stage.moe_layers:
        exchanges = 6 if job.training.recompute == "full" else 4
        yield _dispatch(stage, own_rows, exchanges * stage.moe_layers * passes)
    yield from _weights_and_gradients(stage, stage.dense, stage.layers)
    yield from _weights_and_gradients(stage, stage.experts, max(stage.moe_layers, 1))


def _weights_and_gradients(stage: Stage, part: Parameters, layers: int) -> Iterator[Traffic]:
    cluster, training, group = stage.job.cluster, stage.job.training, (part.ranks, part.stride)
    weights, gradients = part.total * training.item_bytes, part.trained * training.state_bytes
    # A pipeline's schedule keeps the weights gathered and the gradients whole until the step ends.
    gathers, reductions = (1, 1) if stage.layout.pipeline > 1 else (2 * stage.passes, stage.passes)
    if stage.layout.fsdp:
        yield from _collective(cluster, f"fsdp, {part.name}", "all_gather", *group, weights / layers, gathers * layers)
    if part.shards_trained:
        calls = reductions * layers
        yield from _collective(cluster, f"fsdp, {part.name}", "reduce_scatter", *group, gradients / layers, calls)
    elif gradients:
        buckets = min(math.ceil(gradients / _BUCKET_BYTES), layers)
        yield from _collective(cluster, f"data, {part.name}", "all_reduce", *group, gradients / buckets, buckets)


def _collective(
    cluster: Cluster, parallelism: str, name: str, ranks: int, stride: int, size: float, calls: int
) -> Iterator[Traffic]:
    if ranks > 1 and size and calls:
        nodes, sharing = _placed(cluster, ranks, stride), min(stride, cluster.ranks_per_node)
        one = _price(name, size, nodes, cluster.links, sharing, is_ours=parallelism.startswith("data"))
        totals = one.seconds, one.bytes_per_rank, one.bytes_per_node * sharing
        yield Traffic(parallelism, name, ranks, calls, *(calls * total for total in totals))


@functools.lru_cache(maxsize=8192)
def _price(name: str, size: float, nodes: Nodes, links: LinkProfile, sharing: int, is_ours: bool) -> Price:
    """FSDP and tensor parallelism call the back end. Gradient buckets take one of our algorithms if that is faster."""
    has_choice = is_ours and (links.backend == "gloo" or links.factor(name, "native", nodes) is not None)
    algorithms = [own for own in ALGORITHMS[name] if own == "native" or (has_choice and own == "hierarchical")]
    return min((price(name, own, size, nodes, links, sharing=sharing) for own in algorithms), key=lambda p: p.seconds)


@functools.lru_cache(maxsize=4096)
def _placed(cluster: Cluster, ranks: int, stride: int) -> Nodes:
    """The nodes of a group of ranks `stride` apart. Of the groups that follow each other, the most spread out."""
    size = cluster.ranks_per_node
    starts = np.arange(0, cluster.ranks, ranks * stride)[:size]
    start = starts[np.argmax((starts + stride * (ranks - 1)) // size - starts // size)]
    counts = np.unique((start + stride * np.arange(ranks)) // size, return_counts=True)[1]
    # A large group is priced as if it filled its nodes evenly. Counting its messages would make a search take minutes.
    return (ranks // len(counts),) * len(counts) if ranks > _MOST_RANKS_COUNTED else tuple(counts.tolist())


def _pipeline(stage: Stage, size: float, calls: int) -> Traffic:
    """Every rank sends to its match in the next stage."""
    cluster, links = stage.job.cluster, stage.job.cluster.links
    leaving = min(stage.layout.data * stage.layout.tensor, cluster.ranks_per_node) if cluster.nodes > 1 else 0
    link = links.across_nodes if leaving else links.inside_node
    per_port = max(leaving / (links.ports_per_node or cluster.ranks_per_node), 1)
    seconds = link.latency + size * per_port / link.bandwidth
    return Traffic("pipeline", "send_receive", 2, calls, calls * seconds, calls * size, calls * size * leaving)


def _dispatch(stage: Stage, size: float, calls: int) -> Traffic:
    """With uniform routing, and a token sent once to each place that has any of its experts. In one hop or two."""
    ranks, links = stage.layout.expert, stage.job.cluster.links
    nodes = _placed(stage.job.cluster, ranks, 1)
    count, sizes = len(nodes), set(nodes)
    most, least = max(sizes), min(sizes)
    to_rank, to_node = size * stage.share_for_one_of(ranks), size * stage.share_for_one_of(count)

    # Each hop is a row of the fields of `Loads`.
    by_node = max(own * (ranks - own) for own in sizes) * to_rank
    routes = [[(most - 1, (most - 1) * to_rank, ranks - least, (ranks - least) * to_rank, by_node)]]
    if most == least:
        across, inside = (count - 1) * to_node, (most - 1) * count * to_rank
        routes.append([(0, 0, count - 1, across, most * across), (most - 1, inside, 0, 0, 0)])
    hops = min((Loads(*np.array(route, float).T) for route in routes), key=lambda hops: hops.seconds(links).sum())
    sent = (ranks - 1) * to_rank if len(hops.node_bytes) == 1 else (hops.inside_bytes + hops.across_bytes).sum()
    totals = hops.seconds(links).sum(), sent, hops.node_bytes.sum()
    return Traffic("expert", "all_to_all", ranks, calls, *(calls * float(total) for total in totals))
