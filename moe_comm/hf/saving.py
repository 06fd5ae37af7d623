"""Writing a folder that plain transformers or PEFT loads. Rank 0 writes it, one layer at a time."""

import copy
import json
import re
import shutil
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint.folder import CheckpointError, agree
from ..distributed.discovery import layers, plain_name, refuse_hosted, stages
from ..distributed.groups import Group, world_group
from ..distributed.shards import shards_of
from ..layer.moe import MoE
from ..stored import FilePath
from .compat import keys_not_saved

_INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save_pretrained(model: nn.Module, path: FilePath) -> None:
    """Writes a folder that plain transformers or PEFT loads. Every rank calls it, and rank 0 writes.

    Args:
        model: A converted model, in its DDP wrapper or not. Of a PEFT model, only the adapters are written.
        path: The folder.

    Raises:
        ValueError: If the model is upcycled, or has adapters from `add_adapter`.
        TypeError: If it is neither a transformers nor a PEFT model.
        CheckpointError: On every rank, if the folder cannot be written.
    """
    refuse_hosted(model, "call its own save_pretrained on every rank")
    inner: Any = stages(model)[0]
    world, folder = world_group(), Path(path)
    if any(isinstance(layer, MoE) for layer in layers(inner)):
        raise ValueError(
            f"transformers' {type(inner).__name__} has no MoE layers to load these into: use moe_comm.save_checkpoint"
        )
    check_adapters(inner)
    if not isinstance(inner, PreTrainedModel) and not hasattr(inner, "peft_config"):
        raise TypeError(f"expected a transformers or PEFT model, not a {type(inner).__name__}")
    draft = folder / f".draft-{uuid.uuid4().hex}"  # What is in the folder stays whole until all has been written.
    _on_rank_0(world, draft.mkdir, parents=True)
    try:
        (_write_model if isinstance(inner, PreTrainedModel) else _write_adapters)(inner, draft, world)
        _on_rank_0(world, _move_in, draft)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_adapters(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("adapters from add_adapter cannot be saved: add them with peft.get_peft_model, and pass that")


def _on_rank_0(world: Group, action: Any, *args: Any, **kwargs: Any) -> Any:
    def attempt() -> Any:
        try:
            return action(*args, **kwargs) if world.rank == 0 else None
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"could not save the model: {error}") from error

    return agree(world, attempt)


def _write_model(model: Any, draft: Path, world: Group) -> None:
    tied = _still_tied(model)
    left_out = {*tied, *keys_not_saved(model)}
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)  # A published layout may merge tensors of one layer.
    for key, tensor in model.state_dict().items():
        if (name := plain_name(key)) not in left_out:
            layer = re.match(r".*?\.\d+\.", name)
            by_layer[layer[0] if layer else ""][name] = tensor
    files: dict[str, str] = {}
    sizes: list[int] = []

    def write(tensors: dict[str, Any], file: str) -> None:
        published, seen = revert_weight_conversion(model, tensors), set()
        for key, value in published.items():  # safetensors refuses weights that are tied but not declared so.
            published[key] = value.contiguous().clone() if value.data_ptr() in seen else value.contiguous()
            seen.add(value.data_ptr())
        save_file(published, draft / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(published, file))
        sizes.extend(tensor.nbytes for tensor in published.values())

    for number, tensors in enumerate(by_layer.values(), 1):
        file = f"model-{number:05}-of-{len(by_layer):05}.safetensors"
        _on_rank_0(world, write, {key: _gather(tensor, world) for key, tensor in tensors.items()}, file)
    _on_rank_0(world, _write_settings, model, draft, {"metadata": {"total_size": sum(sizes)}, "weight_map": files})


def _still_tied(model: Any) -> set[str]:
    """Of the weights that transformers ties as it loads. Merging an adapter, for one, unties a head."""
    own = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    declared = model.all_tied_weights_keys
    return set(declared) if all(own.get(tied) is own.get(source) for tied, source in declared.items()) else set()


def _write_settings(model: Any, draft: Path, index: dict[str, Any]) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], model.dtype
    for part in (config, config.get_text_config()) if model.all_tied_weights_keys and not _still_tied(model) else ():
        part.tie_word_embeddings = False
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)
    (draft / _INDEX).write_text(json.dumps(index, indent=2))


def _write_adapters(model: Any, draft: Path, world: Group) -> None:
    state = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    interleaved = {p for layer in layers(model) for p, shards in shards_of(layer).items() if shards.interleaved}
    for key, parameter in model.named_parameters():
        name = plain_name(key)
        if parameter.requires_grad or not set(model.peft_config).isdisjoint(name.split(".")):
            whole = _gather(state[name], world)
            state[name] = whole.flatten(1) if whole is not None and parameter in interleaved else whole
    if world.rank == 0 and (card := draft.parent / "README.md").is_file():
        shutil.copy(card, draft)  # PEFT adds to a model card that it finds, and otherwise writes a blank one.
    _on_rank_0(world, model.save_pretrained, str(draft), state_dict=state)


def _gather(tensor: Tensor, world: Group) -> Tensor | None:
    """The whole tensor in rank 0's host memory. A stack of experts never lies whole on a device."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)  # FSDP may have offloaded it.
    if isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names == ("replica", "expert") and tensor.dim() > 1:
        mesh, last = tensor.device_mesh, tensor.placements[1]
        dim = last.dim if isinstance(last, Shard) else 0
        own, group = tensor.redistribute(mesh, [Replicate(), Shard(dim)]).to_local(), mesh.get_group("expert")
        parts = []
        for source in range(group.size()) if 0 in dist.get_process_group_ranks(group) else ():
            part = own.contiguous() if source == group.rank() else own.new_empty(own.shape)
            dist.broadcast(part, group=group, group_src=source)
            if world.rank == 0:
                parts.append(part.cpu())
        return torch.cat(parts, dim) if parts else None
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.cpu() if world.rank == 0 else None


def _move_in(draft: Path) -> None:
    new = sorted(
        (file.relative_to(draft) for file in draft.rglob("*") if file.is_file()), key=lambda f: f.name == _INDEX
    )
    for file in new:
        (draft.parent / file).parent.mkdir(exist_ok=True)
        (draft / file).replace(draft.parent / file)
    for file in draft.parent.iterdir() if Path(_INDEX) in new else ():
        if _WEIGHT_FILE.fullmatch(file.name) and Path(file.name) not in new:
            file.unlink()  # transformers would prefer an older single file to the index.
