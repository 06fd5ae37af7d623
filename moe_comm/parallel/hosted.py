"""A layer as the back end of a host, which shards its weights, and reduces, clips and saves their gradients."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._util.files import FilePath
from ..comm.lockstep import connect_hosts, number_model
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..experts.stores.sharded import FrameworkStore
from ..layer.base import ExpertLayer
from ..layer.dispatcher import Dispatcher, DispatchPlan
from ..layer.order import CallOrder
from ..links import LinkProfile
from ..routing.routing import Routing
from .discovery import Parallelism

_topologies: weakref.WeakKeyDictionary[Any, dict[Any, Topology]] = weakref.WeakKeyDictionary()  # by default group


def shared_topology(expert_parallel: int, links: LinkProfile | FilePath | None) -> Topology:
    """One for all layers, of which ranks may have different numbers. The first time, every rank must ask."""
    built = _topologies.setdefault(dist.group.WORLD, {})
    if (expert_parallel, links) not in built:
        with torch.device("cpu"):  # Hosts build their models on `meta`.
            built[expert_parallel, links] = Topology(expert_parallel, links=links)
    return built[expert_parallel, links]


def serve_host(layer: ExpertLayer, mesh: DeviceMesh, topology: Topology) -> None:
    group, ranks = topology.experts.flat, dist.get_process_group_ranks(mesh.get_group())
    if list(group.ranks) != ranks:
        raise ValueError(f"the host spreads the experts over the ranks {ranks}, but moe_comm over {list(group.ranks)}")
    with torch.device("cpu"):
        group.require_same("the expert-parallel back end", layer.dispatch.settings())
        connect_hosts(group)
        name = f"MoE layer {number_model(group)}"
    layer.store_type = FrameworkStore
    layer.set_layout(Layout(layer.num_experts, topology.experts, layer.dispatch, name, sums_gradients=True))
    layer.order = CallOrder(name)
    Parallelism(topology, "host").mark(layer)


def plan_for_hosts_experts(layer: ExpertLayer, topology: Topology, routing: Routing) -> DispatchPlan:
    """For weights that only the host can compute with."""
    if "_dispatcher" not in vars(layer):
        vars(layer)["_dispatcher"] = Dispatcher(layer.num_experts, topology, layer.dispatch)
    dispatcher: Dispatcher = vars(layer)["_dispatcher"]
    dispatcher._layout = layer.layout  # A recording replaces it.
    return dispatcher.plan(routing)
