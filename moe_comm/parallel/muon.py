"""Torch's Muon, for stacks of matrices and for sharded ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from .._compat.tensors import muon_step
from ..layer.base import all_layers
from .gathering import gathered, own_part

_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, which also takes stacks `[experts, rows, columns]`, and treats each matrix on its own.

    The result is the same under every layout. Under FSDP, a matrix that is cut among ranks is gathered for its update.

    Args:
        params: Matrices and stacks of matrices, or parameter groups of them. Give embeddings, norms and biases to
            another optimizer.
        arguments, options: The other arguments of `torch.optim.Muon`, such as `lr`.

    Raises:
        ValueError: If a parameter is neither a matrix nor a stack, or is one of the experts' biases or LoRA matrices.
    """

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        checked = torch.optim.Muon([torch.empty(0, 0)], *arguments, **options)  # Its constructor refuses stacks.
        torch.optim.Optimizer.__init__(self, params, checked.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        stacked = (layer.experts for layer in all_layers() if not isinstance(layer.experts, nn.ModuleList))
        of_experts = {parameter for experts in stacked for parameter in experts.parameters()}
        for parameter in self.param_groups[-1]["params"]:
            if parameter.dim() != 3 and (parameter.dim() != 2 or parameter in of_experts):
                self.param_groups.pop()
                what = "runs over experts, which it would mix" if parameter in of_experts else "is neither"
                raise ValueError(
                    f"Muon takes matrices and stacks of them, but a parameter of shape {list(parameter.shape)} {what}: "
                    "give it to another optimizer, such as AdamW"
                )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates the parameters, and returns the result of `closure`. Under FSDP, every rank calls it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            settings = {name: group[name] for name in _SETTINGS}
            for parameter in (own for own in group["params"] if own.grad is not None):
                state = self.state[parameter]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(parameter.grad)
                update = _update_sharded if isinstance(parameter, DTensor) else _update
                update(parameter, parameter.grad, state["momentum_buffer"], settings)
        return loss


def _update(parameter: Tensor, grad: Tensor, momentum: Tensor, settings: dict[str, Any]) -> None:
    matrices = ([own] if own.dim() == 2 else list(own.unbind()) for own in (parameter, grad, momentum))
    muon_step(*matrices, **settings, has_complex=parameter.is_complex())


def _update_sharded(parameter: Any, grad: Any, momentum: Any, settings: dict[str, Any]) -> None:
    """Momentum and decay work on the parts, so that only one tensor is gathered."""
    is_stack, grad = parameter.dim() == 3, grad.redistribute(placements=parameter.placements)
    momentum.lerp_(grad, 1 - settings["momentum"])
    direction = grad.lerp(momentum, settings["momentum"]) if settings["nesterov"] else momentum.clone()
    whole = gathered(direction, by_expert=is_stack)
    change = torch.zeros_like(whole)
    _update(change, whole, whole, settings | {"momentum": 0.0, "weight_decay": 0.0, "nesterov": False})
    local = parameter.to_local().mul_(1 - settings["lr"] * settings["weight_decay"])
    local.add_(own_part(change, parameter, by_expert=is_stack).to(local.device))
