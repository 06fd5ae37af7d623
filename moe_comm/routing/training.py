"""What a training loop does for the routers: their losses, and their once-a-step update."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..distributed.discovery import Model, layers, named, stages
from ..layer.base import ExpertLayer
from ..layer.moe import MoE
from .base import LinearRouter
from .router_loss import latest_losses


def aux_loss(model: Model) -> Tensor:
    """The sum of the router losses from the latest call of the model. Add it to the task's loss.

    A layer that this call went through several times counts each time. Once a backward pass has used up the graph,
    the result is a figure without a gradient.

    Args:
        model: A module, or a list of pipeline stages. If only its parts are ever called, as with a `ModuleList`,
            the latest call of each part counts.

    Returns:
        A scalar, which is 0 if no router has a loss.

    Raises:
        RuntimeError: If reentrant checkpointing has cost a loss its gradient. `attach_aux_loss` is the remedy.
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
    terms: list[Tensor] = []
    for stage in stages(model):
        modules = dict(stage.named_modules())
        found = {name: module.router_loss for name, module in modules.items() if isinstance(module, MoE)}
        terms += latest_losses(found, set(map(id, modules.values())))
    return terms


class ModelCalls:
    """Hooks that tell layers which are compiled whole where a call of their model begins and ends."""

    def __init__(self, model: nn.Module) -> None:
        self._losses = [layer.router_loss for layer in layers(model) if layer.dispatch.max_tokens is not None]

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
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
    """Makes each layer add the gradient of its router loss in backward, for where `aux_loss` has no graph.

    That is so in pipeline stages, and under reentrant or compiled checkpointing. `aux_loss` then gives only a figure.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        scale: Whatever multiplies the task's loss before backward, such as one over the number of micro-batches, or
            a loss scaler's scale. A number or a scalar tensor. `None` undoes the attachment.
    """
    for layer in layers(model):
        tensors = itertools.chain(
            layer.experts.parameters(), layer.parameters(), *(s.parameters() for s in stages(model))
        )
        layer.router_loss.attach(scale, next(tensors, torch.empty(0)).device)  # Experts need have no parameters.


@torch.no_grad()
def update_routers(model: Model) -> dict[str, Tensor]:
    """Moves the balancing biases, and restarts the load counters. All ranks call it once per optimizer step.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.

    Returns:
        By the name of each built-in router, its tokens since the last call: int64 `[num_experts]`, over all ranks.
    """
    routers = dict(named(model, LinearRouter))
    local = [router for router in routers.values() if router.group.size > 1 and not router.load_is_global]
    if local:
        total = torch.cat([router.load for router in local])
        dist.all_reduce(total, group=local[0].group.process_group)
        for router, load in zip(local, total.split([router.num_experts for router in local]), strict=True):
            router.load.copy_(load)
    return {name: router.end_step() for name, router in routers.items()}
