"""What a training loop does for the routers: their losses, and their once-a-step update."""

import itertools
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .._util.validation import require_non_negative
from ..comm.groups import Group
from ..layer.base import ExpertLayer
from ..layer.model_calls import latest_losses, watch_calls_of
from ..layer.moe import MoE
from ..routing.base import LinearRouter
from ..routing.quantiles import update_biases
from ..routing.router_loss import RouterLoss
from .discovery import Model, layers, named, named_layers, stages, topology_of, unconverted_experts


def aux_loss(model: Model) -> Tensor:
    """Sums the router losses from the latest call of the model. Add the result to your training loss.

    A layer that ran several times in that call counts each time. Once a backward pass has freed the graph, the result
    is a plain value without a gradient.

    Args:
        model: A module, or a list of pipeline stages. If only its parts are ever called, as with a `ModuleList`,
            the latest call of each part counts.

    Returns:
        A scalar, which is 0 if no router has a loss.

    Raises:
        RuntimeError: If reentrant checkpointing has cost a loss its gradient. `attach_aux_loss` is the remedy.
            Also if a pass without gradients has replaced the losses of a training pass, or if a layer has run several
            times and the model itself was not called, as with `model.forward(x)`.
    """
    if torch.compiler.is_compiling() and all(layer.compiles_whole() for _, layer in named(model, MoE)):
        losses = [layer.router_loss.compiled_loss(name) for name, layer in named(model, MoE)]
        terms = [loss for loss in losses if loss is not None]
    else:
        terms = _latest_losses(model)
    if len(terms) > 1:
        return torch.stack(terms).sum()
    if terms:
        return terms[0].clone()
    parameter = next((parameter for stage in stages(model) for parameter in stage.parameters()), None)
    return torch.zeros((), device=None if parameter is None else parameter.device)


@torch.compiler.disable
def _latest_losses(model: Model) -> list[Tensor]:
    _warn_of_framework_losses(model)
    return [term for stage in stages(model) for term in latest_losses(stage)]


def _warn_of_framework_losses(model: Model) -> None:
    if any(not isinstance(layer, MoE) for layer in layers(model)):
        warnings.warn(
            "this model keeps its own routers, whose losses moe_comm does not see. transformers adds them to its loss "
            "if you pass output_router_logits=True",
            stacklevel=3,
        )


def watch_model_calls(model: nn.Module) -> list[RemovableHandle]:
    """Hooks `model`, so that `aux_loss` knows where its calls begin. Returns the hooks that serve compiled graphs."""
    watch_calls_of(model)
    sums = _CompiledSums([layer.router_loss for layer in layers(model) if layer.dispatch.max_tokens is not None])
    if not sums.losses or isinstance(model, ExpertLayer):
        return []
    return [model.register_forward_pre_hook(sums.begin), model.register_forward_hook(sums.end, always_call=True)]


class _CompiledSums:
    """The hooks that tell layers which are compiled whole where a call of their model begins and ends."""

    def __init__(self, losses: list[RouterLoss]) -> None:
        self.losses = losses

    def begin(self, *_: object) -> None:
        for loss in self.losses:
            loss.mark_model_call(has_begun=True)

    def end(self, *_: object) -> None:
        for loss in self.losses:
            loss.mark_model_call(has_begun=False)


def attach_aux_loss(model: Model, scale: float | Tensor | None) -> None:
    """Makes each layer add the gradient of its router loss by itself, during the backward pass.

    Use it where `aux_loss` has no autograd graph: in pipeline stages, and under reentrant or compiled activation
    checkpointing. `aux_loss` then returns a value for logging only.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        scale: The factor that multiplies your training loss before the backward pass, such as one over the number of
            micro-batches, or a loss scaler's scale. It is a number or a scalar tensor. `None` undoes the attachment.
    """
    _warn_of_framework_losses(model)
    for stage in stages(model):
        watch_calls_of(stage)
    for layer in layers(model):
        # Experts need not have parameters, so the device is that of the nearest parameter.
        holders = (layer.experts, layer, *stages(model))
        parameters = itertools.chain.from_iterable(holder.parameters() for holder in holders)
        layer.router_loss.attach(scale, next(parameters, torch.empty(0)).device)


@torch.no_grad()
def update_routers(model: Model, *, bias_update_rate: float = 0.0) -> dict[str, Tensor]:
    """Moves the balancing biases, and restarts the load counters. All ranks call it once per optimizer step.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        bias_update_rate: How far each correction bias of a transformers model moves towards an even load. A
            `TopKRouter` uses its own rate instead.

    Returns:
        A dict with an entry for each built-in router, and for each MoE layer of a transformers model, by name. Each
        entry is an int64 tensor `[num_experts]` that counts the tokens of all ranks since the last call.

    Raises:
        ValueError: If `bias_update_rate` is given but a layer has no correction bias, or the model has PEFT adapters.
            Also for a DDP wrapper whose routers have biases and were never parallelized. No bias has moved by then.
    """
    require_non_negative(bias_update_rate=bias_update_rate)
    routers = dict(named(model, LinearRouter))
    _refuse_plain_ddp(model, routers)
    foreign = _framework_routers(model)
    if bias_update_rate:
        _require_biases(model, foreign)
    counted = {name: router for name, router in foreign.items() if router is not None}
    for name in foreign.keys() - counted.keys():
        warnings.warn(f"update_routers leaves {name!r} to its framework, which balances it", stacklevel=2)

    local = [router for router in routers.values() if router.group.size > 1 and not router.load_is_global]
    if local:
        _add_up([router.load for router in local], local[0].group, local[0].load.device)
    topology = topology_of(model) if counted else None
    if topology is not None and topology.stage.flat.size > 1:
        _add_up([router.load for router in counted.values()], topology.stage.flat, topology.device)
    by_quantile = [
        (router.margins, router.get_buffer("bias"), router.top_k)
        for router in routers.values()
        if router.margins is not None
    ]
    if by_quantile:
        update_biases(by_quantile, next(iter(routers.values())).group)

    loads = {name: router.end_step() for name, router in routers.items()}
    for name, (load, bias) in counted.items():
        loads[name] = load.clone()
        if bias_update_rate and bias is not None:
            bias.view(-1).add_((load.sum() - load * len(load)).sign().to(bias), alpha=bias_update_rate)
        load.zero_()
    return loads


def _refuse_plain_ddp(model: Model, routers: dict[str, LinearRouter]) -> None:
    """Only `parallelize` tells a router of the other ranks, without which its bias would follow one rank's tokens."""
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() == 1:
        return
    for name, router in routers.items():
        if router.group.size == 1 and getattr(router, "bias", None) is not None:
            raise ValueError(
                f"the router {name!r} would balance one rank's tokens only: call moe_comm.parallelize in place of "
                "DistributedDataParallel. With Topology(expert_parallel=1), every rank keeps all experts"
            )


def _add_up(loads: list[Tensor], group: Group, device: torch.device) -> None:
    """Sums each of `loads` over the ranks, in place, with one all-reduce."""
    total = torch.cat([load.to(device) for load in loads])
    dist.all_reduce(total, group=group.process_group)
    for load, summed in zip(loads, total.split([len(load) for load in loads]), strict=True):
        load.copy_(summed)


class _FrameworkRouter(NamedTuple):
    """What moe_comm knows of a router that belongs to a framework's model."""

    load: Tensor
    correction_bias: Tensor | None


def _framework_routers(model: Model) -> dict[str, _FrameworkRouter | None]:
    """Returns the frameworks' routers by the names of their layers. One that its framework balances is None."""
    whole = nn.ModuleList(stages(model))
    routers = {}
    for name, layer in named_layers(model).items():
        if not isinstance(layer, MoE):
            found = layer.framework_router(whole)
            routers[name] = None if found is None else _FrameworkRouter(*found)
    return routers


def require_correction_biases(model: Model) -> None:
    """Raises unless `update_routers` could move the correction biases of every layer."""
    _require_biases(model, _framework_routers(model))


def _require_biases(model: Model, routers: dict[str, _FrameworkRouter | None]) -> None:
    if not routers:
        raise ValueError(unconverted_experts(model) or "built-in routers take bias_update_rate when they are built")
    if any(getattr(stage, "peft_config", None) for stage in stages(model)):
        raise ValueError("saved adapters would not hold the moved correction biases: leave bias_update_rate out")
    for name, router in routers.items():
        bias = None if router is None else router.correction_bias
        if bias is None:
            raise ValueError(f"the router of {name!r} has no correction bias: leave bias_update_rate out")
        if bias.itemsize < 4:
            raise ValueError(
                f"the correction bias of {name!r} is {bias.dtype}, in which steps would vanish: keep it in fp32"
            )
