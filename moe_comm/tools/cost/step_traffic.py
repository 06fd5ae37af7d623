"""The collectives of one training step, as the busiest pipeline stage makes them."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...links import LinkProfile
from ...pricing.alpha_beta import Loads, Price, price
from ...pricing.dispatch import can_relay, chunk_rule, prefers_two_hops
from ...pricing.hardware import hardware_behind, ranks_per_port
from ...pricing.rows import TrainingRows, training_rows
from ...pricing.steps import Nodes
from .stage import Parameters, Stage
from .workload import Cluster

_BUCKET_BYTES = 25 << 20  # This is DDP's default.
_MOST_RANKS_COUNTED = 64


class Traffic(NamedTuple):
    """The calls of one kind in a step. Times and bytes are their totals."""

    parallelism: str  # such as "expert", or "fsdp, dense"
    collective: str
    ranks: int
    calls: int
    seconds: float
    bytes_per_rank: float
    bytes_per_node: float  # A node sends these to other nodes.

    @property
    def kind(self) -> str:
        """One of `tensor`, `pipeline`, `expert`, `fsdp` and `data`."""
        return self.parallelism.partition(",")[0]

    @property
    def crosses_nodes(self) -> bool:
        return self.bytes_per_node > 0


def step_traffic(stage: Stage) -> Iterator[Traffic]:
    model, training, layout = stage.job.model, stage.job.training, stage.layout
    activation_bytes = stage.tokens * model.hidden * training.item_bytes

    # Attention and any plain block have an all-gather before them and a reduce-scatter after, which cost one
    # all-reduce. Routed experts need neither, as they work on each rank's slice of the sequence.
    blocks = round(stage.layers * model.attention_blocks)
    if model.dense_ffn and not model.experts:
        blocks += stage.layers
    elif model.dense_layer_ffn:
        blocks += stage.dense_layers
    passes = (1 + stage.job.trains + training.recomputes) * stage.micro_batches
    yield from _collective(
        stage.job.cluster,
        "tensor",
        "all_reduce",
        ranks=layout.tensor,
        stride=1,
        size=activation_bytes * layout.tensor,
        calls=blocks * passes,
    )
    if layout.pipeline > 1:
        yield _pipeline(stage, activation_bytes)
    if layout.expert > 1 and stage.moe_layers:
        yield _exchanges(stage)
    yield from _weights_and_gradients(stage, stage.dense, stage.layers)
    yield from _weights_and_gradients(stage, stage.experts, max(stage.moe_layers, 1))


def _weights_and_gradients(stage: Stage, part: Parameters, layers: int) -> Iterator[Traffic]:
    training = stage.job.training
    weight_bytes = part.nbytes
    gradient_bytes = part.trained * training.state_bytes
    if stage.layout.pipeline > 1:  # A schedule keeps the weights gathered and the gradients whole until the step ends.
        gathers = reductions = layers
    else:
        gathers = (2 if stage.job.trains else 1) * stage.micro_batches * layers
        reductions = stage.micro_batches * layers

    def collective(kind: str, name: str, size: float, calls: int) -> Iterator[Traffic]:
        return _collective(
            stage.job.cluster,
            f"{kind}, {part.name}",
            name,
            ranks=part.ranks,
            stride=part.stride,
            size=size,
            calls=calls,
        )

    if stage.layout.fsdp:
        yield from collective("fsdp", "all_gather", weight_bytes / layers, gathers)
    if part.shards_trained:
        yield from collective("fsdp", "reduce_scatter", gradient_bytes / layers, reductions)
    elif gradient_bytes:
        buckets = min(math.ceil(gradient_bytes / _BUCKET_BYTES), layers)
        yield from collective("data", "all_reduce", gradient_bytes / buckets, buckets)


def _collective(
    cluster: Cluster, parallelism: str, name: str, *, ranks: int, stride: int, size: float, calls: int
) -> Iterator[Traffic]:
    """Yields the traffic of a group whose ranks are `stride` apart, unless nothing would be sent."""
    if ranks == 1 or not size or not calls:
        return
    nodes = _nodes_of_group(cluster, ranks, stride)
    groups_on_a_node = min(stride, cluster.ranks_per_node)
    one = _price(name, size, nodes, cluster.links, groups_on_a_node, is_bucket=parallelism.startswith("data"))
    yield Traffic(
        parallelism=parallelism,
        collective=name,
        ranks=ranks,
        calls=calls,
        seconds=calls * one.seconds,
        bytes_per_rank=calls * one.bytes_per_rank,
        bytes_per_node=calls * one.bytes_per_node * groups_on_a_node,
    )


@functools.lru_cache(maxsize=8192)
def _price(name: str, size: float, nodes: Nodes, links: LinkProfile, sharing: int, is_bucket: bool) -> Price:
    """FSDP and tensor parallelism call the back end. Gradient buckets take one of our algorithms if that is faster."""
    prices = [price(name, "native", size, nodes, links, sharing=sharing)]
    if is_bucket and (links.backend == "gloo" or links.factor(name, "native", nodes) is not None):
        prices.append(price(name, "hierarchical", size, nodes, links, sharing=sharing))
    return min(prices, key=lambda found: found.seconds)


@functools.lru_cache(maxsize=4096)
def _nodes_of_group(cluster: Cluster, ranks: int, stride: int) -> Nodes:
    """Returns the nodes of a group of ranks `stride` apart. Of all such groups, it takes the most spread out."""
    per_node = cluster.ranks_per_node
    firsts = np.arange(0, cluster.ranks, ranks * stride)[:per_node]
    lasts = firsts + stride * (ranks - 1)
    first = firsts[np.argmax(lasts // per_node - firsts // per_node)]
    _, counts = np.unique((first + stride * np.arange(ranks)) // per_node, return_counts=True)
    if ranks > _MOST_RANKS_COUNTED:
        # A large group is priced as if it filled its nodes evenly, since counting its messages would take minutes.
        return (ranks // len(counts),) * len(counts)
    return tuple(counts.tolist())


def _pipeline(stage: Stage, size: float) -> Traffic:
    """Returns the traffic between stages, in which every rank sends to its match in the next one."""
    cluster, links = stage.job.cluster, stage.job.cluster.links
    calls = (4 if stage.is_dual_pipe else 2) * stage.micro_batches
    if cluster.nodes > 1:
        link = links.across_nodes
        ranks_crossing = min(stage.layout.data * stage.layout.tensor, cluster.ranks_per_node)
    else:
        link = links.inside_node
        ranks_crossing = 0
    return Traffic(
        parallelism="pipeline",
        collective="send_receive",
        ranks=2,
        calls=calls,
        seconds=calls * (link.latency + size * ranks_per_port(links, ranks_crossing) / link.bandwidth),
        bytes_per_rank=calls * size,
        bytes_per_node=calls * size * ranks_crossing,
    )


def takes_two_hops(stage: Stage) -> bool:
    """Returns whether tokens travel in two hops: because a trace shows that to be faster, or by the layer's rule."""
    if stage.skew is not None:
        return stage.skew.two_hops
    nodes = _expert_nodes(stage)
    return can_relay(nodes) and prefers_two_hops(nodes, stage.job.cluster.profile, stage.job.model.top_k)


def chunks_of(stage: Stage) -> int:
    """Returns the number of chunks that the layer would choose, in a pass that has no pair."""
    job = stage.job
    rule = chunk_rule(
        hardware_behind(job.cluster.links),  # The layer does not know the rates that the user gives this command.
        _expert_nodes(stage),
        job.cluster.profile,
        two_hops=takes_two_hops(stage),
        top_k=job.model.top_k,
        experts_per_rank=stage.held_experts,
        token_bytes=job.model.expert_hidden * job.training.item_bytes,
        combine_row_bytes=_rows(stage).combine,
    )
    return rule.chunks_for(math.ceil(stage.tokens))


def _expert_nodes(stage: Stage) -> Nodes:
    return _nodes_of_group(stage.job.cluster, stage.layout.expert, 1)


def _rows(stage: Stage) -> TrainingRows:
    return training_rows(stage.job.model.expert_hidden, stage.job.training.item_bytes, stage.job.model.top_k)


def exchanges_per_layer(stage: Stage) -> int:
    """Returns how often a micro-batch's tokens, or their gradients, travel in one MoE layer."""
    return len(_row_bytes(stage))


def _row_bytes(stage: Stage) -> list[int]:
    rows = _rows(stage)
    forward = [rows.dispatch, rows.combine]
    if not stage.job.trains:
        return forward
    return [*rows, *forward] if stage.job.training.recompute == "full" else list(rows)


class _Exchange(NamedTuple):
    seconds: float
    bytes_per_rank: float
    bytes_per_node: float


def _exchanges(stage: Stage) -> Traffic:
    calls = exchanges_per_layer(stage) * stage.moe_layers * stage.micro_batches
    if stage.skew is None:
        one = _even_exchange(stage)
    else:
        of_micro_batch = stage.skew.exchange_seconds, stage.skew.bytes_per_rank, stage.skew.bytes_per_node
        one = _Exchange(*(figure / stage.layout.tensor for figure in of_micro_batch))
    return Traffic(
        parallelism="expert",
        collective="all_to_all",
        ranks=stage.layout.expert,
        calls=calls,
        seconds=calls * one.seconds,
        bytes_per_rank=calls * one.bytes_per_rank,
        bytes_per_node=calls * one.bytes_per_node,
    )


def _even_exchange(stage: Stage) -> _Exchange:
    """Returns a mean exchange of tokens that are routed evenly, and go once to each place that has their experts."""
    row_bytes = _row_bytes(stage)
    batch_bytes = stage.tokens * sum(row_bytes) / len(row_bytes)
    ranks, nodes = stage.layout.expert, _expert_nodes(stage)
    to_rank = batch_bytes * stage.share_reaching(ranks)
    if takes_two_hops(stage):
        across = (len(nodes) - 1) * batch_bytes * stage.share_reaching(len(nodes))
        inside = (nodes[0] - 1) * len(nodes) * to_rank
        sent = across + inside
        loads = Loads(  # Each field has an entry for the hop across nodes, and one for the hop inside them.
            inside_messages=np.array([0, nodes[0] - 1]),
            inside_bytes=np.array([0, inside]),
            across_messages=np.array([len(nodes) - 1, 0]),
            across_bytes=np.array([across, 0]),
            node_bytes=np.array([nodes[0] * across, 0]),
        )
    else:
        sent = (ranks - 1) * to_rank
        near, far = max(nodes) - 1, ranks - min(nodes)
        loads = Loads(
            inside_messages=np.array([near]),
            inside_bytes=np.array([near * to_rank]),
            across_messages=np.array([far]),
            across_bytes=np.array([far * to_rank]),
            node_bytes=np.array([max(size * (ranks - size) for size in set(nodes)) * to_rank]),
        )
    return _Exchange(
        seconds=float(loads.seconds(stage.job.cluster.links).sum()),
        bytes_per_rank=sent,
        bytes_per_node=float(loads.node_bytes.sum()),
    )
