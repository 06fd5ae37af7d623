"""FSDP2 around expert parallelism: experts are sharded over their replicas, and the rest over all ranks."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from .._compat.autograd import is_in_backward
from .._compat.fsdp import FsdpUnits
from .._compat.pytree import tree_map_only
from ..comm.groups import Group
from ..comm.lockstep import check_in_step
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..layer.base import ExpertLayer
from ..layer.moe import MoE
from .discovery import frozen_correction_biases, layers
from .shards import from_uneven_parts, guard_state_dicts

Units = Collection[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]


def check_layers(layouts: dict[ExpertLayer, Layout], replicas: int, options: dict[str, Any]) -> None:
    for layer, layout in layouts.items():
        if layout.expert_map is not None:
            raise ValueError(
                f"{layout.name}: FSDP needs each rank's experts to be contiguous, so it takes no placement: "
                "use data_parallel='ddp'"
            )
        own, left_out = set(layer.experts.parameters()), set(layer.fsdp_cannot_shard())
        if layer.num_experts % layout.ranks and not isinstance(layer.experts, nn.ModuleList):
            for stack in (p for p in layer.experts.parameters() if p not in left_out):
                if len(stack) != layer.layout.held_experts or not _inner_dimensions(stack, replicas):
                    raise ValueError(
                        f"{layout.name}: {layer.num_experts} experts do not divide among {layout.ranks} ranks, so FSDP "
                        f"must cut each expert's {list(stack.shape[1:])} into {replicas} equal parts, and cannot: "
                        "change expert_parallel, or use data_parallel='ddp'"
                    )
        if left_out and any(parameter.requires_grad for parameter in own - left_out):
            raise ValueError(f"{layout.name}: under FSDP, experts that have adapters must be frozen")
        if not own.isdisjoint(options.get("ignored_params") or ()):
            raise ValueError(f"{layout.name}: FSDP cannot ignore experts, which it reduces: use data_parallel=None")
        if any(isinstance(parameter, DTensor) for part in _dense_parts(layer) for parameter in part.parameters()):
            raise ValueError(
                f"{layout.name}: the router, the shared expert and latent projections see each rank's own tokens, "
                "so tensor parallelism must leave them out"
            )


def _inner_dimensions(stack: Tensor, replicas: int) -> list[int]:
    """Those that FSDP can cut a stack along, if the ranks hold different numbers of experts."""
    return [dim for dim in range(1, stack.dim()) if stack.shape[dim] % replicas == 0]


def _dense_parts(layer: ExpertLayer) -> list[nn.Module]:
    parts = (layer.router, layer.shared_expert, layer.to_latent, layer.from_latent) if isinstance(layer, MoE) else ()
    return [part for part in parts if part is not None and any(True for _ in part.parameters())]


def shard_fully(model: nn.Module, topology: Topology, *, units: Units | None = None, **options: Any) -> nn.Module:
    """`units` are the modules, or their classes, or a test for them, whose parameters are gathered together.

    By default they are the model's blocks: the members of any container that holds an MoE layer.
    """
    device_type = next((p.device.type for p in model.parameters() if not p.is_meta), topology.device.type)
    dense_mesh = options.pop("mesh", None) or topology.data_mesh(device_type)
    blocks = _blocks(model) if units is None else _chosen(model, units)
    left_out = [parameter for layer in layers(model) for parameter in layer.fsdp_cannot_shard()]
    if left_out := [*left_out, *frozen_correction_biases(model)]:
        options["ignored_params"] = {*left_out, *(options.get("ignored_params") or ())}
    for module in _of_other_dtypes(model, options):
        fully_shard(module, mesh=dense_mesh, **_for_inner_unit(options))
    for layer in layers(model):
        _shard_layer(layer, topology, device_type, options)
    for module in [*reversed(blocks), model]:  # Inner ones first.
        if not isinstance(module, FSDPModule):
            fully_shard(module, mesh=dense_mesh, **options)

    # FSDP counts on the host running ahead to start the next gather, but a layer's counts stop the host.
    ordered: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module, following in itertools.pairwise(ordered):
        module.set_modules_to_forward_prefetch([following])
    for layer in layers(model):
        unit: Any = layer.fsdp_unit
        layer.order.fsdp = FsdpUnits([unit])
        if not layer.layout.held_experts:
            layer.order.fsdp.mend_empty_shards()
            unit.register_forward_pre_hook(_EmptyStacks(layer))
        inner = [module for module in unit.modules() if isinstance(module, FSDPModule)]
        after = ordered[ordered.index(inner[-1]) + 1 :][:1]
        unit.set_modules_to_forward_prefetch([*inner[1:], *after])
    for module in ordered[1:]:
        if inside := layers(module):
            check = functools.partial(_check_in_step, topology.stage.flat, inside[0], module is inside[0].fsdp_unit)
            module.register_forward_pre_hook(check, prepend=True)
    model.register_forward_pre_hook(_give_inputs_gradients, prepend=True, with_kwargs=True)
    return model


class _EmptyStacks:
    """FSDP cannot reduce a gradient without elements. So on a rank that has no experts, theirs go round it."""

    def __init__(self, layer: ExpertLayer) -> None:
        self._layer, self._sharded = layer, list(layer.experts.parameters())
        self._sharded_by_gathered: dict[Tensor, Tensor] = {}

    @torch.compiler.disable
    def __call__(self, *_: object) -> None:
        for gathered, sharded in zip(self._layer.experts.parameters(), self._sharded, strict=True):
            if gathered.requires_grad and gathered not in self._sharded_by_gathered:
                self._sharded_by_gathered[gathered] = sharded
                gathered.register_post_accumulate_grad_hook(self._hand_over)

    def _hand_over(self, gathered: Tensor) -> None:
        sharded = self._sharded_by_gathered[gathered]
        gathered.grad, sharded.grad = None, torch.zeros_like(sharded)


@torch.compiler.disable
def _check_in_step(stage: Group, layer: ExpertLayer, is_its_unit: bool, module: nn.Module, inputs: object) -> None:
    """Before FSDP gathers a unit from all ranks, which would put it together from parts of different layers."""
    if not is_in_backward():
        unit = layer.order.name if is_its_unit else f"the block of {layer.order.name}"
        check_in_step(stage, f"the forward pass of {unit}", layer.device_or(None))


def _of_other_dtypes(model: nn.Module, options: dict[str, Any]) -> list[nn.Module]:
    """A unit's trainable parameters must share a dtype. So a module that differs, as an fp32 gate does, is a unit."""
    elsewhere = {p for layer in layers(model) for p in layer.fsdp_unit.parameters()} | {
        *(options.get("ignored_params") or ())
    }
    trained = {m: [p for p in m.parameters(False) if p.requires_grad and p not in elsewhere] for m in model.modules()}
    sizes: Counter[torch.dtype] = Counter()
    for parameter in itertools.chain(*trained.values()):
        sizes[parameter.dtype] += parameter.numel()
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return [m for m in reversed(trained) if m is not model and trained[m] and all(p.dtype != usual for p in trained[m])]


def _for_inner_unit(options: dict[str, Any]) -> dict[str, Any]:
    """Routing weights stay in fp32, whatever dtype the user wants out of their own units."""
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    return {**options, "mp_policy": dataclasses.replace(policy, output_dtype=None)}


def _for_experts(options: dict[str, Any]) -> dict[str, Any]:
    """A number of ranks to stay sharded over is meant for the dense mesh, and torch takes none for DTensors."""
    is_number = type(options.get("reshard_after_forward")) is int
    return {**options, "reshard_after_forward": options["reshard_after_forward"] > 1} if is_number else options


def _shard_layer(layer: ExpertLayer, topology: Topology, device_type: str, options: dict[str, Any]) -> None:
    """Makes the layer the unit that holds the experts, and its router and shared expert units of their own."""
    mesh, left_out = topology.expert_mesh(device_type), set(layer.fsdp_cannot_shard())
    for part in _dense_parts(layer):
        fully_shard(part, mesh=topology.stage_mesh(device_type), **_for_inner_unit(options))

    layer.prepare_for_fsdp()
    if not isinstance(layer.experts, nn.ModuleList):
        guard_state_dicts(layer)
    for module in () if isinstance(layer.experts, nn.ModuleList) else layer.experts.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in left_out:
                rows = layer.num_experts * (len(parameter) // held if (held := layer.layout.held_experts) else 1)
                whole = from_uneven_parts(parameter.detach(), mesh["expert"], [Shard(0)], rows)
                module.register_parameter(name, nn.Parameter(whole, parameter.requires_grad))

    def placement(parameter: nn.Parameter) -> Shard:
        """Along the first dimension that divides evenly: a rank may well hold fewer experts than replicas."""
        if isinstance(parameter, DTensor) and layer.num_experts % layer.layout.ranks:
            return Shard(_inner_dimensions(parameter, mesh.size(0))[0])
        shape = (parameter.to_local() if isinstance(parameter, DTensor) else parameter).shape
        return Shard(next((dim for dim, size in enumerate(shape) if size % mesh.size(0) == 0), 0))

    fully_shard(
        layer.fsdp_unit,
        **{**_for_experts(options), "mesh": mesh["replica"], "shard_placement_fn": placement},
    )


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, ExpertLayer):
        return []
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and layers(module):
        containers = nn.ModuleList | nn.ModuleDict
        return [block for child in module.children() for block in _as_blocks(child, isinstance(child, containers))]
    return [block for child in module.children() for block in _blocks(child)]


def _as_blocks(module: nn.Module, is_container: bool) -> list[nn.Module]:
    if is_container:
        return _blocks(module)
    # Only composite modules: an embedding or a head may share its weight with another unit.
    return [module] if any(True for _ in module.children()) else []


def _chosen(model: nn.Module, units: Units) -> list[nn.Module]:
    if isinstance(units, type | nn.Module):
        units = [units]

    def is_unit(module: nn.Module) -> bool:
        if callable(units):
            return units(module)
        return any(isinstance(module, unit) if isinstance(unit, type) else module is unit for unit in units)

    inside_layers = {module for layer in layers(model) for module in layer.fsdp_unit.modules()}
    return [module for module in model.modules() if module not in inside_layers and is_unit(module)]


def _give_inputs_gradients(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """FSDP reduces a unit when its inputs' gradients are ready, or else at the very end.

    A rank that has run out of data, and whose empty input needs no gradient, would reduce in another order.
    """

    def with_gradient(tensor: Tensor) -> Tensor:
        lacks_one = torch.is_grad_enabled() and tensor.is_floating_point() and not tensor.requires_grad
        return tensor.detach().requires_grad_() if lacks_one else tensor

    return (tree_map_only(Tensor, with_gradient, args[:1]) + args[1:], kwargs)
