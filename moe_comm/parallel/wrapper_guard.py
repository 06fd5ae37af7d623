"""Stops DDP and FSDP1 from treating sharded experts as replicated ones, before they overwrite any."""

import functools

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..layer.base import ExpertLayer


@functools.cache
def guard_wrappers() -> None:
    """Installs the guard, once.

    A wrapper calls nothing on its model before it changes the parameters, so the hook has to be process-wide.
    """
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    if model is None:
        return
    if isinstance(wrapper, DistributedDataParallel):
        _check_ddp(wrapper, model)
    elif isinstance(wrapper, FullyShardedDataParallel):
        _check_fsdp1(model)


def _check_ddp(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """DDP takes its model as a child before it broadcasts rank 0's parameters, so the experts are still unharmed."""
    sharded = {tensor for layer in _spread_layers(model) for tensor in layer.store.plain_tensors()}
    ignored = getattr(wrapper, "parameters_to_ignore", ())
    for name, parameter in model.named_parameters():
        if parameter in sharded and name not in ignored:
            raise RuntimeError(
                f"DistributedDataParallel would copy rank 0's experts over this rank's, such as {name}: call "
                "moe_comm.parallelize on the very module that DDP wraps, after any other wrapping, or use its "
                "data_parallel"
            )


def _check_fsdp1(model: nn.Module) -> None:
    """FSDP1 takes its model as a child only after it has flattened the parameters that it manages."""
    for layer in _spread_layers(model):
        if all(parameter.dim() == 1 for parameter in layer.experts.parameters()):
            raise RuntimeError(
                "FullyShardedDataParallel mixes different ranks' experts: build the model again, and shard it with "
                "moe_comm.parallelize(data_parallel='fsdp')"
            )


def _spread_layers(model: nn.Module) -> list[ExpertLayer]:
    return [layer for layer in model.modules() if isinstance(layer, ExpertLayer) and layer.layout.ranks > 1]
