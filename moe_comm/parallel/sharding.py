"""Giving each rank its experts, at the start or while a job runs."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._util.derivatives import scale_gradient
from .._util.files import FilePath
from ..comm.groups import world_group
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..dispatch.placement.placement import Placement, as_placement
from ..layer.base import ExpertLayer
from .discovery import Model, Parallelism, named_layers, parallelism_of, refuse_hosted, topology_of
from .equal_draws import watch_draws
from .optimizers import watch_optimizer
from .shards import guard_state_dicts, shards_of, show_whole_in_state_dicts


def plan_layouts(model: Model, topology: Topology, placement: Placement) -> dict[ExpertLayer, Layout]:
    """Each layer's layout. All that can fail does so here, before the model is changed."""
    if topology.world_size != world_group().size:
        raise ValueError(
            f"the Topology has {topology.world_size} of the job's {world_group().size} ranks: "
            "build it after torch.distributed.init_process_group"
        )
    refuse_hosted(model, "its experts cannot be sharded or placed again")
    layers, group = named_layers(model), topology.experts.flat
    everywhere = {name for names in topology.gather_by_stage(list(layers)) for name in names}
    if unknown := [name for name in placement.layers if name not in everywhere]:
        raise ValueError(f"the placement has the layer {unknown[0]!r}, but the model's are {sorted(everywhere)}")
    layouts = {}
    owners: dict[Tensor, str] = {}
    for name, layer in layers.items():
        for parameter in layer.experts.parameters():
            if owners.setdefault(parameter, name) != name:
                raise ValueError(
                    f"the layers {owners[parameter]!r} and {name!r} share their experts, which cannot be sharded "
                    "twice: call one layer in both places, with routing= if each is to have its own router"
                )
        expert_map, title = (
            placement.expert_map(name, layer.num_experts, group.size),
            f"MoE layer {name!r}" if name else "MoE",
        )
        layout = Layout(
            layer.num_experts, topology.experts, layer.dispatch, title, expert_map, meter=layer.layout.meter
        )
        _check_experts(layer, layout)
        layouts[layer] = layout
    return layouts


def _check_experts(layer: ExpertLayer, layout: Layout) -> None:
    is_sharded = parallelism_of(layer) is not None
    layer.check_wrapper(layer.experts)
    if is_sharded and layer.layout.hierarchy.flat.ranks != layout.hierarchy.flat.ranks:
        raise ValueError(f"{layout.name} is already sharded over the ranks {list(layer.layout.hierarchy.flat.ranks)}")
    if isinstance(layer.experts, nn.ModuleList):
        if layout.has_redundant_experts or (is_sharded and layout.expert_map != layer.layout.expert_map):
            raise ValueError(
                f"{layout.name}: experts that are a list of modules can be placed only at the start, "
                "and cannot be redundant"
            )
        return
    held = layer.layout.held_experts
    for key, parameter in layer.experts.named_parameters():
        is_stack = parameter.shape[:1] == (held,) and not layer.interleaves_experts(parameter)
        if not is_stack:
            require_experts_on_all_ranks(layout, f"experts.{key}")
        if not (is_stack or layer.interleaves_experts(parameter)) and (parameter.dim() == 0 or len(parameter) % held):
            raise ValueError(
                f"{layout.name}: experts.{key} has shape {list(parameter.shape)}, but a parameter of stacked "
                f"experts needs a first dimension of {held}, to be sharded along"
            )


def require_experts_on_all_ranks(layout: Layout, name: str) -> None:
    """For a parameter that has several rows or columns for each expert, whose number an empty part would not tell."""
    if not all(layout.experts_by_rank):
        raise ValueError(
            f"{layout.name}: {name} needs an expert on every rank, but {layout.num_experts} experts leave the last of "
            f"{layout.ranks} ranks without one: use a smaller expert_parallel"
        )


def shard(layer: ExpertLayer, layout: Layout, topology: Topology) -> None:
    """Drops the other ranks' experts, or fetches this rank's if the layer has been sharded before."""
    if (parallelism := parallelism_of(layer)) is not None:
        parallelism.topology = topology
        return _move(layer, layout, [])
    is_whole = layer.layout.ranks == 1  # A loader may have read this rank's experts alone.
    Parallelism(topology).mark(layer)
    layer.set_layout(layout)
    if isinstance(layer.experts, nn.ModuleList):
        if (
            all(layout.experts_by_rank)
            and layout.ranks > 1
            and all(any(True for _ in expert.parameters()) for expert in layer.experts.children())
        ):
            guard_state_dicts(layer)
        # The rest keep their numbers, and so their names in a state dict.
        for expert in set(range(layer.num_experts)) - set(layout.local_experts):
            layer.experts.register_module(str(expert), None)
    else:
        show_whole_in_state_dicts(layer)
    for parameter, shards in shards_of(layer).items() if is_whole and layout.ranks > 1 else ():
        replace_data(parameter, shards.local(parameter.detach()))
    watch_draws(layer, topology)
    if topology.tensor_parallel > 1:
        _add_up_over_tensor_ranks(layer, topology.tensor_parallel)


def shard_all(model: Model, topology: Topology) -> Placement:
    """Shards the experts and no more, wherever they are. Returns the placement that they had, and keep."""
    placement = Placement(
        {name: held for name, layer in named_layers(model).items() if (held := layer.layout.expert_map)}
    )
    for layer, layout in plan_layouts(model, topology, placement).items():
        shard(layer, layout, topology)
    return placement


def equalise(layer: ExpertLayer, topology: Topology) -> None:
    """Gives all replicas and redundant instances of an expert the same values, whatever each rank has drawn."""
    for parameter, shards in shards_of(layer).items() if layer.layout.has_redundant_experts else ():
        shards.equalise_redundant(parameter)
    replicas = topology.replicas.flat
    for tensor in (*layer.experts.parameters(), *layer.experts.buffers()) if replicas.size > 1 else ():
        if not tensor.is_meta and not isinstance(tensor, DTensor):
            dist.broadcast(tensor.detach(), group=replicas.process_group, group_src=0)


def move_experts(
    model: Model, placement: Placement | FilePath | None, optimizer: Optimizer | Sequence[Optimizer] | None
) -> None:
    """Moves a running job's experts, with their gradients and optimizer state. All ranks call it between steps.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        placement: A `Placement`, the path of one, or `None` for contiguous experts.
        optimizer: One optimizer or a list. Pass `None` only if no optimizer has state for the experts.

    Raises:
        ValueError: If the model is not parallelized or is under FSDP, if the placement does not fit, or if an
            optimizer's state cannot be split by expert. Nothing has moved by then.
    """
    topology, placement = topology_of(model), as_placement(placement)
    if topology is None:
        raise ValueError("move_experts needs a model that has been parallelized")
    topology.stage.flat.require_same("move_experts", {"placement": placement})
    layouts = plan_layouts(model, topology, placement)
    if any(isinstance(p, DTensor) for layer in layouts for p in layer.experts.parameters()):
        raise ValueError("experts that FSDP has sharded cannot be placed: use data_parallel='ddp' or None")
    optimizers = [] if optimizer is None else optimizer if isinstance(optimizer, Sequence) else [optimizer]
    for owner in optimizers:
        watch_optimizer(owner)
    for layer in layouts:
        for parameter, shards in shards_of(layer).items():
            for owner in optimizers:
                shards.check_state(owner, parameter)
    for layer, layout in layouts.items():
        _move(layer, layout, optimizers)


@torch.no_grad()
def _move(layer: ExpertLayer, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
    old, new = layer.layout.experts_by_rank, layout.experts_by_rank
    for parameter, shards in shards_of(layer).items() if old != new else ():
        for state in [optimizer.state[parameter] for optimizer in optimizers if parameter in optimizer.state]:
            for key in sorted(key for key, value in state.items() if shards.covers(value, parameter)):
                state[key] = shards.moved(state[key], old, new)
        grad = None if parameter.grad is None else shards.moved(parameter.grad, old, new)
        replace_data(parameter, shards.moved(parameter.detach(), old, new))
        parameter.grad = grad
    layer.set_layout(layout)


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """In place, so that optimizers and hooks still know the parameter."""
    parameter.grad = None
    # A graph that is still alive holds a gradient accumulator for the old shape. A change of dtype discards it.
    parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data = data


def _add_up_over_tensor_ranks(layer: ExpertLayer, ranks: int) -> None:
    """Tensor-parallel ranks share one loss, so their gradients add up where other ranks' are averaged.

    Inside the layer, gradients are therefore `ranks` times too large, and the mean over all ranks is right.
    """

    def on_entry(module: nn.Module, args: tuple) -> tuple:
        return (scale_gradient(args[0], 1 / ranks), *args[1:])

    def on_exit(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return scale_gradient(output, ranks)

    layer.register_forward_pre_hook(on_entry)
    layer.register_forward_hook(on_exit)
