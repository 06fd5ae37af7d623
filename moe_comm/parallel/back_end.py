"""A layer as the back end of a framework, which shards and saves the weights, and reduces and clips their gradients."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._util.files import FilePath
from ..comm.lockstep import connect_hosts, number_model
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..experts.stores.fsdp import FrameworkStore
from ..layer.base import ExpertLayer
from ..layer.dispatcher import Dispatcher, DispatchPlan
from ..layer.order import CallOrder
from ..links import LinkProfile
from ..routing.notes import RouterNotes
from ..routing.routing import Routing
from .discovery import Parallelism

#: The topologies of each default process group, by their arguments.
_topologies: weakref.WeakKeyDictionary[Any, dict[tuple, Topology]] = weakref.WeakKeyDictionary()


def shared_topology(expert_parallel: int, links: LinkProfile | FilePath | None) -> Topology:
    """Returns one topology for all layers, since ranks may have different numbers of them.

    Every rank must make the first call with these arguments.
    """
    built = _topologies.setdefault(dist.group.WORLD, {})
    if (expert_parallel, links) not in built:
        with torch.device("cpu"):  # Frameworks build their models on `meta`.
            built[expert_parallel, links] = Topology(expert_parallel, links=links)
    return built[expert_parallel, links]


def serve_framework(layer: ExpertLayer, mesh: DeviceMesh, topology: Topology) -> None:
    """Gives `layer` the layout of experts that a framework has spread over `mesh`. Every rank of `mesh` calls it."""
    group = topology.experts.flat
    ranks = dist.get_process_group_ranks(mesh.get_group())
    if list(group.ranks) != ranks:
        raise ValueError(
            f"the framework spreads the experts over the ranks {ranks}, but moe_comm over {list(group.ranks)}"
        )
    with torch.device("cpu"):
        group.require_same("the expert-parallel back end", layer.dispatch.settings())
        connect_hosts(group)
        name = f"MoE layer {number_model(group)}"
    layer.store_type = FrameworkStore
    layer.set_layout(Layout(layer.num_experts, topology.experts, layer.dispatch, name, sums_gradients=True))
    layer.order = CallOrder(name)
    Parallelism(topology, "host").mark(layer)


def plan_dispatch_only(layer: ExpertLayer, topology: Topology, routing: Routing) -> DispatchPlan:
    """Plans a dispatch without the experts' arithmetic, for weights that only the framework can compute with."""
    if "_dispatcher" not in vars(layer):
        vars(layer)["_dispatcher"] = Dispatcher(layer.num_experts, topology, layer.dispatch)
    dispatcher: Dispatcher = vars(layer)["_dispatcher"]
    dispatcher._layout = layer.layout  # A recording replaces the layer's layout.
    notes = layer.begin_tally(RouterNotes({}), routing.expert_ids.device)
    plan = dispatcher.plan(routing)
    if notes is not None:
        layer.tally.note(layer.layout, plan._plan, routing.expert_ids, plan._ids, notes)
    return plan
