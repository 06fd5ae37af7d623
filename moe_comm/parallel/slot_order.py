"""Keeps placed experts under FSDP, which lie in the order of their ranks, from passing for experts in the usual order.

Torch tells a model nothing of what is done with copies of its parameters, or with its optimizers. So three of torch's
functions are wrapped once they are needed. They treat all other models and tensors as before.
"""

import functools
import gc
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat.state_dicts import watch_torch_loads
from .._util.dtensors import local_shard
from ..layer.base import ExpertLayer, spread_layers
from .discovery import layers
from .optimizers import watch_optimizer_loads
from .state_dicts import stores_by_shard


def guard_slot_order(layer: ExpertLayer) -> None:
    """Puts up the guards that `layer` needs, if it is under FSDP."""
    if layer.order.fsdp is None:
        return
    if layer.layout.ranks > 1:  # The placement may come after an optimizer has loaded its state.
        watch_optimizer_loads()
    if layer.layout.expert_map is not None:
        _guard_full_tensor()
        watch_torch_loads(_check_broadcast)


def _check_broadcast(model: nn.Module) -> None:
    """Raises before torch writes into the parameters what it has cut from whole tensors with fewer experts."""
    for parameter, store in stores_by_shard(layers(model)).items():
        if store.may_be_in_slot_order(parameter) and store.layout.has_redundant_experts:
            raise ValueError(
                f"{store.layout.name} has redundant experts, which broadcast_from_rank0 cannot fill: give every rank "
                "the whole state dict, or use moe_comm.load_checkpoint"
            )


@functools.cache
def _guard_full_tensor() -> None:
    full_tensor = DTensor.full_tensor

    @functools.wraps(full_tensor)
    def guarded(tensor: DTensor, **options: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            _require_usual_order(tensor)
        return full_tensor(tensor, **options)

    DTensor.full_tensor = guarded  # type: ignore[method-assign, assignment]


def _require_usual_order(tensor: DTensor) -> None:
    if not _may_be_placed(tensor):
        return
    gc.collect()  # A placed model that has been dropped may linger, and on some ranks only.
    if _may_be_placed(tensor):
        raise RuntimeError(
            "this tensor may have placed experts in the order of their ranks, as a parameter, its gradient and their "
            "copies do: call full_tensor() on its entry in state_dict(), before any cast or copy, or use "
            "moe_comm.hf.named_weights"
        )


def _may_be_placed(tensor: DTensor) -> bool:
    """A copy does not show where it came from, so every placed stack in the process that looks like it counts."""
    if "expert" not in (tensor.device_mesh.mesh_dim_names or ()):
        return False
    stores = stores_by_shard(spread_layers())
    if not any(store.may_be_in_slot_order(tensor) for store in stores.values()):
        return False
    for layer in spread_layers():
        stores.update(layer.store.by_parameter().items())  # A pass may have left gathered copies.
    unplaced = [parameter for parameter, store in stores.items() if not store.may_be_in_slot_order(parameter)]
    gradients = [parameter.grad for parameter in unplaced if parameter.grad is not None]
    return not any(_shares_memory(tensor, known) for known in unplaced + gradients)


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return local_shard(one.detach()).untyped_storage() is local_shard(other.detach()).untyped_storage()
