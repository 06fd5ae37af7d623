"""The two methods of a transformers model that cannot stay as they are once its experts are sharded."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from ..layer.moe import MoE
from ..parallel.discovery import layers, topology_of
from ..parallel.replay import idle_passes
from .exporting import export_upcycled
from .families import NotExpressibleError
from .padding import generating


def adapt_methods(model: Any) -> None:
    for name, method in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if hasattr(type(model), name) and name not in vars(model):
            setattr(model, name, functools.partial(method, model))


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    with generating(model):
        return _generate_in_step(model, *args, **kwargs)


def _generate_in_step(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished its own sequences goes on serving its experts, until all have."""
    topology, generate = topology_of(model), type(model).generate
    if topology is None or topology.world_size == 1:
        return generate(model, *args, **kwargs)
    if model.config.is_encoder_decoder:
        return generate(model, *args, **{**kwargs, "synced_gpus": True})
    has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    group = (topology.stage if has_fsdp else topology.experts).flat.process_group

    @torch.compiler.disable
    def count_busy(is_busy: bool) -> torch.Tensor:
        dist.all_reduce(count := torch.full((), is_busy, dtype=torch.int32, device=topology.device), group=group)
        return count

    def announce(*_: Any) -> None:
        count_busy(True)

    # transformers' own synced_gpus would repeat this rank's last pass, which overruns a static cache.
    with model.register_forward_pre_hook(announce, prepend=True):
        result = generate(model, *args, **{**kwargs, "synced_gpus": False})
    with torch.no_grad(), idle_passes():
        while count_busy(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=topology.device), use_cache=False)
    return result


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Scripts call this on rank 0 alone, so gathering the experts here would hang."""
    topology = topology_of(model)
    if topology is not None and topology.is_distributed:
        raise RuntimeError(
            "this model's experts are sharded: call moe_comm.hf.save_pretrained(model, path) on every rank"
        )
    if any(isinstance(layer, MoE) for layer in layers(model)):  # transformers would load random MLPs from its own.
        try:
            if dist.is_initialized() and dist.get_world_size() > 1:
                raise NotExpressibleError("only moe_comm.hf.save_pretrained, on every rank, converts it in this job")
            # transformers' own Trainer passes `state_dict`, and resumes from these files by the model's own names.
            if args or kwargs.keys() - {"safe_serialization", "max_shard_size"}:
                raise NotExpressibleError(
                    "a save with further arguments, as by transformers' own Trainer, keeps the upcycled model's names: "
                    "use moe_comm.hf.save_pretrained, or moe_comm.hf.Trainer"
                )
            return export_upcycled(model, save_directory)
        except NotExpressibleError as problem:
            warnings.warn(f"from_pretrained will not load this model's experts, since {problem}", stacklevel=2)
    return type(model).save_pretrained(model, save_directory, *args, **kwargs)
