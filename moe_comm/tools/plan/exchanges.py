"""The all-to-alls of one expert-parallel group, counted once in rows, and then priced for rows of any size."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...links import LinkProfile
from ...pricing.alpha_beta import Loads, peaks
from .cluster import TargetCluster


class Traffic(NamedTuple):
    """The bytes that some exchanges send over the whole cluster, and their time."""

    inter_node_bytes: float = 0
    intra_node_bytes: float = 0
    seconds: float = 0

    def plus(self, times: float, other: "Traffic") -> "Traffic":
        return Traffic(*(figure + times * added for figure, added in zip(self, other, strict=True)))


class Hop(NamedTuple):
    """One all-to-all in every group of a cluster, in rows."""

    loads: Loads
    inter_node_rows: float
    intra_node_rows: float
    received: np.ndarray  # by member


def traffic_of(hops: Iterable[Hop], row_bytes: float, links: LinkProfile) -> Traffic:
    total = Traffic()
    for hop in hops:
        seconds = float(hop.loads.seconds(links, row_bytes))
        total = total.plus(1, Traffic(hop.inter_node_rows * row_bytes, hop.intra_node_rows * row_bytes, seconds))
    return total


def flat_hop(cluster: TargetCluster, to_rank: np.ndarray, source_of_member: np.ndarray) -> Hop:
    """Returns the hop in which each member sends what its source has in `to_rank`, which is `[source, rank]`.

    No matrix from member to member is made, since a large group has far more members than sources.
    """
    nodes, per_node = len(cluster.node_sizes), cluster.members_per_node
    source, node = source_of_member.reshape(nodes, per_node), np.arange(nodes)
    sent = _with_messages(to_rank).reshape(2, -1, nodes, per_node)
    inside = sent[:, source, node[:, None]] * (1 - np.eye(per_node))
    sent_across = (sent.sum(3)[:, source] * (1 - np.eye(nodes))[:, None]).sum(3)
    members = (source == np.arange(len(to_rank))[:, None, None]).sum(2, dtype=float)  # [source, node]
    received_across = np.einsum("msnr,sn->mnr", sent, members.sum(1, keepdims=True) - members)
    return _hop(cluster, inside=(inside.sum(3), inside.sum(2)), across=(sent_across, received_across))


def relayed_hops(
    cluster: TargetCluster, to_rank: np.ndarray, to_node: np.ndarray, source_of_member: np.ndarray
) -> list[Hop]:
    """Returns the hop across nodes and the one inside them. `to_node` is `[source, node]`."""
    nodes, per_node = len(cluster.node_sizes), cluster.members_per_node
    source = source_of_member.reshape(nodes, per_node)
    across = _with_messages(to_node[source] * (1 - np.eye(nodes))[:, None])  # [..., node, local rank, other node]
    # A rank relays for the ranks that have its local index in their nodes.
    relays_for = (source == np.arange(len(to_rank))[:, None, None]).sum(1, dtype=float)  # [source, local rank]
    relayed = (relays_for.T @ to_rank).reshape(per_node, nodes, per_node).swapaxes(0, 1)
    inside = _with_messages(relayed * (1 - np.eye(per_node)))
    nothing = (np.zeros((2, nodes, per_node)),) * 2
    return [
        _hop(cluster, inside=nothing, across=(across.sum(3), across.sum(1).swapaxes(1, 2))),
        _hop(cluster, inside=(inside.sum(3), inside.sum(2)), across=nothing),
    ]


@functools.lru_cache(64)
def equal_hops(cluster: TargetCluster, to_rank: int, to_node: int | None = None) -> list[Hop]:
    """Returns the hops in which every member has equally many rows for every rank. With `to_node`, there are two."""
    ranks = cluster.expert_parallel
    rows, one_source = np.full((1, ranks), float(to_rank)), np.zeros(ranks, int)
    if to_node is None:
        return [flat_hop(cluster, rows, one_source)]
    return relayed_hops(cluster, rows, np.full((1, len(cluster.node_sizes)), float(to_node)), one_source)


def _with_messages(rows: np.ndarray) -> np.ndarray:
    """Returns `rows` under a new first axis, `[messages or rows]`."""
    return np.stack([rows > 0, rows])


def _hop(cluster: TargetCluster, inside: tuple[np.ndarray, ...], across: tuple[np.ndarray, ...]) -> Hop:
    """Each pair holds what the members send, and what they receive, as `[messages or rows, node, local rank]`."""
    tally = np.array([inside, across]).reshape(2, 2, 2, -1).transpose(2, 1, 0, 3)
    sent, received = tally[1]
    intra_node_rows, inter_node_rows = (sent.sum(1) * cluster.groups).tolist()
    return Hop(peaks(tally, cluster.node_of_member), inter_node_rows, intra_node_rows, received.sum(0))
