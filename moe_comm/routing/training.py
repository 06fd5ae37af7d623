"""What a training loop does for the routers: their losses, and their once-a-step update."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.discovery import Model, layers, named, stages
from ..layer.moe import MoE
from .base import LinearRouter


def aux_loss(model: Model) -> Tensor:
    """The sum of the layers' router losses from the latest forward pass. Add it to the task's loss."""
    terms = []
    for name, layer in named(model, MoE):
        latest = layer.latest_loss
        if latest.lost_its_graph and torch.is_grad_enabled():
            raise RuntimeError(
                f"the router loss of layer {name!r} has no gradient, because reentrant checkpointing ran the "
                "layer without one: pass use_reentrant=False, or call moe_comm.attach_aux_loss(model, scale)"
            )
        if latest.value is not None:
            terms.append(latest.value)
    if terms:
        return torch.stack(terms).sum()
    parameter = next((parameter for stage in stages(model) for parameter in stage.parameters()), None)
    return torch.zeros((), device=None if parameter is None else parameter.device)


def attach_aux_loss(model: Model, scale: float | Tensor | None) -> None:
    """Makes each layer add the gradient of `scale` times its router loss in backward. `None` undoes that.

    `scale` is whatever multiplies the task's loss before backward, such as one over the number of
    micro-batches, or a loss scaler's scale. `aux_loss` is then a figure without a gradient.
    """
    for layer in layers(model):
        layer.latest_loss.attach(scale, next(layer.experts.parameters()).device)


@torch.no_grad()
def update_routers(model: Model) -> dict[str, Tensor]:
    """Moves the balancing biases, and restarts the load counters. All ranks call it once per optimizer step.

    Returns each built-in router's tokens per expert since the last call, over all ranks, by the router's name.
    """
    routers = dict(named(model, LinearRouter))
    local = [router for router in routers.values() if router.group.size > 1 and not router.load_is_global]
    if local:
        total = torch.cat([router.load for router in local])
        dist.all_reduce(total, group=local[0].group.process_group)
        for router, load in zip(local, total.split([router.num_experts for router in local]), strict=True):
            router.load.copy_(load)
    return {name: router.end_step() for name, router in routers.items()}
