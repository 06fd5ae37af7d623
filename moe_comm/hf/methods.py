"""The methods of a transformers model that cannot stay as they are once its experts are sharded."""

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from .._util.files import resolved
from ..layer.moe import MoE
from ..parallel.discovery import layers, topology_of
from ..parallel.routes.batches import idle_passes
from .families import NotExpressibleError
from .padding import generating
from .peft_loading import load_adapter
from .saving import save_pretrained
from .trl_guard import guard_trl

_NO_WEIGHTS = "none, since this upcycled model must be written by moe_comm.hf.save_pretrained"


def adapt_methods(model: Any) -> None:
    guard_trl()
    methods: dict[str, Callable[..., object]] = {
        "generate": _generate,
        "save_pretrained": _save_pretrained,
        "add_model_tags": _add_model_tags,
    }
    if isinstance(model, PreTrainedModel):  # PEFT's own method of this name needs no help.
        methods["load_adapter"] = load_adapter
    for name, method in methods.items():
        if hasattr(type(model), name) and name not in vars(model):
            setattr(model, name, functools.partial(method, model))


def _add_model_tags(model: Any, tags: list[str] | str) -> None:
    """Each of TRL's trainers tags its model as it is built. TRL imports lazily, so only now are its senders there."""
    guard_trl()
    type(model).add_model_tags(model, tags)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    with generating(model):
        return _generate_in_step(model, *args, **kwargs)


def _generate_in_step(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Generates, and then goes on serving this rank's experts until all ranks have finished their sequences."""
    topology = topology_of(model)
    generate = type(model).generate
    if topology is None or topology.world_size == 1:
        return generate(model, *args, **kwargs)
    if model.config.is_encoder_decoder:
        return generate(model, *args, **{**kwargs, "synced_gpus": True})
    if isinstance(model, FSDPModule):
        model.unshard()  # transformers runs the vision tower before the first forward pass, on the ranks with images.
    has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    group = (topology.stage if has_fsdp else topology.experts).flat.process_group

    @torch.compiler.disable
    def count_busy(is_busy: bool) -> torch.Tensor:
        count = torch.full((), is_busy, dtype=torch.int32, device=topology.device)
        dist.all_reduce(count, group=group)
        return count

    def announce(*_: object) -> None:
        count_busy(True)

    # transformers' own synced_gpus would repeat this rank's last pass, which overruns a static cache.
    with model.register_forward_pre_hook(announce, prepend=True):
        result = generate(model, *args, **{**kwargs, "synced_gpus": False})
    with torch.no_grad(), idle_passes():
        while count_busy(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=topology.device), use_cache=False)
    return result


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Saves a model that one rank holds whole. Scripts call this on rank 0 alone, so gathering experts would hang."""
    topology = topology_of(model)
    if topology is not None and topology.is_distributed:
        raise RuntimeError(
            "this model's experts are sharded: call moe_comm.hf.save_pretrained(model, path) on every rank"
        )
    resolved(save_directory)  # This refuses a URL, of which transformers would make a local folder.
    if any(layer.packings is not None for layer in layers(model)):
        raise RuntimeError(
            "transformers would write the bytes of this model's packed experts as if they were weights: call "
            "moe_comm.hf.save_pretrained(model, path)"
        )
    # From an upcycled model's own names, transformers would load a dense model with random MLPs.
    is_upcycled = any(isinstance(layer, MoE) for layer in layers(model))
    if is_upcycled:
        try:
            if dist.is_initialized() and dist.get_world_size() > 1:
                raise NotExpressibleError("only moe_comm.hf.save_pretrained, on every rank, converts it in this job")
            # transformers' own Trainer passes `state_dict`, and resumes from these files by the model's own names.
            if args or kwargs.keys() - {"safe_serialization", "max_shard_size"}:
                raise NotExpressibleError(
                    "a save with further arguments, as by transformers' own Trainer, keeps the upcycled model's names: "
                    "use moe_comm.hf.save_pretrained, or moe_comm.hf.Trainer"
                )
            return save_pretrained(model, save_directory, dtype="model")
        except NotExpressibleError as problem:
            warnings.warn(f"from_pretrained will not load this model's experts, since {problem}", stacklevel=2)
    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if is_upcycled and (not dist.is_initialized() or dist.get_rank() == 0):
        _make_unloadable(Path(save_directory, "config.json"))
    return result


def _make_unloadable(config: Path) -> None:
    """Has `from_pretrained` raise, by naming no file of weights. `Trainer` does not look there when it resumes."""
    if config.exists():
        fields = json.loads(config.read_text(encoding="utf-8")) | {"transformers_weights": _NO_WEIGHTS}
        config.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
