"""What a training loop does for the routers: their losses, and their once-a-step update."""

import itertools
import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._util.validation import require_non_negative
from ..comm.groups import Group
from ..layer.base import ExpertLayer
from ..layer.model_calls import latest_losses, watch_calls_of
from ..layer.moe import MoE
from ..routing.base import LinearRouter
from ..routing.quantiles import update_biases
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
    if terms:
        return torch.stack(terms).sum() if len(terms) > 1 else terms[0].clone()
    parameter = next((parameter for stage in stages(model) for parameter in stage.parameters()), None)
    return torch.zeros((), device=None if parameter is None else parameter.device)


@torch.compiler.disable
def _latest_losses(model: Model) -> list[Tensor]:
    _warn_of_hosts_losses(model)
    return [term for stage in stages(model) for term in latest_losses(stage)]


def _warn_of_hosts_losses(model: Model) -> None:
    if any(not isinstance(layer, MoE) for layer in layers(model)):
        warnings.warn(
            "this model keeps its own routers, whose losses moe_comm does not see. transformers adds them to its loss "
            "if you pass output_router_logits=True",
            stacklevel=3,
        )


class ModelCalls:
    """Hooks that tell layers which are compiled whole where a call of their model begins and ends."""

    def __init__(self, model: nn.Module) -> None:
        self._losses = [layer.router_loss for layer in layers(model) if layer.dispatch.max_tokens is not None]

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        watch_calls_of(model)
        if not self._losses or isinstance(model, ExpertLayer):
            return []
        return [model.register_forward_pre_hook(self._begin), model.register_forward_hook(self._end, always_call=True)]

    def _begin(self, *_: object) -> None:
        for loss in self._losses:
            loss.mark_model_call(True)

    def _end(self, *_: object) -> None:
        for loss in self._losses:
            loss.mark_model_call(False)


def attach_aux_loss(model: Model, scale: float | Tensor | None) -> None:
    """Makes each layer add the gradient of its router loss by itself, during the backward pass.

    Use it where `aux_loss` has no autograd graph: in pipeline stages, and under reentrant or compiled activation
    checkpointing. `aux_loss` then returns a value for logging only.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        scale: The factor that multiplies your training loss before the backward pass, such as one over the number of
            micro-batches, or a loss scaler's scale. It is a number or a scalar tensor. `None` undoes the attachment.
    """
    _warn_of_hosts_losses(model)
    for stage in stages(model):
        watch_calls_of(stage)
    for layer in layers(model):
        tensors = itertools.chain(
            layer.experts.parameters(), layer.parameters(), *(s.parameters() for s in stages(model))
        )
        layer.router_loss.attach(scale, next(tensors, torch.empty(0)).device)  # Experts need have no parameters.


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
            No bias has moved by then.
    """
    require_non_negative(bias_update_rate=bias_update_rate)
    routers, hosts = dict(named(model, LinearRouter)), _hosts_routers(model)
    if bias_update_rate:
        _require_biases(model, hosts)
    loads = {name: found[0] for name, found in hosts.items() if found is not None}
    for name in hosts.keys() - loads.keys():
        warnings.warn(f"update_routers leaves {name!r} to its host, which balances it", stacklevel=2)

    if local := [router for router in routers.values() if router.group.size > 1 and not router.load_is_global]:
        _add_up([router.load for router in local], local[0].group, local[0].load.device)
    if loads and (topology := topology_of(model)) is not None and topology.stage.flat.size > 1:
        _add_up(list(loads.values()), topology.stage.flat, topology.device)
    if by_quantile := [(r.margins, r.get_buffer("bias"), r.top_k) for r in routers.values() if r.margins is not None]:
        update_biases(by_quantile, next(iter(routers.values())).group)
    result = {name: router.end_step() for name, router in routers.items()}
    for name, load in loads.items():
        result[name], bias = load.clone(), (hosts[name] or (None, None))[1]
        if bias_update_rate and bias is not None:
            bias.view(-1).add_((load.sum() - load * len(load)).sign().to(bias), alpha=bias_update_rate)
        load.zero_()
    return result


def _add_up(loads: list[Tensor], group: Group, device: torch.device) -> None:
    total = torch.cat([load.to(device) for load in loads])
    dist.all_reduce(total, group=group.process_group)
    for load, summed in zip(loads, total.split([len(load) for load in loads]), strict=True):
        load.copy_(summed)


def _hosts_routers(model: Model) -> dict[str, tuple[Tensor, Tensor | None] | None]:
    whole = nn.ModuleList(stages(model))
    return {name: own.hosts_router(whole) for name, own in named_layers(model).items() if not isinstance(own, MoE)}


def require_correction_biases(model: Model) -> None:
    _require_biases(model, _hosts_routers(model))


def _require_biases(model: Model, hosts: dict[str, tuple[Tensor, Tensor | None] | None]) -> None:
    if not hosts:
        raise ValueError(unconverted_experts(model) or "built-in routers take bias_update_rate when they are built")
    if any(getattr(stage, "peft_config", None) for stage in stages(model)):
        raise ValueError("saved adapters would not hold the moved correction biases: leave bias_update_rate out")
    for name, found in hosts.items():
        if found is None or found[1] is None:
            raise ValueError(f"the router of {name!r} has no correction bias: leave bias_update_rate out")
        if found[1].itemsize < 4:
            raise ValueError(
                f"the correction bias of {name!r} is {found[1].dtype}, in which steps would vanish: keep it in fp32"
            )
