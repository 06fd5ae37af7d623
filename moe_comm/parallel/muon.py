"""Torch's Muon, for stacks of matrices and for sharded ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from .._compat.tensors import muon_step
from .._util.dtensors import gathered, shard_like
from ..layer.base import all_layers

_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, which also takes stacks `[experts, rows, columns]`, and treats each matrix on its own.

    The result is the same under every layout. Under FSDP, a matrix that is cut among ranks is gathered for its update.
    Experts that a converted model stores as `[inputs, outputs]` get the step of the same map as an `nn.Linear`.

    Args:
        params: Matrices and stacks of matrices, or parameter groups of them. Give embeddings, norms and biases to
            another optimizer.
        arguments, options: The other arguments of `torch.optim.Muon`, such as `lr`.

    Raises:
        ValueError: If a parameter is neither a matrix nor a stack, or is one of the experts' biases or LoRA matrices.
    """

    def __init__(self, params: ParamsT, *arguments: Any, **options: Any) -> None:
        # Torch's constructor refuses stacks, so it checks the options on a stand-in.
        checked = torch.optim.Muon([torch.empty(0, 0)], *arguments, **options)
        torch.optim.Optimizer.__init__(self, params, checked.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        over_experts = {parameter for layer in all_layers() for parameter in layer.store.parameters_over_experts()}
        for parameter in self.param_groups[-1]["params"]:
            is_matrix = parameter.dim() == 2 and parameter not in over_experts
            if not is_matrix and parameter.dim() != 3:
                self.param_groups.pop()
                what = "runs over experts, which it would mix" if parameter in over_experts else "is neither"
                raise ValueError(
                    f"Muon takes matrices and stacks of them, but a parameter of shape {list(parameter.shape)} {what}: "
                    "give it to another optimizer, such as AdamW"
                )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters, and returns the result of `closure`. Under FSDP, every rank calls it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        transposed = _transposed_stacks()
        for group in self.param_groups:
            settings = {name: group[name] for name in _SETTINGS}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(parameter.grad)
                update = _update_sharded if isinstance(parameter, DTensor) else _update
                update(parameter, parameter.grad, state["momentum_buffer"], settings, parameter in transposed)
        return loss


def _transposed_stacks() -> set[Tensor]:
    return {stack for layer in all_layers() for stack in layer.store.transposed_stacks()}


def _matrices(tensor: Tensor) -> list[Tensor]:
    return [tensor] if tensor.dim() == 2 else list(tensor.unbind())


def _update(parameter: Tensor, grad: Tensor, momentum: Tensor, settings: dict[str, Any], is_transposed: bool) -> None:
    if is_transposed:  # The size of the step depends on which side is the output.
        parameter, grad, momentum = parameter.mT, grad.mT, momentum.mT
    muon_step(
        _matrices(parameter), _matrices(grad), _matrices(momentum), **settings, has_complex=parameter.is_complex()
    )


def _update_sharded(
    parameter: DTensor, grad: DTensor, momentum: DTensor, settings: dict[str, Any], is_transposed: bool
) -> None:
    """Applies momentum and decay to the shards, so that only the direction has to be gathered."""
    is_stack = parameter.dim() == 3
    grad = grad.redistribute(placements=parameter.placements)
    momentum.lerp_(grad, 1 - settings["momentum"])
    direction = grad.lerp(momentum, settings["momentum"]) if settings["nesterov"] else momentum.clone()
    whole = gathered(direction, by_matrix=is_stack)
    change = torch.zeros_like(whole)
    _update(change, whole, whole, settings | {"momentum": 0.0, "weight_decay": 0.0, "nesterov": False}, is_transposed)
    local = parameter.to_local().mul_(1 - settings["lr"] * settings["weight_decay"])
    local.add_(shard_like(change, parameter, by_matrix=is_stack).to(local.device))
