"""The collectives of one training step, as the busiest pipeline stage makes them. Everything travels in bf16."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..collectives.steps import Nodes, node_of_each_rank
from .alpha_beta import all_to_all_seconds, price
from .workload import Batch, Cluster, Model, Strategy

ITEM_BYTES = 2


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


def stage_parameters(model: Model, layout: Strategy) -> tuple[float, float]:
    """A rank's dense and expert parameters, before FSDP shards them."""
    layers, embeddings = math.ceil(model.layers / layout.pipeline), 2 if layout.pipeline == 1 else 1
    dense = (layers * model.dense_per_layer + embeddings * model.per_embedding) / layout.tensor
    return dense, layers * math.ceil(model.experts / layout.expert) * model.per_expert


def step_traffic(model: Model, batch: Batch, cluster: Cluster, layout: Strategy) -> Iterator[Traffic]:
    layers, passes = math.ceil(model.layers / layout.pipeline), batch.sequences // (layout.data * batch.micro)
    activation = batch.micro * batch.length * model.hidden * ITEM_BYTES

    def collective(parallelism: str, name: str, ranks: int, stride: int, size: float, calls: int) -> Iterator[Traffic]:
        if ranks > 1 and size:
            nodes = _placed(cluster, ranks, stride)
            sharing = min(stride, cluster.ranks_per_node)
            one = price(name, "native", size, nodes, cluster.links, sharing=sharing)
            totals = one.seconds, one.bytes_per_rank, one.bytes_per_node * sharing
            yield Traffic(parallelism, name, ranks, calls, *(calls * total for total in totals))

    # After attention and after any dense block, forward and backward.
    blocks = 2 if model.dense_ffn else 1
    yield from collective("tensor", "all_reduce", layout.tensor, 1, activation, 2 * blocks * layers * passes)
    if layout.tensor > 1 and model.experts:  # Each rank routes a slice of the sequence, and the slices are rejoined.
        yield from collective("tensor", "all_gather", layout.tensor, 1, activation, 2 * layers * passes)
    if layout.pipeline > 1:
        yield _pipeline(cluster, layout, activation / layout.tensor, 2 * passes)
    if layout.expert > 1:
        yield _dispatch(model, cluster, layout, activation / layout.tensor, 4 * layers * passes)
    groups = ("dense", layout.data, layout.tensor), ("experts", layout.replicas, layout.expert)
    for (part, *group), parameters in zip(groups, stage_parameters(model, layout), strict=True):
        size, (ranks, stride) = parameters * ITEM_BYTES, group
        if layout.fsdp:
            yield from collective(f"fsdp, {part}", "all_gather", ranks, stride, size / layers, 2 * layers * passes)
            yield from collective(f"fsdp, {part}", "reduce_scatter", ranks, stride, size / layers, layers * passes)
        else:
            yield from collective(f"data, {part}", "all_reduce", ranks, stride, size / layers, layers)


def _placed(cluster: Cluster, ranks: int, stride: int) -> Nodes:
    """The nodes of a group of ranks `stride` apart. Of the groups that follow each other, the most spread out."""
    starts = np.arange(0, cluster.ranks, ranks * stride)[: cluster.ranks_per_node, None]
    groups = (starts + stride * np.arange(ranks)) // cluster.ranks_per_node
    return max((tuple(np.unique(group, return_counts=True)[1].tolist()) for group in groups), key=len)


def _pipeline(cluster: Cluster, layout: Strategy, size: float, calls: int) -> Traffic:
    """Every rank sends to its match in the next stage."""
    stage, links = layout.data * layout.tensor, cluster.links
    leaving = min(stage, cluster.ranks_per_node) if cluster.nodes > 1 else 0
    link = links.across_nodes if leaving else links.inside_node
    per_port = max(leaving / (links.ports_per_node or cluster.ranks_per_node), 1)
    seconds = link.latency + size * per_port / link.bandwidth
    return Traffic("pipeline", "send_receive", 2, calls, calls * seconds, calls * size, calls * size * leaving)


def _dispatch(model: Model, cluster: Cluster, layout: Strategy, size: float, calls: int) -> Traffic:
    """With uniform routing, and a token sent once to each place that has any of its experts. In one hop or two."""
    nodes = _placed(cluster, layout.expert, 1)
    node, is_other = node_of_each_rank(nodes), ~np.eye(layout.expert, dtype=bool)
    same_node = node[:, None] == node

    def share_for_one_of(places: int) -> float:
        elsewhere = model.experts - math.ceil(model.experts / places)
        return 1 - math.comb(elsewhere, model.top_k) / math.comb(model.experts, model.top_k)

    to_rank = size * share_for_one_of(layout.expert)
    routes = [[to_rank * is_other]]
    if len(set(nodes)) == 1:
        local = np.arange(layout.expert) % nodes[0]
        across = size * share_for_one_of(len(nodes)) * ((local[:, None] == local) & is_other)
        routes.append([across, len(nodes) * to_rank * (same_node & is_other)])
    times = [sum(all_to_all_seconds(hop, node.tolist(), cluster.links) for hop in hops) for hops in routes]
    sent = np.sum(routes[np.argmin(times)], axis=0)
    totals = min(times), sent.sum(1).max(), np.bincount(node, (sent * ~same_node).sum(1)).max()
    return Traffic("expert", "all_to_all", layout.expert, calls, *(calls * float(total) for total in totals))
