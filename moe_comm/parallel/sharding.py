"""Giving each rank its experts, at the start or while a job runs."""

import gc
from collections.abc import Collection, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from .._util.derivatives import scale_gradient
from .._util.files import FilePath
from ..comm.failures import raising_together
from ..comm.groups import world_group
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..dispatch.placement.expert_map import ExpertMap
from ..dispatch.placement.placement import Placement, as_placement
from ..layer.base import ExpertLayer, spread_layers
from .counting import count_whole_in_frameworks
from .discovery import Model, Parallelism, named_layers, parallelism_of, refuse_if_back_end, topology_of
from .first_rank import copy_from_first_rank
from .optimizers import as_list, known_optimizers, parameters_of, watch_optimizer
from .slot_order import guard_slot_order
from .state_dicts import show_whole_in_state_dicts, showing_shards


def read_placement(placement: Placement | FilePath | None, topology: Topology) -> Placement:
    """Returns the placement, and raises on all ranks of the stage if one cannot read it."""
    with raising_together(topology.stage.flat, ValueError, TypeError, OSError):
        return as_placement(placement)


def placement_for(model: Model, placement: Placement | FilePath | None, topology: Topology) -> Placement:
    """Returns the given placement, or else the one that the model has. Every rank calls it."""
    if placement is None:
        expert_maps = {name: layer.layout.expert_map for name, layer in named_layers(model).items()}
        placement = Placement({name: expert_map for name, expert_map in expert_maps.items() if expert_map})
    return read_placement(placement, topology)


def plan_layouts(model: Model, topology: Topology, placement: Placement) -> dict[ExpertLayer, Layout]:
    """Returns each layer's layout. All that can fail does so here, before the model is changed."""
    if topology.world_size != world_group().size:
        raise ValueError(
            f"the Topology has {topology.world_size} of the job's {world_group().size} ranks: "
            "build it after torch.distributed.init_process_group"
        )
    refuse_if_back_end(model, "its experts cannot be sharded or placed again")
    layers = named_layers(model)
    everywhere = dict.fromkeys(name for names in topology.gather_by_stage(list(layers)) for name in names)
    with raising_together(world_group(), ValueError):  # A placement may fit the layers of some pipeline stages only.
        return _layouts(layers, topology, placement.for_layers(everywhere))


def _layouts(layers: dict[str, ExpertLayer], topology: Topology, placement: Placement) -> dict[ExpertLayer, Layout]:
    group = topology.experts.flat
    layouts = {}
    for name, layer in layers.items():
        expert_map = placement.expert_map(name, layer.num_experts, group.size)
        layout = _new_layout(layer, topology, f"MoE layer {name!r}" if name else "MoE", expert_map)
        current_ranks = layer.layout.hierarchy.flat.ranks
        if layer.spread_over is not None and current_ranks != group.ranks:
            raise ValueError(f"{layout.name} is already sharded over the ranks {list(current_ranks)}")
        layer.store.check_layout(layout)
        layouts[layer] = layout
    _refuse_shared_experts(layers)
    return layouts


def _new_layout(layer: ExpertLayer, topology: Topology, name: str, expert_map: ExpertMap | None) -> Layout:
    return Layout(
        layer.num_experts,
        topology.experts,
        layer.dispatch,
        name=name,
        expert_map=expert_map,
        meter=layer.layout.meter,
        transport=layer.layout.transport,
    )


def _refuse_shared_experts(layers: dict[str, ExpertLayer]) -> None:
    owners: dict[Tensor, str] = {}
    for name, layer in layers.items():
        for parameter in layer.experts.parameters():
            if owners.setdefault(parameter, name) != name:
                raise ValueError(
                    f"the layers {owners[parameter]!r} and {name!r} share their experts, which cannot be sharded "
                    "twice: call one layer in both places, with routing= if each is to have its own router"
                )


def shard_model(
    model: nn.Module, layouts: dict[ExpertLayer, Layout], topology: Topology, dense: Collection[Tensor] = ()
) -> None:
    """Gives each rank its part of the first rank's experts, and that rank's values of the tensors in `dense`."""
    copy_from_first_rank(model, topology, dense)
    for layer, layout in layouts.items():
        _shard(layer, layout, topology)
    count_whole_in_frameworks(model)


def _shard(layer: ExpertLayer, layout: Layout, topology: Topology) -> None:
    """Drops the other ranks' experts, or fetches this rank's if the layer has been sharded before."""
    layer.spread_over = topology
    if (parallelism := parallelism_of(layer)) is not None:
        parallelism.topology = topology
        _move(layer, layout, [])
        return
    is_whole = layer.layout.ranks == 1  # A loader may have read only this rank's experts.
    Parallelism(topology).mark(layer)
    layer.set_layout(layout)
    show_whole_in_state_dicts(layer)
    if is_whole and layout.ranks > 1:
        layer.store.keep_local()
    if topology.tensor_parallel > 1:
        _add_up_over_tensor_ranks(layer, topology.tensor_parallel)


def shard_all(
    model: nn.Module,
    topology: Topology,
    placement: Placement | FilePath | None = None,
    optimizer: Optimizer | None = None,
) -> Placement:
    """Shards the experts, and nothing else. Returns their placement, which by default is the one that they have.

    Experts that are spread already may change ranks, and take their state in `optimizer` along.
    """
    placement = placement_for(model, placement, topology)
    topology.stage.flat.require_same("sharding the experts", {"placement": placement})
    layouts = plan_layouts(model, topology, placement)
    spread = {layer: layout for layer, layout in layouts.items() if layer.spread_over is not None}
    moving = {layer: layout for layer, layout in spread.items() if _changes_ranks(layer, layout)}
    _check_moves(moving, as_list(optimizer))
    for layer, layout in moving.items():
        _move(layer, layout, as_list(optimizer))
    shard_model(model, layouts, topology)
    return placement


def equalise(layer: ExpertLayer, topology: Topology) -> None:
    """Gives all replicas and redundant instances of an expert the same values, whatever each rank has drawn."""
    if layer.layout.has_redundant_experts:
        for parameter, store in layer.store.by_parameter().items():
            store.equalise_redundant(parameter)
    replicas = topology.replicas.flat
    if replicas.size > 1:
        for tensor in layer.store.plain_tensors():
            if not tensor.is_meta:
                dist.broadcast(tensor.detach(), group=replicas.process_group, group_src=0)


def move_experts(
    model: Model, placement: Placement | FilePath | None, optimizer: Optimizer | Sequence[Optimizer] | None
) -> None:
    """Moves a running job's experts, with their gradients and optimizer state. All ranks call it between steps.

    The experts of the model's deep copies move too, unless an optimizer trains them. So averaged weights still line up
    with the model's. FSDP allows no copies, so there the same goes for a second model that is built and sharded alike.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        placement: A `Placement`, the path of one, or `None` for contiguous experts.
        optimizer: One optimizer or a list. Pass `None` only if no optimizer has state for the experts.

    Raises:
        ValueError: If the model is not parallelized, if the placement does not fit, or if an optimizer's state cannot
            be split by expert. Under FSDP, also if a rank's number of experts would change. Nothing has moved by then.
    """
    topology = topology_of(model)
    if topology is None:
        raise ValueError("move_experts needs a model that has been parallelized")
    placement = read_placement(placement, topology)
    topology.stage.flat.require_same("move_experts", {"placement": placement})
    layouts = plan_layouts(model, topology, placement)
    optimizers = as_list(optimizer)
    for each in optimizers:
        watch_optimizer(each)
    layouts |= _layouts_of_copies(layouts, topology)
    _check_moves(layouts, optimizers)
    for layer, layout in layouts.items():
        _move(layer, layout, optimizers)


def _check_moves(layouts: dict[ExpertLayer, Layout], optimizers: Sequence[Optimizer]) -> None:
    with raising_together(world_group(), ValueError):
        for layer, layout in layouts.items():
            with showing_shards(layer):
                for parameter, store in layer.store.by_parameter().items():
                    store.check_move(parameter, layout, optimizers)
            if layer.order.fsdp is not None and layer.order.fsdp.holds_unreduced_gradients():
                raise ValueError(
                    f"{layout.name}: FSDP still holds gradients that it has not reduced: move the experts after the "
                    "step's last backward pass"
                )


def _layouts_of_copies(layouts: dict[ExpertLayer, Layout], topology: Topology) -> dict[ExpertLayer, Layout]:
    """Returns the new layout for each untrained deep copy of a layer in `layouts`, in one order on all ranks."""
    gc.collect()  # A copy that has been dropped may linger on some ranks only.
    trained = {parameter for optimizer in known_optimizers() for parameter in parameters_of(optimizer)}
    others = [other for other in spread_layers() if other not in layouts]
    others = [other for other in others if other.store.gives_stacks and not _is_trained(other, trained)]
    others.sort(key=lambda other: (_copy_number(other), other.order.name))
    copies = {layer: [other for other in others if _is_copy(other, layer)] for layer in layouts}
    group = topology.stage.flat
    counts_by_rank = group.gather_objects([len(found) for found in copies.values()])
    new_layouts: dict[ExpertLayer, Layout] = {}
    for layer, counts in zip(layouts, zip(*counts_by_rank, strict=True), strict=True):
        if min(counts) > 0:  # A copy that only some ranks have made cannot move, and could not run either.
            name, expert_map = layouts[layer].name, layouts[layer].expert_map
            group.require_equal("move_experts", f"the number of deep copies of {name}", counts)
            for other in copies[layer]:
                new_layouts[other] = _new_layout(other, other.spread_over or topology, name, expert_map)
    return new_layouts


def _is_trained(layer: ExpertLayer, trained: set[Tensor]) -> bool:
    with showing_shards(layer):
        return not trained.isdisjoint(layer.experts.parameters())


def _copy_number(layer: ExpertLayer) -> int:
    parallelism = parallelism_of(layer)
    return 0 if parallelism is None else parallelism.copy_number


def _is_copy(other: ExpertLayer, layer: ExpertLayer) -> bool:
    """Returns whether `other` is a deep copy of `layer`, or of one of its copies, and still lines up with it.

    FSDP allows no deep copies, so there a layer of the same name in another model counts as one.
    """
    is_laid_out_alike = other.layout.experts_by_rank == layer.layout.experts_by_rank
    if layer.order.fsdp is not None and other.order.fsdp is not None:
        has_same_ranks = other.layout.hierarchy.flat.partition == layer.layout.hierarchy.flat.partition
        return other.layout.name == layer.layout.name and has_same_ranks and is_laid_out_alike
    is_named_after_it = other.order.name.endswith(f" of {layer.order.name}")
    return is_named_after_it and other.spread_over is layer.spread_over and is_laid_out_alike


def _changes_ranks(layer: ExpertLayer, layout: Layout) -> bool:
    return layout.experts_by_rank != layer.layout.experts_by_rank


def _move(layer: ExpertLayer, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
    if _changes_ranks(layer, layout):
        unit = layer.store.fsdp_unit
        if isinstance(unit, FSDPModule):
            unit.reshard()  # A pass may have left the experts gathered.
        for parameter, store in layer.store.by_parameter().items():
            store.move(parameter, layout, optimizers)
        if layer.order.fsdp is not None:
            layer.order.fsdp.follow_new_shards()
    layer.set_layout(layout)
    guard_slot_order(layer)


def _add_up_over_tensor_ranks(layer: ExpertLayer, ranks: int) -> None:
    """Makes the gradients inside the layer `ranks` times too large, so that their mean over all ranks is right.

    Tensor-parallel ranks share one loss, so their gradients must add up, where those of other ranks are averaged.
    """

    def on_entry(module: nn.Module, args: tuple) -> tuple:
        return (scale_gradient(args[0], 1 / ranks), *args[1:])

    def on_exit(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return scale_gradient(output, ranks)

    layer.register_forward_pre_hook(on_entry)
    layer.register_forward_hook(on_exit)
