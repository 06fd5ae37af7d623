"""Saving a model, or its adapters, so that plain transformers, PEFT or a server loads it."""

import itertools
import warnings
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._util.files import FilePath
from .._util.validation import require_one_of
from ..checkpoint.errors import require_all_ranks
from ..comm.groups import world_group
from ..layer.moe import MoE
from ..parallel.audit import audit_before_saving
from ..parallel.discovery import Model, layers, refuse_if_back_end, stages, topology_of
from .adapter_files import AdapterLayout, write_adapters
from .exporting import Rename
from .families import NotExpressibleError
from .serving.companions import ProcessingClass, check_processing_class
from .serving.completing import complete
from .stream.dtypes import Dtype
from .stream.stream import Part, Stream
from .stream.survival import Survival, Tally
from .stream.weights import Destination
from .writing import Writer, on_first_rank


def save_pretrained(
    model: Model,
    path: FilePath,
    *,
    merge_adapters: bool = False,
    dtype: Dtype = None,
    expert_format: str | None = None,
    processing_class: ProcessingClass | None = None,
    adapter_layout: AdapterLayout = "peft",
) -> Survival | None:
    """Writes a folder that plain transformers, PEFT or a server loads. Every rank calls it, and rank 0 writes.

    A model's files hold what `named_weights` yields.

    Args:
        model: A converted model, with or without its DDP wrapper, or a list of the pipeline stages that this rank
            holds. An upcycled Llama or Mistral is written as a Mixtral, and an upcycled Qwen2 or Qwen3 as its MoE
            family.
        path: A local folder, and not a URL.
        merge_adapters: If true, a model with adapters is written whole, with the active ones merged, and stays as it
            is. By default, only the adapters are written.
        dtype: As for `named_weights`. By default, it is that of the files that the model was loaded from. Pass
            `"model"` to keep all the precision that you trained in.
        expert_format: As for `named_weights`. By default, the files hold floats.
        processing_class: A tokenizer or a processor to write. By default, a model gets those of its source, unless you
            have saved your own in the folder.
        adapter_layout: `"peft"` writes adapters as PEFT does. `"per_expert"` gives each projection of each expert its
            own pair of matrices, as vLLM and SGLang read them, and refuses adapters that they cannot apply.

    Returns:
        How much of the adapters' change is left, if it was merged into packed weights, and otherwise None. Rank 0 also
        gives these figures in a warning.

    Raises:
        ValueError: If the model has adapters from `add_adapter` that are not to be merged, or any that cannot be, or
            is upcycled in a way that its family cannot express, or cannot be packed as `expert_format` says.
        TypeError: If the model is neither a transformers nor a PEFT model.
        CheckpointError: On every rank, if the folder cannot be written, or another job is writing to it.
    """
    inner: Any = stages(model)[0]
    if not merge_adapters:
        check_adapters(inner)
    is_adapters = hasattr(inner, "peft_config") and not isinstance(inner, PreTrainedModel) and not merge_adapters
    if is_adapters and (dtype not in (None, "model") or expert_format is not None):
        raise ValueError("adapters are written as they are: leave dtype and expert_format out, or merge them")
    require_one_of("adapter_layout", adapter_layout, get_args(AdapterLayout))
    if adapter_layout != "peft" and not is_adapters:
        raise ValueError("adapter_layout is for a PEFT model's adapters, and this writes a whole model: leave it out")
    check_processing_class(processing_class)
    if is_adapters and any(isinstance(layer, MoE) for layer in layers(inner)):
        raise NotExpressibleError("no files hold the upcycled model that its adapters need: pass merge_adapters=True")
    _check_all_ranks(model)
    if is_adapters:
        write_adapters(inner, path, adapter_layout, processing_class)
        return None
    tally, world = Tally(), world_group()
    stream = Stream(model, dtype=dtype, expert_format=expert_format, tally=tally)
    _write(model, stream, path, processing_class)
    survival = tally.survival(world)
    if stream.is_misread_by_transformers and world.rank == 0:
        warnings.warn(
            f"only moe_comm.hf.from_pretrained is sure to load {path}. transformers 5.27 misreads this family's "
            "experts in that format, and vLLM and SGLang may too: for those, leave expert_format out",
            stacklevel=2,
        )
    if survival is not None and world.rank == 0:
        warnings.warn(f"in {path}, {survival}: to keep all of it, leave expert_format out", stacklevel=2)
    return survival


def export(
    model: Model,
    path: FilePath,
    config: PreTrainedConfig,
    rename: Rename | None = None,
    *,
    dtype: Dtype = None,
    processing_class: ProcessingClass | None = None,
) -> None:
    """Writes a model that was built on `MoE` as a causal language model of a published family. Every rank calls it.

    The MoE layers are converted, and checked against the family. You must make sure that the rest of the model computes
    what the family does. The files hold what `named_weights` yields. Rank 0 writes them a layer at a time.

    Args:
        model: A module, or a list of the pipeline stages that this rank holds.
        path: A local folder, and not a URL.
        config: A transformers config of Mixtral, Qwen2-MoE, Qwen3-MoE or DeepSeek-V3. MoE fields that you left at their
            defaults are filled in from the layers, and the others must agree with the layers.
        rename: Gives the family's name for each tensor outside the MoE layers. A dict holds regular expressions and
            their replacements, which are applied in order. A function may also return `None` to leave a tensor out,
            or several names to split its rows among, as for a fused QKV projection.
        dtype: The dtype to write. By default, it is that of the files that the model was loaded from, if transformers
            has loaded it. Otherwise, each tensor keeps its own.
        processing_class: A tokenizer or a processor to write with the model.

    Raises:
        ValueError: Before anything is written, if the family cannot express a setting, or a tensor is missing, left
            over, or of another shape.
        TypeError: If `config` is not a transformers config.
        CheckpointError: On every rank, if the folder cannot be written, or another job is writing to it.
    """
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a transformers config, such as MixtralConfig, not {type(config).__name__}")
    check_processing_class(processing_class)
    _check_all_ranks(model)
    _write(model, Stream(model, dtype=dtype, config=config, rename=rename), path, processing_class)


def check_adapters(model: nn.Module) -> None:
    """Raises if `model` has adapters but is no PEFT model, so that nothing could write them."""
    if isinstance(model, PreTrainedModel) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("adapters from add_adapter cannot be saved: add them with peft.get_peft_model, and pass that")


def _check_all_ranks(model: Model) -> None:
    refuse_if_back_end(model, "call its own save_pretrained on every rank")
    require_all_ranks("save")
    audit_before_saving(model)


def _write(model: Model, stream: Stream, path: FilePath, processing_class: ProcessingClass | None) -> None:
    """Writes a file for each layer, and then the rest of the folder."""
    stream.require_values()
    stream.agree_on_source()
    writer, to = Writer(topology_of(model)), Destination(torch.device("cpu"), rank=0)
    by_file = [list(parts) for _, parts in itertools.groupby(stream.parts, lambda part: part.layer)]
    entries: dict[str, tuple[str, int]] = {}  # each tensor's file and size

    def write_file(parts: list[Part], file: Path) -> None:
        tensors = {name: tensor for part in parts for name, tensor in stream.read(part, to)}
        on_first_rank(writer.world, save_file, tensors, file, metadata={"format": "pt"})
        entries.update({name: (file.name, tensor.nbytes) for name, tensor in tensors.items()})

    with writer.draft(path) as draft:
        # New weights lie beside any old ones for a moment, under other names.
        is_taken = writer.world.gather_objects(any(draft.parent.glob("model-*.safetensors")))[0]
        suffix = f"-{draft.name[-8:]}" if is_taken else ""
        for number, parts in enumerate(by_file, 1):
            write_file(parts, draft / f"model-{number:05}-of-{len(by_file):05}{suffix}.safetensors")
        on_first_rank(
            writer.world,
            complete,
            stream.model,
            draft,
            entries,
            stream.dtype,
            is_untied=stream.is_untied,
            quantization_config=stream.quantization_config,
            processing_class=processing_class,
            origin=stream.origin,
        )
