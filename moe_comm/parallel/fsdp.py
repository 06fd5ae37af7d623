"""FSDP2 around expert parallelism: experts are sharded over their replicas, and the rest over all ranks."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from .._compat.autograd import is_in_backward
from .._compat.fsdp import FsdpUnits, taking_integers
from .._compat.pytree import tree_map_only
from ..comm.groups import Group
from ..comm.lockstep import check_in_step, is_all_gloo
from ..comm.topology import Topology
from ..dispatch.layout import Layout
from ..layer.base import ExpertLayer
from ..layer.moe import MoE
from ..layer.order import CallOrder
from .discovery import frozen_correction_biases, layers
from .encoders import inside_encoders
from .slot_order import guard_slot_order

Units = Collection[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]


def check_layers(layouts: dict[ExpertLayer, Layout], replicas: int, options: dict[str, Any]) -> None:
    for layer, layout in layouts.items():
        layer.store.check_fsdp(layout, replicas)
        if not set(layer.experts.parameters()).isdisjoint(options.get("ignored_params") or ()):
            raise ValueError(f"{layout.name}: FSDP cannot ignore experts, which it reduces: use data_parallel=None")
        _refuse_tensor_parallelism(_dense_parts(layer), layout)


def _refuse_tensor_parallelism(parts: list[nn.Module], layout: Layout) -> None:
    if any(isinstance(parameter, DTensor) for part in parts for parameter in part.parameters()):
        raise ValueError(
            f"{layout.name}: the router, the shared expert and latent projections see each rank's own tokens, "
            "so tensor parallelism must leave them out"
        )


def _dense_parts(layer: ExpertLayer) -> list[nn.Module]:
    if not isinstance(layer, MoE):
        return []
    parts = (layer.router, layer.shared_expert, layer.to_latent, layer.from_latent)
    return [part for part in parts if part is not None and list(part.parameters())]


def shard_fully(model: nn.Module, topology: Topology, *, units: Units | None = None, **options: Any) -> nn.Module:
    """Applies FSDP to a model whose experts are spread already.

    `units` are the modules whose parameters are gathered together, or their classes, or a test for them. By default,
    they are the model's blocks: the members of any container that holds an MoE layer.
    """
    device_type = next((p.device.type for p in model.parameters() if not p.is_meta), topology.device.type)
    dense_mesh = options.pop("mesh", None) or topology.data_mesh(device_type)
    skippable = inside_encoders(model)  # A rank without an image would miss the collectives of a unit in there.
    blocks = [block for block in (_blocks(model) if units is None else _chosen(model, units)) if block not in skippable]
    left_out = [parameter for layer in layers(model) for parameter in layer.store.fsdp_cannot_shard()]
    left_out += frozen_correction_biases(model)
    if left_out:
        options["ignored_params"] = {*left_out, *(options.get("ignored_params") or ())}
    for module in _of_other_dtypes(model, options, skippable):
        fully_shard(module, mesh=dense_mesh, **_for_inner_unit(options))
    for layer in layers(model):
        _shard_layer(layer, topology, device_type, options)
    for module in [*reversed(blocks), model]:  # FSDP wants inner units before outer ones.
        if not isinstance(module, FSDPModule):
            fully_shard(module, mesh=dense_mesh, **options)

    all_units, device = _units_in(model), topology.device
    _prefetch_in_order(model, all_units)
    if not all(layer.store.gives_stacks for layer in layers(model)):
        _prefetch_backward_in_order(model)
    for layer in layers(model):
        layer.order.fsdp = FsdpUnits([layer.store.fsdp_unit])
        guard_slot_order(layer)
        if topology.stage.flat.size > layer.layout.ranks and not is_all_gloo(topology.stage.flat):
            layer.order.stage = topology.stage.flat
        if not layer.layout.held_experts:
            layer.order.fsdp.mend_empty_shards()
            layer.store.fsdp_unit.register_forward_pre_hook(_EmptyStacks(layer))
    for unit in all_units[1:]:
        unit.register_forward_pre_hook(functools.partial(_before_recomputation, FsdpUnits([unit])), prepend=True)
        if inside := layers(unit):
            is_its_unit = unit is inside[0].store.fsdp_unit
            adapted = inside[0] if inside[0].store.fsdp_cannot_shard() else None
            check = functools.partial(
                _check_in_step, topology.stage.flat, device, inside[0].order, is_its_unit, adapted
            )
            unit.register_forward_pre_hook(check, prepend=True)
    model.register_forward_pre_hook(_give_inputs_gradients, prepend=True, with_kwargs=True)
    if hasattr(model, "peft_config") and hasattr(model, "generate"):
        # PEFT's `generate` calls the model inside the wrapper, so the wrapper's hooks would not gather its weights.
        register_fsdp_forward_method(model, "generate")
    return model


def _units_in(module: nn.Module) -> list[Any]:
    """Returns FSDP's units, outer ones first. Each is both an `FSDPModule` and an `nn.Module`."""
    return [inner for inner in module.modules() if isinstance(inner, FSDPModule)]


def _prefetch_in_order(model: nn.Module, all_units: list[Any]) -> None:
    """Names what to gather next. FSDP counts on the host running ahead, but a layer's counts stop the host."""
    for unit, following in itertools.pairwise(all_units):
        unit.set_modules_to_forward_prefetch([following])
    for layer in layers(model):
        # The layer's unit gathers all units inside it, and the one after those.
        of_layer = _units_in(layer.store.fsdp_unit)
        end = all_units.index(of_layer[-1]) + 1
        of_layer[0].set_modules_to_forward_prefetch([*of_layer[1:], *all_units[end : end + 1]])


def _prefetch_backward_in_order(model: nn.Module) -> None:
    """Names what the backward pass gathers next, for a model whose experts are modules.

    FSDP would go by the units in which this rank has parameters. A rank without an expert has fewer of those, so it
    would start its collectives in another order than the rest.
    """
    units = _units_as_they_end(model)
    # The first unit names itself, since FSDP takes an empty list for its own order.
    for earlier, unit in itertools.pairwise([units[0], *units]):
        unit.set_modules_to_backward_prefetch([earlier])


def _units_as_they_end(module: nn.Module) -> list[Any]:
    inner = [unit for child in module.children() for unit in _units_as_they_end(child)]
    return [*inner, module] if isinstance(module, FSDPModule) else inner


@torch.compiler.disable
def _before_recomputation(unit: FsdpUnits, module: nn.Module, inputs: object) -> None:
    if is_in_backward():
        unit.reopen_backward()


class _EmptyStacks:
    """Takes the experts' gradients past FSDP on a rank that has no experts, since it cannot reduce empty ones."""

    def __init__(self, layer: ExpertLayer) -> None:
        self._layer = layer
        self._sharded = self._stacks()
        self._sharded_by_gathered: dict[Tensor, Tensor] = {}

    def _stacks(self) -> list[nn.Parameter]:
        left_out = set(self._layer.store.fsdp_cannot_shard())
        return [parameter for parameter in self._layer.experts.parameters() if parameter not in left_out]

    @torch.compiler.disable
    def __call__(self, *_: object) -> None:
        for gathered, sharded in zip(self._stacks(), self._sharded, strict=True):
            if gathered.requires_grad and gathered not in self._sharded_by_gathered:
                self._sharded_by_gathered[gathered] = sharded
                gathered.register_post_accumulate_grad_hook(self._hand_over)

    def _hand_over(self, gathered: Tensor) -> None:
        sharded = self._sharded_by_gathered[gathered]
        gathered.grad = None
        sharded.grad = torch.zeros_like(sharded)


@torch.compiler.disable
def _check_in_step(
    stage: Group, device: torch.device, order: CallOrder, is_its_unit: bool, adapted: ExpertLayer | None, *_: object
) -> None:
    """Runs before FSDP gathers a unit, which ranks that are out of step would put together from different layers."""
    if not is_in_backward():
        unit = order.name if is_its_unit else f"the block of {order.name}"
        if adapted is not None and torch.is_grad_enabled():  # Replicas would reduce different adapters' gradients.
            unit += f" with the adapters {adapted.store.adapters_in_use()}"
        check_in_step(stage, f"the forward pass of {unit}", device)


def _of_other_dtypes(model: nn.Module, options: dict[str, Any], skippable: set[nn.Module]) -> list[nn.Module]:
    """Returns the modules that train in an unusual dtype, such as an fp32 router, inner ones first.

    Each must be a unit of its own, since a unit's trainable parameters must share a dtype. The `skippable` modules
    cannot be units, so theirs is the usual one.
    """
    elsewhere = {parameter for layer in layers(model) for parameter in layer.store.fsdp_unit.parameters()}
    elsewhere.update(options.get("ignored_params") or ())
    sizes: Counter[torch.dtype] = Counter()
    dtypes: dict[nn.Module, set[torch.dtype]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and parameter not in elsewhere:
                sizes[parameter.dtype] += parameter.numel()
                dtypes.setdefault(module, set()).add(parameter.dtype)
    required = {dtype for module in skippable for dtype in dtypes.get(module, ())}
    usual = max(required or sizes, key=sizes.__getitem__, default=None)
    return [module for module in reversed(dtypes) if module is not model and usual not in dtypes[module]]


def _for_inner_unit(options: dict[str, Any]) -> dict[str, Any]:
    """Returns `options` without an output dtype. Gates stay in fp32, whatever the user wants out of their own units."""
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    return {**options, "mp_policy": dataclasses.replace(policy, output_dtype=None)}


def _for_experts(options: dict[str, Any]) -> dict[str, Any]:
    """Returns `options` without a number of ranks to stay sharded over, which is meant for the dense mesh."""
    reshard = options.get("reshard_after_forward")
    if type(reshard) is not int:
        return options
    return {**options, "reshard_after_forward": reshard > 1}  # Torch takes no number for DTensors.


def _shard_layer(layer: ExpertLayer, topology: Topology, device_type: str, options: dict[str, Any]) -> None:
    """Makes one unit of the experts, and units of their own of the router and the shared expert."""
    for part in _dense_parts(layer):
        fully_shard(part, mesh=topology.stage_mesh(device_type), **_for_inner_unit(options))
    mesh = topology.expert_mesh(device_type)
    layer.store.prepare_for_fsdp(mesh["expert"])

    def placement(parameter: nn.Parameter) -> Shard:
        return Shard(layer.store.of(parameter).fsdp_dimension(parameter, replicas=mesh.size(0)))

    options = {**_for_experts(options), "mesh": mesh["replica"], "shard_placement_fn": placement}
    with taking_integers(layer.store.fsdp_unit):
        fully_shard(layer.store.fsdp_unit, **options)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost containers that hold an MoE layer."""
    if isinstance(module, ExpertLayer):
        return []
    holds_blocks = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and layers(module)
    blocks = []
    for child in module.children():
        if not holds_blocks or isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks += _blocks(child)
        elif list(child.children()):  # A leaf, such as an embedding or a head, may share its weight with another unit.
            blocks.append(child)
    return blocks


def _chosen(model: nn.Module, units: Units) -> list[nn.Module]:
    if isinstance(units, type | nn.Module):
        units = [units]

    def is_unit(module: nn.Module) -> bool:
        if callable(units):
            return units(module)
        return any(isinstance(module, unit) if isinstance(unit, type) else module is unit for unit in units)

    inside_layers = {module for layer in layers(model) for module in layer.store.fsdp_unit.modules()}
    return [module for module in model.modules() if module not in inside_layers and is_unit(module)]


def _give_inputs_gradients(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Makes the first input need a gradient, so that all ranks reduce their units in one order.

    FSDP reduces a unit when its inputs' gradients are ready, or else at the very end. The empty input of a rank that
    has run out of data may need no gradient where the others' inputs do.
    """

    def with_gradient(tensor: Tensor) -> Tensor:
        lacks_one = torch.is_grad_enabled() and tensor.is_floating_point() and not tensor.requires_grad
        return tensor.detach().requires_grad_() if lacks_one else tensor

    return (tree_map_only(Tensor, with_gradient, args[:1]) + args[1:], kwargs)
