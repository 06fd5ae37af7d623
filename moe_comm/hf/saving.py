"""Saving a transformers model, or its adapters, so that plain transformers or PEFT loads it."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._compat.transformers import keys_not_saved
from .._util.files import FilePath
from ..checkpoint.errors import require_all_ranks
from ..layer.moe import MoE
from ..parallel.audit import audit_before_saving
from ..parallel.discovery import layers, plain_name, refuse_if_back_end, stages, topology_of
from .adapter_files import write_adapters
from .exporting import export_upcycled
from .writing import Source, Writer


def save_pretrained(model: nn.Module, path: FilePath) -> None:
    """Writes a folder that plain transformers or PEFT loads. Every rank calls it, and rank 0 writes.

    Args:
        model: A converted model, with or without its DDP wrapper. For a PEFT model, only the adapters are written. An
            upcycled Llama or Mistral is written as a Mixtral, and an upcycled Qwen2 or Qwen3 as its MoE family.
        path: A local folder, and not a URL.

    Raises:
        ValueError: If the model has adapters from `add_adapter`, or is upcycled in a way that its family cannot
            express.
        TypeError: If the model is neither a transformers nor a PEFT model.
        CheckpointError: On every rank, if the folder cannot be written, or another job is writing to it.
    """
    refuse_if_back_end(model, "call its own save_pretrained on every rank")
    inner: Any = stages(model)[0]
    check_adapters(inner)
    require_all_ranks("save")
    audit_before_saving(inner)
    if any(isinstance(layer, MoE) for layer in layers(inner)):
        export_upcycled(inner, path)
    elif isinstance(inner, PreTrainedModel):
        _write_model(inner, path, Writer(topology_of(inner)))
    elif hasattr(inner, "peft_config"):
        write_adapters(inner, path)
    else:
        raise TypeError(f"expected a transformers or PEFT model, not a {type(inner).__name__}")


def check_adapters(model: nn.Module) -> None:
    """Raises if `model` has adapters but is no PEFT model, so that nothing could write them."""
    if isinstance(model, PreTrainedModel) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("adapters from add_adapter cannot be saved: add them with peft.get_peft_model, and pass that")


def _write_model(model: Any, path: FilePath, writer: Writer) -> None:
    tied = _still_tied(model)
    state = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    left_out = {*tied, *keys_not_saved(model)}
    sources: dict[str, Source] = {
        name: functools.partial(writer.gather, tensor) for name, tensor in state.items() if name not in left_out
    }
    is_untied = bool(model.all_tied_weights_keys) and not tied
    writer.write_model(path, model, sources, model.dtype, is_untied=is_untied)


def _still_tied(model: Any) -> set[str]:
    """Returns the weights that transformers ties as it loads, or none if one was untied, as by a merged adapter."""
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    declared = model.all_tied_weights_keys
    if all(parameters.get(tied) is parameters.get(source) for tied, source in declared.items()):
        return set(declared)
    return set()
