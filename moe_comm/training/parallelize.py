"""Spreads a model's experts over the ranks, and makes the rest of it data-parallel."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..dispatch.layout import Layout
from ..execution.per_module import scale_gradient
from ..layer import MoE
from ..routing.base import LinearRouter
from ..topology import Topology
from ..validation import require_one_of
from .discovery import TOPOLOGY_ATTRIBUTE, expert_parameters, layers, named, topology_of
from .fsdp import shard_fully
from .meta import materialize
from .replicated import ReplicaAverager, Unreplicated, hide_from_ddp
from .shards import SHARDS_ATTRIBUTE, ExpertShards


def parallelize(
    model: nn.Module, topology: Topology, *, data_parallel: str | None = "ddp", placement: Any = None, **options: Any
) -> nn.Module:
    """Shards every MoE layer of `model` in place, and returns the module to call.

    Args:
        data_parallel: `"ddp"` returns a DDP wrapper, `"fsdp"` applies FSDP2, and `None` leaves the dense
            parameters to the caller. Expert gradients are scaled and reduced in every case.
        options: Arguments for DDP or for `fully_shard`. FSDP also takes `units`.

    Move the model to its device first, and build the optimizer afterwards.
    """
    require_one_of("data_parallel", data_parallel, ("ddp", "fsdp", None))
    if placement is not None:
        raise ValueError("placement must be None: each rank holds a run of consecutive experts")
    if data_parallel is None and options:
        raise TypeError(f"data_parallel=None takes no options, but got {', '.join(options)}")
    if topology_of(model) is not None:
        raise ValueError("this model, or a part of it, has been parallelized already")
    _check_dense_parameters(model, topology, data_parallel)
    found = dict(named(model, MoE))
    _compare_settings(found, topology, data_parallel)
    # Everything that can fail comes first, so that an error leaves the model as it was.
    layouts = {name: _layout(name, layer, topology) for name, layer in found.items()}

    vars(model)[TOPOLOGY_ATTRIBUTE] = topology
    for name, layer in found.items():
        _shard(layer, layouts[name], topology)
    routers = [router for _, router in named(model, LinearRouter)]
    for router in routers:
        router.team = topology.stage.everyone
    if data_parallel == "fsdp" and dist.is_initialized():
        return shard_fully(model, topology, **options)
    if data_parallel == "ddp" and any(parameter.is_meta for parameter in model.parameters()):
        materialize(model, topology.device)  # DDP cannot wrap a model that has no values.

    router_state = [buffer for router in routers for buffer in router.buffers(recurse=False)]
    hide_from_ddp(model, [*expert_parameters(model), *router_state])
    averager = _replicate_experts(model, topology, options.get("bucket_cap_mb"))
    if data_parallel != "ddp":
        return model
    wrapper = _wrap_in_ddp(model, topology, options)
    averager.follow(wrapper)
    return wrapper


def _check_dense_parameters(model: nn.Module, topology: Topology, data_parallel: str | None) -> None:
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    if data_parallel == "ddp" and sharded:
        raise ValueError(f"DDP cannot hold the DTensor {sharded[0]}: use data_parallel='fsdp' or None")
    if data_parallel == "fsdp" and sharded and topology.tensor_parallel == 1:
        raise ValueError(
            f"{sharded[0]} is a DTensor: name the tensor-parallel dimension, as in "
            "Topology.from_mesh(mesh, expert=..., tensor='tp')"
        )


def _compare_settings(found: dict[str, MoE], topology: Topology, data_parallel: str | None) -> None:
    settings: dict[str, Any] = {"data_parallel": data_parallel, "the list of MoE layers": list(found)}
    for name, layer in found.items():
        own = {
            "num_experts": layer.num_experts,
            "hidden_size": layer.hidden_size,
            **vars(layer.dispatch),
            **{f"router.{key}": value for key, value in _plain_attributes(layer.router).items()},
            **{f"experts.{key}": value for key, value in _plain_attributes(layer.experts).items()},
        }
        for key, parameter in layer.experts.named_parameters("experts"):
            own[f"{key}.dtype"], own[f"{key}.shape"] = parameter.dtype, tuple(parameter.shape)
            own[f"{key}.requires_grad"] = parameter.requires_grad
        settings.update({f"{name}.{key}".lstrip("."): value for key, value in own.items()})
    topology.stage.everyone.require_same("parallelize", settings)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    if not type(module).__module__.startswith("moe_comm."):
        return {"type": type(module).__name__}  # Another's module may well hold its rank, or a seed.
    plain = int | float | str | None
    return {key: v for key, v in vars(module).items() if isinstance(v, plain) and key != "training" and key[0] != "_"}


def _layout(name: str, layer: MoE, topology: Topology) -> Layout:
    layout = Layout(layer.num_experts, topology.experts, layer.dispatch, f"MoE layer {name!r}" if name else "MoE")
    for key, parameter in () if isinstance(layer.experts, nn.ModuleList) else layer.experts.named_parameters():
        if parameter.shape[:1] != (layer.num_experts,):
            raise ValueError(
                f"{layout.name}: experts.{key} has shape {list(parameter.shape)}, but a parameter of stacked "
                f"experts needs a first dimension of {layer.num_experts}, to be sharded along"
            )
    return layout


def _shard(layer: MoE, layout: Layout, topology: Topology) -> None:
    layer.layout, experts = layout, layer.experts
    vars(layer)[TOPOLOGY_ATTRIBUTE] = topology
    shards = ExpertShards(topology, layer.num_experts)
    if isinstance(experts, nn.ModuleList):
        # The rest keep their numbers, and so their names in a state dict.
        for expert in set(range(len(experts))) - set(shards.local_experts):
            experts.register_module(str(expert), None)
    else:
        vars(experts)[SHARDS_ATTRIBUTE] = shards
        experts.local_experts = shards.local_experts
        for parameter in experts.parameters() if layout.ranks > 1 else ():
            parameter.grad, parameter.data = None, shards.local(parameter.data).clone()
    if topology.tensor_parallel > 1:
        _add_up_over_tensor_ranks(layer, topology.tensor_parallel)


def _add_up_over_tensor_ranks(layer: MoE, ranks: int) -> None:
    """Tensor-parallel ranks share one loss, so their gradients add up where other ranks' are averaged.

    Inside the layer, gradients are therefore `ranks` times too large, and the mean over all ranks is right.
    """

    def on_entry(module: nn.Module, args: tuple) -> tuple:
        return (scale_gradient(args[0], 1 / ranks), *args[1:])

    def on_exit(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return scale_gradient(output, ranks)

    layer.register_forward_pre_hook(on_entry)
    layer.register_forward_hook(on_exit)


def _replicate_experts(model: nn.Module, topology: Topology, bucket_mb: float | None) -> ReplicaAverager:
    averager, replicas = ReplicaAverager(topology.replicas, bucket_mb), topology.replicas.everyone
    for layer in layers(model):
        for parameter in layer.experts.parameters():
            if replicas.size > 1 and not parameter.is_meta:
                dist.broadcast(parameter.detach(), group=replicas.group, group_src=0)
        if (shards := vars(layer.experts).get(SHARDS_ATTRIBUTE)) is not None:
            shards.show_whole_in_state_dicts(layer.experts)
        averager.watch(layer.experts)
        layer.register_forward_pre_hook(averager)
    return averager


def _wrap_in_ddp(model: nn.Module, topology: Topology, options: dict[str, Any]) -> nn.Module:
    dense = set(model.parameters()) - set(expert_parameters(model))
    if dist.is_initialized() and any(parameter.requires_grad for parameter in dense):
        return DistributedDataParallel(model, **{"process_group": topology.stage.everyone.group, **options})
    return Unreplicated(model)
