"""Decisions about gradients that all ranks must take alike: the clipping norm, and whether a step overflowed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from .._compat.scaler import OverflowAwareScaler
from .._compat.tensors import foreach_mul_, foreach_norm
from .._util.dtensors import gathered
from ..dispatch.placement.expert_map import instances
from ..experts.stores.base import ExpertStore
from ..kernels import accumulation_dtype
from ..layer.base import ExpertLayer
from .discovery import Model, layers, parallelized_modules, refuse_if_back_end, stages, stores_by_parameter, topology_of
from .optimizers import parameters_of


@torch.no_grad()
def clip_grad_norm_(model: Model | Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Clips the gradients in place, by their 2-norm over all ranks. Every rank calls it.

    Torch's own function would see only this rank's experts.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds. As with torch's function, it may also be
            the parameters to clip, such as `model.parameters()` or those of one optimizer.
        max_norm: The largest norm to allow. With `math.inf`, the norm is measured and nothing is clipped.

    Returns:
        The norm before clipping: an fp32 scalar, the same on every rank.

    Raises:
        ValueError: If `max_norm` is negative or NaN.
        TypeError: If `model` is neither modules nor tensors.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm!r}")
    parameters, owners = _parameters_and_owners(model)
    refuse_if_back_end(owners, "let the framework clip it")
    topology = topology_of(owners)
    if topology is None and _has_dtensors(parameters):  # Only their own meshes say how those are sharded.
        return gathered(torch.nn.utils.clip_grad_norm_(parameters, max_norm)).float()
    ranks = 1 if topology is None else topology.stage.flat.size
    groups = _local_gradients(parameters, stores_by_parameter(owners))

    if topology is not None:
        device = topology.device
    else:
        device = parameters[0].device if parameters else torch.get_default_device()
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for kind, grads in groups.items():
        norms = torch.stack(foreach_norm(grads, 2, accumulation_dtype(kind.dtype)))
        # Each part of a gradient is held by `ranks / parts` ranks, and must count once.
        squares += norms.double().square().sum().to(device) * (kind.parts / ranks)
    for layer in dict.fromkeys(layers(owners)):
        if layer.layout.has_redundant_experts:
            squares -= _counted_too_often(layer, set(parameters)) / ranks
    if topology is not None and topology.world_size > 1:
        dist.all_reduce(squares)
    norm = squares.sqrt().float()
    if max_norm == math.inf:
        return norm
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for kind, grads in groups.items():
        foreach_mul_(grads, factor.to(kind.device))
    return norm


def _parameters_and_owners(model: Model | Iterable[Tensor] | Tensor) -> tuple[list[Tensor], list[nn.Module]]:
    """Returns the parameters that the caller means, and the modules that know how those are spread over the ranks."""
    given: list[Any] = [model] if isinstance(model, nn.Module | Tensor) else list(model)
    if not given:  # This rank may hold none of the experts that the other ranks are clipping.
        return [], parallelized_modules()
    if all(isinstance(each, nn.Module) for each in given):
        return list(dict.fromkeys(parameter for stage in stages(given) for parameter in stage.parameters())), given
    if not all(isinstance(each, Tensor) for each in given):
        raise TypeError(f"clip_grad_norm_ takes a model or its parameters, but was given a {type(given[0]).__name__}")
    wanted = set(given)
    owners = [module for module in parallelized_modules() if not wanted.isdisjoint(_parameters_in(module))]
    return list(dict.fromkeys(given)), owners


def _has_dtensors(parameters: Sequence[Tensor]) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in parameters)


def _parameters_in(module: nn.Module) -> Iterable[Tensor]:
    yield from module.parameters()
    if isinstance(module, ExpertLayer):  # The layer for a framework's experts does not have them as a child.
        yield from module.experts.parameters()


class _Kind(NamedTuple):
    """What gradients have in common if one call can handle them."""

    parts: int  # the number of different parts that ranks hold of each gradient
    dtype: torch.dtype
    device: torch.device


def _local_gradients(parameters: Sequence[Tensor], stores: dict[Tensor, ExpertStore]) -> dict[_Kind, list[Tensor]]:
    groups = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            grad, parts = _local_gradient(parameter)
            if parameter in stores:
                parts *= stores[parameter].hidden_parts
            groups[_Kind(parts, grad.dtype, grad.device)].append(grad)
    return groups


def _counted_too_often(layer: ExpertLayer, clipped: set[Tensor]) -> Tensor:
    """Returns the share of this rank's squared gradients that other instances of the same experts stand for.

    Each is multiplied by the number of different parts that ranks hold of its gradient.
    """
    counts = instances(layer.layout.experts_by_rank)
    excess = torch.zeros((), dtype=torch.float64, device="cpu")
    for parameter, store in layer.store.by_parameter().items():
        if parameter.grad is None or parameter not in clipped:
            continue
        parts = _local_gradient(parameter)[1] * store.hidden_parts
        for expert, grad in zip(layer.layout.local_experts, store.by_expert(parameter.grad), strict=True):
            if counts[expert] > 1:
                norm = torch.linalg.vector_norm(grad, dtype=accumulation_dtype(grad.dtype))
                # An infinite norm must stay infinite, not turn into NaN.
                excess = excess + norm.double().square().nan_to_num(posinf=0) * (1 - 1 / counts[expert]) * parts
    return excess


def _local_gradient(parameter: Tensor) -> tuple[Tensor, int]:
    """Returns this rank's part of `parameter`'s gradient, and the number of different parts that its type shows."""
    grad = parameter.grad
    assert grad is not None
    if not isinstance(grad, DTensor):
        return grad, 1
    if any(placement.is_partial() for placement in grad.placements):
        whole_sums = [Replicate() if placement.is_partial() else placement for placement in grad.placements]
        grad = parameter.grad = grad.redistribute(placements=whole_sums)
    sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)
    return grad.to_local(), math.prod(size for size, placement in sizes if not placement.is_replicate())


class GradScaler(OverflowAwareScaler):
    """Torch's loss scaler, except that an overflow on any rank makes every rank skip the step.

    Torch's own scaler looks only at this rank's gradients, so it misses an overflow in another rank's experts. Every
    rank must call `unscale_` or `step`. The arguments, methods and errors are those of `torch.amp.GradScaler`.

    Args:
        device: `"cuda"` or `"cpu"`.
        init_scale: The first scale.
        growth_factor, growth_interval: The scale grows by `growth_factor` after `growth_interval` steps without an
            overflow.
        backoff_factor: The factor that multiplies the scale after an overflow.
        enabled: If false, the scaler does nothing.
    """

    def gradients_to_unscale(self, optimizer: torch.optim.Optimizer) -> "_LocalGradients":
        return _LocalGradients(optimizer)

    def agree_on_overflow(self, found: Tensor) -> Tensor:
        if dist.is_initialized():
            dist.all_reduce(found, dist.ReduceOp.MAX)
        return found


class _LocalGradients:
    """Shows the scaler plain tensors, since it would batch DTensors of different meshes into one call."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        with_gradients = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        self.param_groups = [{"params": [self._plain(parameter) for parameter in with_gradients]}]

    @staticmethod
    @torch.no_grad()
    def _plain(parameter: Tensor) -> Tensor:
        if not isinstance(parameter.grad, DTensor):
            return parameter
        local, _ = _local_gradient(parameter)
        holder = local.detach()
        holder.grad = local
        return holder
