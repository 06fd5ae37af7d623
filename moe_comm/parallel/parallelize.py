"""Spreads a model's experts over the ranks, and makes the rest of it data-parallel."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._util.files import FilePath
from .._util.validation import require_one_of
from ..collectives import BucketAverager, ReductionConfig
from ..comm.lockstep import connect_hosts, number_model
from ..comm.topology import Topology
from ..dispatch.placement.placement import Placement
from ..experts.stores.packed import refuse_training, warn_if_experts_cannot_learn
from ..layer.base import ExpertLayer
from ..layer.moe import MoE
from ..layer.order import CallOrder
from ..routing.base import LinearRouter
from .audit import start_audit
from .ddp import CopyableDDP, Unreplicated, hide_from_ddp
from .discovery import (
    Parallelism,
    expert_parameters,
    has_unused_parameters,
    named,
    named_layers,
    parallelism_of,
    refuse_if_back_end,
    unconverted_experts,
)
from .encoders import check_encoders_for_fsdp, watch_encoders
from .first_rank import copy_from_first_rank, dense_for_fsdp, dense_tensors
from .fsdp import check_layers, shard_fully
from .initialisation import materialize_for_ddp
from .inputs import copy_foreign_inputs
from .job_layers import sizes_in
from .optimizers import watch_all_optimizers
from .recovery import Recovery
from .replicas import ReplicaAverager
from .router_training import watch_model_calls
from .sharding import equalise, placement_for, plan_layouts, shard_model


def parallelize(
    model: nn.Module,
    topology: Topology,
    *,
    data_parallel: str | None = "ddp",
    placement: Placement | FilePath | None = None,
    reduction: ReductionConfig | None = None,
    **options: Any,
) -> nn.Module:
    """Shards every MoE layer's experts in place, and makes the rest data-parallel. Every rank calls it.

    Move the model to its device first, and build the optimizer afterwards. After `data_parallel=None`, it may be
    called again, for instance once adapters have been added. As under DDP, all ranks start from the first rank's
    weights, so that rank alone may have loaded them.

    Args:
        model: An `MoE`, or any module with such layers in it, or a model from `hf.convert`.
        topology: The ranks to spread it over.
        data_parallel: `"ddp"` returns a DDP wrapper, `"fsdp"` applies FSDP2, and `None` leaves the dense
            parameters to the caller. Expert gradients are scaled and reduced in every case.
        placement: A `Placement`, or the path of one, which says which experts each rank holds. By default, experts
            that are spread already stay where they are, and otherwise each rank holds a contiguous range.
        reduction: A `collectives.ReductionConfig`, which chooses the algorithm and the precision for averaging gradient
            buckets. FSDP does not take one. With neither this nor a link profile, the back end's own all-reduce is
            used.
        options: Further arguments for DDP or for `fully_shard`. FSDP also takes `units`, which names the modules whose
            parameters are gathered together. Give the modules, their classes, or a function that tests a module.

    Returns:
        The module to call. Under `"ddp"` that is a wrapper whose `module` is `model`, and otherwise it is `model`
        itself.

    Raises:
        ValueError: If ranks differ in their layers or settings, the placement does not fit, or the model has been
            parallelized already.
        TypeError: If an argument is of the wrong kind, or `options` come with `data_parallel=None`.
    """
    require_one_of("data_parallel", data_parallel, ("ddp", "fsdp", None))
    if data_parallel is None and options:
        raise TypeError(f"data_parallel=None takes no options, but got {', '.join(options)}")
    if reduction is not None and data_parallel == "fsdp":
        raise ValueError("FSDP reduces gradients itself: leave reduction out, and use mp_policy's reduce_dtype")
    if not isinstance(reduction, ReductionConfig | None):
        raise TypeError(f"reduction must be a moe_comm.collectives.ReductionConfig, not {reduction!r}")
    refuse_if_back_end(model, "leave parallelize out")
    marks = [mark for module in model.modules() if (mark := parallelism_of(module)) is not None]
    if any(mark.data_parallel is not None for mark in marks):
        raise ValueError("this model, or a part of it, has been parallelized already")
    placement = placement_for(model, placement, topology)
    if problem := unconverted_experts(model):
        warnings.warn(f"every rank will hold all experts, as {problem}", stacklevel=2)
    _check_dense_parameters(model, topology, data_parallel)
    _compare_settings(model, topology, {"data_parallel": data_parallel, "placement": placement, "reduction": reduction})
    layouts = plan_layouts(model, topology, placement)
    if data_parallel == "fsdp":
        check_layers(layouts, topology.replicas.flat.size, options)
        check_encoders_for_fsdp(model)

    if data_parallel is not None:
        warn_if_experts_cannot_learn(model, list(layouts))

    for mark in marks:
        mark.retire()
    shard_model(model, layouts, topology, dense_for_fsdp(model, topology, options) if data_parallel == "fsdp" else ())
    parallelism = Parallelism(topology, data_parallel, sizes_by_stage=topology.gather_by_stage(sizes_in(model)))
    for module in (model, *layouts):
        parallelism.mark(module)
    _connect(model, topology, data_parallel)
    for layer in layouts:
        layer.order.replicas_need_hooks = parallelism.needs_gradient_hooks
    routers = [router for _, router in named(model, LinearRouter)]
    uses_fsdp = data_parallel == "fsdp" and dist.is_initialized()
    if uses_fsdp:
        shard_fully(model, topology, **options)
        for layer in layouts:
            refuse_training(layer)  # FSDP has made new parameters.
    parallelism.hooks += Recovery(list(layouts), routers, topology.stage.flat).watch(model)
    parallelism.hooks += watch_model_calls(model)
    parallelism.hooks += watch_encoders(model, topology.stage.flat)
    parallelism.hooks.append(model.register_forward_pre_hook(copy_foreign_inputs, with_kwargs=True))
    if uses_fsdp:
        _average_beside_fsdp(list(layouts), parallelism)
        start_audit(model, topology, data_parallel)
        return model
    if data_parallel == "ddp" and any(parameter.is_meta for parameter in model.parameters()):
        materialize_for_ddp(model, topology.device)

    not_replicated: list[Tensor] = [*expert_parameters(model)]
    not_replicated += [buffer for router in routers for buffer in router.buffers(recurse=False)]
    not_replicated += [buffer for layer in layouts for buffer in layer.experts.buffers()]
    hide_from_ddp(model, not_replicated)
    for layer in layouts:
        equalise(layer, topology)
    start_audit(model, topology, data_parallel)
    buckets = BucketAverager(topology.replicas, reduction)
    parallelism.averager = ReplicaAverager(list(layouts), buckets, options.get("bucket_cap_mb"))
    if data_parallel != "ddp":
        return model
    wrapper = _wrap_in_ddp(model, topology, reduction, options)
    parallelism.averager.follow(wrapper)
    hide_from_ddp(wrapper, not_replicated)  # A framework may wrap the model once more.
    return wrapper


def _average_beside_fsdp(layers: list[ExpertLayer], parallelism: Parallelism) -> None:
    """Treats the experts' parameters that FSDP has left out as replicas, and makes redundant experts equal."""
    topology = parallelism.topology
    left_out = [layer for layer in layers if layer.store.fsdp_cannot_shard()]
    for layer in layers:
        if layer in left_out or layer.layout.has_redundant_experts:
            equalise(layer, topology)
    if left_out:
        watch_all_optimizers()  # Even unspread experts now put plain tensors among FSDP's.
        parallelism.averager = ReplicaAverager(left_out, BucketAverager(topology.replicas, None), None)


def _connect(model: nn.Module, topology: Topology, data_parallel: str | None) -> None:
    """Makes the groups that the model will use, while every rank is here, and names its parts to the other ranks."""
    experts, stage = topology.experts, topology.stage.flat
    for group in (experts.flat, topology.replicas.flat, stage):
        if group.size == 1:  # Meshes need even these groups, and one rank alone may call `state_dict`.
            group.connect()
    found = named_layers(model).values()
    for layer in found:
        top_k = getattr(getattr(layer, "router", None), "top_k", 2)
        for level in layer.layout.levels(top_k):
            level.group.connect()
    if found:
        connect_hosts(experts.flat)
        connect_hosts(stage if data_parallel == "fsdp" else topology.replicas.flat)
    number = number_model(stage)
    for layer in found:
        layer.order = CallOrder(f"{layer.layout.name} of model {number}")
    for name, router in named(model, LinearRouter):
        router.group = stage
        router.title = f"router {name!r} of model {number}"
        router.checked_groups = (experts.flat,) if experts.flat.size == stage.size else (experts.flat, stage)
        router.sequence_group = topology.sequence
        if router.joins_sequences:
            topology.sequence.connect()
            connect_hosts(topology.sequence)


def _check_dense_parameters(model: nn.Module, topology: Topology, data_parallel: str | None) -> None:
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    if data_parallel == "ddp" and sharded:
        raise ValueError(f"DDP cannot hold the DTensor {sharded[0]}: use data_parallel='fsdp' or None")
    if data_parallel == "fsdp" and sharded and topology.tensor_parallel == 1:
        raise ValueError(
            f"{sharded[0]} is a DTensor: name the tensor-parallel dimension, as in "
            "Topology.from_mesh(mesh, expert=..., tensor='tp')"
        )


def _compare_settings(model: nn.Module, topology: Topology, settings: dict[str, Any]) -> None:
    found = named_layers(model)
    settings["the list of MoE layers"] = list(found)
    for name, layer in found.items():
        of_layer = {"num_experts": layer.num_experts, "hidden_size": layer.hidden_size, **layer.dispatch.settings()}
        if isinstance(layer, MoE):
            of_layer |= _plain_attributes(layer.router, "router") | _plain_attributes(layer.experts, "experts")
        of_layer |= layer.store.settings()
        prefix = f"{name}." if name else ""
        settings |= {prefix + key: value for key, value in of_layer.items()}
    topology.stage.flat.require_same("parallelize", settings)


def _plain_attributes(module: nn.Module, name: str) -> dict[str, object]:
    """Returns the public numbers and strings of one of this package's modules, and only the class of any other."""
    if not type(module).__module__.startswith("moe_comm."):
        return {f"{name}.type": type(module).__name__}  # A user's module may well hold its rank, or a seed.
    return {
        f"{name}.{key}": value
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and key != "training" and not key.startswith("_")
    }


def _wrap_in_ddp(
    model: nn.Module, topology: Topology, reduction: ReductionConfig | None, options: dict[str, Any]
) -> nn.Module:
    if not dist.is_initialized():
        return Unreplicated(model)
    if not trains_dense_parameters(model):
        return stand_in_for_ddp(model)
    return CopyableDDP(model, topology, reduction, with_ddp_defaults(model, options))


def with_ddp_defaults(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the user's `options` for DDP, and any that keep it from waiting for a gradient that never comes."""
    if has_unused_parameters(model) and not options.get("static_graph"):
        return {"find_unused_parameters": True} | options
    return options


def trains_dense_parameters(model: nn.Module) -> bool:
    """Returns whether DDP would have anything to average. It refuses a model in which only the experts train."""
    dense = set(model.parameters()) - set(expert_parameters(model))
    return any(parameter.requires_grad for parameter in dense)


def stand_in_for_ddp(model: nn.Module) -> Unreplicated:
    """Does the rest of DDP's work for a parallelized model whose dense parameters are frozen. Every rank calls it.

    All ranks get the first rank's dense tensors, and the wrapper's `no_sync` holds the experts' gradients back.
    """
    wrapper = Unreplicated(model)
    parallelism = parallelism_of(model)
    if parallelism is not None and parallelism.averager is not None:
        copy_from_first_rank(model, parallelism.topology, dense_tensors(model))
        parallelism.averager.follow(wrapper)
    return wrapper
